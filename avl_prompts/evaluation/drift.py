"""How far a model's features move while it learns other tasks."""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from avl_prompts.passes import ImageSet
from avl_prompts.view import StrategyView


def collect_features(strategy: StrategyView, experience: Any) -> Tensor:
    """The model's current features for a test experience's images, in order and on the CPU."""
    model: Any = strategy.model
    return ImageSet.of_test(strategy, experience).collect(lambda x: [model.features(x).cpu()])[1]


def feature_drift(before: Tensor, after: Tensor) -> float | None:
    """The drift between the same images' features at two times: the mean of 100 * (1 - cosine).

    It is None if the features have changed their width.
    """
    if before.shape[1:] != after.shape[1:]:
        return None
    cosine = F.cosine_similarity(before.double(), after.double()).mean().item()
    return 100 * (1 - min(cosine, 1))  # Rounding would give a frozen model a drift of -0.00.
