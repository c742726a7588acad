"""What query reuse saves, what the plugins cost, and whether cost grows with the stream."""

from collections import Counter
from typing import Any

import torch
from harness import Setup, Stopwatch, now, peak_gib, skim, stream
from ours import build

from avl_prompts import GradientProjectionPlugin

_SAMPLES, _TASK_IMAGES = 768, 5000  # The plugin's default, and a task of Split-CIFAR-100.


def reuse(setup: Setup, method: str, images: int) -> dict[str, float]:
    """Seconds to evaluate the tasks so far after each of ten, with and without reuse."""
    benchmark, seconds = stream(10, 2, images), Counter[str]()
    strategies = {
        "with": build(setup, method),
        "without": build(setup, method, query_cache_mb=0),
    }
    for task in range(10):
        for name, strategy in strategies.items():
            start = now(setup.device)
            strategy.eval(benchmark.test_stream[: task + 1])
            seconds[name] += now(setup.device) - start
    return dict(seconds)


class _TimedProjection(GradientProjectionPlugin):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.seconds = Counter[str]()

    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        self._timed("steps", super().before_update, strategy)

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        self._timed("steps", super().after_update, strategy)

    def consolidate(self, strategy: Any, workers: int) -> None:
        self._timed("basis", super().consolidate, strategy, workers)

    def _timed(self, part: str, call: Any, strategy: Any, *arguments: Any) -> None:
        start = now(strategy.device)
        call(strategy, *arguments)
        self.seconds[part] += now(strategy.device) - start


def projection(setup: Setup, method: str) -> dict[str, float]:
    """Its percentage of a full task's training time, scaled up from a short second task.

    The whole basis update is scaled by its images, although its eigenvectors cost the same for any
    number, so this is an upper bound.
    """
    steps = setup.warm_steps + setup.steps
    images = steps * setup.batch_size
    samples = min(images, _SAMPLES) if setup.device == "cuda" else setup.batch_size
    plugin, watch = _TimedProjection(num_samples=samples), Stopwatch(setup.warm_steps)
    strategy = build(setup, method, plugins=[watch, plugin])
    first, second = stream(2, images, 2).train_stream
    skim(strategy, [first])
    plugin.seconds.clear()
    strategy.train(second, num_workers=setup.workers)
    full_steps = strategy.options.train_epochs * _TASK_IMAGES / setup.batch_size
    total = full_steps * watch.seconds / setup.steps
    return {
        "steps": 100 * full_steps * plugin.seconds["steps"] / steps / total,
        "basis": 100 * plugin.seconds["basis"] * _SAMPLES / samples / total,
    }


def contrast(setup: Setup) -> dict[str, float]:
    """Seconds of a step without and with it, and of a forward pass: the best of three turns."""
    images = (setup.warm_steps + setup.steps) * setup.batch_size
    tasks, rounds = stream(5, images, 2).train_stream, []
    watch = Stopwatch(setup.warm_steps)
    strategies = {method: build(setup, method) for method in ("single", "contrastive")}
    skim(strategies["contrastive"], tasks[:2])  # From the third task on, it has both terms.
    for strategy in strategies.values():
        strategy.plugins.insert(0, watch)
    for experience in tasks[2:]:
        seconds = {}
        for method, strategy in strategies.items():
            strategy.train(experience)
            seconds[method] = watch.seconds
        x = torch.rand(setup.batch_size, 3, setup.image_size, setup.image_size, device=setup.device)
        start = now(setup.device)
        for _ in range(setup.steps):
            with torch.no_grad():
                strategies["single"].model.features(x)
        rounds.append(seconds | {"forward": now(setup.device) - start})
    return {name: min(turn[name] for turn in rounds) / setup.steps for name in rounds[0]}


def growth(setup: Setup, method: str, tasks: int, images: int) -> dict[str, float]:
    """Milliseconds per image on the last three tasks, plugins included, and the peak memory."""
    benchmark = stream(tasks, images, images)
    plugins = [GradientProjectionPlugin(num_samples=setup.batch_size)]
    strategy = build(setup, method, classes=2 * tasks, plugins=plugins)
    skim(strategy, benchmark.train_stream[:-3])
    start = now(setup.device)
    strategy.train(benchmark.train_stream[-3:], num_workers=setup.workers)
    trained = now(setup.device)
    strategy.eval(benchmark.test_stream[-3:], num_workers=setup.workers)
    return {
        "train": 1000 * (trained - start) / (3 * images),
        "eval": 1000 * (now(setup.device) - trained) / (3 * images),
        "gib": peak_gib(setup.device),
    }
