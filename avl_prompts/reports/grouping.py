"""Find finished runs, sort them into tables and rows, and name each row."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from avl_prompts.config.method import PLUGINS
from avl_prompts.config.options import wide_defaults
from avl_prompts.config.registry import METHODS, TITLES
from avl_prompts.config.values import flatten
from avl_prompts.experiments.config import flags_that_shape
from avl_prompts.experiments.results import (
    INCIDENTAL,
    Results,
    backbone_of,
    recorded_defaults,
    with_absent,
)
from avl_prompts.experiments.scenarios import SCENARIOS
from avl_prompts.reports.protocol import Protocol, Variant, data_name, order_of, stages_of
from avl_prompts.storage.earlier_results import source_of, with_later_figures
from avl_prompts.storage.files import is_ours

Flat = Mapping[str, Any]
# Runs that differ in any of these never share a table, unless the orders are repetitions.
_ORDER = ("class_order", "class_order_seed", "domains")
_PROTOCOL = [flag for flag in flags_that_shape("protocol") if flag not in (*INCIDENTAL, *_ORDER)]
_CAPTIONED = [flag for flag in _PROTOCOL if flag not in ("scenario", "tasks", "first_classes")]
# These are named in the caption where all of a table's runs agree, or else beside the method.
_NOTABLE = ("backbone", "image_size", "epochs", "precision")
_UNSEEN = {*INCIDENTAL, *flags_that_shape("protocol"), *flags_that_shape("nothing")}
_UNSEEN |= {"seed", "data_fingerprint", "backbone_fingerprint"}


def find_runs(folders: Iterable[Path]) -> tuple[dict[Path, Results], list[Path]]:
    """The runs by folder, and the files named results.json that are something else."""
    found: dict[Path, Results] = {}
    others = []
    for folder in folders:
        paths = sorted(folder.expanduser().rglob("results.json"))
        ours = [
            path
            for path in paths
            if is_ours(path) or is_ours(path.with_name("run.json")) or _reads(path)
        ]
        if not ours:
            raise ValueError(
                f"{folder} holds no finished run: there is no run's results.json in it"
            )
        found |= {path.resolve().parent: Results.read(path) for path in ours}
        others += [path for path in paths if path not in ours]
    return found, others


def group_runs(runs: Mapping[Path, Results], mean_over_orders: bool = False) -> list[Protocol]:
    protocols: dict[tuple[str, str], dict[Path, Results]] = defaultdict(dict)
    streams: dict[str, dict[Path, Results]] = defaultdict(dict)
    runs = {path: _completed(run, runs.values()) for path, run in with_later_figures(runs).items()}
    runs = {path: _beside_twin(run, runs.values()) for path, run in runs.items()}
    for path, run in runs.items():
        stream = [run.settings.get(name) or None for name in _PROTOCOL]
        if mean_over_orders or run.settings.get("repeats_orders"):
            stream += [sorted(run.domains or map(len, run.task_classes))]
        else:
            stream += [order_of(run), run.task_classes]
        name = json.dumps([data_name(run), run.classes, stream])
        streams[name][path] = run
    for name, members in streams.items():
        # Runs with different test images share a table only if each seed made its own split.
        by_seed = all(r.settings.get("split_seed") == r.settings["seed"] for r in members.values())
        for path, run in members.items():
            images = (
                source_of(run, runs.values())
                if by_seed
                else run.settings.get("data_fingerprint", "")
            )
            protocols[name, images][path] = run
    namesakes, found = Counter(name for name, _ in protocols), []
    for (name, images), members in protocols.items():
        protocol = _protocol(members)
        facts = [*protocol.facts, f"images={images}"]
        found.append(replace(protocol, facts=facts) if namesakes[name] > 1 else protocol)
    return found


def _completed(run: Results, runs: Iterable[Results]) -> Results:
    """Fill in the options that the run's method has gained since, from its later runs."""
    method = run.settings["method"], run.settings.get("defined_in")
    known = [recorded_defaults(run.settings)]
    if run.settings.get("own_method"):
        known = [
            recorded_defaults(r.settings)
            for r in runs
            if (r.settings["method"], r.settings.get("defined_in")) == method
        ]
    meant = [defaults | absent for defaults, absent in known]
    agreed = {k: v for own in meant for k, v in own.items() if all(m.get(k, v) == v for m in meant)}
    # The caption names these, and says nothing of one that was not recorded.
    agreed = {flag: value for flag, value in agreed.items() if flag not in _NOTABLE}
    settings = with_absent(run.settings, agreed) | {"backbone": _backbone(run, runs)}
    return replace(run, settings=settings)


def _beside_twin(run: Results, runs: Iterable[Results]) -> Results:
    """A script has no flags. It takes those of the first run on the same images and tasks."""

    def stream(own: Results) -> list[Any]:
        settings = map(own.settings.get, ("data_fingerprint", "scenario", "shots"))
        return [*settings, own.task_classes, own.domains]

    if not run.settings.get("from_script"):
        return run
    twins = (other.settings for other in runs if stream(other) == stream(run))
    twin = min(twins, key=lambda settings: bool(settings.get("from_script")))
    flags = (*flags_that_shape("protocol"), "repeats_orders", "source_fingerprint", "bit_depth")
    return replace(run, settings=run.settings | {flag: twin.get(flag) for flag in flags})


def _backbone(run: Results, runs: Iterable[Results]) -> str:
    """One name for the same weights under several paths, and several for different weights."""
    own, others = backbone_of(run.settings), [other.settings for other in runs]
    name = min(other["backbone"] for other in others if backbone_of(other) == own)
    known = {other.get("backbone_fingerprint") for other in others if other["backbone"] == name}
    return f"{name} (weights {own[1] or 'unknown'})" if len(known - {None}) > 1 else name


def _reads(path: Path) -> bool:
    """Whether it is a run's results that another program has written out again."""
    try:
        Results.read(path)
    except (ValueError, OSError):
        return False
    return True


def _protocol(runs: Mapping[Path, Results]) -> Protocol:
    _check_same_images(runs)
    groups: dict[str, dict[tuple[int, str], Path]] = defaultdict(dict)
    for path, run in runs.items():
        # A script may differ in ways that only its label shows.
        label = run.settings.get("from_script") and run.settings["label"]
        seeds = groups[json.dumps([_own(run), label or None], sort_keys=True)]
        seed = run.settings["seed"], order_of(run)
        first = runs[seeds.setdefault(seed, path)]
        # Two seeds may give a few domains the same order, which then counts once.
        by_chance = first.settings.get("class_order_seed") != run.settings.get("class_order_seed")
        if seeds[seed] != path and not by_chance:
            raise ValueError(
                f"{seeds[seed]} and {path} are the same run with the same seed, which would count "
                "twice. Leave one out."
            )
    members = [[runs[seeds[seed]] for seed in sorted(seeds)] for seeds in groups.values()]
    order = {method: place for place, method in enumerate(METHODS)}
    members.sort(key=lambda group: order.get(group[0].settings["method"], len(order)))
    owns = [_own(group[0]) for group in members]
    usual = {name: _most_common([own[name] for own in owns if name in own]) for name in _NOTABLE}
    given = [next(filter(None, (r.settings.get("label") for r in runs)), None) for runs in members]
    variants, exceptions = [], []
    for own, group, name in zip(owns, members, given, strict=True):
        settings, method = group[0].settings, own["method"]
        title = method if settings.get("own_method") else TITLES.get(method, method)
        alike = [other for other, label in zip(owns, given, strict=True) if label == name]
        details = label_of(settings, own, alike, usual).removeprefix(method)
        if name is not None and len(alike) == 1:  # The caption says what its name cannot.
            details = ""
            exceptions += [
                f"{k}={own[k]} for {name}" for k in usual if own.get(k, usual[k]) != usual[k]
            ]
        variants.append(
            Variant(label_of(settings, own, owns, usual), group, (name or title) + details)
        )
    orders = Protocol((), variants).orders
    return Protocol([*_facts(members[0][0], usual, len(orders)), *exceptions], variants)


def _check_same_images(runs: Mapping[Path, Results]) -> None:
    """Runs with the same seed must have had the same images."""
    first: dict[int, tuple[Path, str]] = {}
    for path, run in runs.items():
        if fingerprint := run.settings.get("data_fingerprint"):
            other, known = first.setdefault(run.settings["seed"], (path, fingerprint))
            if known != fingerprint:
                raise ValueError(
                    f"{other} and {path} name the same data, but were run on different images. "
                    "Report them separately."
                )


def _own(run: Results) -> dict[str, Any]:
    return flatten({name: value for name, value in run.settings.items() if name not in _UNSEEN})


def _facts(run: Results, usual: dict[str, Any], orders: int) -> list[str]:
    settings, scenario = run.settings, SCENARIOS[run.settings["scenario"]]
    parts = [
        data_name(run),
        f"{len(run.classes)} classes",
        scenario.title,
        stages_of(run),
        *(f"{name}={settings[name]}" for name in _CAPTIONED if settings.get(name)),
        *(f"{name}={value}" for name, value in usual.items() if value is not None),
    ]
    if orders > 1:
        parts.insert(4, f"mean over {orders} {scenario.shuffles} orders")
    elif run.domains or isinstance(settings.get("class_order"), list | tuple):
        parts.insert(4, order_of(run))
    else:
        parts[4:4] = [f"{k}={settings[k]}" for k in _ORDER if settings.get(k) is not None]
    return parts


def _most_common(values: list[Any]) -> Any:
    return max(values, key=values.count, default=None)


def label_of(settings: Mapping[str, Any], own: Flat, everyone: Sequence[Flat], usual: Flat) -> str:
    """`own` is what tells the run's row from others, and `usual` is what the caption names.

    A setting is shown if it differs from the caption's or from that of a row of the same method.
    Some are shown whenever they are not at their default: those that make it another method, those
    of a plugin that was added, and all of a user's own method.
    """
    method, shown = own["method"], {}
    defaults = {**recorded_defaults(settings)[0], **SCENARIOS[settings["scenario"]].defaults}
    ours = None if settings.get("own_method") else METHODS.get(method)
    specs = ours.specs() if ours else {}
    defaults |= wide_defaults(specs, settings.get("width", 0))
    has = {plugin: bool(settings.get(plugin)) for plugin in PLUGINS}
    switched = [p for p in PLUGINS if has[p] != defaults.get(f"{p}.enabled", False)]
    for flag in {**own, **defaults}:
        group, value = flag.rpartition(".")[0], own.get(flag)
        if not has.get(group, True) or flag.endswith(".enabled"):
            continue
        namesakes = [other for other in everyone if other["method"] == method]
        if group in PLUGINS:
            namesakes = [other for other in namesakes if f"{group}.enabled" in other]
        others = [usual.get(flag, value), *(other.get(flag) for other in namesakes)]
        always = group in switched or (specs[flag].notable if flag in specs else group and not ours)
        if flag in ("release", "additions") or (always and value != defaults.get(flag, value)):
            shown[flag] = "off" if value is None and ours else value
        elif value is not None and any(other != value for other in others):
            shown[flag] = value
    for plugin in switched:
        if not any(flag.startswith(f"{plugin}.") for flag in shown):
            shown[f"{plugin}.enabled"] = has[plugin]
    return f"{method} ({', '.join(f'{k}={v}' for k, v in shown.items())})" if shown else method
