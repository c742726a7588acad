"""The commands `run` and `compare`, from Python."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

from rich.console import Console

from avl_prompts import distributed
from avl_prompts.data.catalogue import DATASET_NAMES, check_source
from avl_prompts.experiments import runner
from avl_prompts.experiments.comparison import Plan
from avl_prompts.experiments.config import RunConfig
from avl_prompts.experiments.display import result_table
from avl_prompts.experiments.jobs import run_side_by_side
from avl_prompts.experiments.plan import plan_comparison, plan_run
from avl_prompts.experiments.request import Named, read_keywords
from avl_prompts.experiments.results import Results
from avl_prompts.experiments.slurm import run_on_slurm
from avl_prompts.experiments.stored import refuse_users_comparison, write_comparison
from avl_prompts.experiments.winners import Winner, winners_of
from avl_prompts.reports import formats
from avl_prompts.reports.grouping import group_runs
from avl_prompts.text import as_command, printable, terminal

Parts = Sequence[Any] | Callable[[Path], Sequence[Any]]


class Comparison(dict[Path, Results]):
    """What `compare` returns: a dictionary from each finished run's folder to its `Results`."""

    winners: list[Winner]
    """The best combination of options for each method in a sweep. It is empty without a `grid`,
    and until every run has finished or diverged."""


class RunsFailed(ValueError):
    """Raised by `compare` if some runs failed. `finished` holds the `Comparison` of the others."""

    def __init__(self, finished: Comparison, failed: dict[Path, str]) -> None:
        lines = "".join(f"\n  {path}: {error}" for path, error in failed.items())
        super().__init__(f"{len(failed)} of {len(failed) + len(finished)} runs failed{lines}")
        self.finished = finished


def run(
    method: str | type | None = None,
    *,
    data: str | Path | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    plugins: Parts = (),
    metrics: Parts = (),
    loggers: Parts = (),
    **options: Any,
) -> Results:
    """Train and evaluate one method on a stream, as `avl-prompts run` does.

    Args:
        method: A method's name, such as "best", or a strategy's class.
        data: A dataset's name, or a folder of images.
        out: The folder for the results, the checkpoint and the TensorBoard events.
        config: A TOML file, or an earlier `run.json`. The other arguments override it.
        plugins: Further plugins, or a function that builds them from the run's folder. The run's
            record names them, so it gets a row of its own.
        metrics: The same for further Avalanche metrics.
        loggers: The same for further Avalanche loggers.
        **options: The command's flags, such as `epochs=2`. A group of flags is a dictionary, as in
            `prompts={"top_k": 1}`. `projection=True` adds a plugin with its defaults.

    Returns:
        The contents of the run's `results.json`.
    """
    flags = _flags(data, out=out, config=config, **options)
    parts = {"plugins": plugins, "metrics": metrics, "loggers": loggers}
    return show_run(replace(plan_run([method] if method else [], flags), parts=parts))


def compare(
    methods: Iterable[Named] = (),
    *,
    data: str | Path | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    seeds: Sequence[int] | None = None,
    class_order_seeds: Sequence[int] | None = None,
    grid: Mapping[str, Any] | None = None,
    jobs: int | None = None,
    slurm: Sequence[str] | None = None,
    wait: bool | None = None,
    plugins: Parts = (),
    metrics: Parts = (),
    loggers: Parts = (),
    **options: Any,
) -> Comparison:
    """Run several methods and seeds on the same stream, as `avl-prompts compare` does.

    Args:
        methods: Names or classes. A method with options of its own is a pair, as in `("ewc", {"lr":
            3e-5})` or `("ewc", {"grid": {"lr": [1e-5, 1e-4]}})`.
        data: A dataset's name, or a folder of images.
        out: The folder under which each run gets its own.
        config: A TOML file, or an earlier `comparison.json`. The other arguments override it.
        seeds: Each method runs once with each seed. The default is the seed 0 alone.
        class_order_seeds: Repeat every run in each of these class orders.
        grid: A list of values for each option to tune, as in `{"lr": [0.01, 0.03]}`. Every
            combination is run on validation images, and the result's `winners` has the best.
        jobs: The number of runs to do at a time, each in a process of its own.
        slurm: Submit the runs to Slurm with these options of `sbatch`, such as "partition=gpu".
        wait: With False, return once the runs are submitted, with those that had finished.
        plugins: As for `run`. Each run gets copies of the objects in a list.
        metrics: The same for metrics.
        loggers: As for `run`. All runs share the loggers in a list, so pass a function to give each
            run its own.
        **options: As for `run`. Each option goes to the methods that take it.

    Returns:
        The results of the runs, by folder.

    Raises:
        RunsFailed: If some runs failed. It is raised after the others have finished.
    """
    entries = [methods] if isinstance(methods, str | type) else methods
    options |= {"seeds": seeds, "class_order_seeds": class_order_seeds, "grid": grid}
    options |= {"jobs": jobs, "slurm": slurm, "wait": wait}
    flags = _flags(data, out=out, config=config, **options)
    plan, parts = plan_comparison(entries, flags), {"loggers": loggers}
    for kind, own in (("plugins", plugins), ("metrics", metrics)):
        parts[kind] = own if callable(own) or not own else partial(_copies, own)
    plan[:] = [replace(config, parts=parts) for config in plan]
    return show_comparison(plan)


def _copies(parts: Sequence[Any], folder: Path) -> Sequence[Any]:
    return deepcopy(parts)


def show_run(config: RunConfig) -> Results:
    console = terminal()
    results = runner.run(config, console)
    console.print(result_table(results))
    console.print(f"Results and TensorBoard events are in {config.run.out}", soft_wrap=True)
    return results


def show_comparison(plan: Plan) -> Comparison:
    console, out = terminal(), plan.out.expanduser()
    refuse_users_comparison(out)
    # A command whose runs are all refused does not replace the one that --resume goes on with.
    record = partial(write_comparison, out, plan.request)
    if (plan.jobs > 1 or plan.slurm is not None) and distributed.world_size() > 1:
        raise ValueError("--jobs and --slurm start their own processes, so leave out torchrun")
    if plan.slurm is not None:
        outcomes = run_on_slurm(plan, console, record)
    elif plan.jobs > 1:
        outcomes = run_side_by_side(plan, plan.jobs, console, record)
    else:
        outcomes = runner.run_all(plan, console, cache(record))
    failed = {folder: error for folder, error in outcomes.items() if isinstance(error, str)}
    finished = Comparison({k: v for k, v in outcomes.items() if isinstance(v, Results)})
    finished.winners = winners_of(plan, outcomes)
    if plan.is_sweep and not finished.winners:
        console.print("There is no winner until all runs have finished. Repeat the command then.")
    try:
        for protocol in group_runs(finished):
            console.print(formats.terminal(protocol))
    finally:
        _show_winners(finished.winners, console)
    folder = as_command([str(plan.out)])
    console.print(f"Curves: tensorboard --logdir {folder}", soft_wrap=True)
    console.print(f"Tables and plots: avl-prompts report {folder}", soft_wrap=True)
    if failed:
        raise RunsFailed(finished, failed)
    return finished


def _show_winners(winners: Sequence[Winner], console: Console) -> None:
    for winner in winners:
        console.print(
            f"Best of {winner.rivals + 1}: {printable(winner.label)}, with a final accuracy of "
            f"{winner.final_accuracy:.2f} on validation images. To test it:",
            style="bold",
            soft_wrap=True,
        )
        console.print(f"  {printable(winner.command)}", soft_wrap=True)


def _flags(data: Any, device: Any = None, **options: Any) -> dict[str, Any]:
    if not isinstance(data, str | PathLike | None):
        check_source(data)
    if isinstance(data, PathLike) and fspath(data) in DATASET_NAMES:  # `Path` drops a leading "./".
        data = f"./{fspath(data)}"
    return read_keywords(
        options | {"data": data, "device": None if device is None else str(device)}
    )
