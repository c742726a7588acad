"""Run a comparison's runs in turn, and carry on past those that fail."""

import gc
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from avl_prompts import distributed
from avl_prompts.experiments.results import Results
from avl_prompts.experiments.runner import run
from avl_prompts.experiments.settings import RunSettings


def compare(
    runs: Sequence[RunSettings], console: Console
) -> tuple[dict[Path, Results], dict[Path, str]]:
    """The results and the errors, by output folder."""
    finished, failed = {}, {}
    for number, settings in enumerate(runs, start=1):
        console.rule(f"Run {number} of {len(runs)}: {settings.method}, seed {settings.seed}")
        try:
            finished[settings.out] = run(settings, console, keep_finished=True)
        except Exception as error:
            if distributed.world_size() > 1 and not isinstance(error, FloatingPointError):
                raise  # The processes may no longer be in step.
            failed[settings.out] = f"{type(error).__name__}: {error}"
            console.print(f"Failed. {failed[settings.out]}", soft_wrap=True)
        gc.collect()  # A strategy holds cycles, and with them a backbone's worth of memory.
    return finished, failed
