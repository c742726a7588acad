"""`CODAPrompt` as an Avalanche strategy."""

from avl_prompts.methods.coda import CODAOptions
from avl_prompts.methods.coda.model import CODAModel
from avl_prompts.training.template import PromptTemplate


class CODAPrompt(PromptTemplate):
    """CODA-Prompt: each image's prefix is a weighted sum of learned components.

    It takes the keywords of `PromptTemplate` and the fields of `CODAOptions`, and needs task
    boundaries.

    Smith et al., [CODA-Prompt: COntinual Decomposed Attention-based Prompting for Rehearsal-Free
    Continual Learning](https://arxiv.org/abs/2211.13218), CVPR 2023.
    """

    Model, Options = CODAModel, CODAOptions
