"""Avalanche's `LearningToPrompt`, which needs timm 0.6.13 ahead of ours on the path."""

import timm
import torch
from avalanche.training.supervised.l2p import LearningToPrompt
from harness import Setup, quiet_default_evaluator, throughput
from tasks import five_epochs


def measure(setup: Setup, autocast: bool) -> dict[str, float]:
    return throughput(build(setup, autocast), setup, resize=True)


def task(setup: Setup, autocast: bool) -> dict[str, float]:
    return five_epochs(build(setup, autocast), setup, resize=True)


def build(setup: Setup, autocast: bool) -> LearningToPrompt:
    class Peer(LearningToPrompt):
        def forward(self) -> torch.Tensor:
            with torch.autocast(setup.device, torch.bfloat16, enabled=autocast):
                return super().forward().float()

    if timm.__version__ != "0.6.13":
        raise RuntimeError(f"The peer needs timm 0.6.13, and found {timm.__version__}")
    return Peer(
        model_name=setup.architecture,
        pretrained=False,
        num_classes=100,
        pool_size=10,
        lr=0.001875,
        train_mb_size=setup.batch_size,
        eval_mb_size=setup.eval_batch_size,
        device=setup.device,
        evaluator=quiet_default_evaluator(),
    )
