"""A report's pictures, drawn at the size at which a paper prints them. Lengths are in inches."""

import io
import math
import textwrap
from collections import defaultdict
from collections.abc import Sequence
from contextlib import AbstractContextManager
from functools import cache
from itertools import groupby
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties, fontManager, get_font
from matplotlib.gridspec import GridSpec, SubplotSpec
from matplotlib.layout_engine import ConstrainedLayoutEngine
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.textpath import TextPath, text_to_path
from matplotlib.ticker import MaxNLocator
from matplotlib.transforms import Affine2D, Bbox

from avl_prompts.reports.protocol import Protocol, Variant
from avl_prompts.text import printable

_COLUMN, _PAGE = 3.25, 6.75  # The widths of a two-column paper.
_SIDE_BY_SIDE = 5.0  # A narrower picture stacks its panels.
_SMALLEST_CELL = 0.128  # A smaller cell of a matrix has no room for a number.
_PERCENT = Normalize(0, 100)
_FONT = "DejaVu Sans"  # It comes with matplotlib.
# Eight colours and nine markers give 72 pairs before one repeats.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#5d3a9b", "#7f6a52")
_MARKERS = "os^DvPX<>"
_CURVES = {
    "average_accuracy": "accuracy_curve",
    "final_accuracy": "final_accuracy_curve",
    "forgetting": "forgetting_curve",
}
_STYLE = {
    "font.size": 7,
    "figure.titlesize": 8,
    "axes.titlesize": 7,
    "text.parse_math": False,
    "text.hinting": "no_hinting",
    "image.interpolation": "nearest",
    "pdf.fonttype": 42,  # TrueType. Publishers refuse the default, Type 3.
    "svg.hashsalt": "avl-prompts",  # The same runs then give the same bytes.
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "0.9",
    "grid.linewidth": 0.5,
    "lines.linewidth": 1.0,
    "lines.markersize": 3.2,
    "lines.markeredgewidth": 0.5,
    "xtick.major.size": 2,
    "ytick.major.size": 2,
}

Entry = tuple[Variant, dict[str, Any]]
"""A row of the table, and the style of its line."""


def paper_style(protocol: Protocol) -> AbstractContextManager[None]:
    """The settings for drawing and saving a protocol's pictures. They override a matplotlibrc."""
    names = "".join([protocol.title, *protocol.domains, *(v.name for v in protocol.variants)])
    fonts = dict.fromkeys([_FONT, *filter(None, map(_font_with, printable(names)))])
    style: Any = {**matplotlib.rcParamsDefault, **_STYLE, "font.family": list(fonts)}
    del style["backend"]
    return matplotlib.rc_context(style)


def picture_file(figure: Figure, kind: str, creator: str) -> bytes:
    """The figure as a "png", "pdf" or "svg" file, with `creator` as plain text and no date."""
    options: dict[str, Any] = {
        "png": {"metadata": {"Software": creator}, "pil_kwargs": {"compress_level": 3}},
        "pdf": {"metadata": {"Creator": creator, "CreationDate": None}},
        "svg": {"metadata": {"Creator": creator, "Date": None}},
    }
    content = io.BytesIO()
    figure.savefig(content, format=kind, dpi=200, **options[kind])
    return content.getvalue()


def curves(protocol: Protocol, width: float | None = None, titled: bool = True) -> Figure:
    """Draw accuracy and forgetting along the stream, or at its end if no run has them earlier."""
    bounds = [variant for variant in protocol.variants if variant.is_upper_bound]
    others = [variant for variant in protocol.variants if not variant.is_upper_bound]
    if not others:
        others, bounds = bounds, []
    references = [(variant, _bound_style(i)) for i, variant in enumerate(bounds)]
    are_dots = all(len(_series(variant, "average_accuracy")[0]) == 1 for variant in others)
    entries = [(variant, _line_style(i, variant)) for i, variant in enumerate(others)]
    groups = [entries] if are_dots else _groups(entries)
    width = width or (_COLUMN if len(groups) == 1 else _PAGE)
    measures = _measures(protocol, others)
    across = len(measures) if width >= _SIDE_BY_SIDE else 1
    figure, grid = _figure(
        protocol.title * titled, width, len(groups) * (len(measures) // across + 1), across
    )
    heights: list[float] = []
    scales: dict[bool, Axes] = {}  # All accuracies share one scale, and all forgetting another.
    for group in groups:
        _legend(figure, grid[len(heights), :], references if are_dots else group + references)
        heights.append(1e-4)  # The layout makes room for the legend around this flat row.
        for number, (key, title) in enumerate(measures.items()):
            if number % across == 0:
                heights.append(1.5)
            shared = {"sharex" if are_dots else "sharey": scales.get(key == "forgetting")}
            axes = figure.add_subplot(grid[len(heights) - 1, number % across], **shared)
            scales.setdefault(key == "forgetting", axes)
            if are_dots:
                heights[-1] = _draw_dots(axes, others, key, title, 0.42 * width)
                axes.tick_params(labelleft=number % across == 0)
            else:
                _draw_lines(axes, protocol, group, key, title)
            for variant, style in references:
                if np.isfinite(value := _series(variant, key)[0][-1]):
                    (axes.axvline if are_dots else axes.axhline)(value, **style)
            axes.grid()
    _lay_out(figure, grid, heights)
    return figure


def _draw_lines(axes: Axes, protocol: Protocol, group: list[Entry], key: str, title: str) -> None:
    """Draw each row's mean over its runs, in a band of one standard deviation to each side."""
    scenario, last = protocol.scenario, protocol.variants[0].settings["tasks"]
    for variant, style in group:
        mean, spread = _series(variant, key)
        stages = np.arange(last - len(mean), last) + 1
        marked = range(len(mean) - 1, -1, -math.ceil(len(mean) / 12))
        axes.plot(stages, mean, markevery=list(marked), **style)
        if spread is not None and np.isfinite(mean).sum() == 1:
            axes.vlines(stages, mean - spread, mean + spread, color=style["color"], lw=0.6)
        elif spread is not None:
            band = {"color": style["color"], "alpha": 0.13, "linewidth": 0}
            axes.fill_between(stages, mean - spread, mean + spread, **band)
    stage = f"{scenario.phase_name.capitalize()}s learned" if scenario.has_tasks else "Evaluation"
    axes.set(xlim=(1 - last / 30, last + last / 30), xlabel=stage, ylabel=title)
    axes.xaxis.set_major_locator(_round_ticks())
    axes.yaxis.set_major_locator(_round_ticks())


def _draw_dots(axes: Axes, rows: list[Variant], key: str, title: str, room: float) -> float:
    """Draw a dot beside each row's name, and return the height that the names need."""
    names = [_wrapped(variant.name, room) for variant in rows]
    edges = np.cumsum([0, *(0.175 + 0.125 * name.count("\n") for name in names)])
    middles = (edges[:-1] + edges[1:]) / 2
    series = [_series(variant, key) for variant in rows]
    means = [mean[-1] for mean, _ in series]
    spreads = [np.nan if spread is None else spread[-1] for _, spread in series]
    axes.errorbar(means, middles, xerr=spreads, fmt="o", color=_COLOURS[0], markersize=4)
    axes.set(ylim=(edges[-1], 0), yticks=middles, yticklabels=names, xlabel=title, xmargin=0.08)
    axes.xaxis.set_major_locator(_round_ticks())
    return edges[-1]


def _legend(figure: Figure, place: SubplotSpec, entries: list[Entry]) -> None:
    if not entries:
        return
    room, key = figure.get_figwidth() - 0.6, 0.45  # The key is the line beside a name.
    names = [_wrapped(variant.name, min(room, 3) - key) for variant, _ in entries]
    rows = math.ceil(len(names) / max(room // (max(map(_text_width, names)) + key), 1))
    lines = [Line2D([], [], **style) for _, style in entries]
    axes = figure.add_subplot(place)
    axes.set_axis_off()
    columns = math.ceil(len(names) / rows)
    spacing = {"handlelength": 2.8, "columnspacing": 1, "labelspacing": 0.3, "borderpad": 0}
    axes.legend(lines, names, loc="center", ncols=columns, frameon=False, **spacing)


def _groups(entries: list[Entry]) -> list[list[Entry]]:
    """Divide the rows into groups of about equal size, in which no colour comes twice.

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


def _measures(protocol: Protocol, variants: Sequence[Variant]) -> dict[str, str]:
    """The axis label of each measure that `variants` have, by its name in a run's results."""
    has_tasks = protocol.scenario.has_tasks
    titles = {"average_accuracy": "Average accuracy (%)" if has_tasks else "Accuracy (%)"}
    sizes = (set(run.task_test_images or ()) for v in protocol.variants for run in v.runs)
    if has_tasks and any(len(own) > 1 for own in sizes):  # Otherwise the two accuracies are equal.
        titles["final_accuracy"] = "Final accuracy (%)"
    titles["forgetting"] = "Forgetting (%)"
    return {
        key: title
        for key, title in titles.items()
        if any(np.isfinite(_series(variant, key)[0]).any() for variant in variants)
    }


def _series(variant: Variant, key: str) -> tuple[np.ndarray, np.ndarray | None]:
    """The mean and deviation at the last evaluations that all runs have, with NaN if unknown."""
    runs = [getattr(run, _CURVES[key]) or [getattr(run, key)] for run in variant.runs]
    values = np.array([run[-min(map(len, runs)) :] for run in runs], dtype=float)
    return values.mean(axis=0), values.std(axis=0, ddof=1) if len(runs) > 1 else None


def _line_style(number: int, variant: Variant) -> dict[str, Any]:
    colour, is_hollow = _COLOURS[number % len(_COLOURS)], number // 72 % 2
    return {
        "color": colour,
        "marker": _MARKERS[number % len(_MARKERS)],
        "markerfacecolor": "white" if is_hollow else colour,
        "linestyle": "--" if variant.is_baseline else "-",
    }


def _bound_style(number: int) -> dict[str, Any]:
    """The first upper bound is dotted. Each further one has a dash and one more dot."""
    dashes = (5, 1.5, *(1, 1.5) * number) if number else (1, 1.5)
    return {"color": "black", "linestyle": (0, dashes), "linewidth": 0.9}


def matrices(protocol: Protocol, width: float | None = None, titled: bool = True) -> Figure:
    """Draw each row's accuracy on each task after each task, as a mean over its runs."""
    means = [
        np.array([run.accuracy_matrix for run in variant.runs], dtype=float).mean(axis=0)
        for variant in protocol.variants
    ]
    tasks = means[0].shape[1]
    domains = protocol.domains if len(protocol.orders) == 1 else []
    names = [_drawable(name) for name in domains]
    if tasks > 10 or any(_text_width(name) > 0.8 for name in names):
        names = []
    left = max(map(_text_width, names), default=0) + 0.05
    gap = 0.12 if names else 0.24  # The room between two matrices.
    has_numbers = tasks <= 25 and tasks * _SMALLEST_CELL + gap <= (width or _PAGE) - left
    least = max(1.2, tasks * _SMALLEST_CELL if has_numbers else 0) + gap
    width = width or (_COLUMN if len(means) <= ((_COLUMN - left) // least) ** 2 else _PAGE)
    across = min(max(int((width - left) / least), 1), len(means))
    side = (width - left) / across - gap
    rows = [max(map(len, means[i : i + across])) for i in range(0, len(means), across)]
    figure, grid = _figure(protocol.title * titled, width, len(rows) + 1, across)
    titles = {}
    for number, (variant, matrix) in enumerate(zip(protocol.variants, means, strict=True)):
        axes, tallest = figure.add_subplot(grid[number]), rows[number // across]
        _draw_matrix(axes, matrix, names, has_numbers)
        axes.set_ylim(tasks + 0.5, tasks + 0.5 - tallest)
        title = axes.set_title(_wrapped(variant.name, side), loc="left", y=1, pad=3)
        titles[title] = len(matrix) / tallest
        axes.tick_params(labelleft=not names or number % across == 0)
    bar = figure.add_subplot(grid[-1, :])
    figure.colorbar(ScalarMappable(_PERCENT), bar, orientation="horizontal", label="Accuracy (%)")
    task = protocol.scenario.phase_name
    notes = [f"Rows: {task}s learned. Columns: {task} tested."]
    if not protocol.scenario.has_tasks:
        notes = ["Rows: evaluation. Columns: group of classes tested."]
    if domains and not names:
        notes.append(", ".join(f"{i}: {name}" for i, name in enumerate(domains, start=1)))
    figure.supxlabel("\n".join(_wrapped(note, width - 0.1) for note in notes), size=7)
    _lay_out(figure, grid, [*(count * min(side / tasks, 0.3) for count in rows), 0.08])
    bar.set_box_aspect(0.05)
    for title, top in titles.items():  # A matrix with fewer rows than its neighbours starts lower.
        title.set_y(top)
    if has_numbers:
        _write_numbers(figure, means, size=7 if side / tasks > 0.18 else 6)
    return figure


def _draw_matrix(axes: Axes, matrix: np.ndarray, names: list[str], has_numbers: bool) -> None:
    """Draw the cells at their tasks' numbers. A matrix with too few rows has the last ones."""
    rows, tasks = matrix.shape
    x, y = np.arange(tasks + 1) + 0.5, np.arange(tasks - rows, tasks + 1) + 0.5
    if has_numbers:
        axes.pcolormesh(x, y, matrix.round(), norm=_PERCENT, edgecolors="white", linewidth=0.4)
    else:  # As shapes, so many cells would make the PDF and SVG files large and slow.
        axes.imshow(matrix, norm=_PERCENT, aspect="auto", extent=(x[0], x[-1], y[-1], y[0]))
    round_numbers = _round_ticks().tick_values(0, tasks)
    ticks = [task for task in range(1, tasks + 1) if names or task in round_numbers]
    learned = [tick for tick in ticks if tick > tasks - rows] or [tasks]
    axes.set_xticks(ticks, names or map(str, ticks), rotation=90 if names else 0)
    axes.set_yticks(learned, names[-rows:] or None)
    axes.tick_params(length=0, pad=2, labelsize=7 if names else 6, labelcolor="0.3")
    axes.set_frame_on(False)


def _write_numbers(figure: Figure, means: list[np.ndarray], size: float) -> None:
    """Write the cells' numbers as markers, which are much quicker than thousands of texts."""
    places = defaultdict(list)
    for axes, matrix in zip(figure.axes, means, strict=False):
        rows, tasks = matrix.shape
        cells = np.argwhere(np.isfinite(matrix))
        in_tasks = cells[:, ::-1] + (1, tasks - rows + 1)
        in_figure = (axes.transData - figure.transFigure).transform(in_tasks)
        for cell, centre in zip(cells, in_figure, strict=True):
            places[round(matrix[tuple(cell)])].append(centre)
    for number, centres in places.items():
        outline = TextPath((0, 0), str(number), size=size)
        corners = np.asarray(outline.vertices)[np.asarray(outline.codes) != Path.CLOSEPOLY]
        middle = (corners.min(axis=0) + corners.max(axis=0)) / 2
        narrowed = Affine2D().translate(*-middle).scale(0.75 if number > 99 else 1, 1)
        marker = outline.transformed(narrowed)
        scale = 2 * np.abs(marker.vertices).max()  # matplotlib shrinks a marker to a unit square.
        style = {"ls": "", "ms": scale, "mew": 0, "color": "black" if number > 50 else "white"}
        figure.add_artist(Line2D(*np.transpose(centres), marker=marker, **style))


def _figure(title: str, width: float, rows: int, columns: int) -> tuple[Figure, GridSpec]:
    """Make a figure that is taller than it needs to be, until `_lay_out` shrinks it."""
    figure = Figure(figsize=(width, 20 + 3 * rows))
    if title:
        figure.suptitle(_wrapped(title, width - 0.1, size=8))
    return figure, figure.add_gridspec(rows, columns)


def _lay_out(figure: Figure, grid: GridSpec, heights: list[float]) -> None:
    """Give the grid's rows these heights, and the figure the height that they and its text need."""
    grid.set_height_ratios(heights)
    engine = ConstrainedLayoutEngine(hspace=0, wspace=0)
    engine.execute(figure)
    panel = max(figure.axes, key=lambda axes: axes.bbox.height)
    spare = (panel.bbox.height / figure.dpi / max(heights) - 1) * sum(heights)
    figure.set_figheight(round(figure.get_figheight() - spare, 6))
    engine.execute(figure)
    for axes in figure.axes:  # The solver's last digits vary, and would change an SVG file's bytes.
        axes.set_position(Bbox(axes.get_position(original=True).get_points().round(9)))


def _round_ticks() -> MaxNLocator:
    return MaxNLocator(6, integer=True, steps=[1, 2, 5, 10])


def _wrapped(text: str, width: float, size: float = 7) -> str:
    """Break a name into lines that are no wider than `width`."""
    lines = text = _drawable(text)
    length = len(text)
    while length > 1 and _text_width(lines, size) > width:
        length = int(0.95 * length)
        lines = textwrap.fill(text, length, break_on_hyphens=False)
    return lines


def _text_width(text: str, size: float = 7) -> float:
    font, measure = FontProperties(size=size), text_to_path.get_text_width_height_descent
    return max(measure(line, font, ismath=False)[0] for line in text.split("\n")) / 72


def _drawable(text: str) -> str:
    """Write a character that no font has as its code, since empty boxes would all look alike."""
    return "".join(c if _font_with(c) else ascii(c)[1:-1] for c in printable(text))


@cache
def _font_with(character: str) -> str | None:
    """Find an installed font that has the character, and TrueType outlines for a PDF to embed."""
    for entry in sorted(fontManager.ttflist, key=lambda font: (font.name != _FONT, font.name)):
        is_regular = (entry.style, entry.weight, entry.stretch) == ("normal", 400, "normal")
        if not is_regular or "LastResort" in entry.name.replace(" ", ""):  # That has only boxes.
            continue
        try:
            font = get_font(entry.fname)
        except (OSError, RuntimeError):  # The file was removed after matplotlib listed it.
            continue
        profile = font.get_sfnt_table("maxp")
        is_truetype = font.scalable and profile is not None and profile["version"] == (1, 0)
        if is_truetype and font.get_char_index(ord(character)):
            return entry.name
    return None
