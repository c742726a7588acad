"""`SDLoRA` as an Avalanche strategy."""

from avl_prompts import PromptTemplate
from avl_prompts.methods.sdlora import SDLoRAOptions
from avl_prompts.methods.sdlora.model import SDLoRAModel


class SDLoRA(PromptTemplate):
    """SD-LoRA: a low-rank direction for each task, whose magnitude later tasks still train.

    It takes the keywords of `PromptTemplate` and the fields of `SDLoRAOptions`, and needs task
    boundaries.

    Wu et al., [SD-LoRA: Scalable Decoupled Low-Rank Adaptation for Class Incremental
    Learning](https://arxiv.org/abs/2501.13198), ICLR 2025.
    """

    Model, Options = SDLoRAModel, SDLoRAOptions
