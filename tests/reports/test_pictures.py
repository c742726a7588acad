"""What the pictures show, read back from the figures."""

from itertools import combinations
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.lines import Line2D
from matplotlib.text import Text
from matplotlib.textpath import TextPath
from matplotlib.transforms import Bbox
from PIL import Image

from avl_prompts.experiments.results import Results
from avl_prompts.reports.grouping import group_runs
from avl_prompts.reports.pictures import curves, matrices, paper_style, picture_file
from avl_prompts.reports.writing import report_files

pytestmark = pytest.mark.filterwarnings("error:Glyph", "error:constrained_layout")


@pytest.fixture(autouse=True)
def style():
    users = matplotlib.rc_context({"text.usetex": True, "savefig.bbox": "tight"})
    with users, paper_style(protocol_of(run("l2p", 50))):
        yield


def run(method, level, tasks=4, last_only=False, seed=0, domains=None, **settings):
    """Each task is learned at `level`, and loses two points with each later one."""
    matrix = [[level - 2 * (j - i) if i <= j else None for i in range(tasks)] for j in range(tasks)]
    accuracy, forgetting = [level - j for j in range(tasks)], [None, *range(2, tasks + 1)]
    if last_only or method == "joint":
        matrix, accuracy, forgetting = matrix[-1:], accuracy[-1:], [None]
    usual = {"data": "photos", "scenario": "domain" if domains else "class", "tasks": tasks}
    usual |= {"backbone": "b", "image_size": 16, "method": method, "seed": seed}
    figures = accuracy[-1], forgetting[-1], None, matrix
    classes = [str(i) for i in range(tasks)], [[i] for i in range(tasks)]
    rest = {"accuracy_curve": accuracy, "forgetting_curve": forgetting, "domains": domains}
    return Results(*figures, *classes, 1, 1, "a CPU", usual | settings, versions={}, **rest)


def protocol_of(*runs):
    (protocol,) = group_runs({Path(str(number)): run for number, run in enumerate(runs)})
    return protocol


def panels_of(figure):
    """Leaves out the axes that only hold a legend."""
    return [axes for axes in figure.axes if axes.axison]


def texts_of(figure):
    """Also checks their size, and that none is cut off or runs into another or into a panel."""
    renderer, texts = FigureCanvasAgg(figure).get_renderer(), []
    draw = Text.draw
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Text, "draw", lambda text, to: (texts.append(text), draw(text, to)))
        figure.draw(renderer)
    texts = [text for text in texts if text.get_text() and text.get_visible()]
    texts.sort(key=lambda text: text not in figure.texts)
    assert all(6 <= text.get_size() <= 8 for text in texts)
    boxes = [text.get_window_extent(renderer) for text in texts]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    for axes in panels_of(figure):
        is_matrix = not axes.get_frame_on()
        boxes.append(axes.dataLim.transformed(axes.transData) if is_matrix else axes.bbox)
    boxes = [Bbox([box.min, box.max]).padded(-1) for box in boxes]
    assert not any(a.overlaps(b) for a, b in combinations(boxes, 2))
    return [text.get_text() for text in texts]


def test_many_methods_get_panels_of_few_and_no_look_twice():
    runs = [run(f"method{i}", 50 + i) for i in range(25)]
    figure = curves(protocol_of(*runs, run("joint", 93)))
    texts = texts_of(figure)
    assert (texts[0], figure.get_figwidth()) == ("photos, class-incremental, 4 tasks", 6.75)
    drawn = []
    for axes in panels_of(figure)[::2]:
        *lines, joint = axes.lines
        assert [*joint.get_xdata(), *joint.get_ydata()] == [0, 1, 90, 90]
        assert len({line.get_color() for line in lines}) == len(lines) <= 8
        drawn += lines
    expected = [[[task + 1, 50 + i - task] for task in range(4)] for i in range(25)]
    assert [line.get_xydata().tolist() for line in drawn] == expected
    looks = [(line.get_color(), line.get_marker()) for line in drawn]
    assert len(set(looks)) == 25
    legends = [axes.get_legend() for axes in figure.axes if axes.get_legend()]
    keys = [key for legend in legends for key in legend.get_lines() if key.get_color() != "black"]
    assert [(key.get_color(), key.get_marker()) for key in keys] == looks
    assert [text for text in texts if "method" in text] == [f"method{i}" for i in range(25)]


def test_a_band_is_one_deviation_and_a_last_evaluation_is_at_the_end():
    seeds = [run("l2p", level, seed=level) for level in (50, 60, 70)]
    figure = curves(protocol_of(*seeds, run("naive", 33, last_only=True)))
    accuracy, forgetting = panels_of(figure)
    band = accuracy.collections[0].get_paths()[0].vertices
    assert {y for x, y in band if x == 1} == {50, 70}
    assert accuracy.lines[1].get_xydata().tolist() == [[4, 30]]
    assert forgetting.lines[0].get_ydata()[1:].tolist() == [2, 3, 4]
    assert figure.get_figwidth() == 3.25


def test_runs_that_were_evaluated_once_are_dots():
    seeds = [run("l2p", level, last_only=True, seed=level) for level in (53, 63, 73)]
    figure = curves(protocol_of(*seeds, run("naive", 23, last_only=True), run("joint", 93)))
    assert [text for text in texts_of(figure)[1:] if not text.isdigit()] == [
        "Joint training",
        "Average accuracy (%)",
        "L2P",
        "Fine-tuning",
    ]
    ((dots, joint),) = [axes.lines for axes in panels_of(figure)]
    assert (list(dots.get_xdata()), list(joint.get_xdata())) == ([60, 20], [90, 90])
    assert panels_of(figure)[0].collections[0].get_segments()[0][:, 0].tolist() == [50, 70]
    assert "Joint training" in texts_of(curves(protocol_of(run("joint", 93))))


def numbers_of(figure):
    """Those in the cells, row by row, as their outlines read. Places are shares of the figure."""

    def shape(path):
        points = path.vertices[path.codes != path.CLOSEPOLY]
        return (points - points.min(0)) / np.ptp(points, axis=0)

    known = [shape(TextPath((0, 0), str(number), size=1)) for number in range(101)]

    def read(outline):
        alike = (n for n, own in enumerate(known) if own.shape == outline.shape)
        return next(n for n in alike if np.allclose(known[n], outline, atol=1e-6))

    marks = [mark for mark in figure.artists if isinstance(mark, Line2D)]
    return sorted(
        (1 - y, x, read(shape(mark.get_marker())))
        for mark in marks
        for x, y in mark.get_xydata().round(4)
    )


@pytest.mark.parametrize("tasks", [10, 20])
def test_cells_have_the_number_and_the_colour_of_their_mean(tasks, tmp_path):
    figure = matrices(protocol_of(run("l2p", 79, tasks), run("l2p", 82.4, tasks, seed=1)))
    cells = numbers_of(figure)
    expected = [81 - 2 * (j - i) for j in range(tasks) for i in range(j + 1)]
    assert [number for _, _, number in cells] == expected
    (tmp_path / "a.png").write_bytes(picture_file(figure, "png", ""))
    with Image.open(tmp_path / "a.png") as image:
        assert image.width == 650  # A column, at 200 dots to the inch.
        for y, x, number in cells:
            colour = [255 * part for part in matplotlib.colormaps["viridis"](number / 100)]
            above = x * image.width, y * image.height - 10
            assert image.getpixel(above) == pytest.approx(colour, abs=1)


def test_very_many_cells_have_only_colours():
    figure = matrices(protocol_of(run("l2p", 99, tasks=40)))
    assert not numbers_of(figure)
    assert figure.axes[0].images[0].get_array()[-1].tolist() == list(range(21, 100, 2))


@pytest.mark.parametrize("width", [2.5, None])
@pytest.mark.parametrize("domain", ["_art $x$", "a name too long for an axis"])
def test_odd_names_are_whole_and_in_nobodys_way(width, domain):
    names = ["_hidden", r"$\frac$ 5%", "Метод", "W" * 70, "long " * 30, "\U0010fffd\n"]
    stream = {"tasks": 2, "domains": [domain, "φωτο"], "data": "$my_data$"}
    for draw, last_only in (curves, False), (curves, True), (matrices, False):
        runs = [run(name, 50, last_only=last_only, **stream) for name in names]
        written = "".join(texts_of(draw(protocol_of(*runs), width)))
        written = "".join(written.split())
        shown = [*names[:-1], r"\U0010fffd\n", "$my_data$", *[domain] * (draw is matrices)]
        assert all(name.replace(" ", "") in written for name in shown)


@pytest.mark.parametrize("width", [2.5, 3.25, 6.75, 20])
def test_cells_keep_room_for_their_numbers_under_long_names(width):
    runs = [run(f"method{i} " * 9, 100, tasks=11, last_only=i > 0) for i in range(5)]
    figure = matrices(protocol_of(*runs), width)
    texts_of(figure)
    assert len(numbers_of(figure)) == 66 + 4 * 11
    for axes in figure.axes[:-1]:
        first, second = axes.transData.transform([(1, 1), (2, 2)]) / figure.dpi
        assert min(abs(second - first)) > 0.125


def test_another_font_draws_what_the_first_lacks():
    name = "\N{MATHEMATICAL BOLD SCRIPT CAPITAL A}"  # It is in matplotlib's STIX fonts.
    protocol = protocol_of(run(name, 50))
    with paper_style(protocol):
        figure = curves(protocol)
        assert name in texts_of(figure)
        pdf = picture_file(figure, "pdf", "")
    assert (pdf.count(b"/FontFile2") > 1, b"/Type3" in pdf) == (True, False)


def test_the_same_runs_give_the_same_bytes():
    protocol = protocol_of(run("l2p", 50), run("l2p", 60, seed=1), run("joint", 93))
    assert report_files([protocol]) == report_files([protocol])
