"""L2P with Prompt Gradient Projection on Split-CIFAR-100.

Unlike Qiao et al. (2024), it protects patch tokens and prompts separately, not their sum, and
projects Adam's step as well as the gradient.

    python strategies/l2p_pgp.py --help
"""

import torch
import tyro
from avalanche.logging import InteractiveLogger, TensorboardLogger

from avl_prompts import L2P, GradientProjectionPlugin, load_images, make_evaluator, split_benchmark


def main(
    data: str = "cifar100",
    tasks: int = 10,
    backbone: str = "vit_base_patch16_224.augreg_in21k",
    epochs: int = 5,
    log_dir: str = "runs/l2p_pgp",
) -> None:
    torch.manual_seed(0)
    images = load_images(data)
    benchmark = split_benchmark(images, tasks)
    strategy = L2P(
        backbone=backbone,
        num_classes=len(images.class_names),
        train_epochs=epochs,
        test_crop=0.875,
        plugins=[GradientProjectionPlugin(threshold=0.5, pool_key_threshold=0.97)],
        evaluator=make_evaluator(loggers=[InteractiveLogger(), TensorboardLogger(log_dir)]),
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: task + 1])


if __name__ == "__main__":
    tyro.cli(main)
