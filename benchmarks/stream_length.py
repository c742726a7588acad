"""Time per step and memory along a task-free stream of ten times the usual length.

    python benchmarks/stream_length.py

The backbone is a very small random ViT and the images are noise, so that the cost of the stream,
the strategy and both plugins is not hidden behind the backbone's. The figures are in
docs/speed.md.
"""

import time

import psutil
import torch
import tyro
from avalanche.core import SupervisedPlugin
from timm.models.vision_transformer import VisionTransformer
from torch.utils.data import TensorDataset

from avl_prompts import (
    GradientProjectionPlugin,
    PromptContrastPlugin,
    SinglePrompt,
    gaussian_benchmark,
)

IMAGES, CLASSES = 50_000, 100


class Meter(SupervisedPlugin):
    def __init__(self, every):
        super().__init__()
        self.every = every

    def before_training(self, strategy, **kwargs):
        print("| Steps | Processor time per step (ms) | Resident memory (MiB) |\n|---|---|---|")
        self.start = time.process_time()

    def after_training_iteration(self, strategy, **kwargs):
        if (steps := strategy.clock.train_iterations + 1) % self.every == 0:
            milliseconds = 1000 * (time.process_time() - self.start) / self.every
            memory = psutil.Process().memory_info().rss / 2**20
            print(f"| {steps} | {milliseconds:.1f} | {memory:.0f} |", flush=True)
            self.start = time.process_time()


def main(usual_batches: int = 1000, batch_size: int = 16) -> None:
    torch.manual_seed(0)
    images = torch.randint(256, (IMAGES, 3, 16, 16), dtype=torch.uint8)
    data = TensorDataset(images, torch.arange(IMAGES) % CLASSES)
    epochs = 10 * usual_batches * batch_size / IMAGES
    benchmark = gaussian_benchmark(data, data, epochs=epochs, batch_size=batch_size)
    strategy = SinglePrompt(
        backbone=VisionTransformer(img_size=16, patch_size=8, embed_dim=32, depth=5, num_heads=2),
        num_classes=CLASSES,
        train_mb_size=batch_size,
        plugins=[
            GradientProjectionPlugin(consolidate_every=100),
            PromptContrastPlugin(consolidate_every=100),
            Meter(usual_batches),
        ],
        evaluator=None,
    )
    strategy.train(benchmark.train_stream)


if __name__ == "__main__":
    tyro.cli(main)
