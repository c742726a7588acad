"""Avalanche's BiC plugin, repaired so that it runs, and distils as in Wu et al. (2019)."""

from collections import Counter
from types import FunctionType, SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from avalanche.benchmarks.utils import AvalancheDataset, concat_datasets
from avalanche.training import plugins
from torch import Tensor, nn
from torch.optim.lr_scheduler import MultiStepLR
from torch.utils.data import TensorDataset

from avl_prompts.adapters.base import FinishesTask, view
from avl_prompts.data.experiences import ordered_loader, with_dataset
from avl_prompts.models.probing import evaluating

if TYPE_CHECKING:
    from avl_prompts.training.calls import CheckedCalls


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
    _fewest = 0

    def before_train_dataset_adaptation(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        self._fewest = min(Counter(map(int, strategy.experience.dataset.targets)).values())
        # It assigns to the experience's dataset, which some refuse and others would keep.
        rest = SimpleNamespace(dataset=strategy.experience.dataset)
        super().before_train_dataset_adaptation(view(strategy, experience=rest), **kwargs)
        strategy.experience = with_dataset(strategy.experience, rest.dataset)

    def after_eval_forward(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        """The strategy has applied `bias_forward`, before it masked the logits."""

    def _classes_groups(self, strategy: "CheckedCalls") -> Any:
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

    def bias_correction_step(self, strategy: "CheckedCalls", **loader_options: Any) -> None:
        """The model is fixed for these 200 epochs, so they read logits that are computed once."""
        held_out = concat_datasets([group.buffer for group in self.val_buffer.values()])
        with evaluating(strategy.model):
            batches = [
                (strategy.model(x.to(strategy.device)).cpu(), labels)
                for x, labels, *_ in ordered_loader(held_out.eval(), strategy.eval_mb_size)
            ]
        logits = AvalancheDataset([TensorDataset(*map(torch.cat, zip(*batches, strict=True)))])
        plugin = SimpleNamespace(**vars(self) | {"val_buffer": {0: SimpleNamespace(buffer=logits)}})
        _fit_bias(plugin, view(strategy, model=nn.Identity()))
        self.bias_layer = plugin.bias_layer
