"""A figure of a given width that grows downwards, and its files.

Everything is placed in inches from the top left corner. That keeps type at its size however much
a figure holds, and is several times quicker than matplotlib's layout engines.
"""

import io
import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import matplotlib
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.transforms import Affine2D

from avl_prompts.reports.pictures.lettering import FONT, families, width_of, wrapped

COLUMN, PAGE = 3.25, 6.75
"""The widths of a two-column paper."""
SIZE, LINE, MARGIN = 7, 0.125, 0.05
"""Of type in points, and of a line of it and the figure's edge in inches."""
_STYLE = {
    "font.family": FONT,
    "font.size": SIZE,
    "text.parse_math": False,
    "text.hinting": "no_hinting",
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
    **{f"{axis}tick.major.{k}": v for axis in "xy" for k, v in [("size", 2), ("pad", 2)]},
    **{f"{axis}tick.major.width": 0.6 for axis in "xy"},
}
_KEY, _BETWEEN = 0.4, 0.14  # In a legend, the room for a line and that between entries.


def paper_style() -> AbstractContextManager[None]:
    """For drawing and saving a sheet, whatever the user's matplotlibrc says."""
    style: Any = {**matplotlib.rcParamsDefault, **_STYLE}
    del style["backend"]
    return matplotlib.rc_context(style)


class Sheet:
    def __init__(self, width: float, title: str) -> None:
        self.figure, self.width = Figure(), width
        self.used = MARGIN
        """How far down it is filled."""
        self._upright = Affine2D()
        self._boxes: dict[Axes, tuple[float, float, float, float]] = {}
        self.paragraph(title, SIZE + 1)
        self.used += LINE / 2

    def add(self, artist: Artist) -> None:
        artist.set_transform(self._upright + self.figure.dpi_scale_trans)
        self.figure.add_artist(artist)

    def axes(self, left: float, top: float, width: float, height: float) -> Axes:
        axes = self.figure.add_axes((0, 0, 1, 1))
        self._boxes[axes] = left, top, width, height
        return axes

    def write(self, lines: Sequence[str], x: float, y: float, **style: Any) -> None:
        """Drawable `lines`, of which the first has its middle at `y`."""
        for number, line in enumerate(lines):
            options = {"va": "center_baseline", "family": families(line), **style}
            text = self.figure.text(x, y + number * LINE, line, **options)
            text.set_transform(self._upright + self.figure.dpi_scale_trans)

    def paragraph(self, text: str, size: float = SIZE) -> None:
        lines = wrapped(text, size, self.width - 2 * MARGIN)
        self.write(lines, self.width / 2, self.used + LINE / 2, ha="center", size=size)
        self.used += LINE * len(lines)

    def legend(self, entries: Sequence[tuple[str, dict[str, Any]]]) -> None:
        """Names beside their lines' looks, read across, in as few rows as will hold them."""
        room = self.width - 2 * MARGIN
        # A name wraps at about the width of a paper's column.
        longest = room / max(int(room / 3), 1) - _KEY - _BETWEEN
        names = [wrapped(name, SIZE, longest) for name, _ in entries]
        widths = [_KEY + max(width_of(line, SIZE) for line in lines) + _BETWEEN for lines in names]
        for rows in range(1, len(entries) + 1):
            across = math.ceil(len(entries) / rows)
            columns = [max(widths[place::across]) for place in range(across)]
            if sum(columns) <= room:
                break
        for start in range(0, len(entries), across):
            x, y = (self.width - sum(columns) + _BETWEEN) / 2, self.used + LINE / 2
            row = slice(start, start + across)
            for (_, look), lines, column in zip(entries[row], names[row], columns, strict=False):
                xs = [x, x + (_KEY - 0.06) / 2, x + _KEY - 0.06]
                self.add(Line2D(xs, [y] * 3, markevery=[1], **look))
                self.write(lines, x + _KEY, y)
                x += column
            self.used += LINE * max(map(len, names[row]))
        self.used += LINE / 2

    def saved(self, kind: str, creator: str) -> bytes:
        """As a "png", "pdf" or "svg" file, which holds `creator` as plain text and no date."""
        height = self.used + MARGIN
        self.figure.set_size_inches(self.width, height)
        self._upright.clear().scale(1, -1).translate(0, height)
        for axes, (x, y, wide, high) in self._boxes.items():
            bottom = 1 - (y + high) / height
            axes.set_position((x / self.width, bottom, wide / self.width, high / height))
        options: dict[str, Any] = {
            "png": {"metadata": {"Software": creator}, "pil_kwargs": {"compress_level": 3}},
            "pdf": {"metadata": {"Creator": creator, "CreationDate": None}},
            "svg": {"metadata": {"Creator": creator, "Date": None}},
        }
        content = io.BytesIO()
        self.figure.savefig(content, format=kind, dpi=200, **options[kind])
        return content.getvalue()
