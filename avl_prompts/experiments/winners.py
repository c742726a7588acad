"""The best combination of each method in a sweep, and the command that tests it."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from avl_prompts.config.options import as_typed
from avl_prompts.experiments.comparison import Candidate, Plan
from avl_prompts.experiments.flags import GENERAL
from avl_prompts.experiments.results import Results
from avl_prompts.experiments.values import flag_words
from avl_prompts.text import as_command

# These change the problem, and not how it is solved. Each of their values has its own winners.
_OF_THE_STREAM = (
    *("data", "scenario", "tasks", "first_task_classes", "shots", "domains", "class_order"),
    *("class_order_seed", "first_classes", "train_per_class", "test_per_class", "split"),
    *("split_seed", "test_list", "preset"),
)
_OF_THE_SWEEP = ("out", "validation", "resume", "overwrite")


@dataclass(frozen=True)
class Winner:
    method: str
    """As a command names it."""
    label: str
    """The method's name, with its own options and those that were chosen."""
    chosen: dict[str, Any]
    """The grid's values, by dotted name."""
    final_accuracy: float
    """In percent, on validation images: the mean over seeds and class orders."""
    rivals: int
    """How many other combinations it was compared with."""
    options: dict[str, Any]
    """All that was set for it, as keywords of `run` and `compare`, to test it in Python."""
    command: str
    """Trains it on all training images, and evaluates it on the test images."""


def winners_of(plan: Plan, finished: Mapping[Path, Results]) -> list[Winner]:
    """A combination with a failed run cannot win. Of equal ones, the first in the grid wins."""
    contests: dict[str, list[tuple[float, Candidate]]] = defaultdict(list)
    for candidate in plan.candidates if plan.is_sweep else ():
        folders = [run.out for run in plan if run.out.parent == candidate.settings.out]
        if all(folder in finished for folder in folders):
            accuracy = fmean(finished[folder].final_accuracy or 0 for folder in folders)
            entry, stream = candidate.entry, [candidate.chosen.get(k) for k in _OF_THE_STREAM]
            contests[repr((entry.named, entry.words, stream))].append((accuracy, candidate))
    return [
        _winner(plan, *max(scored, key=lambda pair: round(pair[0], 9)), len(scored) - 1)
        for scored in contests.values()
    ]


def _winner(plan: Plan, accuracy: float, candidate: Candidate, rivals: int) -> Winner:
    settings, named = candidate.settings, candidate.entry.named
    options = {k: v for k, v in settings.flags().items() if k not in _OF_THE_SWEEP}
    # A value at its default still names the folder, which another winner may otherwise share.
    own = {
        k: (options | candidate.chosen)[k] for k in candidate.own if k in options | candidate.chosen
    }
    shared = {flag: value for flag, value in options.items() if flag not in own}
    shared["seeds"] = plan.seeds
    if plan.class_order_seeds:
        shared["class_order_seeds"] = plan.class_order_seeds
    out = plan.out if plan.out.name not in ("", "..") else plan.out.resolve()
    entry = f"{named} {shlex.join(_typed(own))}".strip()
    command = as_command(
        ["avl-prompts", "compare", entry, *_typed(shared | {"out": f"{out}-test"})]
    )
    return Winner(named, candidate.label, candidate.chosen, accuracy, rivals, options, command)


def _typed(flags: Mapping[str, Any]) -> list[str]:
    words = []
    for flag, value in flags.items():
        if GENERAL.get(flag) is bool:
            words.append(as_typed(flag if value else f"no_{flag}"))
        else:
            words += flag_words(flag, value)
    return words
