"""`DualPrompt` as an Avalanche strategy."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from avl_prompts.methods.dualprompt import DualPromptOptions
from avl_prompts.methods.dualprompt.model import DualPromptModel
from avl_prompts.training.template import PromptTemplate


class DualPrompt(PromptTemplate):
    """DualPrompt: a general prefix that all tasks share, and an expert prefix for each task.

    It takes the keywords of `PromptTemplate` and the fields of `DualPromptOptions`, and needs task
    boundaries. By default the keys that select an expert are solved, where the paper learns them.

    Wang et al., [DualPrompt: Complementary Prompting for Rehearsal-free Continual
    Learning](https://arxiv.org/abs/2204.04799), ECCV 2022.
    """

    Model, Options = DualPromptModel, DualPromptOptions
    PAPER: Mapping[str, Any] = MappingProxyType({"keys": "learned"})
    """The keywords that give the paper's method, which learns its keys."""
