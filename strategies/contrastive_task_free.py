"""The contrastive single prompt on CIFAR-100 with the Gaussian class schedule.

The method is from "Knowledge Accumulating Contrastive Prompt for Continual Learning". That paper
gives no learning rate and no interval between consolidations, so these are our defaults.

    python strategies/contrastive_task_free.py --help
"""

import torch
import tyro
from avalanche.logging import TensorboardLogger

from avl_prompts import (
    PromptContrastPlugin,
    SinglePrompt,
    gaussian_benchmark,
    load_images,
    make_evaluator,
)


def main(
    data: str = "cifar100",
    backbone: str = "vit_base_patch16_224.augreg_in21k",
    epochs: float = 2.56,
    log_dir: str = "runs/contrastive-task-free",
) -> None:
    torch.manual_seed(0)
    images = load_images(data)
    benchmark = gaussian_benchmark(images.train, images.test, epochs=epochs)
    strategy = SinglePrompt(
        backbone=backbone,
        num_classes=len(images.class_names),
        plugins=[PromptContrastPlugin(contrast_weight=1.0, previous_weight=1.0)],
        train_mb_size=benchmark.batch_size,
        test_crop=0.875,
        evaluator=make_evaluator(loggers=[TensorboardLogger(log_dir)]),
    )
    episodes = benchmark.train_stream
    step = max(len(episodes) // 10, 1)
    for start in range(0, len(episodes), step):
        strategy.train(episodes[start : start + step])
        accuracy = strategy.eval(benchmark.test_stream)["Average_Accuracy/eval_phase/test_stream"]
        print(f"After {strategy.clock.train_iterations} updates: {accuracy:.1%}")


if __name__ == "__main__":
    tyro.cli(main)
