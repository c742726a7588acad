"""Subclasses of the Avalanche plugins that do not fit a prompt model, one head or a rollback."""

import copy
import inspect
from collections import Counter
from itertools import chain
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from avalanche.benchmarks.utils import AvalancheDataset, concat_datasets
from avalanche.core import SupervisedPlugin
from avalanche.training import plugins
from avalanche.training.plugins.mir import cycle
from avalanche.training.supervised import icarl
from avalanche.training.utils import _at_task_boundary, copy_params_dict, zerolike_params_dict
from torch import Tensor, nn
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import TensorDataset, default_collate

from avl_prompts.data.experiences import ordered_loader, with_dataset, with_label_attributes
from avl_prompts.models.probing import evaluating

if TYPE_CHECKING:
    from avl_prompts.training.base import Strategy


class FinishesTask(SupervisedPlugin):
    """For a plugin whose `after_training_exp` changes predictions: see `as_if_ended`."""

    unfinished = False

    def before_training_epoch(self, strategy: "Strategy", **kwargs: Any) -> None:
        super().before_training_epoch(strategy, **kwargs)
        self.unfinished = True

    def after_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        self.unfinished = False
        super().after_training_exp(strategy, **kwargs)

    def finish_task(self, strategy: "Strategy", workers: int) -> None:
        self.after_training_exp(strategy, num_workers=workers)


def _stand_in(strategy: "Strategy", **changes: Any) -> SimpleNamespace:
    """The strategy's attributes, with `changes` that only Avalanche's code is to see."""
    return SimpleNamespace(**vars(strategy) | changes)


class AGEMPlugin(plugins.AGEMPlugin):
    def before_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        if self.buffers:  # A rollback cannot rewind the iterator, so each experience starts one.
            self.buffer_dliter = iter(self.buffer_dataloader)


class CWRStarPlugin(FinishesTask, plugins.CWRStarPlugin):
    pass


class FeatureDistillationPlugin(plugins.FeatureDistillationPlugin):
    """Avalanche's expects `model.features` to be the last pass's tensor, and not a method."""

    def before_backward(self, strategy: "Strategy", **kwargs: Any) -> None:
        if self.prev_model is not None:
            new, old = _features(strategy.model, self.prev_model, strategy.mb_x)
            cosine = self.mode == "cosine"
            distance = 1 - F.cosine_similarity(new, old).mean() if cosine else F.mse_loss(new, old)
            strategy.loss = strategy.loss + self.alpha * distance

    def after_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        if _at_task_boundary(strategy.experience, before=False):
            self.prev_model: Any = copy.deepcopy(strategy.model)


class GDumbPlugin(plugins.GDumbPlugin):
    """Resets the weights in place. Avalanche's swaps in a new model, which no optimizer knows."""

    def before_train_dataset_adaptation(self, strategy: "Strategy", **kwargs: Any) -> None:
        if self.init_model is None:
            self.init_model: Any = copy.deepcopy(strategy.model)
        strategy.model.load_state_dict(self.init_model.state_dict())
        strategy.optimizer.state.clear()


class LFLPlugin(plugins.LFLPlugin):
    """Reads `model.features`, where Avalanche's needs a subclass of its `BaseModel`."""

    def before_training(self, strategy: "Strategy", **kwargs: Any) -> None:
        pass

    def compute_features(self, model: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return _features(model, self.prev_model, x)


class LwFPlugin(plugins.LwFPlugin):
    def after_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        # With one head, Avalanche distils the classes of task label 0 alone.
        known = self.lwf.prev_classes_by_task
        known[0] = set().union(*known.values())


class MIRPlugin(plugins.MIRPlugin):
    _loader: Any = None

    def before_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        if self._loader is not None:  # As for A-GEM.
            self.replay_loader = cycle(self._loader)

    def before_backward(self, strategy: "Strategy", **kwargs: Any) -> None:
        """It asks for the gradient of every parameter, which torch refuses for a frozen one."""
        frozen = [p for p in strategy.model.parameters() if not p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        try:
            super().before_backward(strategy, **kwargs)
        finally:
            for parameter in frozen:  # The backward pass then leaves them without a gradient.
                parameter.requires_grad_(False)

    def after_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        batches = self.replay_loader
        self._loader = None if batches is None else inspect.getgeneratorlocals(batches)["loader"]


class RWalkPlugin(plugins.RWalkPlugin):
    def before_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        """It lists the parameters once per call of `train`, and a model may have grown since."""
        for known, fresh in (
            (self.checkpoint_loss, zerolike_params_dict),
            (self.checkpoint_scores, zerolike_params_dict),
            (self.checkpoint_params, copy_params_dict),
        ):
            known |= fresh(strategy.model) | known


class SynapticIntelligencePlugin(plugins.SynapticIntelligencePlugin):
    """On a CPU, Avalanche's old weights are views of the live ones, so it does nothing."""

    def before_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        super().before_training_exp(strategy, **kwargs)
        _detach_from_model(self.ewc_data[0])

    def before_training_iteration(self, strategy: "Strategy", **kwargs: Any) -> None:
        super().before_training_iteration(strategy, **kwargs)
        _detach_from_model(self.syn_data["old_theta"])


def _detach_from_model(weights: dict[str, Any]) -> None:
    for weight in weights.values():
        weight.data = weight.data.clone()


def _features(model: Any, previous: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        old = previous.features(x)
    return model.features(x)[:, : old.shape[1]], old  # A task may have added columns.


def _scheduler(*arguments: Any, verbose: bool, **options: Any) -> MultiStepLR:
    return MultiStepLR(*arguments, **options)


# Avalanche's own code, without the `verbose` argument that torch has dropped. Its module stays
# as it is.
_shipped = plugins.BiCPlugin.bias_correction_step
_fit_bias = FunctionType(
    _shipped.__code__,
    _shipped.__globals__ | {"MultiStepLR": _scheduler},
    argdefs=_shipped.__defaults__,
)


class BiCPlugin(FinishesTask, plugins.BiCPlugin):
    """Repaired so that it runs, and distils as in Wu et al. (2019)."""

    _fewest = 0

    def before_train_dataset_adaptation(self, strategy: "Strategy", **kwargs: Any) -> None:
        self._fewest = min(Counter(map(int, strategy.experience.dataset.targets)).values())
        # It assigns to the experience's dataset, which some refuse and others would keep.
        rest = SimpleNamespace(dataset=strategy.experience.dataset)
        super().before_train_dataset_adaptation(_stand_in(strategy, experience=rest), **kwargs)
        strategy.experience = with_dataset(strategy.experience, rest.dataset)

    def after_eval_forward(self, strategy: "Strategy", **kwargs: Any) -> None:
        """The strategy has applied `bias_forward`, before it masked the logits."""

    def _classes_groups(self, strategy: "Strategy") -> Any:
        """It numbers tasks by the clock, and would compare that with an index in the stream."""
        task = SimpleNamespace(current_experience=strategy.clock.train_exp_counter)
        return super()._classes_groups(SimpleNamespace(experience=task))

    def get_group_lengths(self, num_groups: int) -> list[int]:
        """Avalanche would hold out every image of a class that is smaller than its share."""
        most = max(self._fewest // 2, 1)
        return [min(length, most) for length in super().get_group_lengths(num_groups)]

    def cross_entropy(self, new_outputs: Tensor, old_outputs: Tensor) -> Tensor:
        """Avalanche takes the teacher's softmax over the images instead of the classes."""
        return F.cross_entropy(new_outputs / self.T, (old_outputs / self.T).softmax(dim=1))

    def bias_correction_step(self, strategy: "Strategy", **loader_options: Any) -> None:
        """The model is fixed for these 200 epochs, so they read logits that are computed once."""
        held_out = concat_datasets([group.buffer for group in self.val_buffer.values()])
        with evaluating(strategy.model):
            batches = [
                (strategy.model(x.to(strategy.device)).cpu(), labels)
                for x, labels, *_ in ordered_loader(held_out.eval(), strategy.eval_mb_size)
            ]
        logits = AvalancheDataset([TensorDataset(*map(torch.cat, zip(*batches, strict=True)))])
        plugin = SimpleNamespace(**vars(self) | {"val_buffer": {0: SimpleNamespace(buffer=logits)}})
        _fit_bias(plugin, _stand_in(strategy, model=nn.Identity()))
        self.bias_layer = plugin.bias_layer


class _ICaRLPlugin(FinishesTask, icarl._ICaRLPlugin):
    """Works with any benchmark. The original needs an `nc_benchmark`."""

    def after_train_dataset_adaptation(self, strategy: "Strategy", **kwargs: Any) -> None:
        """Its exemplars' task labels are of a type that Avalanche cannot join to a list."""
        if self.x_memory:
            alone = _stand_in(strategy, adapted_dataset=concat_datasets([]))
            super().after_train_dataset_adaptation(alone, **kwargs)
            exemplars = with_label_attributes(alone.adapted_dataset)
            strategy.adapted_dataset = strategy.adapted_dataset.concat(exemplars)
            strategy.adapted_dataset.collate_fn = _collate

    def before_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        super().before_training_exp(_with_class_lists(strategy), **kwargs)

    def after_training_exp(self, strategy: "Strategy", **kwargs: Any) -> None:
        # A mean for every output, so that labels need not arrive in order.
        self.class_means = dict(strategy.model.eval_classifier.class_means_dict)
        super().after_training_exp(_with_class_lists(strategy), **kwargs)


def _collate(items: list[Any]) -> Any:
    """The exemplars' labels are numbers, and the experience's may be tensors."""
    return default_collate([(x, int(label), int(task)) for x, label, *_, task in items])


def _with_class_lists(strategy: "Strategy") -> Any:
    tasks = [sorted({label for label, _ in labels}) for labels in strategy.classes.history]
    lists = SimpleNamespace(
        n_classes_per_exp=[len(task) for task in tasks], classes_order=list(chain(*tasks))
    )
    experience = SimpleNamespace(dataset=strategy.experience.dataset, benchmark=lists)
    return _stand_in(strategy, experience=experience)
