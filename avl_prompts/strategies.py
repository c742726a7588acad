"""The prompt methods as Avalanche strategies. The fields of their `Options` are their keywords."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import torch

from avl_prompts.config import methods, rivals
from avl_prompts.data.names import check_names_follow
from avl_prompts.methods.clip import CLIPModel
from avl_prompts.methods.coda import CODAModel
from avl_prompts.methods.dualprompt import DualPromptModel
from avl_prompts.methods.inflora import InfLoRAModel
from avl_prompts.methods.l2p import L2PModel
from avl_prompts.methods.ranpac import RanPACModel
from avl_prompts.methods.simplecil import SimpleCILModel
from avl_prompts.methods.single import SinglePromptModel
from avl_prompts.plugins.class_statistics import ClassStatisticsPlugin
from avl_prompts.plugins.schedule import TaskSchedule
from avl_prompts.training.template import PromptTemplate


class _Scheduled(PromptTemplate):
    """For a method whose options have a `schedule`."""

    options: Any

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        if self.options.schedule != "constant":
            plugins = [*plugins, TaskSchedule(by_epoch=self.options.schedule == "epochs")]
        return super().with_own_plugins(plugins)


def _with_statistics(plugins: list[Any], *size: int) -> list[Any]:
    has_one = any(isinstance(plugin, ClassStatisticsPlugin) for plugin in plugins)
    return plugins if has_one else [*plugins, ClassStatisticsPlugin(*size)]


class L2P(PromptTemplate):
    """Learning to Prompt (Wang et al., 2022): each image picks prompt tokens from a pool."""

    Model, Options = L2PModel, methods.L2POptions


class DualPrompt(PromptTemplate):
    """DualPrompt (Wang et al., 2022): each experience trains a general prefix and its own expert.

    Its keys are solved by default. `PAPER` holds the keywords that give the paper's method.
    """

    Model, Options = DualPromptModel, methods.DualPromptOptions
    PAPER: Mapping[str, Any] = MappingProxyType({"keys": "learned"})


class SinglePrompt(_Scheduled):
    """A single key/value prefix, with one pass per image. It trains as DualPrompt does."""

    Model, Options = SinglePromptModel, methods.SinglePromptOptions
    options: methods.SinglePromptOptions


class BestPrompt(SinglePrompt):
    """One prefix in every layer, and a head that is solved from drift-corrected class statistics.

    It is the recommended recipe, keeps no images and takes one pass per image.
    """

    Options = methods.BestPromptOptions
    options: methods.BestPromptOptions

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        adds = self.options.class_statistics
        return super().with_own_plugins(_with_statistics(plugins) if adds else plugins)


class CLIPPrompt(PromptTemplate):
    """CLIP with one image prompt for all tasks, and text context that each task learns once.

    It takes `class_names`, the name of each label, which `class_names_of` gives for a benchmark.
    `backbone` is an open_clip model or a name such as "ViT-B-32-quickgelu/openai". The optimizer
    is SGD with momentum 0.9. `PAPER` holds the keywords that give the paper's settings.
    """

    Model, Options = CLIPModel, methods.CLIPOptions
    PAPER = methods.CLIPOptions.PAPER
    default_optimizer = staticmethod(partial(torch.optim.SGD, momentum=0.9))
    options: methods.CLIPOptions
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
        schedule = TaskSchedule(first_scale, cosine=options.schedule == "cosine")
        return super().with_own_plugins([*plugins, schedule])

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
    """CLIP as it was released, to compare with. `train` only notes which classes have arrived."""

    Options = methods.ZeroShotOptions


class CODAPrompt(_Scheduled):
    """CODA-Prompt (Smith et al., 2023): each prefix is a weighted sum of components."""

    Model, Options = CODAModel, rivals.CODAOptions


class SimpleCIL(PromptTemplate):
    """SimpleCIL (Zhou et al., 2023): the nearest class mean of the frozen features."""

    Model, Options = SimpleCILModel, rivals.SimpleCILOptions


class RanPAC(_Scheduled):
    """RanPAC (McDonnell et al., 2023): adapters from the first task, and a solved head.

    It adds a `ClassStatisticsPlugin` of 10,000 random features, unless `plugins` holds one. The
    optimizer is SGD with momentum 0.9 and a weight decay of 5e-4.
    """

    Model, Options = RanPACModel, rivals.RanPACOptions
    default_optimizer = staticmethod(partial(torch.optim.SGD, momentum=0.9, weight_decay=5e-4))

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        size = rivals.RanPACOptions.PRESETS["always"]["statistics.size"]
        return super().with_own_plugins(_with_statistics(plugins, size))


class InfLoRA(_Scheduled):
    """InfLoRA (Liang and Li, 2024): a low-rank change per task, clear of earlier tasks' inputs."""

    Model, Options = InfLoRAModel, rivals.InfLoRAOptions
