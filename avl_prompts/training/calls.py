"""`train` and `eval`: check what a call is given, and return the metrics of that call alone."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

from avl_prompts.adapters.support import adapt_parts, check_parts, needs_attributes
from avl_prompts.backbones.hardware import using_device
from avl_prompts.config.training import TrainingOptions
from avl_prompts.data.catalogue import unsupported_data_hint
from avl_prompts.data.experiences import is_online, with_attributes
from avl_prompts.data.reader import ImageReader
from avl_prompts.evaluation.evaluator import collect_metrics
from avl_prompts.models.feature_model import FeatureModel
from avl_prompts.models.learning import learning
from avl_prompts.plugins.preview import as_if_ended
from avl_prompts.training.class_names import ClassNames
from avl_prompts.training.guards import check_keywords
from avl_prompts.training.intake import for_evaluation, for_training
from avl_prompts.training.minibatches import Minibatches
from avl_prompts.training.online import check_online, of_one_kind
from avl_prompts.training.seen_classes import Labels


class CheckedCalls(Minibatches):
    options: TrainingOptions
    network: FeatureModel
    """What is trained. It is `model`, except that iCaRL wraps it in a model of its own."""
    reader: ImageReader
    names: ClassNames
    mid_training = False
    """Whether a call of `train` is under way."""
    _labels: list[Labels]

    @property
    def needs_boundaries(self) -> str | None:
        """What keeps the strategy from learning on online streams, as a user would name it."""
        return self.options.needs_boundaries

    def train(self, experiences: Any, eval_streams: Any = None, **kwargs: Any) -> dict[str, Any]:
        """Train on each of the experiences in turn.

        Tasks are all checked before the first step. An online stream is read only once, so each
        sub-experience is checked when its turn comes.

        Args:
            experiences: An experience, or a stream or list of them.
            eval_streams: The streams to evaluate on during training, as `eval_every` sets.
            **kwargs: The loader's `num_workers`, `pin_memory`, `persistent_workers`, `shuffle` and
                `drop_last`, and any keyword that a plugin's callback names.
                `reset_optimizer_state=False` keeps the optimizer's state between tasks.

        Returns:
            The metrics of this call alone, by name.
        """
        check_keywords(kwargs, self.plugins)
        adapt_parts(self)
        with using_device(self.device), collect_metrics(self.evaluator) as metrics:
            try:
                with self._guarding(), learning(self.network.identity):
                    self._train(experiences, eval_streams, **kwargs)
            finally:
                self.mid_training = False
                self._train_cleanup()
        return metrics

    def eval(self, exp_list: Any, **kwargs: Any) -> dict[str, Any]:
        """Evaluate the model.

        In the middle of a task, it scores the model that would result if the task ended now.

        Args:
            exp_list: An experience, or a stream or list of them.
            **kwargs: The loader's `num_workers`, `pin_memory` and `persistent_workers`.

        Returns:
            The metrics of this call alone, by name. Accuracies are fractions.
        """
        check_keywords(kwargs, self.plugins)
        adapt_parts(self)
        experiences = list(_as_iterable(exp_list))
        self.check_experiences(experiences)
        experiences = list(for_evaluation(self, experiences))
        self.classes.check_evaluation(experiences)
        with (
            using_device(self.device),
            as_if_ended(self, kwargs.get("num_workers", 0)),
            learning(None),
            collect_metrics(self.evaluator) as metrics,
        ):
            super().eval(experiences, **kwargs)
        return metrics

    def check_experiences(self, experiences: Sequence[Any]) -> None:
        """A method's own checks, before the tasks are trained on or evaluated."""

    def _train(self, experiences: Any, eval_streams: Any, **kwargs: Any) -> None:
        first, experiences = of_one_kind(_as_iterable(experiences))
        self.online = is_online(first)
        if self.online:
            check_online(self, eval_streams)
            # The first is taken in now, so that it is refused before any callback.
            _, experiences = of_one_kind(for_training(self, experiences))
            eval_streams = eval_streams or []  # Avalanche's default would read the stream ahead.
        else:
            experiences = list(experiences)
            self.check_experiences(experiences)
            experiences = list(for_training(self, experiences))
            self._labels = self.classes.check_training(experiences)
        check_parts(self, first, [] if self.online else self._labels, eval_streams)
        self.mid_training = True
        super().train(experiences, eval_streams, **kwargs)

    def _guarding(self) -> AbstractContextManager[None]:
        """Around a call of `train`, to deal with what an exception leaves."""
        raise NotImplementedError

    def _before_training_exp(self, **kwargs: Any) -> None:
        self._stop_training = False  # Avalanche would carry a stop in the last epoch over.
        self._complete_experience()
        super()._before_training_exp(**kwargs)

    def _before_eval_exp(self, **kwargs: Any) -> None:
        self._complete_experience()
        super()._before_eval_exp(**kwargs)

    def _complete_experience(self) -> None:
        if needs_attributes(self):
            self.experience: Any = with_attributes(self.experience)

    def _save_train_state(self) -> dict[str, Any]:
        """Avalanche's evaluation drops the training step's values, which later plugins read."""
        step = {name: getattr(self, name) for name in ("mbatch", "mb_output", "loss")}
        return super()._save_train_state() | {"step": step}

    def _load_train_state(self, state: dict[str, Any]) -> None:
        super()._load_train_state(state)
        for name, value in state["step"].items():
            setattr(self, name, value)


def _as_iterable(experiences: Any) -> Iterator[Any]:
    for experience in experiences if isinstance(experiences, Iterable) else [experiences]:
        if not hasattr(experience, "origin_stream"):
            raise TypeError(
                f"This takes a benchmark's experiences. {unsupported_data_hint(experiences)}"
            )
        yield experience
