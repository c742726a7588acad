"""`EASE` as an Avalanche strategy."""

from avl_prompts import PromptTemplate
from avl_prompts.methods.ease import EASEOptions
from avl_prompts.methods.ease.model import EASEModel


class EASE(PromptTemplate):
    """EASE: adapters for each task, and class prototypes under all of them.

    It takes the keywords of `PromptTemplate` and the fields of `EASEOptions`, and needs task
    boundaries.

    Zhou et al., [Expandable Subspace Ensemble for Pre-Trained Model-Based Class-Incremental
    Learning](https://arxiv.org/abs/2403.12030), CVPR 2024.
    """

    Model, Options = EASEModel, EASEOptions
