"""Adapters for Avalanche's plugins that do not fit a prompt model, one head or a rollback."""

import copy
import inspect
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from avalanche.training import plugins
from avalanche.training.plugins.mir import cycle
from avalanche.training.utils import _at_task_boundary, copy_params_dict, zerolike_params_dict
from torch import Tensor

from avl_prompts.adapters.base import FinishesTask

if TYPE_CHECKING:
    from avl_prompts.training.calls import CheckedCalls


class AGEMPlugin(plugins.AGEMPlugin):
    def before_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        if self.buffers:  # A rollback cannot rewind the iterator, so each experience starts one.
            self.buffer_dliter = iter(self.buffer_dataloader)


class CWRStarPlugin(FinishesTask, plugins.CWRStarPlugin):
    pass


class FeatureDistillationPlugin(plugins.FeatureDistillationPlugin):
    """Avalanche's expects `model.features` to be the last pass's tensor, and not a method."""

    def before_backward(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        if self.prev_model is not None:
            new, old = _features(strategy.model, self.prev_model, strategy.mb_x)
            cosine = self.mode == "cosine"
            distance = 1 - F.cosine_similarity(new, old).mean() if cosine else F.mse_loss(new, old)
            strategy.loss = strategy.loss + self.alpha * distance

    def after_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        if _at_task_boundary(strategy.experience, before=False):
            self.prev_model: Any = copy.deepcopy(strategy.model)


class GDumbPlugin(plugins.GDumbPlugin):
    """Resets the weights in place. Avalanche's swaps in a new model, which no optimizer knows."""

    def before_train_dataset_adaptation(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        if self.init_model is None:
            self.init_model: Any = copy.deepcopy(strategy.model)
        strategy.model.load_state_dict(self.init_model.state_dict())
        strategy.optimizer.state.clear()


class LFLPlugin(plugins.LFLPlugin):
    """Reads `model.features`, where Avalanche's needs a subclass of its `BaseModel`."""

    def before_training(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        pass

    def compute_features(self, model: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        return _features(model, self.prev_model, x)


class LwFPlugin(plugins.LwFPlugin):
    def after_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        # With one head, Avalanche distils the classes of task label 0 alone.
        known = self.lwf.prev_classes_by_task
        known[0] = set().union(*known.values())


class MIRPlugin(plugins.MIRPlugin):
    _loader: Any = None

    def before_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        if self._loader is not None:  # As for A-GEM.
            self.replay_loader = cycle(self._loader)

    def before_backward(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        """It asks for the gradient of every parameter, which torch refuses for a frozen one."""
        frozen = [p for p in strategy.model.parameters() if not p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(True)
        try:
            super().before_backward(strategy, **kwargs)
        finally:
            for parameter in frozen:  # The backward pass then leaves them without a gradient.
                parameter.requires_grad_(False)

    def after_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        super().after_training_exp(strategy, **kwargs)
        batches = self.replay_loader
        self._loader = None if batches is None else inspect.getgeneratorlocals(batches)["loader"]


class RWalkPlugin(plugins.RWalkPlugin):
    def before_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        """It lists the parameters once per call of `train`, and a model may have grown since."""
        for known, fresh in (
            (self.checkpoint_loss, zerolike_params_dict),
            (self.checkpoint_scores, zerolike_params_dict),
            (self.checkpoint_params, copy_params_dict),
        ):
            known |= fresh(strategy.model) | known


class SynapticIntelligencePlugin(plugins.SynapticIntelligencePlugin):
    """On a CPU, Avalanche's old weights are views of the live ones, so it does nothing."""

    def before_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        super().before_training_exp(strategy, **kwargs)
        _detach_from_model(self.ewc_data[0])

    def before_training_iteration(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        super().before_training_iteration(strategy, **kwargs)
        _detach_from_model(self.syn_data["old_theta"])


def _detach_from_model(weights: dict[str, Any]) -> None:
    for weight in weights.values():
        weight.data = weight.data.clone()


def _features(model: Any, previous: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    with torch.no_grad():
        old = previous.features(x)
    return model.features(x), old
