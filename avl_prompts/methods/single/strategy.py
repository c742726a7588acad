"""`SinglePrompt` and `BestPrompt` as Avalanche strategies."""

from avl_prompts.methods.single import BestPromptOptions, SinglePromptOptions
from avl_prompts.methods.single.model import SinglePromptModel
from avl_prompts.training.template import PromptTemplate


class SinglePrompt(PromptTemplate):
    """One key/value prefix that all tasks share, with one forward pass per image.

    It takes the keywords of `PromptTemplate` and the fields of `SinglePromptOptions`. With a
    `PromptContrastPlugin`, it is the method of the anonymous paper "Knowledge Accumulating
    Contrastive Prompt for Continual Learning".
    """

    Model, Options = SinglePromptModel, SinglePromptOptions
    options: SinglePromptOptions


class BestPrompt(SinglePrompt):
    """The recommended method: one shared prefix, and a head that is solved from class statistics.

    It is `SinglePrompt` with a prefix in every layer, a `ClassStatisticsPlugin` and a limit on each
    task's feature drift. On a backbone as wide as ViT-B, it also trains low-rank changes. It stores
    no images. It takes the keywords of `PromptTemplate` and the fields of `BestPromptOptions`.
    """

    Options = BestPromptOptions
    options: BestPromptOptions
