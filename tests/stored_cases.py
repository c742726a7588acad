"""The programs and commands that wrote the files in `stored/`, and their backbones."""

import json
from pathlib import Path

import numpy as np
import open_clip
import torch
from helpers import COLOURS, both_plugins, colour_benchmark, gaussian_colours, make
from PIL import Image
from safetensors.torch import load_file
from timm.models.vision_transformer import VisionTransformer

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    CODAPrompt,
    DualPrompt,
    GradientProjectionPlugin,
    InfLoRA,
    PromptContrastPlugin,
    RanPAC,
    SimpleCIL,
    SinglePrompt,
)

STORED = Path(__file__).parent / "stored"
VIT = {"img_size": 16, "patch_size": 8, "embed_dim": 8, "depth": 2, "num_heads": 2, "mlp_ratio": 1}
CLIP = {
    "embed_dim": 8,
    "vision_cfg": {"image_size": 16, "patch_size": 8, "width": 8, "layers": 2, "head_width": 4},
    "text_cfg": {"context_length": 24, "width": 8, "heads": 2, "layers": 1},
    "quick_gelu": True,
}


def stored_vit():
    stored = load_file(STORED / "format-1/reference.safetensors")
    vit = VisionTransformer(num_classes=0, **VIT)
    vit.load_state_dict({k[4:]: v for k, v in stored.items() if k.startswith("vit.")})
    return vit


def stored_clip():
    """Its vocabulary is too large to store. NumPy never changes its legacy generator."""
    clip, rng = open_clip.CLIP(**CLIP), np.random.RandomState(0)
    for _, parameter in sorted(clip.named_parameters()):
        parameter.data = torch.tensor(rng.uniform(-0.7, 0.7, parameter.shape)).float()
    return clip.eval()


def write_backbones(folder):
    """Under the names `local-dir:vit` and `local-dir:clip`, from `folder`."""
    for name in ("vit", "clip"):
        (folder / name).mkdir()
    torch.save(stored_vit().state_dict(), folder / "vit/pytorch_model.bin")
    statistics = {"input_size": [3, 16, 16], "mean": [0.5] * 3, "std": [0.5] * 3}
    config = {
        "architecture": "vit_tiny_patch16_224",
        "num_classes": 0,
        "model_args": VIT,
        "pretrained_cfg": statistics | {"first_conv": "patch_embed.proj", "classifier": "head"},
    }
    (folder / "vit/config.json").write_text(json.dumps(config))
    torch.save(stored_clip().state_dict(), folder / "clip/open_clip_pytorch_model.bin")
    (folder / "clip/open_clip_config.json").write_text(json.dumps({"model_cfg": CLIP}))


def _on_vit(method, *plugins, **options):
    return make(method, backbone=stored_vit(), plugins=list(plugins), min_first_task=..., **options)


def _on_clip(*plugins, **options):
    shared = {"train_epochs": 1, "train_mb_size": 8, "evaluator": None, "precision": "fp32"}
    shared |= {"class_names": COLOURS[:6], "backbone": stored_clip(), "device": "cpu"}
    return CLIPPrompt(plugins=list(plugins), **shared, **options)


# Each was saved after the first two of `parts`.
PROGRAMS = {
    "l2p": lambda: _on_vit(L2P, GradientProjectionPlugin(), diversify=True),
    "dualprompt-pgp": lambda: _on_vit(
        DualPrompt, GradientProjectionPlugin(), general_layers=[0], expert_layers=[1], num_experts=2
    ),
    "contrastive": lambda: _on_vit(SinglePrompt, PromptContrastPlugin(), layers=[0, 1], lengths=3),
    "best": lambda: _on_vit(BestPrompt, ClassStatisticsPlugin(16)),
    "clip-paper": lambda: _on_clip(GradientProjectionPlugin(0.9), **CLIPPrompt.PAPER),
    "clip-statistics": lambda: _on_clip(ClassStatisticsPlugin(16), context_per="task"),
    "task-free": lambda: _on_vit(
        SinglePrompt, *both_plugins(consolidate_every=4), layers=[0, 1], lengths=3, train_mb_size=4
    ),
}

# The same in format 2. "taught" was saved after the first part, and then taught `lesson/`.
FORMAT_2_PROGRAMS = {
    "coda": lambda: _on_vit(CODAPrompt, layers=[0, 1], pool_size=6, num_tasks=3, lr=0.01),
    "simplecil": lambda: _on_vit(SimpleCIL),
    "ranpac": lambda: _on_vit(RanPAC, ClassStatisticsPlugin(16), adapter_width=4, train_epochs=2),
    "inflora": lambda: _on_vit(InfLoRA, rank=2, num_tasks=3, lr=0.01),
    "best-low-rank": lambda: _on_vit(BestPrompt, ClassStatisticsPlugin(16), rank=2),
    "taught": lambda: _on_vit(BestPrompt, ClassStatisticsPlugin(16)),
    "clip-paper": lambda: _on_clip(**CLIPPrompt.PAPER),
}


def parts(program):
    if program == "task-free":
        stream = gaussian_colours(epochs=0.5, batch_size=4).train_stream
        return [stream[i : i + 1] for i in range(3)]
    return list(colour_benchmark().train_stream)


# Each was stopped after its third save, and was also run to its end.
RUNS = {
    "dualprompt-pgp": "dualprompt-pgp --prompts.general-layers 0 --prompts.expert-layers 1",
    "best": "best --statistics.size 16",
    "clip-paper": "clip-pgp --clip.preset paper",
    "task-free": "best --statistics.size 16 --scenario task-free --epochs 2 --save-every 5 "
    "--projection.threshold 0.6 --contrast.weight 1",
}

# The same in format 2. data/train has no test images, so the seed split it.
FORMAT_2_RUNS = {
    "low-rank": "best --statistics.size 16 --prompts.rank 2",
    "ranpac-paper": "ranpac --statistics.size 16 --prompts.adapter-width 4 --preset paper",
    "coda-paper": "coda --prompts.layers 0 1 --prompts.pool-size 6 --preset paper --epochs 3",
    "clip-preset": "clip --preset paper --epochs 2",
    "split-by-seed": "single --prompts.layers 0 1 --prompts.lengths 2 --data data/train --seed 1",
}
# It was stopped in the second task of its third run, and was also run to its end.
SWEEP = [
    *("compare", "best --statistics.size 16", "--grid.lr", "0.01", "0.1", "--seeds", "0", "1"),
    *("--data", "data", "--tasks", "3", "--epochs", "1", "--batch-size", "4", "--device", "cpu"),
    *("--precision", "fp32", "--backbone", "local-dir:vit"),
]


def command(run, out):
    method, *options = (RUNS | FORMAT_2_RUNS)[run].split()
    backbone = "local-dir:clip" if method.startswith("clip") else "local-dir:vit"
    shared = "--data data --tasks 3 --epochs 1 --batch-size 4 --device cpu --precision fp32"
    return ["run", method, *shared.split(), "--backbone", backbone, "--out", out, *options]


def write_images(folder):
    """Six classes of eight training and four test images."""
    rng = np.random.RandomState(0)
    for label, colour in enumerate(rng.randint(0, 200, (6, 3))):
        for index in range(12):
            path = folder / "data" / ("train" if index < 8 else "test") / f"class{label}"
            path.mkdir(parents=True, exist_ok=True)
            pixels = colour + rng.randint(0, 56, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(path / f"{index}.png")
