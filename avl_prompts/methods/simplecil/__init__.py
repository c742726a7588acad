"""The options and the names of SimpleCIL."""

from dataclasses import dataclass
from typing import ClassVar

from avl_prompts.config.method import built_in
from avl_prompts.config.training import Presets, PromptOptions
from avl_prompts.methods.ranpac import AUTHORS


@dataclass(frozen=True, kw_only=True)
class SimpleCILOptions(PromptOptions):
    NEEDS_BOUNDARIES = "SimpleCIL"
    TAKES_STEPS = False
    USELESS_PLUGINS = ("projection", "contrast", "alignment")
    PRESETS: ClassVar[Presets] = AUTHORS  # Its published figure is from RanPAC's authors.

    train_epochs: int = 1


METHODS = built_in("simplecil", SimpleCILOptions, "SimpleCIL", "SimpleCILModel")
