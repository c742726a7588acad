"""The prompt methods as Avalanche strategies. The fields of their `Options` are their keywords."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch

from avl_prompts.data.experiences import check_names_follow
from avl_prompts.methods import clip, coda, dualprompt, inflora, l2p, ranpac, simplecil, single
from avl_prompts.methods.clip.model import CLIPModel
from avl_prompts.methods.coda.model import CODAModel
from avl_prompts.methods.dualprompt.model import DualPromptModel
from avl_prompts.methods.inflora.model import InfLoRAModel
from avl_prompts.methods.l2p.model import L2PModel
from avl_prompts.methods.ranpac.model import RanPACModel
from avl_prompts.methods.simplecil.model import SimpleCILModel
from avl_prompts.methods.single.model import SinglePromptModel
from avl_prompts.plugins.class_statistics import ClassStatisticsPlugin
from avl_prompts.plugins.schedule import TaskSchedule
from avl_prompts.training.template import PromptTemplate


class _Scheduled(PromptTemplate):
    """For a method whose options have a `schedule`."""

    options: Any

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        if self.options.schedule != "constant":
            plugins = [*plugins, TaskSchedule()]
        return super().with_own_plugins(plugins)


def _with_statistics(plugins: list[Any], *size: int) -> list[Any]:
    has_one = any(isinstance(plugin, ClassStatisticsPlugin) for plugin in plugins)
    return plugins if has_one else [*plugins, ClassStatisticsPlugin(*size)]


class L2P(PromptTemplate):
    """Learning to Prompt: each image selects prompt tokens from a learned pool.

    It takes the keywords of `PromptTemplate` and the fields of `L2POptions`.

    Wang et al., [Learning to Prompt for Continual Learning](https://arxiv.org/abs/2112.08654), CVPR
    2022.
    """

    Model, Options = L2PModel, l2p.L2POptions


class DualPrompt(PromptTemplate):
    """DualPrompt: a general prefix that all tasks share, and an expert prefix for each task.

    It takes the keywords of `PromptTemplate` and the fields of `DualPromptOptions`, and needs task
    boundaries. By default the keys that select an expert are solved, where the paper learns them.

    Wang et al., [DualPrompt: Complementary Prompting for Rehearsal-free Continual
    Learning](https://arxiv.org/abs/2204.04799), ECCV 2022.
    """

    Model, Options = DualPromptModel, dualprompt.DualPromptOptions
    PAPER: Mapping[str, Any] = MappingProxyType({"keys": "learned"})
    """The keywords that give the paper's method, which learns its keys."""


class SinglePrompt(_Scheduled):
    """One key/value prefix that all tasks share, with one forward pass per image.

    It takes the keywords of `PromptTemplate` and the fields of `SinglePromptOptions`. With a
    `PromptContrastPlugin`, it is the method of the anonymous paper "Knowledge Accumulating
    Contrastive Prompt for Continual Learning".
    """

    Model, Options = SinglePromptModel, single.SinglePromptOptions
    options: single.SinglePromptOptions


class BestPrompt(SinglePrompt):
    """The recommended method: one shared prefix, and a head that is solved from class statistics.

    It is `SinglePrompt` with a prefix in every layer, a `ClassStatisticsPlugin` and a limit on each
    task's feature drift. On a backbone as wide as ViT-B, it also trains low-rank changes. It stores
    no images. It takes the keywords of `PromptTemplate` and the fields of `BestPromptOptions`.
    """

    Options = single.BestPromptOptions
    options: single.BestPromptOptions

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        adds = self.options.class_statistics
        return super().with_own_plugins(_with_statistics(plugins) if adds else plugins)


class CLIPPrompt(PromptTemplate):
    """A frozen CLIP model with one shared image prompt, and a learned text context for each class.

    It takes the keywords of `PromptTemplate` and the fields of `CLIPOptions`, and needs task
    boundaries. In place of `num_classes` it takes `class_names`, the name of each label, which
    `class_names_of` gives for a benchmark. `backbone` is an open_clip model, or a name such as
    "ViT-B-32-quickgelu/openai". The default optimizer is SGD with momentum 0.9.

    Qiao et al., [Prompt Gradient Projection for Continual
    Learning](https://openreview.net/forum?id=EH2O3h7sBI), ICLR 2024.
    """

    Model, Options = CLIPModel, clip.CLIPOptions
    PAPER = clip.CLIPOptions.PAPER
    """The keywords that give the authors' settings, as `preset="paper"` does."""
    default_optimizer = staticmethod(partial(torch.optim.SGD, momentum=0.9))
    options: clip.CLIPOptions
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

    Options = clip.ZeroShotOptions


class CODAPrompt(_Scheduled):
    """CODA-Prompt: each image's prefix is a weighted sum of learned components.

    It takes the keywords of `PromptTemplate` and the fields of `CODAOptions`, and needs task
    boundaries.

    Smith et al., [CODA-Prompt: COntinual Decomposed Attention-based Prompting for Rehearsal-Free
    Continual Learning](https://arxiv.org/abs/2211.13218), CVPR 2023.
    """

    Model, Options = CODAModel, coda.CODAOptions


class SimpleCIL(PromptTemplate):
    """SimpleCIL: classifies by the nearest class mean of the frozen features, without training.

    It takes the keywords of `PromptTemplate`, and needs task boundaries.

    Zhou et al., [Revisiting Class-Incremental Learning with Pre-Trained Models: Generalizability
    and Adaptivity are All You Need](https://arxiv.org/abs/2303.07338), IJCV 2024.
    """

    Model, Options = SimpleCILModel, simplecil.SimpleCILOptions


class RanPAC(_Scheduled):
    """RanPAC: adapters trained on the first task, and a ridge classifier on random features.

    It takes the keywords of `PromptTemplate` and the fields of `RanPACOptions`, and needs task
    boundaries. It adds a `ClassStatisticsPlugin` of 10,000 random features, unless `plugins` holds
    one. The default optimizer is SGD with momentum 0.9 and a weight decay of 5e-4.

    McDonnell et al., [RanPAC: Random Projections and Pre-trained Models for Continual
    Learning](https://arxiv.org/abs/2307.02251), NeurIPS 2023.
    """

    Model, Options = RanPACModel, ranpac.RanPACOptions
    default_optimizer = staticmethod(partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4))

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        size = ranpac.RanPACOptions.PRESETS["always"]["statistics.size"]
        return super().with_own_plugins(_with_statistics(plugins, size))


class InfLoRA(_Scheduled):
    """InfLoRA: a low-rank change for each task, in directions that earlier tasks hardly used.

    It takes the keywords of `PromptTemplate` and the fields of `InfLoRAOptions`, and needs task
    boundaries.

    Liang and Li, [InfLoRA: Interference-Free Low-Rank Adaptation for Continual
    Learning](https://arxiv.org/abs/2404.00228), CVPR 2024.
    """

    Model, Options = InfLoRAModel, inflora.InfLoRAOptions
