"""`RanPAC` as an Avalanche strategy."""

from avl_prompts.methods.ranpac import RanPACOptions
from avl_prompts.methods.ranpac.model import RanPACModel
from avl_prompts.training.template import PromptTemplate


class RanPAC(PromptTemplate):
    """RanPAC: adapters trained on the first task, and a ridge classifier on random features.

    It takes the keywords of `PromptTemplate` and the fields of `RanPACOptions`, and needs task
    boundaries. It adds a `ClassStatisticsPlugin` of 10,000 random features, unless `plugins` holds
    one. Either reads only random features by default. The default optimizer is SGD with momentum
    0.9 and a weight decay of 5e-4.

    McDonnell et al., [RanPAC: Random Projections and Pre-trained Models for Continual
    Learning](https://arxiv.org/abs/2307.02251), NeurIPS 2023.
    """

    Model, Options = RanPACModel, RanPACOptions
