"""Curves along the stream, and accuracy matrices."""

import io
import math
import textwrap

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from avl_prompts.reports.grouping import Protocol
from avl_prompts.text import printable

_COLUMNS = 5
_PLAIN_TEXT = {"text.parse_math": False, "text.usetex": False}


@matplotlib.rc_context(_PLAIN_TEXT)  # type: ignore[arg-type]
def curves(protocol: Protocol) -> bytes:
    """Means over runs, in a band of one deviation. Baselines are dashed."""
    scenario, runs = protocol.scenario, [run for v in protocol.variants for run in v.runs]
    titles = {"accuracy_curve": "Accuracy", "forgetting_curve": "Forgetting"}
    if scenario.has_tasks:
        titles["accuracy_curve"] = f"Average accuracy, by {scenario.phase_name}"
        if any(len(set(run.task_test_images or ())) > 1 for run in runs):  # Or the two agree.
            titles["final_accuracy_curve"] = "Final accuracy, by image"
    figure = Figure(figsize=(4 + 4 * len(titles), 4.8), layout="constrained")
    figure.suptitle(textwrap.fill(printable(protocol.caption), 130), fontsize=10)
    panels = figure.subplots(1, len(titles))
    colours = matplotlib.colormaps["tab10"]
    for axes, (key, title) in zip(panels, titles.items(), strict=True):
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
        learned = f"{scenario.phase_name.capitalize()}s learned"
        axes.set(xlabel=learned if scenario.has_tasks else "Evaluation", ylabel=f"{title} (%)")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True))
        axes.grid(alpha=0.3)
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside right center", fontsize=8)
    return _png(figure)


@matplotlib.rc_context(_PLAIN_TEXT)  # type: ignore[arg-type]
def matrices(protocol: Protocol) -> bytes:
    """Each variant's accuracy on each task after each task, as a mean over runs."""
    count = len(protocol.variants)
    columns, rows = min(count, _COLUMNS), math.ceil(count / _COLUMNS)
    names = [*map(printable, protocol.domains)] if len(protocol.orders) == 1 else []
    side, task = (3.1 if names else 2.3), "Domain" if protocol.domains else "Task"
    figure = Figure(figsize=(side * columns + 1.2, side * rows + 0.4), layout="constrained")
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
        if names:
            axes.set_xticks(range(1, width + 1), names, rotation=45, ha="right", fontsize=8)
            axes.set_yticks(range(1, width + 1), names, fontsize=8)
    figure.supxlabel(f"{task} tested")
    figure.supylabel(f"{task}s learned")
    figure.colorbar(image, ax=figure.axes, label="Accuracy (%)", shrink=0.8, aspect=15 * rows)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    content = io.BytesIO()
    figure.savefig(content, format="png", dpi=100)
    return content.getvalue()
