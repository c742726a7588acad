"""A protocol's tables as cells of text, with the best figure of each column marked."""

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
    _Column("Buffer", "buffer", None, "d"),  # The least is none at all, which has no figure.
    _Column("Trainable", "trainable_parameters", min, ",.0f"),
    _Column("Training (s)", "train_seconds", min, ",.0f"),
    _Column("Inference (ms)", "inference_ms_per_image", min, ".3g"),
)


def whole_table(protocol: Protocol) -> Table:
    rows = rows_of(protocol)
    return _table(protocol, rows, (_count(protocol), *_RESULTS, *_by_image(rows), *_COSTS))


def narrow_tables(protocol: Protocol) -> list[Table]:
    """The whole table in parts, of which the costs are the last."""
    rows = rows_of(protocol)
    ours = [row for row in rows if row.source == MEASURED]
    parts = [(rows, (_count(protocol), *_RESULTS)), (ours, _by_image(rows)), (ours, _COSTS)]
    return [_table(protocol, shown, columns) for shown, columns in parts if columns]


def domain_table(protocol: Protocol, part: slice = slice(None)) -> Table:
    by_domain = zip(*(domain_rows(protocol, v)[part] for v in protocol.variants), strict=True)
    columns = [
        _cells(protocol, rows, _Column(rows[0].domain, "accuracy", max)) for rows in by_domain
    ]
    return _from_columns(protocol, [variant.label for variant in protocol.variants], columns)


def with_deviation(value: float | None, deviation: float | None, style: str = ".2f") -> str:
    number = "n/a" if value is None else format(value, style)
    return number + ("" if deviation is None else f" ± {deviation:{style}}")


def _count(protocol: Protocol) -> _Column:
    return _Column("Runs" if len(protocol.orders) > 1 else "Seeds", "runs", None, "d")


def _by_image(rows: Sequence[Row]) -> tuple[_Column, ...]:
    return _BY_IMAGE if any(row.final_accuracy is not None for row in rows) else ()


def _table(protocol: Protocol, rows: Sequence[Row], columns: Sequence[_Column]) -> Table:
    names = [row.method for row in rows]
    return _from_columns(protocol, names, [_cells(protocol, rows, column) for column in columns])


def _from_columns(protocol: Protocol, names: list[str], columns: list[list[Cell]]) -> Table:
    first = [Cell(printable(name)) for name in ("Method", *names)]
    header, *lines = map(list, zip(first, *columns, strict=True))
    return Table(header, lines[: len(protocol.variants)], lines[len(protocol.variants) :])


def _cells(protocol: Protocol, rows: Sequence[Row | DomainRow], column: _Column) -> list[Cell]:
    """A column under its title. `rows` has one for each variant, and then the published ones.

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
