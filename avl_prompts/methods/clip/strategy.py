"""`CLIPPrompt` and `ZeroShotCLIP` as Avalanche strategies."""

from collections.abc import Sequence
from typing import Any

from avl_prompts.data.experiences import check_names_follow
from avl_prompts.methods.clip import CLIPOptions, ZeroShotOptions
from avl_prompts.methods.clip.model import CLIPModel
from avl_prompts.training.template import PromptTemplate


class CLIPPrompt(PromptTemplate):
    """A frozen CLIP model with one shared image prompt, and a learned text context for each class.

    It takes the keywords of `PromptTemplate` and the fields of `CLIPOptions`, and needs task
    boundaries. In place of `num_classes` it takes `class_names`, the name of each label, which
    `class_names_of` gives for a benchmark. `backbone` is an open_clip model, or a name such as
    "ViT-B-32-quickgelu/openai". The default optimizer is SGD with momentum 0.9.

    Qiao et al., [Prompt Gradient Projection for Continual
    Learning](https://openreview.net/forum?id=EH2O3h7sBI), ICLR 2024.
    """

    Model, Options = CLIPModel, CLIPOptions
    PAPER = CLIPOptions.PAPER
    """The keywords that give the authors' settings, as `preset="paper"` does."""
    options: CLIPOptions
    model: CLIPModel

    def make_optimizer(self, *values: Any, **kwargs: Any) -> None:
        super().make_optimizer(*values, **kwargs)
        first = self.options.first_task_weight_decay
        is_first = first is not None and not self.clock.train_exp_counter
        self.set_weight_decay(first if is_first else self.decay_in_use)

    def check_experiences(self, experiences: Sequence[Any]) -> None:
        for experience in experiences:
            check_names_follow(experience, self.names.given)


class ZeroShotCLIP(CLIPPrompt):
    """CLIP without any training, as a control. `train` only records which classes have arrived.

    It takes `class_names`, a phrase as `context`, and the keywords of `PromptTemplate`.

    Radford et al., [Learning Transferable Visual Models From Natural Language
    Supervision](https://arxiv.org/abs/2103.00020), ICML 2021.
    """

    Options = ZeroShotOptions
