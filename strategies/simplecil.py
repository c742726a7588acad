"""SimpleCIL on Split-CIFAR-100.

Nothing is trained: each class is the mean of its frozen features.

    python strategies/simplecil.py --help
"""

import tyro
from avalanche.logging import InteractiveLogger, TensorboardLogger

from avl_prompts import SimpleCIL, load_images, make_evaluator, split_benchmark


def main(
    data: str = "cifar100",
    tasks: int = 10,
    backbone: str = "vit_base_patch16_224.augreg_in21k",
    log_dir: str = "runs/simplecil",
) -> None:
    images = load_images(data)
    benchmark = split_benchmark(images, tasks)
    strategy = SimpleCIL(
        backbone=backbone,
        num_classes=len(images.class_names),
        evaluator=make_evaluator(loggers=[InteractiveLogger(), TensorboardLogger(log_dir)]),
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: task + 1])


if __name__ == "__main__":
    tyro.cli(main)
