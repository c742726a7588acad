"""Merge a command's arguments, its --config and what it resumes into runs. Imports no torch."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from avl_prompts.experiments.comparison import Plan, plan_of, why_not_shared
from avl_prompts.experiments.config_file import read_toml
from avl_prompts.experiments.flags import settings_for
from avl_prompts.experiments.request import (
    Entry,
    Named,
    Request,
    has_grid,
    option_of,
    overriding,
    read_entry,
    refuse_out_and_seed,
)
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.experiments.stored import find_stored, read_stored
from avl_prompts.experiments.values import checked

_ORDERS = {"class_order_seed", "class_order_seeds"}


def plan_run(
    method: Named | None, flags: Mapping[str, Any], config: str | Path | None = None
) -> RunSettings:
    typed = {k: v for k, v in flags.items() if k != "seed"}
    typed |= {"seeds": [flags["seed"]]} if "seed" in flags else {}
    request = _request("run", [method] if method else [], typed, config)
    if len(request.entries) != 1:
        several = ", but the file has several. Name one, or use compare." if request.entries else ""
        raise ValueError(f"run needs one method{several}")
    (entry,) = request.entries
    refuse_out_and_seed(entry.method, entry.flags)
    merged = overriding(entry.flags, request.flags)
    seeds = checked("seed", merged.pop("seeds", [0]), tuple[int, ...])
    if len(seeds) != 1 or merged.pop("class_order_seeds", None) or has_grid(merged):
        raise ValueError(
            "Several seeds, class_order_seeds and a grid are for compare. Use avl-prompts "
            "compare, or give run one --seed and no grid."
        )
    return replace(settings_for(entry.method, {"seed": seeds[0]} | merged), **request.inherited)


def plan_comparison(
    methods: Iterable[Named], flags: Mapping[str, Any], config: str | Path | None = None
) -> Plan:
    return plan_of(_request("compare", methods, flags, config))


def _request(
    command: str, methods: Iterable[Named], flags: Mapping[str, Any], config: str | Path | None
) -> Request:
    request = Request([read_entry(method) for method in methods], flags)
    if config is not None:
        path = Path(config).expanduser()
        if not path.is_file():
            raise ValueError(f"--config needs a TOML file or a run.json, and {path} is no file")
        if path.suffix.lower() == ".json":
            request = _over_stored(request, path)
        else:
            request = _over(request, _selected(read_toml(path), request))
    if "out" not in request.flags:
        raise ValueError("--out is required")
    if checked("resume", request.flags.get("resume", False), bool) and not _is_whole(request):
        out = checked("out", request.flags["out"], Path).expanduser()
        request = _over_stored(request, find_stored(out, command))
        # The folder itself refuses settings that differ from its own.
        request = replace(request, inherited={**request.inherited, "repeats": None})
    return request


def _is_whole(request: Request) -> bool:
    """Whether it names its methods and their data, so that it takes nothing from its folder."""
    has_data = ("data" in map(option_of, [*request.flags, *e.flags]) for e in request.entries)
    return bool(request.entries) and all(has_data)


def _over_stored(request: Request, path: Path) -> Request:
    """The methods that are named only stand for the stored ones."""
    return _over(replace(request, entries=[]), read_stored(path, request))


def _over(upper: Request, lower: Request) -> Request:
    """`lower` has the methods. `upper` overrides its shared options and the methods' own."""
    flags = dict(lower.flags)
    if _ORDERS & {*map(option_of, upper.flags)}:
        flags = {flag: value for flag, value in flags.items() if option_of(flag) not in _ORDERS}
    entries = [e if e in upper.entries else e.overridden(upper.flags) for e in lower.entries]
    return Request(entries, overriding(upper.flags, flags), lower.inherited)


def _selected(file: Request, typed: Request) -> Request:
    """The file for the methods that are typed. A bare name keeps its options from the file."""
    if not typed.entries:
        return file
    entries: list[Entry] = []
    for entry in typed.entries:
        namesakes = [own for own in file.entries if own.method == entry.method and not entry.flags]
        entries += namesakes or [entry]

    def is_taken(flag: str, by: Iterable[Entry]) -> bool:
        return any(not why_not_shared(e.method, file.flags, e.flags, option_of(flag)) for e in by)

    # What is only for the methods that are left out goes with them.
    unused = {k for k in file.flags if is_taken(k, file.entries) and not is_taken(k, entries)}
    return Request(entries, {k: v for k, v in file.flags.items() if k not in unused})
