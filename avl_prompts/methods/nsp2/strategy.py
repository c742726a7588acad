"""`NSP2` as an Avalanche strategy."""

from avl_prompts import PromptTemplate
from avl_prompts.methods.nsp2 import NSP2Options
from avl_prompts.methods.nsp2.model import NSP2Model


class NSP2(PromptTemplate):
    """VPT-NSP²: prompt tokens in every layer, which move in the null space of earlier tasks.

    It takes the keywords of `PromptTemplate` and the fields of `NSP2Options`, and needs task
    boundaries.

    Lu et al., [Visual Prompt Tuning in Null Space for Continual
    Learning](https://arxiv.org/abs/2406.05658), NeurIPS 2024.
    """

    Model, Options = NSP2Model, NSP2Options
