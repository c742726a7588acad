"""The contrastive single prompt on Split-CIFAR-100, with its analyses in TensorBoard.

The method is from "Knowledge Accumulating Contrastive Prompt for Continual Learning". That paper
gives no training settings, so these are DualPrompt's.

    python strategies/contrastive.py --help
"""

import torch
import tyro
from avalanche.logging import InteractiveLogger, TensorboardLogger

from avl_prompts import (
    AnalysisMetric,
    PromptContrastPlugin,
    SinglePrompt,
    load_images,
    make_evaluator,
    split_benchmark,
)


def main(
    data: str = "cifar100",
    tasks: int = 10,
    backbone: str = "vit_base_patch16_224.augreg_in21k",
    epochs: int = 20,
    log_dir: str = "runs/contrastive",
) -> None:
    torch.manual_seed(0)
    images = load_images(data)
    benchmark = split_benchmark(images, tasks)
    strategy = SinglePrompt(
        backbone=backbone,
        num_classes=len(images.class_names),
        plugins=[PromptContrastPlugin(contrast_weight=0.5, previous_weight=0.5)],
        train_epochs=epochs,
        test_crop=0.875,
        evaluator=make_evaluator(
            AnalysisMetric(benchmark.test_stream),
            loggers=[InteractiveLogger(), TensorboardLogger(log_dir)],
        ),
    )
    for task, experience in enumerate(benchmark.train_stream):
        strategy.train(experience)
        strategy.eval(benchmark.test_stream[: task + 1])


if __name__ == "__main__":
    tyro.cli(main)
