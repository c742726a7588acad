"""Start-up time and loading rate, on a folder of photographs and on one ten times as large.

    python benchmarks/loading.py

The photographs are generated JPEGs of ImageNet's usual size and weight. Minibatches are drawn
from a strategy's own loader, and no model runs. The figures are in docs/speed.md.
"""

import resource
import tempfile
import time
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import tyro
from avalanche.benchmarks import split_online_stream
from PIL import Image
from timm.models.vision_transformer import VisionTransformer

from avl_prompts import SinglePrompt, gaussian_benchmark, load_images, split_benchmark
from avl_prompts.data.experiences import with_attributes
from avl_prompts.data.images import ImageData

CLASSES, TASKS = 20, 5
WIDTH, HEIGHT = 500, 375


def write_photographs(root: Path, count: int) -> None:
    """Crops of a scene that has detail at every scale, so that they compress as photographs do."""
    rng = np.random.default_rng(0)
    scene = np.full((2048, 2048, 3), 128.0)
    for side in (8, 32, 128, 512, 2048):
        noise = Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8))
        scene += (np.asarray(noise.resize((2048, 2048))) - 128.0) / 4
    picture = Image.fromarray(scene.clip(0, 255).astype(np.uint8))
    for number in range(count):
        x, y = rng.integers(2048 - WIDTH, size=2).tolist()
        folder = root / f"class{number % CLASSES}"
        folder.mkdir(parents=True, exist_ok=True)
        picture.crop((x, y, x + WIDTH, y + HEIGHT)).save(folder / f"{number}.jpg", quality=92)


def clocks() -> np.ndarray:
    """Wall-clock time, and the processor time of this process and of its finished workers."""
    workers = resource.getrusage(resource.RUSAGE_CHILDREN)
    return np.array([time.perf_counter(), time.process_time() + sum(workers[:2])])


def timed(name: str, step: Callable[[], Any]) -> Any:
    start = clocks()
    result = step()
    wall, processor = clocks() - start
    print(f"| {name} | {wall:.3f} s | {processor:.3f} s |", flush=True)
    return result


def rate(name: str, one_pass: Callable[[], int], seconds: float) -> None:
    """Repeats the pass for at least `seconds`."""
    start, images = clocks(), 0
    while not images or (clocks() - start)[0] < seconds:
        images += one_pass()
    wall, processor = images / (clocks() - start)
    print(f"| {name} | {wall:,.0f} images/s | {processor:,.0f} images/s |", flush=True)


def load(strategy: Any, stream: Iterable[Any], workers: int = 0) -> int:
    """Draws every training minibatch of the stream, and counts the images."""
    images = 0
    for experience in stream:
        strategy.adapted_dataset = experience.dataset.train()
        strategy.make_train_dataloader(num_workers=workers)
        images += sum(len(batch[0]) for batch in strategy.dataloader)
    return images


def measure(data: ImageData, batch_size: int, workers: int, seconds: float) -> None:
    vit = VisionTransformer(img_size=16, patch_size=8, embed_dim=32, depth=5, num_heads=2)
    strategy = SinglePrompt(num_classes=CLASSES, backbone=vit, train_mb_size=batch_size)
    timed("Fingerprints", data.fingerprints)
    tasks = timed("`split_benchmark`", lambda: list(split_benchmark(data, TASKS).train_stream))
    timed("`with_attributes`", lambda: [with_attributes(task) for task in tasks])
    episodes = gaussian_benchmark(data.train, data.test, epochs=1, batch_size=batch_size)
    streams = {
        "Tasks": lambda: tasks,
        "Online stream": lambda: split_online_stream(tasks, 20 * batch_size, seed=0),
        "Gaussian episodes": lambda: episodes.train_stream,
    }
    rate("First pass", partial(load, strategy, tasks), 0)
    for name, stream in streams.items():
        rate(name, lambda stream=stream: load(strategy, stream()), seconds)
    with_workers = partial(load, strategy, episodes.train_stream, workers)
    rate(f"Gaussian episodes, {workers} workers", with_workers, seconds)


def main(
    images: int = 500, factor: int = 10, batch_size: int = 16, workers: int = 4, seconds: float = 2
) -> None:
    """Time the steps before training, and then the loader.

    Args:
        images: The size of the smaller folder.
        factor: The larger folder is so many times that size.
        seconds: Each rate is measured for at least so long.
    """
    heading = "\n| {} | Wall clock | Processor |\n|---|--:|--:|".format
    for count in dict.fromkeys((images, factor * images)):
        with tempfile.TemporaryDirectory() as folder:
            write_photographs(Path(folder), count)
            time.sleep(2.1)  # Files that have just been written are not cached yet.
            print(heading(f"{count:,} photographs"))
            data = timed("`load_images`", partial(load_images, folder, verbose=False))
            measure(data, batch_size, workers, seconds)
    print(heading("`digits`, in memory"))
    measure(load_images("digits"), batch_size, workers, seconds)


if __name__ == "__main__":
    tyro.cli(main)
