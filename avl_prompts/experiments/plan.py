"""Turn a command, with its --config and whatever it resumes, into the runs that it asks for."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from avl_prompts.config.values import checked
from avl_prompts.data.catalogue import check_source
from avl_prompts.experiments.comparison import Plan, refuse_out_and_seed, why_not_shared
from avl_prompts.experiments.config import WHERE_TO_RUN, RunConfig, configure
from avl_prompts.experiments.request import (
    Entry,
    Named,
    Request,
    has_grid,
    option_of,
    overriding,
    read_entry,
    read_toml,
)
from avl_prompts.experiments.stored import find_stored, read_stored

_ORDERS = {"class_order_seed", "class_order_seeds"}


def plan_run(methods: Iterable[Named], flags: Mapping[str, Any]) -> RunConfig:
    typed = {k: v for k, v in flags.items() if k != "seed"}
    typed |= {"seeds": [flags["seed"]]} if "seed" in flags else {}
    request = _request("run", methods, typed)
    if len(request.entries) != 1:
        several = ", but the command or the file has several. Name one, or use compare."
        raise ValueError(f"run needs one method{several if request.entries else ''}")
    (entry,) = request.entries
    refuse_out_and_seed(entry.method, entry.flags)
    merged = overriding(entry.flags, request.flags)
    seeds = checked("seed", merged.pop("seeds", [0]), tuple[int, ...])
    if len(seeds) != 1 or merged.pop("class_order_seeds", None) or has_grid(merged):
        raise ValueError(
            "Several seeds, class_order_seeds and a grid are for compare. Use avl-prompts "
            "compare, or give run one --seed and no grid."
        )
    for flag in merged.keys() & WHERE_TO_RUN:
        raise ValueError(f"--{flag} is for avl-prompts compare, which also takes a single method")
    config = configure(entry.method, {"seed": seeds[0]} | merged, **entry.inherited)
    check_source(config.run.data, config.run.train_list, config.run.test_list)
    return config


def plan_comparison(methods: Iterable[Named], flags: Mapping[str, Any]) -> Plan:
    plan = Plan(_request("compare", methods, flags))
    for run in (candidate.config.run for candidate in plan.candidates):  # Its seeds share these.
        check_source(run.data, run.train_list, run.test_list)
    return plan


def _request(command: str, methods: Iterable[Named], flags: Mapping[str, Any]) -> Request:
    own = {flag: value for flag, value in flags.items() if flag != "config"}
    request = Request([read_entry(method) for method in methods], own)
    if flags.get("config") is not None:
        path = Path(flags["config"]).expanduser()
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
    return Request(entries, overriding(upper.flags, flags))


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
