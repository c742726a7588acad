"""Which prompts the test images pick, and what picking the wrong expert costs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from avl_prompts.data.experiences import ordered_loader
from avl_prompts.models.dualprompt import DualPromptModel
from avl_prompts.models.l2p import L2PModel


@dataclass(frozen=True)
class TaskIdentification:
    """Fractions, each a mean over the tasks. Both accuracies are class-incremental."""

    task_accuracy: float
    """How often an image picks the expert that learned its class."""
    accuracy: float
    """With the expert that each image picks."""
    oracle_accuracy: float
    """With the expert that learned its class."""


def selects_prompts(model: Any) -> bool:
    return isinstance(model, L2PModel | DualPromptModel)


@torch.no_grad()
def prompt_usage(strategy: Any, stream: Iterable[Any]) -> Tensor:
    """The share of each experience's images that picks each prompt: (experiences, prompts).

    The prompts are L2P's pool, of which an image picks `top_k`, or DualPrompt's experts.
    """
    if not selects_prompts(strategy.model):
        raise ValueError(f"{type(strategy).__name__} selects no prompts: L2P and DualPrompt do")
    picks = (
        torch.cat([strategy.model.selection(x) for x, _ in _batches(strategy, experience)])
        for experience in stream
    )
    return torch.stack([chosen.double().mean(dim=0).cpu() for chosen in picks])


@torch.no_grad()
def task_identification(strategy: Any, stream: Iterable[Any]) -> TaskIdentification:
    """DualPrompt's choice of expert, on those images of the stream whose class it has learned."""
    model = strategy.model
    if not isinstance(model, DualPromptModel):
        raise ValueError(f"{type(strategy).__name__} has no expert per task: DualPrompt does")
    teachers, seen = strategy.classes.teachers(), strategy.classes.evaluation_mask(None)

    def predictions(x: Tensor, experts: Tensor) -> Tensor:
        return model.head(model.features(x, experts)).masked_fill(~seen, -torch.inf).argmax(dim=1)

    def hits(x: Tensor, y: Tensor) -> Tensor:
        picked, right = model.selection(x).long().argmax(dim=1), teachers[y]
        found = [picked == right, predictions(x, picked) == y, predictions(x, right) == y]
        return torch.stack(found, dim=1)[right >= 0]

    tasks = []
    for experience in stream:
        strategy.classes.check_evaluation([experience])
        found = [hits(x, y) for x, y in _batches(strategy, experience) if teachers[y].max() >= 0]
        if found:
            tasks.append(torch.cat(found).double().mean(dim=0).tolist())
    if not tasks:
        raise ValueError("The stream holds no class that the strategy has learned")
    return TaskIdentification(*map(fmean, zip(*tasks, strict=True)))


def _batches(strategy: Any, experience: Any) -> Iterator[tuple[Tensor, Tensor]]:
    """Each batch shares one query pass between all that is asked of it."""
    try:
        for x, y, *_ in ordered_loader(experience.dataset.eval(), strategy.eval_mb_size):
            x = x.to(strategy.device)
            strategy.model.backbone.hold(x)
            yield x, y.long().to(strategy.device)
    finally:
        strategy.model.backbone.hold(None)
