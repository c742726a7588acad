"""`CLIPPrompt` and `ZeroShotCLIP` as Avalanche strategies."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from avl_prompts.data.experiences import check_names_follow
from avl_prompts.methods.clip import CLIPOptions, ZeroShotOptions
from avl_prompts.methods.clip.model import CLIPModel
from avl_prompts.plugins.schedule import TaskSchedule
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
    default_optimizer = staticmethod(partial(torch.optim.SGD, momentum=0.9))
    options: CLIPOptions
    model: CLIPModel

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        if (prompt := self.model.image_prompt) is not None:
            group, rate = self.optimizer.param_groups[0], self.lr * self.options.image_lr_scale
            group["params"] = [p for p in group["params"] if p is not prompt]
            self.optimizer.add_param_group({"params": [prompt], "lr": rate})
        self._own_groups = len(self.optimizer.param_groups)

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        options = self.options
        first_scale = (options.first_task_lr or options.lr) / options.lr
        return super().with_own_plugins([*plugins, TaskSchedule(first_scale)])

    def check_model_and_optimizer(self, *values: Any, **kwargs: Any) -> None:
        super().check_model_and_optimizer(*values, **kwargs)
        decay, first = self.options.weight_decay, self.options.first_task_weight_decay
        if first is not None and not self.clock.train_exp_counter:
            decay = first
        elif first is not None and decay is None:
            decay = self.optimizer.defaults.get("weight_decay", 0)
        for group in self.optimizer.param_groups[: self._own_groups] if decay is not None else ():
            group["weight_decay"] = decay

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
