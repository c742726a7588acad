"""`InfLoRA` as an Avalanche strategy."""

from avl_prompts.methods.inflora import InfLoRAOptions
from avl_prompts.methods.inflora.model import InfLoRAModel
from avl_prompts.training.template import PromptTemplate


class InfLoRA(PromptTemplate):
    """InfLoRA: a low-rank change for each task, in directions that earlier tasks hardly used.

    It takes the keywords of `PromptTemplate` and the fields of `InfLoRAOptions`, and needs task
    boundaries.

    Liang and Li, [InfLoRA: Interference-Free Low-Rank Adaptation for Continual
    Learning](https://arxiv.org/abs/2404.00228), CVPR 2024.
    """

    Model, Options = InfLoRAModel, InfLoRAOptions
