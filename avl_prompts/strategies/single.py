"""One prefix shared by all tasks, as an Avalanche strategy."""

from collections.abc import Sequence
from functools import partial
from typing import Unpack

from avl_prompts.models.single import SinglePromptModel
from avl_prompts.strategies.template import PromptTemplate, TemplateOptions


class SinglePrompt(PromptTemplate):
    """A single key/value prefix, with one pass per image and no keys.

    `layers[i]` gets a prefix of `lengths[i]`, or of `lengths` if that is one number. The training
    defaults are DualPrompt's. `PromptTemplate` describes the other keywords.
    """

    default_epochs = 20

    def __init__(
        self,
        *,
        num_classes: int,
        layers: Sequence[int] = (0, 1, 2, 3, 4),
        lengths: int | Sequence[int] = (5, 5, 20, 20, 20),
        lr: float = 0.0028125,
        train_mb_size: int = 24,
        **options: Unpack[TemplateOptions],
    ) -> None:
        if not isinstance(lengths, Sequence):
            lengths = [lengths] * len(layers)
        if not len(set(layers)) == len(layers) == len(lengths):
            raise ValueError(
                f"layers must be distinct and have one length each, got layers={layers} and "
                f"lengths={lengths}"
            )
        super().__init__(
            build_model=partial(
                SinglePromptModel,
                num_classes=num_classes,
                lengths=dict(zip(layers, lengths, strict=True)),
            ),
            lr=lr,
            train_mb_size=train_mb_size,
            **options,
        )
