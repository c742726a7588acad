"""Accuracy and forgetting along the stream, or at its end if no run measured them earlier."""

import math
from collections.abc import Sequence
from itertools import groupby
from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from avl_prompts.reports.pictures.lettering import width_of, wrapped
from avl_prompts.reports.pictures.sheet import COLUMN, LINE, MARGIN, PAGE, SIZE, Sheet
from avl_prompts.reports.protocol import Protocol, Variant

# Their numbers have no common factor, so a pair comes again only after 72 rows, and then hollow.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#7f6a52")
_MARKERS = "os^DvPX<>"
_CURVES = {
    "average_accuracy": "accuracy_curve",
    "final_accuracy": "final_accuracy_curve",
    "forgetting": "forgetting_curve",
}
_BESIDE, _BELOW = 0.48, 0.36  # The room for an axis's numbers and label.
_SIDE_BY_SIDE = 5.0  # The least width of a figure whose panels are not stacked.

Entry = tuple[Variant, dict[str, Any]]
"""A row of the table, and how it is drawn."""


def curves(protocol: Protocol, width: float | None = None) -> Sheet:
    """Means over runs, with one deviation to each side. Upper bounds are black lines."""
    bounds = [variant for variant in protocol.variants if variant.is_upper_bound]
    others = [variant for variant in protocol.variants if not variant.is_upper_bound]
    if not others:
        others, bounds = bounds, []
    references = [(variant, _reference_look(i)) for i, variant in enumerate(bounds)]
    if all(len(_series(variant, "average_accuracy")[0]) == 1 for variant in others):
        sheet = Sheet(width or COLUMN, protocol.title)
        _dots(sheet, protocol, others, references)
        return sheet
    entries = [(variant, _look(i, variant)) for i, variant in enumerate(others)]
    groups = _groups(entries)
    sheet = Sheet(width or (COLUMN if len(groups) == 1 else PAGE), protocol.title)
    for number, group in enumerate(groups):
        sheet.used += LINE if number else 0
        _lines(sheet, protocol, group, references)
    return sheet


def _groups(entries: list[Entry]) -> list[list[Entry]]:
    """In order and about equal in size, with no colour twice in one.

    Baselines usually forget far more, so they get panels of their own if there are enough of them.
    """
    kinds = [[*kind] for _, kind in groupby(entries, lambda entry: entry[0].is_baseline)]
    if len(entries) <= len(_COLOURS) or min(map(len, kinds)) < 3:
        kinds = [entries]
    return [
        [kind[i] for i in group]
        for kind in kinds
        for group in np.array_split(np.arange(len(kind)), math.ceil(len(kind) / len(_COLOURS)))
    ]


def _lines(sheet: Sheet, protocol: Protocol, entries: list[Entry], references: list[Entry]) -> None:
    """A legend, and under it a panel for each measure."""
    sheet.legend([(variant.label, look) for variant, look in (*entries, *references)])
    scenario, last = protocol.scenario, protocol.variants[0].settings["tasks"]
    stage = f"{scenario.phase_name.capitalize()}s learned" if scenario.has_tasks else "Evaluation"
    measures = _measures(protocol, [variant for variant, _ in entries])
    across = len(measures) if sheet.width >= _SIDE_BY_SIDE else 1
    step, height = (sheet.width - MARGIN) / across, 1.5
    for number, (key, title) in enumerate(measures.items()):
        left = number % across * step + _BESIDE + MARGIN
        axes = sheet.axes(left, sheet.used, step - _BESIDE - 2 * MARGIN, height)
        for variant, look in entries:
            mean, spread = _series(variant, key)
            stages = np.arange(last - len(mean), last) + 1
            every = slice(len(mean) - 1, None, -math.ceil(len(mean) / 12))  # With the last.
            axes.plot(stages, mean, markevery=[*range(len(mean))[every]], **look)
            if spread is not None and np.isfinite(mean).sum() == 1:
                axes.vlines(stages, mean - spread, mean + spread, color=look["color"], lw=0.6)
            elif spread is not None:
                band = {"color": look["color"], "alpha": 0.13, "linewidth": 0}
                axes.fill_between(stages, mean - spread, mean + spread, **band)
        _draw_references(axes.axhline, references, key)
        axes.set_xlim(1 - last / 30, last + last / 30)
        axes.xaxis.set_major_locator(_ticks())
        axes.yaxis.set_major_locator(_ticks())
        axes.set(xlabel=stage, ylabel=title)
        axes.grid()
        if number % across == across - 1:
            sheet.used += height + _BELOW


def _dots(sheet: Sheet, protocol: Protocol, rows: list[Variant], references: list[Entry]) -> None:
    """Each row's name, and beside it a dot for each measure."""
    if references:
        sheet.legend([(variant.label, look) for variant, look in references])
    room = min(max(width_of(variant.label, SIZE) for variant in rows), 0.42 * sheet.width) + 0.01
    names = [wrapped(variant.label, SIZE, room) for variant in rows]
    edges = np.cumsum([0, *(LINE * (len(lines) + 0.4) for lines in names)])
    middles, left = (edges[:-1] + edges[1:]) / 2, MARGIN + room + 0.06
    measures = _measures(protocol, rows)
    across = len(measures) if sheet.width >= _SIDE_BY_SIDE else 1
    step = (sheet.width - left) / across
    for number, (key, title) in enumerate(measures.items()):
        if number % across == 0:
            for lines, middle in zip(names, middles, strict=True):
                y = sheet.used + middle - LINE * (len(lines) - 1) / 2
                sheet.write(lines, left - 0.06, y, ha="right")
        axes = sheet.axes(left + number % across * step, sheet.used, step - 0.18, edges[-1])
        series = [_series(variant, key) for variant in rows]
        means = [mean[-1] for mean, _ in series]
        spreads = [np.nan if spread is None else spread[-1] for _, spread in series]
        axes.errorbar(means, middles, xerr=spreads, fmt="o", color=_COLOURS[0], markersize=4)
        axes.hlines(middles, 0, 1, "0.9", lw=0.5, zorder=0, transform=axes.get_yaxis_transform())
        _draw_references(axes.axvline, references, key)
        axes.set(ylim=(edges[-1], 0), yticks=[], xlabel=title)
        axes.margins(x=0.08)
        axes.xaxis.set_major_locator(_ticks())
        axes.grid(axis="x")
        if number % across == across - 1:
            sheet.used += edges[-1] + _BELOW


def _ticks() -> MaxNLocator:
    return MaxNLocator(6, integer=True, steps=[1, 2, 5, 10])


def _draw_references(draw_line: Any, references: list[Entry], key: str) -> None:
    for variant, look in references:
        if np.isfinite(value := _series(variant, key)[0][-1]):
            draw_line(value, **look)


def _measures(protocol: Protocol, variants: Sequence[Variant]) -> dict[str, str]:
    """The labels of those that `variants` have, by their names in a run's results."""
    has_tasks = protocol.scenario.has_tasks
    titles = {"average_accuracy": "Average accuracy (%)" if has_tasks else "Accuracy (%)"}
    sizes = (set(run.task_test_images or ()) for v in protocol.variants for run in v.runs)
    if has_tasks and any(len(own) > 1 for own in sizes):  # Or the two agree.
        titles["final_accuracy"] = "Final accuracy (%)"
    titles["forgetting"] = "Forgetting (%)"
    return {
        key: title
        for key, title in titles.items()
        if any(np.isfinite(_series(variant, key)[0]).any() for variant in variants)
    }


def _series(variant: Variant, key: str) -> tuple[np.ndarray, np.ndarray | None]:
    """The mean and deviation at the last evaluations that all runs have. NaN is not known."""
    runs = [getattr(run, _CURVES[key]) or [getattr(run, key)] for run in variant.runs]
    values = np.array([run[-min(map(len, runs)) :] for run in runs], dtype=float)
    return values.mean(axis=0), values.std(axis=0, ddof=1) if len(runs) > 1 else None


def _look(number: int, variant: Variant) -> dict[str, Any]:
    colour, is_hollow = _COLOURS[number % len(_COLOURS)], number // 72 % 2
    return {
        "color": colour,
        "marker": _MARKERS[number % len(_MARKERS)],
        "markerfacecolor": "white" if is_hollow else colour,
        "linestyle": "--" if variant.is_baseline else "-",
    }


def _reference_look(number: int) -> dict[str, Any]:
    """Dotted, and for further ones a dash with ever more dots."""
    dashes = (5, 1.5, *(1, 1.5) * number) if number else (1, 1.5)
    return {"color": "black", "linestyle": (0, dashes), "linewidth": 0.9}
