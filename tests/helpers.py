"""Strategies on tiny random ViTs, and small streams that they can learn."""

import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.core import SupervisedPlugin
from avalanche.training import Naive
from torch import nn
from torch.utils.data import TensorDataset

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    DualPrompt,
    GradientProjectionPlugin,
    Prompt,
    PromptContrastPlugin,
    SinglePrompt,
    gaussian_benchmark,
    make_evaluator,
)
from avl_prompts.config import registry
from avl_prompts.testing.samples import COLOURS as COLOURS
from avl_prompts.testing.samples import colour_benchmark as colour_benchmark
from avl_prompts.testing.samples import colour_images as colour_images
from avl_prompts.testing.samples import labelled as labelled
from avl_prompts.testing.samples import tiny_clip as tiny_clip
from avl_prompts.testing.samples import tiny_clip_config as tiny_clip_config
from avl_prompts.testing.samples import tiny_vit as tiny_vit

METHODS = [L2P, DualPrompt, SinglePrompt, CLIPPrompt]
PROMPT_NAMES = [name for name, method in registry.METHODS.items() if not method.is_baseline]
BASELINE_NAMES = [name for name, method in registry.METHODS.items() if method.is_baseline]
ACCURACY = "Average_Accuracy/eval_phase/test_stream"
FORGETTING = "Average_Forgetting/eval_phase/test_stream"


def make(method, **options):
    """An option that is `...` is left to the strategy."""
    defaults = {
        "num_classes": 6,
        "train_epochs": 1,
        "train_mb_size": 8,
        "evaluator": None,
        "precision": "fp32",
        "device": "cpu",
    }
    if issubclass(method, BestPrompt):  # The tests' tasks are tiny, and are to train it.
        defaults["min_first_task"] = 0
    options = {name: value for name, value in (defaults | options).items() if value is not ...}
    clip = issubclass(method, CLIPPrompt)
    if clip:
        names = [*COLOURS, *map(str, range(100))][: options.pop("num_classes")]
        # Random towers have more to learn than pretrained ones.
        rates = {"optimizer": torch.optim.Adam} | (
            {"image_lr_scale": 1} if method is CLIPPrompt else {}
        )
        options = {"class_names": names} | rates | options
    if "backbone" not in options:
        options["backbone"] = tiny_clip() if clip else tiny_vit()
    return method(**options)


def both_plugins(**options):
    return [GradientProjectionPlugin(**options), PromptContrastPlugin(**options)]


def all_plugins(**options):
    return [*both_plugins(**options), ClassStatisticsPlugin(32)]


def from_datasets(label_dtype=torch.long, per_class=8, dataset=TensorDataset, **options):
    """The tasks of `colour_benchmark`, without `targets`, task labels or lists of classes."""

    def stream(seed):
        x, y = colour_images(per_class=per_class, seed=seed)
        parts = zip(x.chunk(3), y.to(label_dtype).chunk(3), strict=True)
        return [AvalancheDataset([dataset(*part)], **options) for part in parts]

    return benchmark_from_datasets(train=stream(0), test=stream(1))


def images_of(experience):
    return torch.stack([experience.dataset[i][0] for i in range(len(experience.dataset))])


def weights_of(model):
    return {name: parameter.detach().clone() for name, parameter in model.named_parameters()}


def same_weights(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def gaussian_colours(per_class=20, **options):
    train, test = labelled(*colour_images(6, per_class)), labelled(*colour_images(6, seed=1))
    return gaussian_benchmark(train, test, **options)


class OwnModule(nn.Module):
    """A user's model, which knows nothing of this library but `Prompt`."""

    def __init__(self):
        super().__init__()
        self.prompt = nn.Parameter(torch.randn(8, 768) / 20)
        self.head = nn.Linear(8, 6)

    def forward(self, x):
        return self.head((x.flatten(1) / 255 @ self.prompt.T).tanh())

    def prompt_parameters(self):
        yield Prompt("pixels", self.prompt)

    def prompt_activations(self, x):
        yield "pixels", x.flatten(1) / 255


def naive(model, plugins=(), lr=0.1, evaluator=None, **options):
    return Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=lr),
        plugins=list(plugins),
        evaluator=evaluator or make_evaluator(loggers=[]),
        **{"train_mb_size": 8, "eval_mb_size": 64} | options,
    )


class Hooks(SupervisedPlugin):
    """`Hooks(after_update=f)` calls `f(strategy)` at that callback."""

    def __init__(self, **hooks):
        super().__init__()
        for name, hook in hooks.items():
            assert hasattr(SupervisedPlugin, name)
            setattr(self, name, lambda strategy, hook=hook, **kwargs: hook(strategy))
