"""Tiny random backbones, and a small stream that they can learn."""

from collections.abc import Callable
from functools import partial
from typing import Any

import open_clip
import torch
from avalanche.benchmarks import nc_benchmark
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor
from torch.utils.data import TensorDataset

COLOURS = ["red", "green", "yellow", "blue", "shocking_pink", "cyan", "white", "very dark grey"]


def tiny_vit(cls: Any = VisionTransformer, **options: Any) -> Any:
    settings = {"img_size": 16, "patch_size": 8, "embed_dim": 32, "depth": 5, "num_heads": 2}
    return _random(partial(cls, **settings | options))


def tiny_clip_config(**vision: Any) -> dict[str, Any]:
    tower = {"image_size": 16, "patch_size": 8, "width": 32, "layers": 3, "head_width": 16}
    text = {"context_length": 24, "width": 16, "heads": 2, "layers": 2}
    return {"embed_dim": 24, "vision_cfg": tower | vision, "text_cfg": text}


def tiny_clip(quick_gelu: bool = True, **vision: Any) -> Any:
    config = tiny_clip_config(**vision)
    return _random(partial(open_clip.CLIP, **config, quick_gelu=quick_gelu)).eval()


def colour_images(classes: int = 6, per_class: int = 8, seed: int = 0) -> tuple[Tensor, Tensor]:
    """Each class is one colour under noise, so crops and flips keep it."""
    colours = 255 * torch.tensor([[c & 1, c >> 1 & 1, c >> 2 & 1] for c in range(1, 9)])
    labels = torch.arange(classes).repeat_interleave(per_class)
    noise = torch.randn(len(labels), 3, 16, 16, generator=torch.Generator().manual_seed(seed))
    images = (colours[labels, :, None, None] + 30 * noise).clamp(0, 255).to(torch.uint8)
    return images, labels


def labelled(images: Tensor, labels: Tensor) -> Any:
    dataset: Any = TensorDataset(images, labels)
    dataset.targets = labels.tolist()
    return dataset


def colour_benchmark(
    tasks: int = 3, classes: int = 6, per_class: int = 8, task_labels: bool = False, **options: Any
) -> Any:
    train, test = (labelled(*colour_images(classes, per_class, seed)) for seed in (0, 1))
    return nc_benchmark(train, test, tasks, task_labels=task_labels, shuffle=False, **options)


def _random(build: Callable[[], Any]) -> Any:
    """Every weight is random: the libraries' own start leaves biases 0 and attention even."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = build()
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model
