"""A protocol's table for the terminal, and as Markdown, CSV and LaTeX. Names stay text in each."""

import csv
import io
import re
from collections.abc import Sequence
from dataclasses import astuple, fields

from rich.console import Group
from rich.table import Table
from rich.text import Text

from avl_prompts.reports.grouping import Protocol
from avl_prompts.reports.rows import MEASURED, Row, rows_of
from avl_prompts.text import as_csv_text, printable

_HEADER = (
    *("Method", "Seeds", "Accuracy", "Forgetting", "Gap to joint"),
    *("Buffer", "Trainable", "Training (s)", "Inference (ms)"),
)
_RESULTS, _COSTS = (0, 1, 2, 3, 4), (0, 5, 6, 7, 8)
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
    rows, tables = rows_of(protocol), []
    for columns, shown in ((_RESULTS, rows), (_COSTS, [r for r in rows if r.source == MEASURED])):
        table = Table(*(_HEADER[column] for column in columns))
        for number, column in enumerate(table.columns):
            column.justify, column.no_wrap = "right" if number else "left", number > 0
            column.overflow = "fold"
        for row in shown:
            table.add_row(*(Text(_cells(row)[column]) for column in columns))
        tables.append(table)
    return Group(Text(printable(protocol.caption), "bold"), *tables, Text(_notes(protocol)))


def markdown(protocol: Protocol) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    lines = [f"| {' | '.join(map(escaped, _cells(row)))} |" for row in rows_of(protocol)]
    rule = "|---|" + "--:|" * (len(_HEADER) - 1)
    table = "\n".join([f"| {' | '.join(_HEADER)} |", rule, *lines])
    return f"Data: {escaped(protocol.caption)}\n\n{table}\n\n{escaped(_notes(protocol))}\n"


def latex(protocol: Protocol) -> str:
    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in printable(text)))

    def line(cells: Sequence[str]) -> str:
        return " & ".join(map(escaped, cells)) + r" \\"

    lines = [
        r"% Needs \usepackage{booktabs,graphicx}",
        r"\begin{table}\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        rf"\caption{{{escaped(f'{protocol.caption}. {_notes(protocol)}')}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(_HEADER) - 1)}}}",
        r"\toprule",
        line(_HEADER),
        r"\midrule",
        *(line(_cells(row)) for row in rows_of(protocol)),
        r"\bottomrule",
        r"\end{tabular}}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def comma_separated(protocols: Sequence[Protocol]) -> str:
    """Unrounded, with all protocols in one table."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["protocol", *(field.name for field in fields(Row))])
    for protocol in protocols:
        for row in rows_of(protocol):
            cells = (protocol.caption, *astuple(row))
            writer.writerow([as_csv_text(c) if isinstance(c, str) else c for c in cells])
    return text.getvalue()


def with_deviation(value: float | None, deviation: float | None) -> str:
    return _number(value, ".2f") + ("" if deviation is None else f" ± {deviation:.2f}")


def _cells(row: Row) -> list[str]:
    return [
        printable(row.method),
        _number(row.seeds, "d"),
        with_deviation(row.accuracy, row.accuracy_std),
        with_deviation(row.forgetting, row.forgetting_std),
        _number(row.gap_to_joint, ".2f"),
        _number(row.buffer, "d"),
        _number(row.trainable_parameters, ",.0f"),
        _number(row.train_seconds, ",.0f"),
        _number(row.inference_ms_per_image, ".3g"),
    ]


def _number(value: float | None, style: str) -> str:
    return "n/a" if value is None else format(value, style)


def _notes(protocol: Protocol) -> str:
    machines = dict.fromkeys(run.hardware for v in protocol.variants for run in v.runs)
    sources = dict.fromkeys(row.source for row in rows_of(protocol) if row.source != MEASURED)
    notes = [
        "Percentages, as mean ± sample standard deviation over seeds",
        f"Times are on {' and '.join(machines)}, and inference is per image",
        *(
            f"The runs of {v.label} come from several versions of its file"
            for v in protocol.variants
            if v.mixes_versions
        ),
        *(source[0].upper() + source[1:] for source in sources),
    ]
    return printable(". ".join(notes) + ".")
