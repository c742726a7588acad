"""Zero-shot CLIP on Split-CIFAR-100, with the same metrics as the methods that learn.

It trains nothing, so its accuracy falls only because more classes compete.

    python strategies/zero_shot.py --help
"""

import tyro
from avalanche.logging import InteractiveLogger, TensorboardLogger

from avl_prompts import ZeroShotCLIP, load_images, make_evaluator, split_benchmark


def main(
    data: str = "cifar100",
    tasks: int = 10,
    backbone: str = "ViT-B-16-quickgelu/openai",
    log_dir: str = "runs/zero-shot",
) -> None:
    images = load_images(data)
    benchmark = split_benchmark(images, tasks)
    strategy = ZeroShotCLIP(
        backbone=backbone,
        class_names=images.class_names,
        evaluator=make_evaluator(loggers=[InteractiveLogger(), TensorboardLogger(log_dir)]),
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: task + 1])


if __name__ == "__main__":
    tyro.cli(main)
