"""Run methods through their streams, each into its output folder."""

import gc
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress

from avl_prompts import distributed
from avl_prompts.backbones.hardware import resolve_device, resolve_dtype
from avl_prompts.data.catalogue import ICARL_SEED
from avl_prompts.distributed import on_main
from avl_prompts.experiments.config import RunConfig
from avl_prompts.experiments.display import Board, ProgressLogger
from avl_prompts.experiments.folder import OutputFolder, RunFiles
from avl_prompts.experiments.launch import Prepared, prepare
from avl_prompts.experiments.recording import Record, results_of, train_through
from avl_prompts.experiments.results import Results, file_has_changed, file_versions, write_json
from avl_prompts.experiments.stored import changes_since
from avl_prompts.storage.files import sole_writer
from avl_prompts.text import printable


def run(
    config: RunConfig,
    console: Console,
    keep_finished: bool = False,
    on_accepted: Callable[[], None] = lambda: None,
) -> Results:
    """Train and evaluate, and write the results. Bad input fails before anything is written.

    With `keep_finished`, a finished run with the same settings stands for this one.
    `on_accepted` is called once the data, the strategy and the folder have been found in order.
    """
    folder = OutputFolder(config.run.out.expanduser())
    distributed.join(_device(config))
    with ExitStack() as lock:
        is_main = not distributed.rank()
        checks: list[Callable[[], None]] = []
        on_main(lambda: checks.append(lock.enter_context(sole_writer(folder.main.path))))
        still_held = partial(on_main, lambda: checks[0]())
        on_main(folder.refuse_users_files)
        if not (config.run.overwrite or config.run.resume or keep_finished):
            on_main(folder.refuse_earlier_run)
        goes_on = config.run.resume or (keep_finished and not config.run.overwrite)
        prepared = _prepare(config, folder if goes_on else None, console)
        choices = {"resume": config.run.resume, "overwrite": config.run.overwrite}
        claim = partial(folder.claim, prepared.settings, keep_finished=keep_finished, **choices)
        files, is_earlier = on_main(claim)
        on_main(on_accepted)
        if is_earlier and file_has_changed(on_main(files.settings), prepared.settings):
            console.print(
                f"{config.method.file} has changed since this run began. To run it again from "
                "the start, pass --overwrite.",
                soft_wrap=True,
            )
        if on_main(files.results.exists):
            console.print(f"{folder.main.path} has already finished with these settings")
            on_main(lambda: files.rename_row(config.run.label))
            finished = on_main(lambda: Results.read(files.results))
            return finished.with_test_images(prepared.test_images)  # An older run lacks them.
        record = _resume(prepared, files, console) if is_earlier else Record()
        try:
            results = _train(prepared, files, record, console, still_held)
        except ValueError:
            if is_main and not (prepared.strategy.clock.train_iterations or files.has_checkpoint):
                files.clear()  # It was refused, so there is no run to resume or to keep.
            raise
        still_held()
        on_main(lambda: results.write(files.results))
        on_main(folder.finish)
    return results


def run_all(
    runs: Sequence[RunConfig], console: Console, on_accepted: Callable[[], None] = lambda: None
) -> dict[Path, Results | str]:
    """Each run's results or error, by its folder. A run that fails does not stop the others."""
    outcomes = {}
    for number, config in enumerate(runs, start=1):
        announce(config, number, len(runs), console)
        outcomes[config.run.out] = attempt(config, console, on_accepted)
        gc.collect()  # A strategy holds cycles, and with them a backbone's worth of memory.
    return outcomes


def announce(config: RunConfig, number: int, count: int, console: Console) -> None:
    console.rule(characters="-")
    label = printable(config.label or config.method.name)
    console.print(f"Run {number} of {count}: {label}", style="bold", soft_wrap=True)


def attempt(config: RunConfig, console: Console, on_accepted: Callable[[], None]) -> Results | str:
    """The results of one run of a comparison, or its error."""
    try:
        return run(config, console, True, on_accepted)
    except Exception as error:
        if distributed.world_size() > 1 and not isinstance(error, FloatingPointError):
            raise  # The processes may no longer be in step.
        if not config.method.is_ours:  # Its author needs to know where.
            console.print(traceback.format_exc(), soft_wrap=True)
        failure = f"{type(error).__name__}: {error}"
    console.print(f"Failed. {failure}", soft_wrap=True)
    return failure


def _prepare(config: RunConfig, earlier: OutputFolder | None, console: Console) -> Prepared:
    if config.run.class_order_seed == ICARL_SEED and not config.run.class_order:
        console.print(
            f"For iCaRL's class order with the seed {ICARL_SEED}, add --class-order numpy"
        )
    console.print("Loading the images and the backbone")
    prepared = (earlier and _as_begun(config, earlier)) or prepare(config)
    if prepared.data.summary:
        console.print(*map(printable, prepared.data.summary.splitlines()), sep="\n", soft_wrap=True)
    if config.repeats and not config.run.resume:  # A folder refuses settings that are not its own.
        _say_what_differs(config.repeats, prepared, console)
    return prepared


def _say_what_differs(stored: Mapping[str, Any], prepared: Prepared, console: Console) -> None:
    changes = [changes_since(stored, prepared.settings)]
    if file_has_changed(stored, prepared.settings):
        changes.append("the method's file has changed")
    said = "; ".join(filter(None, changes))
    same = "This run has the settings and the images of the stored one."
    differs = f"This run differs from the stored one: {printable(said)}."
    console.print(differs if said else same, soft_wrap=True)


def _as_begun(config: RunConfig, folder: OutputFolder) -> Prepared | None:
    """The folder's run, if it differs only in what its release or its machine chose for it."""
    for files in (folder.replacement, folder.main):
        if (earlier := on_main(files.settings)) is None:
            continue
        former, carried = dict(earlier.get("former_defaults", {})), {}
        if config.in_sweep:  # Its winner is tested on today's split, and by today's code.
            former.pop("split_seed", None)
        elif "release" in earlier:
            carried["release"] = earlier["release"]
        begun = config.with_former_defaults(former)
        if config.flags.get("precision", "auto") == "auto":
            native = resolve_dtype("auto", _device(config)) == torch.bfloat16
            if earlier["precision"] == "fp32" and native:
                begun = begun.with_flags(precision="fp32")
            elif earlier["precision"] == "bf16" and not native:
                carried |= {"precision": "bf16", "resumed_in": "fp32"}
        if begun != config or carried:
            prepared = prepare(begun)
            prepared.settings.update(carried)
            if not on_main(partial(files.changes, prepared.settings)):
                return prepared
    return None


def _device(config: RunConfig) -> torch.device:
    return resolve_device(config.flags.get("device", "auto"))


def _resume(prepared: Prepared, files: RunFiles, console: Console) -> Record:
    config = prepared.config
    if not on_main(lambda: files.has_checkpoint):
        console.print(f"{config.method.name} saved no checkpoint, so its run starts again")
        if "resumed_in" in prepared.settings:
            prepared.settings["precision"] = prepared.settings.pop("resumed_in")
        prepared.settings.pop("release", None)
        on_main(lambda: files.start(prepared.settings))
        return Record()
    # `claim` has compared the precision.
    saved = prepared.strategy.load(files.checkpoint, allow=["precision"])
    on_main(lambda: files.rewind_events(saved["events"]))
    if own := prepared.settings.get("own_method"):
        versions = file_versions(on_main(files.settings)) - {own["sha256"]}
        own["earlier_sha256"] = sorted(versions, key=str)
        on_main(lambda: write_json(files.description, prepared.settings))
    record = Record(**saved["record"])
    console.print(f"Resuming after {prepared.strategy.clock.train_iterations} updates")
    return record


def _train(
    prepared: Prepared,
    files: RunFiles,
    record: Record,
    console: Console,
    still_held: Callable[[], None],
) -> Results:
    config, strategy, data = prepared.config, prepared.strategy, prepared.data
    resolved, images = prepared.settings, config.scenario.count_images(data, prepared.benchmark)
    console.print(
        f"{config.method.name}: {images} training images, "
        f"{len(data.class_names)} classes, {config.run.tasks} {config.scenario.phase_name}(s), "
        f"on {resolved['device']} in {resolved.get('resumed_in', resolved['precision'])}"
    )
    with ExitStack() as stack:
        bar = ProgressLogger(stack.enter_context(Progress(console=console, transient=True)))
        board = None if distributed.rank() else Board(files.tensorboard)
        if board is not None:
            stack.enter_context(closing(board.writer))
            strategy.evaluator.loggers = [board, bar, *config.own("loggers")]
            if not (record.pieces or record.matrix):
                board.describe(prepared.settings)

        def save() -> None:
            still_held()
            if board is not None:
                board.writer.flush()
            strategy.save(files.checkpoint, {"record": vars(record), "events": files.event_sizes()})

        train_through(prepared, record, bar, board, save)
    return results_of(prepared, record)
