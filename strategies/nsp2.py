"""VPT-NSP² on Split-CIFAR-100.

Prompt tokens in every layer move only in the null space of earlier tasks.

    python strategies/nsp2.py --help
"""

import torch
import tyro
from avalanche.logging import InteractiveLogger, TensorboardLogger

from avl_prompts import NSP2, load_images, make_evaluator, split_benchmark


def main(
    data: str = "cifar100",
    tasks: int = 10,
    backbone: str = "vit_base_patch16_224.augreg_in21k",
    epochs: int = 100,
    log_dir: str = "runs/nsp2",
) -> None:
    torch.manual_seed(0)
    images = load_images(data)
    benchmark = split_benchmark(images, tasks)
    strategy = NSP2(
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
