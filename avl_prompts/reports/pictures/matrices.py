"""Each row's accuracy on each task after each task, as a mean over its runs.

A report has thousands of cells. Those of one value are therefore drawn as one shape, and their
numbers as copies of one outline.
"""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import matplotlib
import numpy as np
from matplotlib.collections import PathCollection
from matplotlib.lines import Line2D
from matplotlib.path import Path
from matplotlib.textpath import TextPath
from matplotlib.transforms import Affine2D

from avl_prompts.reports.pictures.lettering import drawable, width_of, wrapped
from avl_prompts.reports.pictures.sheet import COLUMN, LINE, MARGIN, PAGE, SIZE, Sheet
from avl_prompts.reports.protocol import Protocol

_MOST_NUMBERED = 25  # With more tasks, cells have only a colour.
_SMALLEST_CELL, _LARGEST_CELL = 0.128, 0.3  # Of those with numbers.
_SMALLEST_PANEL, _LONGEST_NAME, _GAP = 1.1, 0.8, 0.24
_SQUARE = np.array([(0, 0), (1, 0), (1, 1), (0, 1)])


@dataclass(frozen=True)
class _Grid:
    """Where the panels go."""

    left: float
    across: int
    step: float
    cell: float
    has_numbers: bool

    @classmethod
    def fitted(cls, width: float, left: float, tasks: int, panels: int) -> "_Grid":
        room = width - left - 2 * MARGIN + _GAP
        has_numbers = tasks <= _MOST_NUMBERED and tasks * _SMALLEST_CELL + _GAP <= room
        side = max(_SMALLEST_PANEL, tasks * _SMALLEST_CELL if has_numbers else 0)
        across = min(max(int(room / (side + _GAP)), 1), panels)
        cell = min((room / across - _GAP) / tasks, _LARGEST_CELL)
        return cls(left, across, room / across, cell, has_numbers)


class _Marks:
    """Collects coloured boxes and numbers, to draw equal ones together."""

    def __init__(self) -> None:
        self.boxes: dict[int, list[tuple[float, ...]]] = defaultdict(list)
        self.numbers: dict[tuple[int, float, str], list[tuple[float, float]]] = defaultdict(list)

    def draw(self, sheet: Sheet, as_image: bool) -> None:
        values, shapes = sorted(self.boxes), []
        for boxes in (np.array(self.boxes[value]) for value in values):
            corners = boxes[:, None, :2] + boxes[:, None, 2:] * _SQUARE
            shapes.append(Path.make_compound_path_from_polys(corners))
        colours = matplotlib.colormaps["viridis"](np.array(values) / 100)
        looks = {"linewidths": 0, "antialiaseds": False, "rasterized": as_image}
        sheet.add(PathCollection(shapes, facecolors=colours, **looks))
        for (number, size, colour), places in self.numbers.items():
            outline = _outline(number)
            scale = 2 * size * np.abs(outline.vertices).max()  # A marker is shrunk to fit a unit.
            xs, ys = zip(*places, strict=True)
            sheet.add(Line2D(xs, ys, ls="", marker=outline, ms=scale, mew=0, color=colour))


def matrices(protocol: Protocol, width: float | None = None) -> Sheet:
    means = [
        np.array([run.accuracy_matrix for run in variant.runs], dtype=float).mean(axis=0)
        for variant in protocol.variants
    ]
    tasks = means[0].shape[1]
    domains = protocol.domains if len(protocol.orders) == 1 else []
    longest = max((width_of(name, SIZE) for name in domains), default=math.inf)
    fits = longest <= _LONGEST_NAME and tasks <= 10
    names = [drawable(name) for name in domains] if fits else []
    left = MARGIN + (longest + 0.06 if names else 0.2)
    if width is None:
        across = _Grid.fitted(COLUMN, left, tasks, len(means)).across
        width = COLUMN if len(means) <= across**2 else PAGE
    grid, marks = _Grid.fitted(width, left, tasks, len(means)), _Marks()
    sheet = Sheet(width, protocol.title)
    for start in range(0, len(means), grid.across):
        row = slice(start, start + grid.across)
        labels = [wrapped(v.label, SIZE, grid.step - _GAP + 0.1) for v in protocol.variants[row]]
        heights = [grid.cell * len(matrix) for matrix in means[row]]
        # They end level, so that a matrix of the last evaluation alone is beside the last rows.
        panels = [*zip(labels, heights, means[row], strict=True)]
        bottom = sheet.used + max(LINE * len(lines) + 0.02 + high for lines, high, _ in panels)
        for place, (lines, height, matrix) in enumerate(panels):
            x, top = left + place * grid.step, bottom - height
            sheet.write(lines, x, top - 0.02 - LINE * (len(lines) - 0.5))
            _cells(marks, grid, matrix, x, top)
            if not names:
                _number_axes(marks, grid, matrix, x, top)
        if names:
            _name_axes(sheet, grid, names, means[row], bottom)
        sheet.used = bottom + (0.72 * longest + 0.2 if names else 0.23)
    sheet.paragraph(_axes_note(protocol))
    if domains and not names:
        sheet.paragraph(", ".join(f"{i}: {name}" for i, name in enumerate(domains, start=1)))
    _colour_bar(sheet, marks)
    marks.draw(sheet, as_image=not grid.has_numbers)
    return sheet


def _cells(marks: _Marks, grid: _Grid, matrix: np.ndarray, left: float, top: float) -> None:
    side = grid.cell - (0.006 if grid.has_numbers else 0)
    size = SIZE if grid.cell > 0.18 else SIZE - 1
    for row, column in np.argwhere(np.isfinite(matrix)).tolist():
        value, x, y = round(matrix[row, column]), left + column * grid.cell, top + row * grid.cell
        marks.boxes[value].append((x, y, side, side))
        if grid.has_numbers:
            colour = "black" if value > 50 else "white"
            marks.numbers[value, size, colour].append((x + side / 2, y + side / 2))


def _number_axes(marks: _Marks, grid: _Grid, matrix: np.ndarray, left: float, top: float) -> None:
    """A matrix with fewer rows than tasks has the last ones."""
    rows, tasks = matrix.shape
    stride = 1
    if not grid.has_numbers:
        round_numbers = (digit * 10**power for power in range(6) for digit in (1, 2, 5))
        stride = next(n for n in round_numbers if n * grid.cell > 0.2)
    for task in range(stride, tasks + 1, stride):
        place = left + (task - 0.5) * grid.cell, top + rows * grid.cell + 0.07
        marks.numbers[task, SIZE - 1, "0.3"].append(place)
    for row, task in enumerate(range(tasks - rows + 1, tasks + 1)):
        if task % stride == 0 or rows == 1:
            place = left - 0.09, top + (row + 0.5) * grid.cell
            marks.numbers[task, SIZE - 1, "0.3"].append(place)


def _name_axes(
    sheet: Sheet, grid: _Grid, names: list[str], panels: list[np.ndarray], bottom: float
) -> None:
    """Under each panel of a line, and once at its side."""
    slanted = {"rotation": 45, "rotation_mode": "anchor", "ha": "right", "color": "0.3"}
    for place in range(len(panels)):
        for column, name in enumerate(names):
            x = grid.left + place * grid.step + (column + 0.5) * grid.cell
            sheet.write([name], x, bottom + 0.05, **slanted)
    for row, name in enumerate(names[::-1][: max(map(len, panels))]):
        y = bottom - (row + 0.5) * grid.cell
        sheet.write([name], grid.left - 0.04, y, ha="right", color="0.3")


def _axes_note(protocol: Protocol) -> str:
    if not protocol.scenario.has_tasks:
        return "Rows: evaluation. Columns: group of classes tested."
    task = protocol.scenario.phase_name
    return f"Rows: {task}s learned. Columns: {task} tested."


def _colour_bar(sheet: Sheet, marks: _Marks) -> None:
    left, top, step = sheet.width / 2 - 0.3, sheet.used + 0.06, 0.012
    sheet.write(["Accuracy (%)"], left - 0.08, top + 0.04, ha="right")
    for value in range(101):
        # Each reaches under the higher ones, or a PDF viewer would show seams.
        marks.boxes[value].append((left + value * step, top, min(3, 101 - value) * step, 0.08))
        if value % 25 == 0:
            marks.numbers[value, SIZE - 1, "0.3"].append((left + value * step, top + 0.15))
    sheet.used = top + 0.2


@cache
def _outline(number: int) -> Path:
    """Centred, at a size of one point. Three digits are narrowed to the width of two."""
    outline = TextPath((0, 0), str(number), size=1)
    drawn = np.asarray(outline.vertices)[np.asarray(outline.codes) != Path.CLOSEPOLY]
    x, y = (drawn.min(axis=0) + drawn.max(axis=0)) / 2
    narrowed = Affine2D().translate(-x, -y).scale(0.75 if number > 99 else 1, 1)
    return outline.transformed(narrowed)
