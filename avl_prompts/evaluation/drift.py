"""How far a model's features move while it learns other tasks."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from avl_prompts.data.experiences import image_batches
from avl_prompts.data.reader import as_evaluated
from avl_prompts.probing import evaluating


def collect_features(strategy: Any, experience: Any) -> Tensor:
    """`strategy.model.features` of the experience's images, in order, on the CPU."""
    dataset = as_evaluated(strategy, experience).dataset
    batches = image_batches(dataset, strategy.eval_mb_size, strategy.device)
    with evaluating(strategy.model):
        return torch.cat([strategy.model.features(x).cpu() for x in batches])


def feature_drift(before: Tensor, after: Tensor) -> float:
    """100 * (1 - cosine), averaged over the images."""
    return 100 * (1 - F.cosine_similarity(before.double(), after.double()).mean().item())
