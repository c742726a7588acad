"""Format tables for the terminal, Markdown, CSV and LaTeX. Each format escapes users' names."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from typing import Any

from rich.console import Group
from rich.table import Table as RichTable
from rich.text import Text

from avl_prompts.reports.protocol import Protocol
from avl_prompts.reports.rows import DomainRow, Row, domain_rows, rows_of
from avl_prompts.reports.tables import (
    Cell,
    Table,
    domain_table,
    narrow_tables,
    notes_of,
    whole_table,
)
from avl_prompts.text import as_csv_text, printable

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
    """Results and costs get separate tables, so that each fits 80 columns."""
    tables = [_rich_table(table) for table in narrow_tables(protocol)]
    step = 3 if any(len(v.runs) > 1 for v in protocol.variants) else 6  # Domains per table.
    for start in range(0, len(protocol.domains), step):
        table = domain_table(protocol, slice(start, start + step))
        tables.insert(-1, _rich_table(table, None if start else _BY_DOMAIN))
    return Group(Text(printable(protocol.caption), "bold"), *tables, Text(notes_of(protocol)))


def markdown(protocol: Protocol) -> str:
    def escaped(text: str) -> str:
        return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))

    def line(cells: list[Cell]) -> str:
        texts = (f"**{escaped(c.text)}**" if c.is_best else escaped(c.text) for c in cells)
        return f"| {' | '.join(texts)} |"

    def lines(table: Table) -> str:
        rule, rows = "|---|" + "--:|" * (len(table.header) - 1), table.measured + table.published
        return "\n".join([line(table.header), rule, *map(line, rows)])

    parts = [f"Data: {escaped(protocol.caption)}", lines(whole_table(protocol))]
    parts += [escaped(notes_of(protocol))]
    parts += [f"{_BY_DOMAIN}:", lines(domain_table(protocol))] if protocol.domains else []
    return "\n\n".join(parts) + "\n"


def latex(protocol: Protocol) -> str:
    text = _latex_table(whole_table(protocol), f"{protocol.caption}. {notes_of(protocol)}")
    if protocol.domains:
        text += _latex_table(domain_table(protocol), f"{protocol.caption}. {_BY_DOMAIN}.")
    return "% Needs \\usepackage{booktabs,graphicx}\n" + text


def comma_separated(protocols: Sequence[Protocol]) -> str:
    """All protocols share one table, and its figures are not rounded."""
    return _csv(Row, ((p, row) for p in protocols for row in rows_of(p)))


def domains_comma_separated(protocols: Sequence[Protocol]) -> str:
    rows = ((p, row) for p in protocols for v in p.variants for row in domain_rows(p, v))
    return _csv(DomainRow, rows)


def _rich_table(table: Table, title: str | None = None) -> RichTable:
    drawn = RichTable(title=title, title_justify="left")
    for number, name in enumerate(table.header):
        side: Any = "right" if number else "left"
        drawn.add_column(Text(name.text), justify=side, no_wrap=number > 0, overflow="fold")
    for section in (table.measured, table.published):
        drawn.add_section()
        for line in section:
            drawn.add_row(*(Text(cell.text, "bold" if cell.is_best else "") for cell in line))
    return drawn


def _latex_table(table: Table, caption: str) -> str:
    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in printable(text)))

    def line(cells: list[Cell]) -> str:
        texts = (rf"\textbf{{{escaped(c.text)}}}" if c.is_best else escaped(c.text) for c in cells)
        return " & ".join(texts) + r" \\"

    lines = [
        r"\begin{table}\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        r"\setlength{\belowcaptionskip}{4pt}",
        rf"\caption{{{escaped(caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule",
        line(table.header),
        r"\midrule",
        *map(line, table.measured),
        *([r"\midrule"] if table.published else []),
        *map(line, table.published),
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
