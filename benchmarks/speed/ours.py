"""This library's methods on random weights, and the ceiling that their arithmetic sets."""

from typing import Any

import open_clip
import timm
import torch
from harness import Setup, now, throughput
from tasks import around_the_steps, five_epochs
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    DualPrompt,
    PromptContrastPlugin,
    SinglePrompt,
)

STRATEGIES: dict[str, Any] = {
    "l2p": L2P,
    "dualprompt": DualPrompt,
    "single": SinglePrompt,
    "contrastive": SinglePrompt,
    "best": BestPrompt,
    "clip": CLIPPrompt,
}


def build(setup: Setup, method: str, classes: int = 100, **options: Any) -> Any:
    if method.startswith("clip"):
        options["backbone"] = open_clip.create_model("ViT-B-16")
        options["class_names"] = [f"class {label}" for label in range(10)]
    else:
        options["backbone"] = timm.create_model(setup.architecture, img_size=setup.image_size)
        options["num_classes"] = classes
    if method == "best":  # The first task is only skimmed, which would leave it unprompted.
        options["min_first_task"] = 0
    if method == "contrastive":
        options["plugins"] = [PromptContrastPlugin()]
    return STRATEGIES[method.removesuffix("-pgp")](
        train_mb_size=setup.batch_size,
        eval_mb_size=setup.eval_batch_size,
        train_epochs=1,
        device=setup.device,
        evaluator=None,
        **options,
    )


def measure(setup: Setup, method: str, precision: str, compile: bool) -> dict[str, float]:
    """Without query reuse, as in an image's first evaluation. The contrast has both terms."""
    alike = DualPrompt.PAPER if method == "dualprompt" else {}  # The plain one learns keys too.
    if method == "best":  # The plain one has only a prefix, and no head to solve.
        alike = {"rank": 0, "plugins": [ClassStatisticsPlugin(32)]}
    strategy = build(setup, method, precision=precision, compile=compile, query_cache_mb=0, **alike)
    figures = throughput(strategy, setup, False, earlier_tasks=2 * (method == "contrastive"))
    rate = _matmul_rate(setup, strategy.model.backbone)
    return figures | {"ceiling": rate / _step_flops(strategy), "gflops": rate / 1e9}


def task(setup: Setup, method: str, options: dict[str, Any]) -> dict[str, float]:
    return five_epochs(build(setup, method, **options), setup, resize=False)


def recipe(setup: Setup, images: int) -> dict[str, float]:
    return around_the_steps(build(setup, "best"), setup, images)


def _step_flops(strategy: Any) -> float:
    """Per image, as torch counts them over a step on two. CLIP's texts are left out."""
    strategy.plugins[:] = [p for p in strategy.plugins if isinstance(p, PromptContrastPlugin)]
    strategy.mbatch = [torch.rand(2, 3, 32, 32, device=strategy.device), None]
    model = strategy.model.train()
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        features, _ = model.training_features(strategy.mb_x)
        features.sum().backward()
        for _ in strategy.plugins:
            with torch.no_grad():
                model.features(strategy.mb_x)
    return counter.get_total_flops() / 2


def _matmul_rate(setup: Setup, backbone: Any) -> float:
    """The best of five rounds of the MLP's product, in the weights' format."""
    rows = setup.batch_size * backbone.vit.patch_embed.num_patches
    weight = backbone.vit.blocks[0].mlp.fc1.weight
    x = torch.randn(rows, backbone.width).to(weight)
    out, repeats, rounds = x @ weight.T, 100 if setup.device == "cuda" else 2, []
    for _ in range(5):
        start = now(setup.device)
        for _ in range(repeats):
            torch.mm(x, weight.T, out=out)
        rounds.append((now(setup.device) - start) / repeats)
    return 2 * rows * weight.numel() / min(rounds)
