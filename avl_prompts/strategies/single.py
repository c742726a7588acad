"""One prefix shared by all tasks, as an Avalanche strategy."""

from collections.abc import Sequence
from typing import Any, Unpack, get_args

from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.checks import check_choice
from avl_prompts.models.single import SinglePromptModel
from avl_prompts.strategies.schedule import Schedule, TaskSchedule
from avl_prompts.strategies.template import PromptTemplate, TemplateOptions


class SinglePrompt(PromptTemplate):
    """A single key/value prefix, with one pass per image and no keys.

    The training defaults are DualPrompt's. `PromptTemplate` describes the other keywords.

    Args:
        layers: Those that get a prefix. None is all of the backbone's.
        lengths: The length in each of `layers`, or one length for all.
        temperature: In training, the logits are divided by it.
        schedule: "cosine" lowers the rate towards 0 within each task. On an online stream,
            which has no tasks, the rate is constant.
        first_task_only: Freeze the prefix after the first experience.
    """

    default_epochs = 20

    def __init__(
        self,
        *,
        num_classes: int,
        layers: Sequence[int] | None = (0, 1, 2, 3, 4),
        lengths: int | Sequence[int] = (5, 5, 20, 20, 20),
        temperature: float = 1.0,
        schedule: Schedule = "constant",
        first_task_only: bool = False,
        lr: float = 0.0028125,
        train_mb_size: int = 24,
        **options: Unpack[TemplateOptions],
    ) -> None:
        def build_model(backbone: FrozenViT) -> SinglePromptModel:
            by_layer = _by_layer(range(backbone.depth) if layers is None else layers, lengths)
            return SinglePromptModel(backbone, num_classes, by_layer, temperature, first_task_only)

        check_choice("schedule", schedule, get_args(Schedule))
        if layers is not None:
            _by_layer(layers, lengths)  # This fails before the weights load.
        if schedule == "cosine":
            options["plugins"] = [*(options.get("plugins") or ()), TaskSchedule(1.0, cosine=True)]
        super().__init__(build_model=build_model, lr=lr, train_mb_size=train_mb_size, **options)


def _by_layer(layers: Sequence[int], lengths: Any) -> dict[int, int]:
    if not isinstance(lengths, Sequence):
        lengths = [lengths] * len(layers)
    if not len(set(layers)) == len(layers) == len(lengths):
        raise ValueError(
            f"layers must be distinct and have one length each, got layers={layers} and "
            f"lengths={lengths}"
        )
    return dict(zip(layers, lengths, strict=True))
