"""`L2P` as an Avalanche strategy."""

from avl_prompts.methods.l2p import L2POptions
from avl_prompts.methods.l2p.model import L2PModel
from avl_prompts.training.template import PromptTemplate


class L2P(PromptTemplate):
    """Learning to Prompt: each image selects prompt tokens from a learned pool.

    It takes the keywords of `PromptTemplate` and the fields of `L2POptions`.

    Wang et al., [Learning to Prompt for Continual Learning](https://arxiv.org/abs/2112.08654), CVPR
    2022.
    """

    Model, Options = L2PModel, L2POptions
