"""`SLCA` as an Avalanche strategy."""

from avl_prompts import PromptTemplate
from avl_prompts.methods.slca import SLCAOptions
from avl_prompts.methods.slca.model import SLCAModel


class SLCA(PromptTemplate):
    """SLCA: slow fine-tuning of the whole backbone, and a head that is aligned after each task.

    It takes the keywords of `PromptTemplate` and the fields of `SLCAOptions`, and needs task
    boundaries.

    Zhang et al., [SLCA: Slow Learner with Classifier Alignment for Continual Learning on a
    Pre-trained Model](https://arxiv.org/abs/2303.05118), ICCV 2023.
    """

    Model, Options = SLCAModel, SLCAOptions
