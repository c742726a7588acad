"""Format tables for the terminal, Markdown, CSV and LaTeX. Each format escapes users' names."""

import csv
import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from itertools import accumulate, chain, pairwise, repeat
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
    joint_notes,
    notes_of,
    side_by_side,
    tables_of,
)
from avl_prompts.text import as_csv_text, printable

_BY_DOMAIN = "Accuracy on each domain after the last was learned"
_NAME_LENGTH = 32  # LaTeX breaks a longer row name into lines.
_PACKAGES = "% Needs \\usepackage{booktabs,graphicx}\n"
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
    "²": r"\textsuperscript{2}",
}


def terminal(protocol: Protocol) -> Group:
    """The columns are divided among tables, so that each fits 80 characters."""
    tables = [_rich_table(table) for table in tables_of(protocol, narrow=True)]
    step = 3 if any(len(v.runs) > 1 for v in protocol.variants) else 6  # Domains per table.
    for start in range(0, len(protocol.domains), step):
        table = domain_table(protocol, slice(start, start + step))
        tables.append(_rich_table(table, None if start else _BY_DOMAIN))
    notes = Text(" ".join(notes_of(protocol)))
    return Group(Text(printable(protocol.caption), "bold"), *tables, notes)


def markdown(protocol: Protocol) -> str:
    parts = [f"Data: {_as_markdown(protocol.caption)}", *map(_markdown_table, tables_of(protocol))]
    parts += [_as_markdown(" ".join(notes_of(protocol)))]
    parts += [f"{_BY_DOMAIN}:", _markdown_table(domain_table(protocol))] if protocol.domains else []
    return "\n\n".join(parts) + "\n"


def latex(protocol: Protocol) -> str:
    results, *costs = tables_of(protocol)
    text = _latex_table(results, " ".join([f"{protocol.caption}.", *notes_of(protocol)]))
    text += "".join(_latex_table(table, f"{protocol.caption}. Costs.") for table in costs)
    if protocol.domains:
        text += _latex_table(domain_table(protocol), f"{protocol.caption}. {_BY_DOMAIN}.")
    return _PACKAGES + text


def joint_table(protocols: Sequence[Protocol]) -> tuple[str, str]:
    """All the protocols side by side, in Markdown and in LaTeX."""
    table, notes = side_by_side(protocols), " ".join(joint_notes(protocols))
    text = f"{_markdown_table(table)}\n\n{_as_markdown(notes)}\n"
    return text, _PACKAGES + _latex_table(table, notes)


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
        drawn.add_column(
            Text(_in_two_lines(name.text)), justify=side, no_wrap=number > 0, overflow="fold"
        )
    for section in (table.measured, table.published):
        drawn.add_section()
        for line in section:
            drawn.add_row(*(Text(cell.text, "bold" if cell.is_best else "") for cell in line))
    return drawn


def _in_two_lines(title: str) -> str:
    """Break a long title at its first space, so that its figures set the column's width."""
    return title.replace(" ", "\n", 1) if len(title) > 12 else title


def _as_markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", printable(text))


def _markdown_table(table: Table) -> str:
    def line(cells: list[Cell]) -> str:
        texts = (
            f"**{_as_markdown(c.text)}**" if c.is_best else _as_markdown(c.text) for c in cells
        )
        return f"| {' | '.join(texts)} |"

    above = ["", *(f"{heading}: " for heading, span in table.groups for _ in range(span))]
    header = [
        Cell(own + c.text) for own, c in zip(chain(above, repeat("")), table.header, strict=False)
    ]
    rule, rows = "|---|" + "--:|" * (len(table.header) - 1), table.measured + table.published
    return "\n".join([line(header), rule, *map(line, rows)])


def _latex_table(table: Table, caption: str) -> str:
    def escaped(text: str) -> str:
        return re.sub("-(?=-)", "-{}", "".join(_LATEX.get(c, c) for c in printable(text)))

    def stacked(parts: list[str], side: str) -> str:
        joined = r"\\{}".join(map(escaped, parts))
        start = rf"\begin{{tabular}}[{'t' if side == 'l' else 'b'}]{{@{{}}{side}@{{}}}}"
        return rf"{start}{joined}\end{{tabular}}" if len(parts) > 1 else joined

    def line(cells: list[Cell]) -> str:
        figures = (escaped(cell.text).replace("-", "$-$") for cell in cells[1:])
        texts = (
            rf"\textbf{{{t}}}" if c.is_best else t for c, t in zip(cells[1:], figures, strict=True)
        )
        name = textwrap.wrap(
            cells[0].text, _NAME_LENGTH, break_long_words=False, break_on_hyphens=False
        )
        return " & ".join([stacked(name, "l"), *texts]) + r" \\"

    ends = list(pairwise(accumulate((span for _, span in table.groups), initial=1)))
    headings = "".join(rf" & \multicolumn{{{n}}}{{c}}{{{escaped(own)}}}" for own, n in table.groups)
    rules = "".join(rf"\cmidrule(l){{{start + 1}-{end}}}" for start, end in ends)
    lines = [
        r"\begin{table}\centering\footnotesize\setlength{\tabcolsep}{3pt}",
        r"\setlength{\belowcaptionskip}{4pt}",
        rf"\caption{{{escaped(caption)}}}",
        r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
        rf"\begin{{tabular}}{{l{'r' * (len(table.header) - 1)}}}",
        r"\toprule",
        *([headings + r" \\", rules] if table.groups else []),
        " & ".join(stacked(_in_two_lines(cell.text).split("\n"), "r") for cell in table.header)
        + r" \\",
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
