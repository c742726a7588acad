"""Avalanche's iCaRL plugin for any benchmark. The original needs an `nc_benchmark`."""

from itertools import chain
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from avalanche.benchmarks.utils import concat_datasets
from avalanche.training.supervised import icarl
from torch.utils.data import default_collate

from avl_prompts.adapters.base import FinishesTask, view
from avl_prompts.data.experiences import with_label_attributes

if TYPE_CHECKING:
    from avl_prompts.training.calls import CheckedCalls


class _ICaRLPlugin(FinishesTask, icarl._ICaRLPlugin):
    def after_train_dataset_adaptation(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        """Its exemplars' task labels are of a type that Avalanche cannot join to a list."""
        if self.x_memory:
            alone = view(strategy, adapted_dataset=concat_datasets([]))
            super().after_train_dataset_adaptation(alone, **kwargs)
            exemplars = with_label_attributes(alone.adapted_dataset)
            strategy.adapted_dataset = strategy.adapted_dataset.concat(exemplars)
            strategy.adapted_dataset.collate_fn = _collate

    def before_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        super().before_training_exp(_with_class_lists(strategy), **kwargs)

    def after_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        # A mean for every output, so that labels need not arrive in order.
        self.class_means = dict(strategy.model.eval_classifier.class_means_dict)
        super().after_training_exp(_with_class_lists(strategy), **kwargs)


def _collate(items: list[Any]) -> Any:
    """The exemplars' labels are numbers, and the experience's may be tensors."""
    return default_collate([(x, int(label), int(task)) for x, label, *_, task in items])


def _with_class_lists(strategy: "CheckedCalls") -> Any:
    tasks = [sorted({label for label, _ in labels}) for labels in strategy.classes.history]
    lists = SimpleNamespace(
        n_classes_per_exp=[len(task) for task in tasks], classes_order=list(chain(*tasks))
    )
    experience = SimpleNamespace(dataset=strategy.experience.dataset, benchmark=lists)
    return view(strategy, experience=experience)
