"""A head that predicts from class statistics, around the one that trains the prompts."""

from torch import Tensor, nn

from avl_prompts.heads.statistics import ClassStatistics


class SolvedHead(nn.Module):
    """`head(features)` predicts, and `head.training_logits(features)` trains.

    Until the first `update` there is nothing to solve, and the trained head predicts.
    """

    def __init__(self, trained: nn.Module, statistics: ClassStatistics) -> None:
        super().__init__()
        if isinstance(trained, nn.Sequential):
            raise ValueError(
                "Class statistics replace one layer. Pass the name of the model's last layer as "
                "head=."
            )
        self.trained = trained
        self.statistics = statistics
        self.out_features = len(statistics.counts)

    def forward(self, features: Tensor) -> Tensor:
        if self.statistics.is_empty:
            return self.trained.forward(features)  # Hooks on both heads must see one call.
        return self.statistics(features)

    def training_logits(self, features: Tensor) -> Tensor:
        return training_logits(self.trained, features)

    def update(self, features: Tensor, labels: Tensor) -> None:
        self.statistics.add(features, labels)


def solution_of(head: nn.Module) -> dict[str, Tensor | float | None]:
    """A checkpoint's entries for what has been solved, if anything has."""
    if not isinstance(head, SolvedHead) or head.statistics.weight is None:
        return {"solved": None, "leverage": None}
    return {"solved": head.statistics.weight, "leverage": head.statistics.leverage}


def training_logits(head: nn.Module, features: Tensor) -> Tensor:
    """A plain layer trains as it predicts."""
    return getattr(head, "training_logits", head)(features)
