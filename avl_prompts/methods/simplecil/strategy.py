"""`SimpleCIL` as an Avalanche strategy."""

from avl_prompts.methods.simplecil import SimpleCILOptions
from avl_prompts.methods.simplecil.model import SimpleCILModel
from avl_prompts.training.template import PromptTemplate


class SimpleCIL(PromptTemplate):
    """SimpleCIL: classifies by the nearest class mean of the frozen features, without training.

    It takes the keywords of `PromptTemplate`, and needs task boundaries.

    Zhou et al., [Revisiting Class-Incremental Learning with Pre-Trained Models: Generalizability
    and Adaptivity are All You Need](https://arxiv.org/abs/2303.07338), IJCV 2024.
    """

    Model, Options = SimpleCILModel, SimpleCILOptions
