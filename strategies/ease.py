"""EASE on Split-CIFAR-100.

Each task trains adapters of its own, and classes are scored by prototypes under all of them.

    python strategies/ease.py --help
"""

import torch
import tyro
from avalanche.logging import InteractiveLogger, TensorboardLogger

from avl_prompts import EASE, load_images, make_evaluator, split_benchmark


def main(
    data: str = "cifar100",
    tasks: int = 10,
    backbone: str = "vit_base_patch16_224.augreg_in21k",
    epochs: int = 20,
    log_dir: str = "runs/ease",
) -> None:
    torch.manual_seed(0)
    images = load_images(data)
    benchmark = split_benchmark(images, tasks)
    strategy = EASE(
        backbone=backbone,
        num_classes=len(images.class_names),
        train_epochs=epochs,
        evaluator=make_evaluator(loggers=[InteractiveLogger(), TensorboardLogger(log_dir)]),
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: task + 1])


if __name__ == "__main__":
    tyro.cli(main)
