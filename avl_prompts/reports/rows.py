"""The rows of a protocol's table: which ones it shows, and their numbers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev
from typing import Any

from avl_prompts.config.options import nearest
from avl_prompts.config.registry import TITLES
from avl_prompts.evaluation.matrix import all_known, mean
from avl_prompts.reports.protocol import Protocol, Variant, order_of
from avl_prompts.reports.published import published
from avl_prompts.text import printable

MEASURED = "measured"
_PAIRED = (
    "average_accuracy",
    "final_accuracy",
    "average_incremental_accuracy",
    "forgetting",
    "a_auc",
)


@dataclass(frozen=True)
class Row:
    """One row of a table. A figure that is undefined or unknown is None.

    Deviations are sample standard deviations over runs.
    """

    method: str
    source: str
    accuracy: float | None
    forgetting: float | None
    seeds: int | None = None
    accuracy_std: float | None = None
    forgetting_std: float | None = None
    gap_to_joint: float | None = None
    buffer: int | None = None
    trainable_parameters: float | None = None
    train_seconds: float | None = None
    inference_ms_per_image: float | None = None
    final_accuracy: float | None = None
    final_accuracy_std: float | None = None
    average_incremental_accuracy: float | None = None
    average_incremental_accuracy_std: float | None = None
    runs: int | None = None
    """The number of runs. It equals `seeds`, unless there are several class orders."""
    a_auc: float | None = None
    a_auc_std: float | None = None
    inference_gflops: float | None = None
    peak_training_mb: float | None = None
    state_mb: float | None = None
    difference: float | None = None
    """The mean of its paired differences from the baseline's runs."""
    difference_low: float | None = None
    difference_high: float | None = None
    name: str = ""


@dataclass(frozen=True)
class DomainRow:
    """The accuracy on one domain after the last was learned."""

    method: str
    domain: str
    accuracy: float | None
    accuracy_std: float | None


def rows_of(protocol: Protocol) -> list[Row]:
    """The measured rows, followed by the published figures of the same methods and protocol."""
    figures = {
        (figure.method, figure.options, figure.accuracy, figure.backbone): figure
        for figure in reversed(published())  # Of two tables with one figure, the first is cited.
        if not figure.is_ablation
        and any(figure.shares_protocol(variant.runs[0]) for variant in protocol.variants)
    }
    published_rows = [
        Row(
            f"{figure.method} (published)",
            f"published: {figure.source}, {figure.backbone}",
            figure.accuracy,
            figure.forgetting,
            buffer=figure.buffer,
            name=f"{TITLES[figure.method]} (published)",
        )
        for figure in reversed(figures.values())
    ]
    return [_measured_row(variant, protocol) for variant in protocol.variants] + published_rows


def domain_rows(protocol: Protocol, variant: Variant) -> list[DomainRow]:
    rows = []
    for name in protocol.domains:
        values = [run.accuracy_matrix[-1][(run.domains or []).index(name)] for run in variant.runs]
        rows.append(DomainRow(variant.label, name, mean(values), deviation(values)))
    return rows


def deviation(values: Iterable[float | None]) -> float | None:
    known = all_known(values)
    return stdev(known) if len(known) > 1 else None


def _measured_row(variant: Variant, protocol: Protocol) -> Row:
    runs = variant.runs
    accuracy = fmean(run.average_accuracy for run in runs)
    incremental = [run.average_incremental_accuracy for run in runs]
    bounds = [
        fmean(run.average_accuracy for run in other.runs)
        for other in protocol.everyone
        if other.is_upper_bound
        and all(other.settings[k] == variant.settings[k] for k in ("backbone", "image_size"))
    ]
    return Row(
        variant.label,
        MEASURED,
        accuracy,
        mean(run.forgetting for run in runs),
        seeds=len({run.settings["seed"] for run in runs}),
        accuracy_std=deviation(run.average_accuracy for run in runs),
        forgetting_std=deviation(run.forgetting for run in runs),
        gap_to_joint=max(bounds) - accuracy if bounds else None,
        buffer=(variant.settings.get("baseline") or {}).get("mem_size"),
        trainable_parameters=mean(run.trainable_parameters for run in runs),
        train_seconds=mean(run.train_seconds for run in runs),
        inference_ms_per_image=mean(run.inference_ms_per_image for run in runs),
        final_accuracy=mean(run.final_accuracy for run in runs),
        final_accuracy_std=deviation(run.final_accuracy for run in runs),
        average_incremental_accuracy=mean(incremental),
        average_incremental_accuracy_std=deviation(incremental),
        runs=len(runs),
        a_auc=mean(run.a_auc for run in runs),
        a_auc_std=deviation(run.a_auc for run in runs),
        inference_gflops=_in_units(1e9, (run.inference_flops for run in runs)),
        peak_training_mb=_in_units(1e6, (run.peak_training_bytes for run in runs)),
        state_mb=_in_units(1e6, (run.state_bytes for run in runs)),
        name=variant.name,
        **_paired_difference(variant, protocol),
    )


def _in_units(unit: float, values: Iterable[float | None]) -> float | None:
    return None if (value := mean(values)) is None else value / unit


def paired_metric(protocol: Protocol) -> str:
    """The field of `Results` that differences are taken of: the first chosen one that can be."""
    return next((name for name in protocol.metrics if name in _PAIRED), _PAIRED[0])


def _paired_difference(variant: Variant, protocol: Protocol) -> dict[str, Any]:
    """Student's 95% interval. Both rows must have the same seeds and class orders."""
    if protocol.baseline is None or protocol.baseline is variant:
        return {}
    own, base = (
        {
            (run.settings["seed"], order_of(run)): getattr(run, paired_metric(protocol))
            for run in v.runs
        }
        for v in (variant, protocol.baseline)
    )
    if own.keys() != base.keys() or None in (*own.values(), *base.values()):
        return {}
    steps = [own[pair] - base[pair] for pair in own]
    if len(steps) == 1:
        return {"difference": steps[0]}
    from scipy.special import stdtrit  # It takes a quarter of a second to load.

    reach = float(stdtrit(len(steps) - 1, 0.975)) * stdev(steps) / len(steps) ** 0.5
    middle = fmean(steps)
    return {
        "difference": middle,
        "difference_low": middle - reach,
        "difference_high": middle + reach,
    }


def with_baseline(protocols: Sequence[Protocol], name: str) -> list[Protocol]:
    """Choose the row that `--baseline` names, in each protocol that has it."""
    chosen = []
    for protocol, own in zip(protocols, _named(protocols, name, "--baseline"), strict=True):
        own = [v for v in own if printable(name) in _names_of(v)[1:]] or own
        if len(own) > 1:
            rows = "; ".join(printable(variant.name) for variant in own)
            raise ValueError(f"--baseline {name!r} has several rows. Quote one of them: {rows}")
        chosen.append(replace(protocol, baseline=next(iter(own), None)))
    return chosen


def _named(protocols: Sequence[Protocol], name: str, flag: str) -> list[list[Variant]]:
    """Each protocol's rows of this name or method."""
    found = [[v for v in p.everyone if printable(name) in _names_of(v)] for p in protocols]
    if not any(found):
        known = [*dict.fromkeys(n for p in protocols for v in p.everyone for n in _names_of(v))]
        raise ValueError(
            f"{flag} names {printable(name)!r}, which no run in these folders has."
            f"{nearest(name, known)} The choices are: {'; '.join(known)}"
        )
    return found


def with_methods(protocols: Sequence[Protocol], names: Sequence[str]) -> list[Protocol]:
    """Keep the rows that `--methods` names, in that order, or all rows if it names none.

    A method's name chooses all its rows, and a row's name chooses that row.
    """
    if not names:
        return list(protocols)
    found, chosen = [_named(protocols, name, "--methods") for name in names], []
    for number, protocol in enumerate(protocols):
        shown = {id(variant): variant for own in found for variant in own[number]}
        left_out = [variant for variant in protocol.variants if id(variant) not in shown]
        if shown:
            chosen.append(replace(protocol, variants=[*shown.values()], left_out=left_out))
    return chosen


def _names_of(variant: Variant) -> list[str]:
    return list(map(printable, (variant.settings["method"], variant.label, variant.name)))
