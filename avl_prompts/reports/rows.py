"""The rows of a protocol's table: which ones it shows, and their numbers."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, stdev

from avl_prompts.config.options import nearest
from avl_prompts.evaluation.matrix import all_known, mean
from avl_prompts.reports.protocol import Protocol, Variant
from avl_prompts.reports.published import published
from avl_prompts.text import printable

MEASURED = "measured"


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
        and any(figure.shares_protocol(variant.settings) for variant in protocol.variants)
    }
    published_rows = [
        Row(
            f"{figure.method} (published)",
            f"published: {figure.source}, {figure.backbone}",
            figure.accuracy,
            figure.forgetting,
            buffer=figure.buffer,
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
    )


def with_methods(protocols: Sequence[Protocol], names: Sequence[str]) -> list[Protocol]:
    """Keep the rows that `--methods` names, in that order, or all rows if it names none.

    A method's name chooses all its rows, and a row's name chooses that row.
    """
    if not names:
        return list(protocols)
    known = [*dict.fromkeys(n for p in protocols for v in p.variants for n in _names_of(v))]
    names = [printable(name) for name in names]
    for name in names:
        if name not in known:
            raise ValueError(
                f"--methods names {name!r}, which no run in these folders has."
                f"{nearest(name, known)} The choices are: {'; '.join(known)}"
            )
    chosen = []
    for protocol in protocols:
        everyone = dict(enumerate(protocol.variants))
        shown = {i: v for name in names for i, v in everyone.items() if name in _names_of(v)}
        left_out = [variant for i, variant in everyone.items() if i not in shown]
        if shown:
            chosen.append(replace(protocol, variants=[*shown.values()], left_out=left_out))
    return chosen


def _names_of(variant: Variant) -> tuple[str, str]:
    return printable(variant.settings["method"]), printable(variant.label)
