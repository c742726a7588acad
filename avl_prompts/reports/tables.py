"""A protocol's tables as cells of text, and the notes that say how to read them."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from avl_prompts.reports.protocol import Protocol
from avl_prompts.reports.rows import MEASURED, DomainRow, Row, domain_rows, rows_of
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


@dataclass(frozen=True)
class _Column:
    title: str
    field: str
    best: Callable[[Iterable[float]], float] | None
    style: str = ".2f"


_RESULTS = (
    _Column("Average accuracy", "accuracy", max),
    _Column("Forgetting", "forgetting", min),
    _Column("Gap to joint", "gap_to_joint", min),
)
_BY_IMAGE = (
    _Column("Final accuracy", "final_accuracy", max),
    _Column("Average incremental", "average_incremental_accuracy", max),
)
_COSTS = (
    _Column("Buffer", "buffer", None, "d"),  # The best is no buffer, which has no figure.
    _Column("Trainable", "trainable_parameters", min, ",.0f"),
    _Column("Training (s)", "train_seconds", min, ",.0f"),
    _Column("Inference (ms)", "inference_ms_per_image", min, ".3g"),
)


def whole_table(protocol: Protocol) -> Table:
    rows = rows_of(protocol)
    return _table(
        protocol, rows, (_count_column(protocol), *_RESULTS, *_by_image_columns(rows), *_COSTS)
    )


def narrow_tables(protocol: Protocol) -> list[Table]:
    """Split the whole table into parts that fit a terminal. The last part has the costs."""
    rows = rows_of(protocol)
    measured = [row for row in rows if row.source == MEASURED]
    parts = [
        (rows, (_count_column(protocol), *_RESULTS)),
        (measured, _by_image_columns(rows)),
        (measured, _COSTS),
    ]
    return [_table(protocol, shown, columns) for shown, columns in parts if columns]


def domain_table(protocol: Protocol, part: slice = slice(None)) -> Table:
    by_domain = zip(*(domain_rows(protocol, v)[part] for v in protocol.variants), strict=True)
    columns = [
        _column_cells(protocol, rows, _Column(rows[0].domain, "accuracy", max))
        for rows in by_domain
    ]
    return _from_columns(protocol, [variant.label for variant in protocol.variants], columns)


def with_deviation(value: float | None, deviation: float | None, style: str = ".2f") -> str:
    number = "n/a" if value is None else format(value, style)
    return number + ("" if deviation is None else f" ± {deviation:{style}}")


def _count_column(protocol: Protocol) -> _Column:
    return _Column("Runs" if len(protocol.orders) > 1 else "Seeds", "runs", None, "d")


def _by_image_columns(rows: Sequence[Row]) -> tuple[_Column, ...]:
    if any(row.a_auc is not None for row in rows):
        return _BY_IMAGE[0], _Column("A_AUC", "a_auc", max)
    return _BY_IMAGE if any(row.final_accuracy is not None for row in rows) else ()


def _table(protocol: Protocol, rows: Sequence[Row], columns: Sequence[_Column]) -> Table:
    names = [row.method for row in rows]
    return _from_columns(
        protocol, names, [_column_cells(protocol, rows, column) for column in columns]
    )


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
    printed = {
        place: float(format(values[place], column.style.lstrip(",")))
        for place, variant in enumerate(protocol.variants)
        if values[place] is not None and not variant.is_upper_bound
    }
    if column.best and len(printed) > 1:
        best = column.best(printed.values())
        cells = [replace(cell, is_best=printed.get(i) == best) for i, cell in enumerate(cells)]
    return [Cell(printable(column.title)), *cells]


def notes_of(protocol: Protocol) -> str:
    """The sentences that stand under a protocol's table."""
    machines = dict.fromkeys(
        name for v in protocol.variants for run in v.runs for name in run.hardware.split(" and ")
    )
    sources = dict.fromkeys(row.source for row in rows_of(protocol) if row.source != MEASURED)
    notes = [
        *_notes_on_runs(protocol),
        *_notes_on_measures(protocol),
        *_notes_on_bold(protocol),
        f"Times were measured on {' and '.join(machines)}, and inference time is per image",
        *(
            f"The runs of {v.label} come from several versions of its file"
            for v in protocol.variants
            if v.mixes_versions
        ),
        *(source[0].upper() + source[1:] for source in sources),
    ]
    return printable(". ".join(notes) + ".")


def _notes_on_runs(protocol: Protocol) -> list[str]:
    note = "Figures are percentages, as mean ± sample standard deviation over seeds"
    orders = protocol.orders
    if len(orders) == 1:
        return [note]
    partial = [variant for variant in protocol.variants if len(variant.orders) < len(orders)]
    return [
        f"{note} and {protocol.scenario.shuffles} orders ({', '.join(orders)})",
        *(f"The runs of {v.label} cover only {', '.join(v.orders)}" for v in partial),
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
