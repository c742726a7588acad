"""SLCA on Split-CIFAR-100.

The whole backbone trains slowly, and the head is aligned after each task.

    python strategies/slca.py --help
"""

import torch
import tyro
from avalanche.logging import InteractiveLogger, TensorboardLogger

from avl_prompts import SLCA, load_images, make_evaluator, split_benchmark


def main(
    data: str = "cifar100",
    tasks: int = 10,
    backbone: str = "vit_base_patch16_224.augreg_in21k",
    epochs: int = 20,
    log_dir: str = "runs/slca",
) -> None:
    torch.manual_seed(0)
    images = load_images(data)
    benchmark = split_benchmark(images, tasks)
    strategy = SLCA(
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
