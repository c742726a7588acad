"""A protocol's tables for the terminal, and as Markdown, CSV and LaTeX. Names stay text in each."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from typing import Any

from rich.console import Group
from rich.table import Table
from rich.text import Text

from avl_prompts.reports.grouping import Protocol
from avl_prompts.reports.rows import MEASURED, DomainRow, Row, domain_rows, rows_of
from avl_prompts.text import as_csv_text, printable

Cells = list[list[str]]
"""A table's header, and then its rows."""
_HEADER = (
    *("Method", "Seeds", "Average accuracy", "Forgetting", "Gap to joint"),
    *("Final accuracy", "Average incremental"),
    *("Buffer", "Trainable", "Training (s)", "Inference (ms)"),
)
_RESULTS, _BY_IMAGE, _COSTS = (1, 2, 3, 4), (5, 6), (7, 8, 9, 10)
_BY_DOMAIN = "Accuracy on each domain after the last was learned"
_LATEX = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    **{character: f"{{{character}}}" for character in "[]*"},  # These would attach to a \\.
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "±": r"$\pm$",
}


def terminal(protocol: Protocol) -> Group:
    """Results and costs apart, so that each fits 80 columns."""
    rows = rows_of(protocol)
    ours = [row for row in rows if row.source == MEASURED]
    parts = [(_RESULTS, rows), (_by_image(rows), ours), (_COSTS, ours)]
    tables = [_rich(_table(protocol, shown, columns)) for columns, shown in parts if columns]
    by_domain = _domain_table(protocol)
    step = 3 if any(row.accuracy_std is not None for row in ours) else 6  # Domains per table.
    for start in range(1, len(by_domain[0]), step):
        cells = [[line[0], *line[start : start + step]] for line in by_domain]
        tables.insert(-1, _rich(cells, _BY_DOMAIN if start == 1 else None))
    return Group(Text(printable(protocol.caption), "bold"), *tables, Text(_notes(protocol)))


def markdown(protocol: Protocol) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    def table(cells: Cells) -> str:
        header, *lines = (f"| {' | '.join(map(escaped, line))} |" for line in cells)
        return "\n".join([header, "|---|" + "--:|" * (len(cells[0]) - 1), *lines])

    parts = [f"Data: {escaped(protocol.caption)}", table(_whole_table(protocol))]
    parts += [escaped(_notes(protocol))]
    parts += [f"{_BY_DOMAIN}:", table(_domain_table(protocol))] if protocol.domains else []
    return "\n\n".join(parts) + "\n"


def latex(protocol: Protocol) -> str:
    text = _latex(_whole_table(protocol), f"{protocol.caption}. {_notes(protocol)}")
    if protocol.domains:
        text += _latex(_domain_table(protocol), f"{protocol.caption}. {_BY_DOMAIN}.")
    return "% Needs \\usepackage{booktabs,graphicx}\n" + text


def comma_separated(protocols: Sequence[Protocol]) -> str:
    """Unrounded, with all protocols in one table."""
    return _csv(Row, ((p, row) for p in protocols for row in rows_of(p)))


def domains_comma_separated(protocols: Sequence[Protocol]) -> str:
    rows = ((p, row) for p in protocols for v in p.variants for row in domain_rows(p, v))
    return _csv(DomainRow, rows)


def with_deviation(value: float | None, deviation: float | None) -> str:
    return _number(value, ".2f") + ("" if deviation is None else f" ± {deviation:.2f}")


def _rich(cells: Cells, title: str | None = None) -> Table:
    table = Table(title=title, title_justify="left")
    for number, name in enumerate(cells[0]):
        side: Any = "right" if number else "left"
        table.add_column(Text(name), justify=side, no_wrap=number > 0, overflow="fold")
    for line in cells[1:]:
        table.add_row(*map(Text, line))
    return table


def _latex(cells: Cells, caption: str) -> str:
    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in printable(text)))

    header, *rows = (" & ".join(map(escaped, line)) + r" \\" for line in cells)
    lines = [
        r"\begin{table}\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escaped(caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(cells[0]) - 1)}}}",
        r"\toprule",
        header,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _csv(kind: type, rows: Iterable[tuple[Protocol, Any]]) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["protocol", *(field.name for field in fields(kind))])
    for protocol, row in rows:
        cells = (protocol.caption, *astuple(row))
        writer.writerow([as_csv_text(c) if isinstance(c, str) else c for c in cells])
    return text.getvalue()


def _whole_table(protocol: Protocol) -> Cells:
    rows = rows_of(protocol)
    return _table(protocol, rows, (*_RESULTS, *_by_image(rows), *_COSTS))


def _by_image(rows: Sequence[Row]) -> tuple[int, ...]:
    return _BY_IMAGE if any(row.final_accuracy is not None for row in rows) else ()


def _table(protocol: Protocol, rows: Sequence[Row], columns: Sequence[int]) -> Cells:
    header = ["Runs" if name == "Seeds" and len(protocol.orders) > 1 else name for name in _HEADER]
    return [[line[i] for i in (0, *columns)] for line in (header, *map(_cells, rows))]


def _domain_table(protocol: Protocol) -> Cells:
    lines = [["Method", *map(printable, protocol.domains)]]
    for variant in protocol.variants:
        cells = [with_deviation(r.accuracy, r.accuracy_std) for r in domain_rows(protocol, variant)]
        lines.append([printable(variant.label), *cells])
    return lines


def _cells(row: Row) -> list[str]:
    return [
        printable(row.method),
        _number(row.runs, "d"),
        with_deviation(row.accuracy, row.accuracy_std),
        with_deviation(row.forgetting, row.forgetting_std),
        _number(row.gap_to_joint, ".2f"),
        with_deviation(row.final_accuracy, row.final_accuracy_std),
        with_deviation(row.average_incremental_accuracy, row.average_incremental_accuracy_std),
        _number(row.buffer, "d"),
        _number(row.trainable_parameters, ",.0f"),
        _number(row.train_seconds, ",.0f"),
        _number(row.inference_ms_per_image, ".3g"),
    ]


def _number(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style)


def _repetitions(protocol: Protocol) -> list[str]:
    note, orders = "Percentages, as mean ± sample standard deviation over seeds", protocol.orders
    if len(orders) == 1:
        return [note]
    partial = [variant for variant in protocol.variants if len(variant.orders) < len(orders)]
    return [
        f"{note} and {protocol.scenario.shuffles} orders ({', '.join(orders)})",
        *(f"The runs of {v.label} cover only {', '.join(v.orders)}" for v in partial),
    ]


def _meanings(protocol: Protocol) -> list[str]:
    if not protocol.scenario.has_tasks:
        return ["Average and final accuracy are both over all test images"]
    task = protocol.scenario.phase_name
    unknown = any(run.final_accuracy is None for v in protocol.variants for run in v.runs)
    lacking = ["Older runs lack those two where their numbers of test images are not on record"]
    return [
        f"Average accuracy, forgetting and the gap weigh {task}s equally",
        f"Final accuracy weighs test images equally, and average incremental accuracy is its mean "
        f"over the evaluations after each {task}",
        *(lacking if unknown else ()),
    ]


def _notes(protocol: Protocol) -> str:
    machines = dict.fromkeys(run.hardware for v in protocol.variants for run in v.runs)
    sources = dict.fromkeys(row.source for row in rows_of(protocol) if row.source != MEASURED)
    notes = [
        *_repetitions(protocol),
        *_meanings(protocol),
        f"Times are on {' and '.join(machines)}, and inference is per image",
        *(
            f"The runs of {v.label} come from several versions of its file"
            for v in protocol.variants
            if v.mixes_versions
        ),
        *(source[0].upper() + source[1:] for source in sources),
    ]
    return printable(". ".join(notes) + ".")
