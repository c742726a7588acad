"""CLIP with learned prompts and gradient projection, on Split-CIFAR-100.

Both prompts start near zero-shot CLIP. In the paper on Prompt Gradient Projection they start at
random. For that paper's settings, add `**CLIPPrompt.PAPER`.

    python strategies/clip_pgp.py --help
"""

import torch
import tyro
from avalanche.logging import InteractiveLogger, TensorboardLogger

from avl_prompts import (
    CLIPPrompt,
    GradientProjectionPlugin,
    load_images,
    make_evaluator,
    split_benchmark,
)


def main(
    data: str = "cifar100",
    tasks: int = 10,
    backbone: str = "ViT-B-16-quickgelu/openai",
    epochs: int = 5,
    log_dir: str = "runs/clip-pgp",
) -> None:
    torch.manual_seed(0)
    images = load_images(data)
    benchmark = split_benchmark(images, tasks)
    strategy = CLIPPrompt(
        backbone=backbone,
        class_names=images.class_names,
        plugins=[GradientProjectionPlugin(threshold=0.9)],
        train_epochs=epochs,
        evaluator=make_evaluator(loggers=[InteractiveLogger(), TensorboardLogger(log_dir)]),
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: task + 1])


if __name__ == "__main__":
    tyro.cli(main)
