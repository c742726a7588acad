"""The settings of `compare`, as those of its runs. Light to import."""

import hashlib
import re
import shlex
from dataclasses import dataclass, fields, replace

import tyro
from tyro.conf import Positional

from avl_prompts.checks import check_choice
from avl_prompts.experiments import methods
from avl_prompts.experiments.settings import Options, RunSettings, chosen, updated

_SHARED = {option.name for option in fields(Options)}
_PLUGIN_OPTIONS = ("projection.", "contrast.", "consolidate_every")
_NAME_LENGTH = 80


@dataclass(frozen=True, kw_only=True)
class CompareSettings(Options):
    """Run several methods and seeds on one stream, each into OUT/METHOD/seedN.

    Runs that have finished with the same settings are kept, even with --overwrite. An option goes
    to the methods that take it.
    """

    methods: Positional[tuple[str, ...]]
    """The methods of run. Quote one with options of its own, as in "ewc --lr 3e-5"."""
    seeds: tuple[int, ...] = (0,)
    """One run of each method for each."""


def runs_of(settings: CompareSettings) -> list[RunSettings]:
    """Seed by seed, so that a comparison that is cut short has all its methods."""
    shared = {k: v for k, v in chosen(settings).items() if k.split(".")[0] in _SHARED}
    entries = [shlex.split(entry) or [""] for entry in dict.fromkeys(settings.methods)]
    if not entries or not settings.seeds:
        raise ValueError("compare needs at least one method and one seed")
    for method, *_ in entries:
        check_choice("a method", method, sorted(methods.METHODS))
    for option in shared:
        if all(objections := [_objection(method, option) for method, *_ in entries]):
            raise ValueError(f"{objections[0]}, and no other method of the comparison takes it")
    variants = {}
    for method, *own in entries:
        out = settings.out / _folder_name([method, *own])
        taken = {k: v for k, v in shared.items() if not _objection(method, k)}
        run = RunSettings(method=method, data=settings.data, out=out)  # type: ignore[arg-type]
        run = updated(run, taken | {"out": out})
        if own:
            run = tyro.cli(RunSettings, prog=method, args=[method, *own], default=run)
        if run.out != out or run.seed:
            raise ValueError(f"{method} cannot have an --out or a --seed of its own")
        variants[out] = run
    return [
        replace(run, seed=seed, out=out / f"seed{seed}")
        for seed in dict.fromkeys(settings.seeds)
        for out, run in variants.items()
    ]


def _objection(method: str, option: str) -> str | None:
    if method == "best" and option.startswith(_PLUGIN_OPTIONS):  # It would add a plugin unasked.
        return f"The method best takes {option} only in quotes with its name"
    return methods.objection(method, option)


def _folder_name(words: list[str]) -> str:
    """Readable, and with a hash wherever that alone could stand for two entries."""
    plain = "_".join(word.removeprefix("--") for word in words)
    safe = re.sub(r"[^a-z0-9_.-]", "-", plain.lower())[:_NAME_LENGTH]
    return safe if safe == plain else f"{safe}-{hashlib.sha256(plain.encode()).hexdigest()[:6]}"
