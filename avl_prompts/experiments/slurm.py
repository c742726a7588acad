"""Submit a comparison's missing runs to Slurm as a job array, and collect what has finished."""

import hashlib
import shutil
import subprocess
import time
from collections.abc import Callable
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rich.console import Console

from avl_prompts.experiments.comparison import Plan
from avl_prompts.experiments.config import RunConfig
from avl_prompts.experiments.jobs import Job
from avl_prompts.experiments.results import Results
from avl_prompts.storage.files import sole_writer
from avl_prompts.text import printable

_POLL_SECONDS = 10
_MOST_TIMEOUTS = 20


class _RequeuedJob(Job):
    def checkpoint(self) -> Any:
        """submitit calls this when the job is pre-empted or out of time, and requeues it."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


def run_on_slurm(
    plan: Plan, console: Console, on_accepted: Callable[[], None]
) -> dict[Path, Results | str]:
    """Like `runner.run_all`. Unless it waits, it leaves out the runs that are still queued."""
    if not find_spec("submitit"):
        raise ValueError("--slurm needs one more package: pip install submitit")
    if not shutil.which("sbatch"):
        raise ValueError("--slurm needs Slurm's command sbatch, which is not on the PATH")
    folder = plan.out.expanduser().absolute() / "slurm"
    jobs = [
        _RequeuedJob(run.with_flags(resume=True), on_accepted, folder / _digest(run))
        for run in plan
    ]
    with sole_writer(folder, wait=True):
        queued = _queued(jobs)
        missing = [job for job in jobs if job not in queued and not _has_finished(job)]
        _submit(missing, folder, plan.slurm or ())
    console.print(
        f"Submitted {len(missing)} of {len(jobs)} runs, and {len(queued)} were already queued. "
        f"Their logs are in {printable(str(folder))}",
        soft_wrap=True,
    )
    queued += missing
    with console.status("") as status:
        while queued and plan.wait:
            status.update(f"Waiting for {len(queued)} run(s). Ctrl-C leaves them in the queue.")
            time.sleep(_POLL_SECONDS)
            try:
                queued = _queued(queued)
            except OSError as error:  # A busy controller may not answer in time.
                console.print(str(error), soft_wrap=True)
    return {
        job.config.run.out: job.outcome() or f"Its job {_id(job)} was cancelled or killed"
        for job in jobs
        if job not in queued
    }


def _submit(jobs: list[Any], folder: Path, options: tuple[str, ...]) -> None:
    import submitit

    pairs = (option.partition("=") for option in options)
    own = {name.replace("-", "_"): value if sign else True for name, sign, value in pairs}
    executor = submitit.SlurmExecutor(folder, max_num_timeout=_MOST_TIMEOUTS)
    # Without a time, the partition's own limit holds, and not submitit's five minutes.
    executor.update_parameters(job_name="avl-prompts", time=None, additional_parameters=own)
    for job in jobs:
        for suffix in ("json", "error", "id"):
            job.file(suffix).unlink(missing_ok=True)
    try:
        submitted = executor.submit_array(jobs) if jobs else []
    except submitit.core.utils.FailedJobError as error:
        raise ValueError(f"Slurm has refused the jobs: {error}") from error
    for job, handle in zip(jobs, submitted, strict=True):
        job.file("id").write_text(handle.job_id, "ascii")


def _queued(jobs: list[_RequeuedJob]) -> list[_RequeuedJob]:
    """submitit would ask `sacct`, which not every cluster has."""
    command = ["squeue", "--me", "--array", "--noheader", "--format=%i"]
    answer = subprocess.run(command, capture_output=True, text=True)
    if answer.returncode:
        raise OSError(f"squeue has failed: {answer.stderr.strip()}")
    return [job for job in jobs if _id(job) in answer.stdout.split()]


def _id(job: Job) -> str | None:
    return job.file("id").read_text("ascii") if job.file("id").exists() else None


def _has_finished(job: Job) -> bool:
    """Only a job can check the images and the weights, so `--overwrite` submits it again."""
    outcome, stored = job.outcome(), job.config.run.out.expanduser() / "results.json"
    if job.config.run.overwrite or not isinstance(outcome, Results) or not stored.exists():
        return False
    return Results.read(stored).settings == outcome.settings


def _digest(config: RunConfig) -> str:
    run = replace(config.run, resume=False, overwrite=False)
    asked = config.method.name, config.method.sha256, run, config.options, config.plugins
    return hashlib.sha256(ascii(asked).encode()).hexdigest()[:16]
