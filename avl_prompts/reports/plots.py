"""Curves along the stream, and accuracy matrices."""

import io
import math
import textwrap

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avl_prompts.experiments.scenarios import SCENARIOS
from avl_prompts.reports.grouping import Protocol
from avl_prompts.text import printable

_COLUMNS = 5
_PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False}


@matplotlib.rc_context(_PLAIN_TEXT)  # type: ignore[arg-type]
def curves(protocol: Protocol) -> bytes:
    """Means over seeds, in a band of one deviation. Baselines are dashed."""
    figure = Figure(figsize=(12, 4.8), layout="constrained")
    figure.suptitle(textwrap.fill(printable(protocol.caption), 130), fontsize=10)
    panels = figure.subplots(1, 2)
    colours = matplotlib.colormaps["tab10"]
    for axes, key, title in zip(
        panels, ("accuracy_curve", "forgetting_curve"), ("Accuracy", "Forgetting"), strict=True
    ):
        for number, variant in enumerate(protocol.variants):
            if any(getattr(run, key) is None for run in variant.runs):
                continue
            values = np.array([getattr(run, key) for run in variant.runs], dtype=float)
            last = variant.settings["tasks"]
            tasks, mean = np.arange(last - values.shape[1], last) + 1, values.mean(axis=0)
            style = "--s" if variant.is_baseline else "-o"
            label, colour = textwrap.fill(printable(variant.label), 40), colours(number % 10)
            axes.plot(tasks, mean, style, color=colour, label=label, markersize=4)
            if len(values) > 1:
                spread = values.std(axis=0, ddof=1)
                axes.fill_between(tasks, mean - spread, mean + spread, color=colour, alpha=0.12)
        has_tasks = SCENARIOS[protocol.variants[0].settings["scenario"]].has_tasks
        axes.set(xlabel="Tasks learned" if has_tasks else "Evaluation", ylabel=f"{title} (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize=8)
    return _png(figure)


@matplotlib.rc_context(_PLAIN_TEXT)  # type: ignore[arg-type]
def matrices(protocol: Protocol) -> bytes:
    """Each variant's accuracy on each task after each task, as a mean over seeds."""
    count = len(protocol.variants)
    columns, rows = min(count, _COLUMNS), math.ceil(count / _COLUMNS)
    figure = Figure(figsize=(2.3 * columns + 1.2, 2.3 * rows + 0.4), layout="constrained")
    for number, variant in enumerate(protocol.variants, start=1):
        axes = figure.add_subplot(rows, columns, number)
        matrix = np.array([run.accuracy_matrix for run in variant.runs], dtype=float).mean(axis=0)
        height, width = matrix.shape
        extent = (0.5, width + 0.5, width + 0.5, width - height + 0.5)
        image = axes.imshow(matrix, vmin=0, vmax=100, extent=extent)
        axes.set_ylim(width + 0.5, 0.5)
        axes.set_title(textwrap.fill(printable(variant.label), 32), fontsize=8)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_locator(MaxNLocator(5, integer=True))
    figure.supxlabel("Task tested")
    figure.supylabel("Tasks learned")
    figure.colorbar(image, ax=figure.axes, label="Accuracy (%)", shrink=0.8, aspect=15 * rows)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()
