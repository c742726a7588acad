"""The baselines without a buffer of old images, and joint training."""

from typing import Any

from avalanche import training
from avalanche.training.plugins import LwFPlugin

from avl_prompts.baselines.base import Baseline
from avl_prompts.checks import check_non_negative, check_positive


class Naive(Baseline, training.Naive):
    """Fine-tuning, with nothing against forgetting."""


class EWC(Baseline, training.EWC):
    """Elastic weight consolidation (Kirkpatrick et al., 2017)."""

    needs_boundaries = "EWC"

    def __init__(self, *, ewc_lambda: float = 100.0, **options: Any) -> None:
        check_non_negative(ewc_lambda=ewc_lambda)
        super().__init__(ewc_lambda=ewc_lambda, **options)


class LwF(Baseline, training.LwF):
    """Learning without forgetting (Li and Hoiem, 2017)."""

    needs_boundaries = "LwF"

    def __init__(self, *, alpha: float = 1.0, temperature: float = 2.0, **options: Any) -> None:
        check_non_negative(alpha=alpha)
        check_positive(temperature=temperature)
        super().__init__(alpha=alpha, temperature=temperature, **options)

    def _after_training_exp(self, **kwargs: Any) -> None:
        super()._after_training_exp(**kwargs)
        # With one head, Avalanche distils the classes of task label 0 alone.
        for plugin in self.plugins:
            if isinstance(plugin, LwFPlugin):
                known = plugin.lwf.prev_classes_by_task
                known[0] = set().union(*known.values())


class JointTraining(Baseline, training.JointTraining):
    """The upper bound. Call `train` once, with the whole training stream."""

    needs_boundaries = "JointTraining"
    replays = True

    def _before_training_exp(self, **kwargs: Any) -> None:
        while len(self._labels) > 1:
            self.classes.add(self._labels.pop(0))
        super()._before_training_exp(**kwargs)
