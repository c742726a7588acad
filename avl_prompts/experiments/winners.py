"""The best combination of each method in a sweep, and the command that tests it."""

import shlex
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from avl_prompts.config.options import as_typed
from avl_prompts.config.values import flag_words
from avl_prompts.experiments.comparison import Candidate, Plan
from avl_prompts.experiments.config import OF_ONE_COMMAND, SWITCHES, flags_that_shape
from avl_prompts.experiments.results import Results
from avl_prompts.text import as_command


@dataclass(frozen=True)
class Winner:
    method: str
    """The method, as a command names it."""
    label: str
    """The method's name, with its own options and those that were chosen."""
    chosen: dict[str, Any]
    """The grid's values, by dotted name."""
    final_accuracy: float
    """The percentage on validation images, as a mean over seeds and class orders."""
    rivals: int
    """How many other combinations it was compared with."""
    options: dict[str, Any]
    """All that was set for it, as keywords of `run` and `compare`, to test it in Python."""
    command: str
    """Trains it on all training images, and evaluates it on the test images."""


def winners_of(plan: Plan, outcomes: Mapping[Path, Results | str]) -> list[Winner]:
    """There are none until each run has finished or diverged. The first of equal ones wins.

    Accuracies in different protocols cannot be compared, so each protocol has its own winners.
    """
    finished = {folder: run for folder, run in outcomes.items() if not isinstance(run, str)}
    errors = [str(outcomes.get(c.run.out)) for c in plan if c.run.out not in finished]
    if not all(error.startswith(FloatingPointError.__name__) for error in errors):
        return []
    contests: dict[str, list[tuple[float, Candidate]]] = defaultdict(list)
    for candidate in plan.candidates if plan.is_sweep else ():
        folders = [c.run.out for c in plan if c.run.out.parent == candidate.config.run.out]
        if all(folder in finished for folder in folders):
            accuracy = fmean(finished[folder].final_accuracy or 0 for folder in folders)
            protocol = [candidate.chosen.get(flag) for flag in flags_that_shape("protocol")]
            contests[repr((candidate.entry.named, candidate.entry.words, protocol))].append(
                (accuracy, candidate)
            )
    return [
        _winner(plan, *max(scored, key=lambda pair: round(pair[0], 9)), len(scored) - 1)
        for scored in contests.values()
    ]


def _winner(plan: Plan, accuracy: float, candidate: Candidate, rivals: int) -> Winner:
    given, named = candidate.config.given, candidate.entry.named
    options = {k: v for k, v in given.items() if k not in (*OF_ONE_COMMAND, "validation")}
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
        if flag in SWITCHES:
            words.append(as_typed(flag if value else f"no_{flag}"))
        else:
            words += flag_words(flag, value)
    return words
