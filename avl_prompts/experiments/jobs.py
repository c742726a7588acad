"""Run a comparison's runs side by side, each in a process of its own."""

import os
import pickle
import signal
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from rich.console import Console
from rich.progress import Progress, TaskID, TextColumn, TimeElapsedColumn
from rich.table import Column

from avl_prompts.experiments import runner
from avl_prompts.experiments.config import RunConfig
from avl_prompts.experiments.results import Results
from avl_prompts.storage.files import write_atomically
from avl_prompts.text import printable, terminal


@dataclass(frozen=True)
class Job:
    """One run, for another process to call. Its files are named `stem` with several suffixes."""

    config: RunConfig
    on_accepted: Callable[[], None]
    stem: Path

    def __call__(self) -> None:
        outcome = runner.attempt(self.config, terminal(), self.on_accepted)
        if isinstance(outcome, Results):
            outcome.write(self.file("json"))
        else:
            write_atomically(self.file("error"), os.fsencode(outcome))

    def file(self, suffix: str) -> Path:
        return self.stem.with_suffix(f".{suffix}")

    def outcome(self) -> Results | str | None:
        """Its results or its error. None if it has not ended, or was killed."""
        if self.file("json").exists():
            return Results.read(self.file("json"))
        return os.fsdecode(self.file("error").read_bytes()) if self.file("error").exists() else None


def run_side_by_side(
    runs: Sequence[RunConfig], count: int, console: Console, on_accepted: Callable[[], None]
) -> dict[Path, Results | str]:
    """Like `runner.run_all`, with `count` runs at a time. An interruption stops them all."""
    count, outcomes = min(count, len(runs)), {}
    columns = [
        TextColumn(text, markup=False, table_column=Column(no_wrap=True, ratio=1))
        for text in ("{task.description}", "{task.fields[latest]}")
    ]
    with (
        TemporaryDirectory() as folder,
        Progress(
            *columns, TimeElapsedColumn(), console=console, transient=True, expand=True
        ) as table,
    ):
        waiting = deque(Job(run, on_accepted, Path(folder, str(i))) for i, run in enumerate(runs))
        for job in waiting:
            job.file("pickle").write_bytes(pickle.dumps(job))
        total = table.add_task(f"{len(runs)} runs", latest="")
        running: dict[int, tuple[Job, subprocess.Popen[bytes], TaskID]] = {}
        try:
            while waiting or running:
                for slot in sorted({*range(count)} - {*running})[: len(waiting)]:
                    job = waiting.popleft()
                    row = table.add_task(printable(job.config.label), latest="")
                    running[slot] = job, _start(job, slot, count), row
                time.sleep(0.1)
                for slot, (job, process, row) in [*running.items()]:
                    status, log = process.poll(), job.file("log").read_text("utf-8", "replace")
                    table.update(row, latest=log.rstrip().rpartition("\n")[2])
                    if status is not None:
                        killed = f"Its process ended with the status {status}"
                        outcomes[job.config.run.out] = job.outcome() or killed
                        runner.announce(job.config, len(outcomes), len(runs), console)
                        console.print(log.rstrip(), soft_wrap=True)
                        table.remove_task(running.pop(slot)[2])
                table.update(total, latest=f"{len(outcomes)} ended, {len(waiting)} waiting")
        finally:
            for _, process, _ in running.values():
                process.terminate()
            for _, process, _ in running.values():
                process.wait()
    return {run.run.out: outcomes[run.run.out] for run in runs}


def _start(job: Job, slot: int, count: int) -> "subprocess.Popen[bytes]":
    """Start the job with its share of the threads, on the GPU whose turn `slot` is."""
    threads = str(max(torch.get_num_threads() // count, 1))
    own = {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads, "PYTHONIOENCODING": "utf-8"}
    if (gpus := torch.cuda.device_count()) and ":" not in job.config.flags.get("device", ""):
        listed = os.environ.get("CUDA_VISIBLE_DEVICES")
        own["CUDA_VISIBLE_DEVICES"] = listed.split(",")[slot % gpus] if listed else str(slot % gpus)
    command = [sys.executable, "-P", "-m", __name__, str(job.file("pickle"))]
    with job.file("log").open("wb") as log:
        # In a session of its own, it hears of Ctrl-C only once, from this process.
        return subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | own, start_new_session=True
        )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        pickle.loads(Path(sys.argv[1]).read_bytes())()
