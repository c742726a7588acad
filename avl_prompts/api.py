"""The commands `run` and `compare`, from Python."""

import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from avl_prompts.config.registry import PLUGINS, find_method
from avl_prompts.experiments import runner
from avl_prompts.experiments.comparison import Entry, runs_of
from avl_prompts.experiments.display import result_table
from avl_prompts.experiments.flags import settings_for
from avl_prompts.experiments.results import Results
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.reports import formats
from avl_prompts.reports.grouping import group_runs
from avl_prompts.text import terminal


class RunsFailed(ValueError):
    """Some runs of a comparison failed. `finished` has the others' results, by folder."""

    def __init__(self, finished: dict[Path, Results], failed: dict[Path, str]) -> None:
        lines = "".join(f"\n  {path}: {error}" for path, error in failed.items())
        super().__init__(f"{len(failed)} of {len(failed) + len(finished)} runs failed{lines}")
        self.finished = finished


def run(method: str | type, *, data: str | Path, out: str | Path, **options: Any) -> Results:
    """Train one method through a stream, as `avl-prompts run` does.

    Args:
        method: A method's name, or a strategy's class.
        options: The command's flags, such as `epochs=2`. A group of flags is a dictionary, as in
            `prompts={"top_k": 1}`, and a plugin may be switched alone, as in `projection=True`.
    """
    flags = _dotted({"data": str(data), "out": Path(out), **options})
    return show_run(settings_for(find_method(method), flags))


def compare(
    methods: Iterable[Entry],
    *,
    data: str | Path,
    out: str | Path,
    seeds: Sequence[int] = (0,),
    class_order_seeds: Sequence[int] = (),
    **options: Any,
) -> dict[Path, Results]:
    """Run several methods and seeds, as `avl-prompts compare` does. Returns results by folder.

    Args:
        methods: Names or classes. One with options of its own is a pair, as in
            `("ewc", {"lr": 3e-5})`.
        class_order_seeds: Repeat every run in each of these class orders.
        options: As for `run`. Each goes to the methods that take it.
    """
    entries = [methods] if isinstance(methods, str | type) else methods
    entries = [(e[0], _dotted(e[1])) if isinstance(e, tuple) else e for e in entries]
    shared = _dotted({"data": str(data), "out": Path(out), **options})
    return show_comparison(runs_of(entries, seeds, shared, class_order_seeds))


def show_run(settings: RunSettings) -> Results:
    console = terminal()
    results = runner.run(settings, console)
    console.print(result_table(results))
    console.print(f"Results and TensorBoard events are in {settings.out}", soft_wrap=True)
    return results


def show_comparison(runs: Sequence[RunSettings]) -> dict[Path, Results]:
    console = terminal()
    finished, failed = runner.run_all(runs, console)
    for protocol in group_runs(finished):
        console.print(formats.terminal(protocol))
    folder = shlex.quote(str(runs[0].out.parents[1]))
    console.print(f"Curves: tensorboard --logdir {folder}", soft_wrap=True)
    console.print(f"Tables and plots: avl-prompts report {folder}", soft_wrap=True)
    if failed:
        raise RunsFailed(finished, failed)
    return finished


def _dotted(options: Mapping[str, Any]) -> dict[str, Any]:
    flags: dict[str, Any] = {}
    for name, value in options.items():
        if isinstance(value, Mapping):
            flags |= {f"{name}.{key}": item for key, item in value.items()}
        elif value is not None:
            flags[f"{name}.enabled" if name in PLUGINS else name] = value
    return flags
