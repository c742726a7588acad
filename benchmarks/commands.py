"""Time what users call besides a prompt method's training, on a small and a ten times larger input.

python benchmarks/commands.py
python benchmarks/commands.py --architecture vit_base_patch16_224 --image-size 224 --no-others
"""

import io
import json
import shutil
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
import tyro
from PIL import Image

import avl_prompts
from avl_prompts import cli
from avl_prompts.config.method import imported
from avl_prompts.config.registry import METHODS

_TRAIN, _TEST, _TASKS = 8, 4, 2


def write_images(folder: Path, classes: int) -> None:
    rng = np.random.default_rng(0)
    for label in range(classes):
        colour = rng.integers(0, 200, 3)
        for index in range(_TRAIN + _TEST):
            path = folder / ("train" if index < _TRAIN else "test") / f"class{label:03}"
            path.mkdir(parents=True, exist_ok=True)
            pixels = colour + rng.integers(0, 56, (64, 64, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(path / f"{index}.jpg")


def calls(
    folder: Path, backbone: str, size: int, classes: int, others: bool
) -> Iterator[tuple[str, Callable]]:
    """Each must be called before the next is asked for."""
    write_images(folder / "data", classes)
    made: dict[str, Any] = {}
    yield "`load_images`", lambda: made.update(images=avl_prompts.load_images(folder / "data"))
    benchmark = avl_prompts.split_benchmark(made["images"], _TASKS)
    shared = {"backbone": backbone, "image_size": size, "num_classes": classes}
    shared |= {"train_epochs": 1, "evaluator": None}
    best = avl_prompts.BestPrompt(**shared)
    yield "`train` of `best`", lambda: best.train(benchmark.train_stream)
    yield "The first `eval`", lambda: best.eval(benchmark.test_stream)
    yield "A later `eval`", lambda: best.eval(benchmark.test_stream)
    yield "`save`", lambda: best.save(folder / "model")
    yield "`load`", lambda: best.load(folder / "model")
    yield "`load_model`", lambda: avl_prompts.load_model(folder / "model")
    yield "`predict`", lambda: cli.main(["predict", f"{folder}/model", f"{folder}/data/test"])

    options = {"data": folder / "data", "tasks": _TASKS, "epochs": 1, "backbone": backbone}
    options |= {"image_size": size if others else 32}
    plain = partial(avl_prompts.run, "dualprompt", out=folder / "a", **options)
    if others:
        yield "`run` of `dualprompt`", plain
        yield "The same with analyses", partial(plain, out=folder / "b", analyses=True)
    else:
        with redirect_stdout(io.StringIO()):
            plain()  # For the report.
    results = json.loads((folder / "a/results.json").read_text())
    for number in range(classes):  # Five seeds of each of several rates.
        results["settings"] |= {"seed": number % 5, "lr": 1 + number // 5}
        (folder / f"runs/{number}").mkdir(parents=True)
        (folder / f"runs/{number}/results.json").write_text(json.dumps(results, indent=2))
    yield "`report`, of a run per class", lambda: cli.main(["report", f"{folder}/runs"])

    for name, method in METHODS.items():
        if method.is_baseline and others:
            buffer = {"mem_size": 10 * classes} if "mem_size" in method.options.specs() else {}
            strategy = imported(method.strategy)(**shared, **buffer)
            yield f"`train` of `{name}`", lambda s=strategy: s.train(benchmark.train_stream)


def main(
    classes: int = 10,
    factor: int = 10,
    architecture: str = "vit_tiny_patch16_224",
    image_size: int = 32,
    others: bool = True,
) -> None:
    """Random weights, and 8 training and 4 test images per class. `others` adds other methods."""
    warnings.simplefilter("ignore")
    rows: dict[str, list[float]] = {}
    with tempfile.TemporaryDirectory() as scratch:
        weights, folder = Path(scratch, "weights.pth"), Path(scratch, "work")
        torch.save(timm.create_model(architecture).state_dict(), weights)
        tag = timm.get_pretrained_cfg(architecture).tag
        for count in (4, classes, factor * classes):  # The first pays for the imports.
            for name, call in calls(
                folder, f"{architecture}.{tag}@{weights}", image_size, count, others
            ):
                start = time.perf_counter()
                with redirect_stdout(io.StringIO()):
                    call()
                rows.setdefault(name, []).append(time.perf_counter() - start)
            shutil.rmtree(folder)
    print(f"| Seconds | {classes} classes | {factor * classes} classes |\n|---|--:|--:|")
    for name, (_, small, large) in rows.items():
        print(f"| {name} | {small:.2f} | {large:.2f} |")


if __name__ == "__main__":
    tyro.cli(main)
