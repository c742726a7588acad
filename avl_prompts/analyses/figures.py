"""Matplotlib figures of the analyses. None touches pyplot's state or needs a display."""

from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from torch import Tensor

LEADING = 50
"""How many eigenvectors are drawn."""


def curves_figure(
    panels: Mapping[str, Mapping[str, Tensor]], ylabel: str = "cosine", ordered: bool = False
) -> Figure:
    """One panel per title, with one curve over the eigenvectors per label.

    `ordered` colours the curves from dark to light, as for task gaps.
    """
    figure, axes = _row(len(panels), width=4.6)
    for ax, (title, curves) in zip(axes, panels.items(), strict=True):
        if ordered:
            shades = [0.9 * i / max(len(curves) - 1, 1) for i in range(len(curves))]
            ax.set_prop_cycle(color=colormaps["viridis"](shades))
        _draw_curves(ax, title, curves)
        ax.set_ylim(0, 1.03)
    axes[0].set_ylabel(ylabel)
    return figure


def gaps_figure(panels: Mapping[str, Mapping[int, Tensor]]) -> Figure:
    """One panel per `angles_by_task_gap` result, with up to five of its gaps."""
    labelled = {
        title: {f"gap {gap}": gaps[gap] for gap in evenly_spaced(sorted(gaps), 5)}
        for title, gaps in panels.items()
    }
    return curves_figure(labelled, "corresponding angle (cosine)", ordered=True)


def spectra_figure(projected: Tensor, predicted: Tensor, alignment: Tensor) -> Figure:
    """The eigenvalues of the projector's and the predictor's outputs, beside their alignment."""
    figure, (left, right) = _row(2, width=4.6)
    shares = {"projector": projected / projected.sum(), "predictor": predicted / predicted.sum()}
    _draw_curves(left, "Eigenvalues", shares)
    left.set(yscale="log", ylabel="share of the total")
    _draw_curves(right, "Eigenspace alignment", {"projector against predictor": alignment})
    right.set(ylim=(0, 1.03), ylabel="cosine")
    return figure


def tsne_figure(points: Tensor, labels: Tensor, titles: Sequence[str]) -> Figure:
    """One panel per checkpoint of a `tsne` result, coloured by class."""
    figure, axes = _row(len(points), width=3.0, sharex=True, sharey=True)
    classes, colours = labels.unique(return_inverse=True)
    palette = colormaps["tab10" if len(classes) <= 10 else "tab20"]
    for ax, title, plane in zip(axes, titles, points, strict=True):
        ax.scatter(*plane.numpy().T, color=palette(colours.numpy() % palette.N), s=9, linewidths=0)
        ax.set(xticks=[], yticks=[])
        ax.set_title(title, parse_math=False)
    return figure


def usage_figure(panels: Mapping[str, Tensor]) -> Figure:
    """One heat map per `prompt_usage` result."""
    figure, axes = _row(len(panels), width=4.2)
    for ax, (title, usage) in zip(axes, panels.items(), strict=True):
        tasks, prompts = usage.shape
        extent = (0.5, prompts + 0.5, tasks + 0.5, 0.5)
        image = ax.imshow(usage.numpy(), "Blues", vmin=0, vmax=1, aspect="auto", extent=extent)
        ax.set(xlabel="prompt", ylabel="task")
        ax.set_title(title, parse_math=False)
        for axis in (ax.xaxis, ax.yaxis):
            axis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    figure.colorbar(image, ax=axes, label="share of the task's images")
    return figure


def evenly_spaced(items: Sequence[Any], count: int) -> list[Any]:
    """Up to `count` items, from the first to the last."""
    count = min(count, len(items))
    return [items[round(i * (len(items) - 1) / max(count - 1, 1))] for i in range(count)]


def _row(panels: int, width: float, **sharing: Any) -> tuple[Figure, list[Any]]:
    figure = Figure(figsize=(width * panels + 0.4, 3.3), layout="constrained")
    return figure, list(figure.subplots(1, panels, squeeze=False, **sharing)[0])


def _draw_curves(ax: Any, title: str, curves: Mapping[str, Tensor]) -> None:
    lines = []
    for values in curves.values():
        values = values[:LEADING]
        lines += ax.plot(range(1, len(values) + 1), values, marker=".", markersize=3)
    for text in ax.legend(lines, list(curves), fontsize="small").get_texts():
        text.set_parse_math(False)
    ax.set_title(title, parse_math=False)
    ax.set_xlabel("eigenvector")
    ax.xaxis.set_major_locator(MaxNLocator(integer=True))
    ax.grid(alpha=0.3)
