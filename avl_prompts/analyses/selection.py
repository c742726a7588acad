"""Measure which prompts the test images select, and what selecting the wrong expert costs."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from avl_prompts.data.experiences import item_labels
from avl_prompts.passes import ImageSet
from avl_prompts.training.intake import for_evaluation
from avl_prompts.training.seen_classes import Origin, origin_of
from avl_prompts.training.template import PromptTemplate


@dataclass(frozen=True)
class TaskIdentification:
    """How well experts are selected, as fractions that are means over the tasks."""

    task_accuracy: float
    """The share of images that select the expert of their own task."""
    accuracy: float
    """The class-incremental accuracy with the expert that each image selects."""
    oracle_accuracy: float
    """The class-incremental accuracy if every image is given the expert of its own task."""


class UnknownTasks(ValueError):
    """The stream does not say which expert is right for any of its images."""


def selects_prompts(model: Any) -> bool:
    """Whether the model has `selection(x)`, which returns a mask of shape (images, prompts)."""
    return hasattr(model, "selection")


def has_expert_per_task(model: Any) -> bool:
    """Whether the model selects among one prompt per experience, and counts `experts_used`."""
    return selects_prompts(model) and hasattr(model, "experts_used")


@torch.no_grad()
def prompt_usage(strategy: PromptTemplate, stream: Iterable[Any]) -> Tensor:
    """The share of each experience's images that picks each prompt: (experiences, prompts).

    The prompts are L2P's pool, of which an image picks `top_k`, or DualPrompt's experts.
    """
    if not selects_prompts(strategy.model):
        raise ValueError(f"{type(strategy).__name__} selects no prompts: L2P and DualPrompt do")
    model: Any = strategy.model
    picks = (
        torch.cat([model.selection(x) for x, _ in _batches(strategy, experience)])
        for experience in for_evaluation(strategy, stream)
    )
    return torch.stack([chosen.cpu().double().mean(dim=0) for chosen in picks])


@torch.no_grad()
def task_identification(strategy: PromptTemplate, stream: Iterable[Any]) -> TaskIdentification:
    """Measure DualPrompt's selection of experts, on the stream's images of tasks it has learned."""
    model: Any = strategy.model
    if not has_expert_per_task(model):
        raise ValueError(f"{type(strategy).__name__} has no expert per task: DualPrompt does")
    stream = list(for_evaluation(strategy, stream))
    seen = strategy.classes.evaluation_mask(None)
    strategy.classes.check_evaluation(stream)

    def predictions(x: Tensor, experts: Tensor) -> Tensor:
        return model.head(model.head_input(x, experts)).masked_fill(~seen, -torch.inf).argmax(dim=1)

    def hits(x: Tensor, y: Tensor, right_experts: Tensor) -> Tensor:
        picked, right = model.selection(x).long().argmax(dim=1), right_experts[y]
        found = [picked == right, predictions(x, picked) == y, predictions(x, right) == y]
        return torch.stack(found, dim=1)[right >= 0]

    tasks = []
    for experience, right_experts in zip(stream, _right_experts(strategy, stream), strict=True):
        batches = _batches(strategy, experience)
        found = [hits(x, y, right_experts) for x, y in batches if right_experts[y].max() >= 0]
        if found:
            tasks.append(torch.cat(found).cpu().double().mean(dim=0).tolist())
    if not tasks:
        raise UnknownTasks("The stream holds no class that the strategy has learned")
    return TaskIdentification(*map(fmean, zip(*tasks, strict=True)))


def _right_experts(strategy: PromptTemplate, stream: list[Any]) -> Iterator[Tensor]:
    """For each experience, the expert that is right for each of its classes, or -1.

    A class tells its task only if it belongs to one. Otherwise, as on a stream of domains,
    experience i of the stream must be the test of training experience i.
    """
    classes = strategy.classes
    tested = [{label for label, _ in item_labels(e.dataset, False)} for e in stream]
    # For each class, this holds the latest expert of each experience that taught it.
    taught: dict[int, dict[Origin, int]] = defaultdict(dict)
    for expert, (labels, origin) in enumerate(zip(classes.history, classes.origins, strict=True)):
        for label, _ in labels:
            taught[label][origin] = expert
    for experience, own in zip(stream, tested, strict=True):
        number, length = origin_of(experience)
        right_experts = torch.full((classes.num_classes,), -1)
        for label in own & taught.keys():
            experts = taught[label]
            if len(experts) == 1 and sum(label in other for other in tested) == 1:
                (right_experts[label],) = experts.values()
            elif all(origin.stream_length in (None, length) for origin in experts):
                right_experts[label] = max(
                    (expert for origin, expert in experts.items() if origin.number == number),
                    default=-1,
                )
            else:
                raise UnknownTasks(
                    f"Class {label} is in several experiences, so its images' tasks are known only "
                    "from a stream with one experience for each training experience"
                )
        yield right_experts.to(strategy.device)


def _batches(strategy: PromptTemplate, experience: Any) -> Iterator[tuple[Tensor, Tensor]]:
    images = ImageSet(strategy, experience.dataset, range(len(experience.dataset)))
    return ((x, labels) for x, labels, _ in images.batches())
