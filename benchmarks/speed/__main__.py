"""Measure speed and memory on random weights, with no network.

make peer    # once, for Avalanche's LearningToPrompt
python benchmarks/speed
"""

import json
import os
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, Literal, get_args

import torch
import tyro
from turns import in_turns

from avl_prompts.backbones.hardware import resolve_device, resolve_dtype

HERE = Path(__file__).parent
Part = Literal["task", "recipe", "methods", "reuse", "projection", "contrast", "growth"]
Method = Literal["l2p", "dualprompt", "single", "contrastive", "best", "clip"]


@dataclass(frozen=True)
class Benchmark:
    """Measure speed and memory on random weights."""

    parts: tuple[Part, ...] = get_args(Part)
    methods: tuple[Method, ...] = get_args(Method)
    compiled: tuple[Method, ...] | None = None
    """The methods that are also measured with compile=True. Unset: l2p and dualprompt on CUDA."""
    architecture: str = "vit_base_patch16_224"
    image_size: int = 224
    batch_size: int = 16
    steps: int | None = None
    """Timed training steps. Unset: 60 on CUDA and on a CPU 2, or 1 in each epoch of `task`."""
    device: str = "auto"
    peer: Path = HERE.parents[1] / ".peer"
    """A folder with timm 0.6.13. Without it the peer is not measured."""

    @property
    def cuda(self) -> bool:
        return resolve_device(self.device).type == "cuda"

    @property
    def has_bf16(self) -> bool:
        return resolve_dtype("auto", resolve_device(self.device)) == torch.bfloat16

    def compiles(self, method: str) -> bool:
        if self.compiled is None:
            return self.cuda and method in ("l2p", "dualprompt")
        return method in self.compiled

    def measure(self, name: str, *arguments: Any, **changes: Any) -> dict[str, float]:
        return in_turns({name: self.command(name, *arguments, **changes)})[name]

    def command(self, name: str, *arguments: Any, **changes: Any) -> dict[str, Any]:
        setup = {
            "architecture": self.architecture,
            "image_size": self.image_size,
            "device": "cuda" if self.cuda else "cpu",
            "batch_size": self.batch_size,
            "steps": self.steps or (60 if self.cuda else 2),
            "warm_steps": 10 if self.cuda else 1,
            # Ours resize on the device, so their loader has next to nothing to do.
            "workers": 8 if self.cuda and name.startswith(("peer", "plain")) else 0,
        }
        job = json.dumps([*name.split("."), setup | changes, arguments])
        folders = filter(None, [str(self.peer), os.environ.get("PYTHONPATH")])
        path = {"PYTHONPATH": os.pathsep.join(folders)} if name.startswith("peer") else {}
        return {"args": [sys.executable, str(HERE / "worker.py"), job], "env": os.environ | path}


def task(benchmark: Benchmark) -> Iterator[list[Any]]:
    """The peer runs in the machine's fastest number format. All rows are in memory at once."""
    yield ["A task of five epochs", "Images/s", "Ratio", "Peak GiB", "Ratio"]
    jobs: dict[str, tuple[Any, ...]] = {}
    if benchmark.peer.is_dir():
        jobs["Avalanche's L2P"] = ("peer.task", benchmark.has_bf16)
    if jobs and benchmark.has_bf16 and benchmark.cuda:  # For a CPU, `methods` has this row.
        jobs["The same as shipped, in fp32"] = ("peer.task", False)
    half, once = {"keep_patches": 0.5}, {"query_per": "task"}
    for method, variants in {
        "l2p": ({}, once, half, once | half),
        "dualprompt": ({}, half),
    }.items():
        ends = (variants[0], variants[-1]) if benchmark.compiles(method) else ()
        replayed = ({}, {"compile": True})[: (1 + bool(ends)) * benchmark.cuda]
        graphs = ({"cuda_graph": True} | own for own in replayed)
        for options in (*variants, *({"compile": True} | end for end in ends), *graphs):
            name = ", ".join([method, *(f"{key}={value}" for key, value in options.items())])
            jobs[name] = ("ours.task", method, options)
    steps = benchmark.steps or (60 if benchmark.cuda else 1)
    measured = in_turns({name: benchmark.command(*job, steps=steps) for name, job in jobs.items()})
    peer = measured.get("Avalanche's L2P")
    for name, figures in measured.items():
        cells = (
            (f"{v:.2f}", f"{v / peer[k]:.2f}" if peer else "no peer") for k, v in figures.items()
        )
        yield [name, *chain(*cells)]


def recipe(benchmark: Benchmark) -> Iterator[list[Any]]:
    """On a CPU with a small ViT, beside which the fixed costs weigh more."""
    yield ["best: images in a task", "Five epochs, s", "Steps, s", "One pass, s", "All else"]
    small = {} if benchmark.cuda else {"architecture": "vit_tiny_patch16_224", "image_size": 64}
    for images in (500, 5000):
        seconds = benchmark.measure("ours.recipe", images, batch_size=24, **small)
        share = 1 - (seconds["steps"] + seconds["pass"]) / seconds["task"]
        yield [images, *(f"{value:.1f}" for value in seconds.values()), f"{share:.1%}"]


def methods(benchmark: Benchmark) -> Iterator[list[Any]]:
    yield [
        *("Method", "Version", "Training, images/s", "Ratio", "Of the ceiling", "GiB"),
        *("Evaluation, images/s", "Ratio", "GiB"),
    ]
    best = "bf16" if benchmark.has_bf16 else "fp32"
    for method in benchmark.methods:
        versions: dict[str, tuple[Any, ...]] = {"plain fp32": ("plain.measure", method)}
        if method == "l2p":
            versions = {"peer fp32": ("peer.measure", False)} if benchmark.peer.is_dir() else {}
            if versions and benchmark.has_bf16:
                versions["peer autocast"] = ("peer.measure", True)
            versions["ours fp32"] = ("ours.measure", method, "fp32", False)
        versions[f"ours {best}"] = ("ours.measure", method, best, False)
        if benchmark.compiles(method):
            versions[f"ours {best}, compiled"] = ("ours.measure", method, best, True)
        reference = None
        for version, job in versions.items():
            figures = benchmark.measure(*job)
            reference = reference or (None if version.startswith("ours") else figures)
            train, test = (
                [
                    f"{figures[phase]:.2f}",
                    f"{figures[phase] / reference[phase]:.2f}" if reference else "no peer",
                    f"{figures[f'{phase}_gib']:.2f}",
                ]
                for phase in ("train", "eval")
            )
            ceiling = ""
            if "ceiling" in figures:
                share = figures["train"] / figures["ceiling"]
                ceiling = f"{share:.0%} of {figures['gflops']:,.0f} GFLOP/s"
            yield [method, version, *train[:2], ceiling, train[2], *test]


def reuse(benchmark: Benchmark) -> Iterator[list[Any]]:
    yield ["Ten evaluations", "Without reuse, s", "With reuse, s", "Ratio"]
    for method in ("l2p", "dualprompt"):
        seconds = benchmark.measure("overheads.reuse", method, 256 if benchmark.cuda else 2)
        without, with_reuse = seconds["without"], seconds["with"]
        yield [method, f"{without:.1f}", f"{with_reuse:.1f}", f"{without / with_reuse:.2f}"]


def projection(benchmark: Benchmark) -> Iterator[list[Any]]:
    yield ["Share of a full CIFAR-100 task", "Projecting steps, %", "Updating the bases, %"]
    for method in ("l2p-pgp", "dualprompt-pgp"):
        shares = benchmark.measure("overheads.projection", method)
        yield [method, f"{shares['steps']:.2f}", f"{shares['basis']:.2f}"]


def contrast(benchmark: Benchmark) -> Iterator[list[Any]]:
    yield ["Plain step, ms", "With the contrast, ms", "Forward pass, ms", "Extra passes"]
    seconds = benchmark.measure("overheads.contrast", steps=20 if benchmark.cuda else 1)
    extra = (seconds["contrastive"] - seconds["single"]) / seconds["forward"]
    yield [*(f"{1000 * value:.0f}" for value in seconds.values()), f"{extra:.2f}"]


def growth(benchmark: Benchmark) -> Iterator[list[Any]]:
    """On a small ViT, which does not hide the cost of the rest."""
    yield ["ViT-Tiny, 64 pixels", "Tasks", "Images each", "Training, ms", "Evaluation, ms", "GiB"]
    small = {"architecture": "vit_tiny_patch16_224", "image_size": 64}
    for tasks, images in ((10, 64), (100, 64), (10, 640)):
        figures = benchmark.measure("overheads.growth", "dualprompt-pgp", tasks, images, **small)
        yield ["dualprompt-pgp", tasks, images, *(f"{value:.2f}" for value in figures.values())]


def main(benchmark: Benchmark) -> None:
    where = torch.cuda.get_device_name() if benchmark.cuda else f"{torch.get_num_threads()} threads"
    print(f"{benchmark.architecture}, batch {benchmark.batch_size}, {where}")
    for part in benchmark.parts:
        print()
        for number, cells in enumerate(globals()[part](benchmark)):
            print(f"| {' | '.join(map(str, cells))} |", flush=True)
            if number == 0:
                print("|---" * len(cells) + "|")


if __name__ == "__main__":
    main(tyro.cli(Benchmark))
