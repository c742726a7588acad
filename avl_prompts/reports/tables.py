"""A protocol's tables as cells of text, and the notes that say how to read them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from avl_prompts.reports.protocol import Protocol
from avl_prompts.reports.rows import MEASURED, DomainRow, Row, domain_rows, paired_metric, rows_of
from avl_prompts.text import printable


@dataclass(frozen=True)
class Cell:
    text: str
    is_best: bool = False


@dataclass(frozen=True)
class Table:
    header: list[Cell]
    measured: list[list[Cell]]
    published: list[list[Cell]]
    groups: Sequence[tuple[str, int]] = ()
    """Headings above the header, each with the number of columns that it spans."""


@dataclass(frozen=True)
class _Column:
    title: str
    field: str
    best: Callable[[Iterable[float]], float] | None
    style: str = ".2f"


_RESULTS = {
    "average_accuracy": _Column("Average accuracy", "accuracy", max),
    "forgetting": _Column("Forgetting", "forgetting", min),
    "gap_to_joint": _Column("Gap to joint", "gap_to_joint", min),
    "final_accuracy": _Column("Final accuracy", "final_accuracy", max),
    "average_incremental_accuracy": _Column(
        "Average incremental", "average_incremental_accuracy", max
    ),
    "a_auc": _Column("A_AUC", "a_auc", max),
}
_COSTS = {
    "buffer": _Column("Buffer", "buffer", None, "d"),  # The best is no buffer, which has no figure.
    "trainable_parameters": _Column("Trainable", "trainable_parameters", min, ",.0f"),
    "state": _Column("State (MB)", "state_mb", min, ",.1f"),
    "training_time": _Column("Training (s)", "train_seconds", min, ",.0f"),
    "training_memory": _Column("Peak memory (MB)", "peak_training_mb", min, ",.0f"),
    "inference_time": _Column("Inference (ms)", "inference_ms_per_image", min, ".3g"),
    "inference_flops": _Column("Inference (GFLOPs)", "inference_gflops", min, ".3g"),
}
METRICS = _RESULTS | _COSTS
"""The columns that `--metrics` chooses from."""
_DIFFERENCE = _Column("Difference [95% interval]", "difference", None, "+.2f")
_NOTHING = "n/a"
_DATASETS = {"cifar100": "CIFAR-100", "imagenet-r": "ImageNet-R", "cub200": "CUB-200"}


def tables_of(protocol: Protocol, narrow: bool = False) -> list[Table]:
    """The chosen columns, or the results and then the costs. `narrow` tables fit a terminal."""
    rows = rows_of(protocol)
    results = [_count_column(protocol), *_result_columns(protocol, rows)[0]]
    parts = [results, [] if protocol.metrics else _filled(_COSTS.values(), rows)]
    if narrow:
        parts = [part[start : start + 4] for part in parts for start in range(0, len(part), 4)]
    return [_table(protocol, rows, columns) for columns in parts if columns]


def side_by_side(protocols: Sequence[Protocol]) -> Table:
    """One table with a group of columns for each protocol. Rows of one name share a line."""
    tables = []
    for protocol in protocols:
        chosen = _with_few_metrics(protocol)
        rows = rows_of(chosen)
        tables.append(_table(chosen, rows, _result_columns(chosen, rows)[0]))

    def joined(sections: list[list[list[Cell]]]) -> list[list[Cell]]:
        lines: dict[tuple[Cell, int], list[list[Cell]]] = {}
        for number, section in enumerate(sections):
            for place, (name, *cells) in enumerate(section):
                key = name, sum(line[0] == name for line in section[:place])
                empty = [[Cell(_NOTHING)] * (len(table.header) - 1) for table in tables]
                lines.setdefault(key, empty)[number] = cells
        return [[name, *chain(*cells)] for (name, _), cells in lines.items()]

    groups = zip(_headings(protocols), (len(table.header) - 1 for table in tables), strict=True)
    return Table(
        [tables[0].header[0], *(cell for table in tables for cell in table.header[1:])],
        joined([table.measured for table in tables]),
        joined([table.published for table in tables]),
        [(printable(", ".join(heading)), span) for heading, span in groups if span],
    )


def _with_few_metrics(protocol: Protocol) -> Protocol:
    return replace(protocol, metrics=protocol.metrics or ("average_accuracy", "forgetting"))


def _headings(protocols: Sequence[Protocol]) -> list[list[str]]:
    """What tells each protocol from the others: its data if that does, and else more."""
    headings, has_several = [], len({protocol.facts[0] for protocol in protocols}) > 1
    for protocol in protocols:
        name = protocol.facts[0]
        rivals = [other.facts for other in protocols if other.facts[0] == name]
        own = [fact for fact in protocol.facts if not all(fact in facts for facts in rivals)]
        headings.append([_DATASETS.get(name, name)] * (has_several or not own) + own)
    return headings


def domain_table(protocol: Protocol, part: slice = slice(None)) -> Table:
    by_domain = zip(*(domain_rows(protocol, v)[part] for v in protocol.variants), strict=True)
    columns = [
        _column_cells(protocol, rows, _Column(rows[0].domain, "accuracy", max))
        for rows in by_domain
    ]
    return _from_columns(protocol, [variant.name for variant in protocol.variants], columns)


def with_deviation(value: float | None, deviation: float | None, style: str = ".2f") -> str:
    number = _NOTHING if value is None else format(value, style)
    return number + ("" if deviation is None else f" ± {deviation:{style}}")


def _count_column(protocol: Protocol) -> _Column:
    return _Column("Runs" if len(protocol.orders) > 1 else "Seeds", "runs", None, "d")


def _filled(columns: Iterable[_Column], rows: Sequence[Row]) -> list[_Column]:
    return [own for own in columns if any(getattr(row, own.field) is not None for row in rows)]


def _result_columns(protocol: Protocol, rows: Sequence[Row]) -> tuple[list[_Column], list[str]]:
    """The columns that are not empty and repeat no other, and a note on each that repeats one."""
    columns, notes, shown = [], [], dict[Any, _Column]()
    for column in _filled([METRICS[name] for name in protocol.metrics or _RESULTS], rows):
        cells = _column_cells(protocol, rows, column)[1 : 1 + len(protocol.variants)]
        first = shown.setdefault((column.best, *cells), column)
        if first is column or column in _COSTS.values() or first in _COSTS.values():
            columns.append(column)
        else:
            notes.append(f"{column.title} equals {first.title.lower()}, and is left out")
    return columns + _filled([_DIFFERENCE], rows), notes


def _table(protocol: Protocol, rows: Sequence[Row], columns: Sequence[_Column]) -> Table:
    rows = [
        row
        for row in rows
        if row.source == MEASURED or _filled(columns, [replace(row, buffer=None)])
    ]
    cells = [_column_cells(protocol, rows, column) for column in columns]
    return _from_columns(protocol, [row.name for row in rows], cells)


def _from_columns(protocol: Protocol, names: list[str], columns: list[list[Cell]]) -> Table:
    first = [Cell(printable(name)) for name in ("Method", *names)]
    header, *lines = map(list, zip(first, *columns, strict=True))
    return Table(header, lines[: len(protocol.variants)], lines[len(protocol.variants) :])


def _column_cells(
    protocol: Protocol, rows: Sequence[Row | DomainRow], column: _Column
) -> list[Cell]:
    """A column's title and cells. `rows` has one row per variant, and then the published rows.

    Figures are compared as they are printed. Upper bounds and published figures do not compete,
    and a figure with nothing to compete against is not the best.
    """
    values = [getattr(row, column.field) for row in rows]
    cells = [
        Cell(with_deviation(value, getattr(row, f"{column.field}_std", None), column.style))
        for row, value in zip(rows, values, strict=True)
    ]
    for place, row in enumerate(rows if column is _DIFFERENCE else ()):
        if isinstance(row, Row) and row.difference_low is not None:
            ends = f"[{row.difference_low:+.2f}, {row.difference_high:+.2f}]"
            cells[place] = Cell(f"{cells[place].text} {ends}")
    printed = {
        place: float(format(values[place], column.style.lstrip(",")))
        for place, variant in enumerate(protocol.variants)
        if values[place] is not None and not variant.is_upper_bound
    }
    if column.best and len(printed) > 1:
        best = column.best(printed.values())
        cells = [replace(cell, is_best=printed.get(i) == best) for i, cell in enumerate(cells)]
    return [Cell(printable(column.title)), *cells]


def notes_of(protocol: Protocol, explain: bool = True) -> list[str]:
    """The sentences under a protocol's tables. With `explain`, they define the measures too."""
    rows = rows_of(protocol)
    sources = dict.fromkeys(row.source for row in rows if row.source != MEASURED)
    notes = [
        *_notes_on_runs(protocol),
        *(_notes_on_measures(protocol) if explain else ()),
        *_result_columns(protocol, rows)[1],
        *_notes_on_differences(protocol),
        *_notes_on_bold(protocol),
        *_notes_on_costs(protocol),
        *(
            f"The runs of {v.name} come from several versions of its file"
            for v in protocol.variants
            if v.mixes_versions
        ),
        *(source[0].upper() + source[1:] for source in sources),
    ]
    return [printable(f"{note}.") for note in notes]


def joint_notes(protocols: Sequence[Protocol]) -> list[str]:
    """The notes of a table that holds them all. What they have in common is said once."""
    parts = [protocol.facts[1:] for protocol in protocols]
    notes = [notes_of(_with_few_metrics(protocol), explain=False) for protocol in protocols]
    shared, common = (
        [s for s in own[0] if all(s in other for other in own)] for own in (parts, notes)
    )
    counts = sorted({len(variant.runs) for p in protocols for variant in p.variants})
    lines = [f"Runs per figure: {' or '.join(map(str, counts))}.", *common]
    for facts, own, said in zip(_headings(protocols), parts, notes, strict=True):
        heading, rest = ", ".join(facts), [part for part in own if part not in (*shared, *facts)]
        lines += [f"{heading}: {', '.join(rest)}."] * bool(rest)
        lines += [f"{heading}: {note}" for note in said if note not in common]
    return list(map(printable, lines + [f"All: {', '.join(shared)}."] * bool(shared)))


def _notes_on_differences(protocol: Protocol) -> list[str]:
    if protocol.baseline is None:
        return []
    return [
        f"Differences are in {METRICS[paired_metric(protocol)].title.lower()} from "
        f"{protocol.baseline.name}, paired by seed and order, with Student's interval. A row with "
        "other seeds has none"
    ]


def _notes_on_costs(protocol: Protocol) -> list[str]:
    if protocol.metrics and _COSTS.keys().isdisjoint(protocol.metrics):
        return []
    runs = (run for variant in protocol.variants for run in variant.runs)
    machines = dict.fromkeys(name for run in runs for name in run.hardware.split(" and "))
    return [
        f"Times and memory were measured on {' and '.join(machines)}, and inference is per image",
        "State is what a method keeps between tasks, apart from a frozen backbone",
    ]


def _notes_on_runs(protocol: Protocol) -> list[str]:
    note = "Figures are percentages, as mean ± sample standard deviation over seeds"
    orders = protocol.orders
    if len(orders) == 1:
        return [note]
    partial = [variant for variant in protocol.variants if len(variant.orders) < len(orders)]
    return [
        f"{note} and {protocol.scenario.shuffles} orders ({', '.join(orders)})",
        *(f"The runs of {v.name} cover only {', '.join(v.orders)}" for v in partial),
    ]


def _notes_on_measures(protocol: Protocol) -> list[str]:
    if not protocol.scenario.has_tasks:
        a_auc = "A_AUC is the mean accuracy on the classes seen, after every 1,000 images"
        notes = ["Average and final accuracy are both over all test images"]
        return notes + [a_auc] * protocol.scenario.has_a_auc
    task = protocol.scenario.phase_name
    unknown = any(run.final_accuracy is None for v in protocol.variants for run in v.runs)
    lacking = [
        "Older runs lack final and average incremental accuracy if they did not record their "
        "numbers of test images"
    ]
    return [
        f"Average accuracy, forgetting and the gap to joint training weigh {task}s equally",
        f"Final accuracy weighs test images equally, and average incremental accuracy is its mean "
        f"over the evaluations after each {task}",
        *(lacking if unknown else ()),
    ]


def _notes_on_bold(protocol: Protocol) -> list[str]:
    contenders = [variant for variant in protocol.variants if not variant.is_upper_bound]
    aside = ", not counting joint training" if len(contenders) < len(protocol.variants) else ""
    return [f"The best measured figures are in bold{aside}"] if len(contenders) > 1 else []
