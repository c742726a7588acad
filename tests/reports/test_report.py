import csv
import io
import json
import re
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt
from rich.console import Console

from avl_prompts.cli import main
from avl_prompts.reports import formats
from avl_prompts.reports.grouping import find_runs, group_runs
from avl_prompts.reports.rows import rows_of

FULL = {"data": "cifar100", "backbone": "vit_base_patch16_224.orig_in21k", "image_size": 224}


def write_run(folder, method, accuracy, seed=0, forgetting=5.0, **settings):
    """With only the keys that every results.json has."""
    folder.mkdir(parents=True)
    usual = {"data": "digits", "scenario": "class", "tasks": 10, "backbone": "b", "image_size": 16}
    results = {
        "format_version": 1,
        "average_accuracy": accuracy,
        "forgetting": forgetting,
        "feature_drift": None,
        "accuracy_matrix": [[90.0, None], [accuracy, accuracy]],
        "classes": ["a", "b"],
        "task_classes": [[0], [1]],
        "train_seconds": 10.0 + seed,
        "eval_seconds": 1.0,
        "hardware": "a CPU",
        "settings": usual | {"method": method, "seed": seed, "out": str(folder)} | settings,
    }
    (folder / "results.json").write_text(json.dumps(results))


def report(folder, *options):
    main(["report", str(folder), *options])
    with (folder / "report/report.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


@pytest.fixture
def no_pictures(monkeypatch):
    """For tests that read only tables, since pictures take most of a report's time."""
    monkeypatch.setattr("avl_prompts.reports.writing._PICTURES", {})


def test_means_deviations_and_the_gap(tmp_path, capsys):
    for seed, accuracy in enumerate((50.0, 52.0, 57.0)):
        write_run(tmp_path / f"l2p{seed}", "l2p", accuracy, seed, forgetting=float(seed))
    write_run(tmp_path / "joint", "joint", 80.0, forgetting=None)
    write_run(tmp_path / "other", "single", 60.0, backbone="larger")
    l2p, single, joint = report(tmp_path)
    assert float(l2p["accuracy_std"]) == pytest.approx(13**0.5)
    keys = ("seeds", "accuracy", "forgetting", "forgetting_std", "gap_to_joint", "train_seconds")
    assert [float(l2p[key]) for key in keys] == [3, 53, 1, 1, 27, 11]
    assert (single["method"], single["gap_to_joint"]) == ("single (backbone=larger)", "")
    assert (joint["forgetting"], joint["accuracy_std"]) == ("", "")
    assert "53.00 ± 3.61" in capsys.readouterr().out
    assert "| L2P | 3 | 53.00 ± 3.61 |" in (tmp_path / "report/report.md").read_text("utf-8")
    assert r"L2P & 3 & 53.00 $\pm$ 3.61 &" in (tmp_path / "report/report.tex").read_text("utf-8")
    for name in ("curves.png", "matrices.png"):
        assert (tmp_path / "report" / name).read_bytes().startswith(b"\x89PNG")


def test_other_settings_get_other_rows_and_other_streams_other_tables(tmp_path):
    write_run(tmp_path / "a", "l2p", 50.0, lr=0.1)
    write_run(tmp_path / "b", "l2p", 60.0, seed=1, lr=0.2)
    write_run(tmp_path / "c", "l2p", 70.0, seed=2, lr=0.1, tasks=20)
    rows = report(tmp_path)
    assert [row["method"] for row in rows] == ["l2p (lr=0.1)", "l2p (lr=0.2)", "l2p"]
    assert ["20 tasks" in row["protocol"] for row in rows] == [False, False, True]


@pytest.mark.usefixtures("no_pictures")
def test_an_added_part_is_named_even_without_a_namesake(tmp_path):
    statistics = {"enabled": True, "size": 9, "features": "all"}
    write_run(tmp_path / "a", "single", 50.0, statistics=statistics)
    parts = {"statistics": {"enabled": True}, "prompts": {"drift_limit": 0.05}}
    write_run(tmp_path / "b", "best", 50.0, contrast={"weight": 1}, **parts)
    labels = [row["method"] for row in report(tmp_path)]
    assert labels == ["best (contrast.weight=1)", "single (statistics.size=9)"]


@pytest.mark.parametrize(
    ("settings", "label"),
    [
        ({"prompts": {"drift_limit": 0.05}}, "best"),
        ({"prompts": {"drift_limit": None}}, "best (prompts.drift_limit=off)"),
        ({"statistics": {"enabled": False}}, "best (statistics.enabled=False)"),
        (
            {"prompts": {"drift_limit": 0.05, "first_task_only": True}},
            "best (prompts.first_task_only=True)",
        ),
    ],
)
@pytest.mark.usefixtures("no_pictures")
def test_a_removed_part_is_named_too(tmp_path, settings, label):
    write_run(tmp_path / "a", "best", 50.0, **{"statistics": {"enabled": True}} | settings)
    assert [row["method"] for row in report(tmp_path)] == [label]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, [83.77, 84.5]),
        ({"tasks": 20}, [81.29]),
        ({"scenario": "task"}, [97.43]),
        ({"backbone": "vit_base_patch16_224.dino"}, [67.35]),
        ({"tasks": 5}, []),
        ({"train_per_class": 100}, []),
        ({"first_classes": 50}, []),
        ({"image_size": 128}, []),
        ({"first_task_classes": 50}, []),
        ({"shots": 5}, []),
        ({"backbone": "vit_tiny_patch16_224.augreg_in21k"}, []),
        ({"data": "my/cifar100"}, []),
    ],
)
@pytest.mark.usefixtures("no_pictures")
def test_published_figures_stand_only_beside_their_protocol(tmp_path, changes, expected):
    write_run(tmp_path / "run", "l2p", 50.0, **FULL | changes)
    ours, *theirs = report(tmp_path)
    assert ours["source"] == "measured"
    assert sorted(float(row["accuracy"]) for row in theirs) == expected
    assert all(row["method"] == "l2p (published)" for row in theirs)


def rows_in(folder, **options):
    return [rows_of(table) for table in group_runs(find_runs([folder])[0], **options)]


def rewrite(folder, **changes):
    path = folder / "results.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("settings", "final"),
    [
        ({"data": "cifar100"}, (3 * 80 + 20) / 4),
        ({"data": "digits"}, ((36 + 36 + 35) * 80 + 37 * 20) / 144),
        ({"data": "digits", "test_per_class": 36}, (107 * 80 + 36 * 20) / 143),
        ({"data": "digits", "validation": True, "train_per_class": 140}, (10 * 80 + 6 * 20) / 16),
        ({"data": "photos", "data_fingerprint": "1"}, (80 + 9 * 20) / 10),
        ({"data": "photos", "test_per_class": 5}, None),  # A class may have had fewer.
        ({"data": "cub200"}, None),
    ],
)
def test_older_runs_get_the_figures_by_image_only_from_known_counts(tmp_path, settings, final):
    record = {"task_classes": [[0, 1, 2], [3]], "accuracy_matrix": [[90, None], [80, 20]]}
    write_run(tmp_path / "a", "l2p", 50.0, **settings)
    rewrite(tmp_path / "a", **record)
    write_run(tmp_path / "b", "naive", 50.0, data="photos", data_fingerprint="1")
    rewrite(tmp_path / "b", task_test_images=[1, 9], **record)
    row = rows_in(tmp_path)[0][0]
    found = [row.accuracy, row.final_accuracy, row.average_incremental_accuracy]
    assert found == pytest.approx([50, final, final and (90 + final) / 2])


def test_other_class_orders_share_a_row_only_when_told(tmp_path, capsys):
    write_run(tmp_path / "a", "l2p", 50.0, class_order_seed=1)
    write_run(tmp_path / "b", "l2p", 60.0, class_order_seed=1, class_order="numpy")
    write_run(tmp_path / "c", "single", 70.0, class_order_seed=1)
    write_run(tmp_path / "d", "single", 80.0, class_order_seed=1, shots=5)
    assert [[row.accuracy for row in rows] for rows in rows_in(tmp_path)] == [[50, 70], [60], [80]]
    rows = report(tmp_path, "--mean-over-orders")
    assert [row["accuracy"] for row in rows] == ["55.0", "70.0", "80.0"]
    assert "Single prompt cover only seed 1." in " ".join(capsys.readouterr().out.split())


def test_an_order_of_domains_that_two_seeds_give_counts_once(tmp_path):
    for seed, (order, accuracy) in enumerate([("xy", 50.0), ("xy", 50.0), ("yx", 60.0)]):
        settings = {"scenario": "domain", "class_order_seed": seed, "repeats_orders": True}
        write_run(tmp_path / str(seed), "l2p", accuracy, **settings)
        rewrite(tmp_path / str(seed), domains=list(order))
    assert [(row.runs, row.accuracy) for (row,) in rows_in(tmp_path)] == [(2, 55)]


def test_names_stay_text(tmp_path, capsys):
    name = r"=a|b *c* _d_ <i>[red]x[red] $\frac$ 5% & #{e}"
    write_run(tmp_path / "a", "clip", 50.0, data=name, clip={"context": name + "\n\x1b[2J"})
    write_run(tmp_path / "b", "clip", 50.0, data=name, clip={"context": "plain"})
    assert report(tmp_path)[0]["protocol"].startswith(f"'{name}")
    printed = capsys.readouterr().out
    assert name in printed
    assert "\x1b" not in printed
    page = MarkdownIt().enable("table").parse((tmp_path / "report/report.md").read_text("utf-8"))
    texts = [[c.content for c in token.children] for token in page if token.type == "inline"]
    assert [rf"CLIP (clip.context={name}\n\x1b[2J)"] in texts
    assert sum(token.type == "td_open" for token in page) == 2 * (
        4 + 2
    )  # The results, and the costs.
    escaped = (
        r"=a\textbar{}b {*}c{*} \_d\_ \textless{}i\textgreater{}{[}red{]}x{[}red{]} "
        r"\$\textbackslash{}frac\$ 5\% \& \#\{e\}"
    )
    latex = (tmp_path / "report/report.tex").read_text("utf-8").replace(r"\\{}", " ")
    assert latex.count(escaped) == 4  # In each table's caption, and in its row.


def test_an_edited_report_is_replaced_only_when_told(tmp_path):
    write_run(tmp_path / "run", "l2p", 50.0)
    assert report(tmp_path) == report(tmp_path)
    (tmp_path / "report/report.tex").write_text("mine")
    with pytest.raises(SystemExit, match="exists and differs"):
        report(tmp_path)
    assert (tmp_path / "report/report.tex").read_text() == "mine"
    report(tmp_path, "--overwrite")
    assert "tabular" in (tmp_path / "report/report.tex").read_text()


def test_runs_that_cannot_be_tabulated_are_named(tmp_path):
    with pytest.raises(SystemExit, match="holds no finished run"):
        report(tmp_path)
    write_run(tmp_path / "a", "l2p", 50.0, data_fingerprint="1")
    write_run(tmp_path / "b", "l2p", 50.0, data_fingerprint="1")
    with pytest.raises(SystemExit, match="would count twice"):
        report(tmp_path)
    write_run(tmp_path / "c", "naive", 50.0, data_fingerprint="2")
    (tmp_path / "c/run.json").write_text(json.dumps({"data": "digits", "out": "c"}, indent=2))
    for text, message in {
        "{": "c/results.json is damaged",
        '{"format_version": 2}': "newer",
    }.items():
        (tmp_path / "c/results.json").write_text(text)
        with pytest.raises(SystemExit, match=message):
            report(tmp_path)


def test_the_first_releases_runs_on_other_images_get_a_table_of_their_own(tmp_path):
    """It recorded only each run's own split, which for a folder may follow the seed."""
    runs = {"a": ("./here/photos", 0, "1"), "b": ("./here/photos", 1, "2")}
    runs |= {"c": ("./there/photos", 2, "3"), "d": ("digits", 0, "4"), "e": ("digits", 1, "5")}
    for name, (data, seed, images) in runs.items():
        write_run(tmp_path / name, "l2p", 50.0, data=data, seed=seed, data_fingerprint=images)
    tables = group_runs(find_runs([tmp_path])[0])
    assert [len(table.variants[0].runs) for table in tables] == [2, 1, 1, 1]
    write_run(tmp_path / "f", "naive", 50.0, data="./here/photos", data_fingerprint="6")
    with pytest.raises(SystemExit, match="different images"):
        report(tmp_path)


def bold_in(folder):
    """The bold figures of the terminal, which must be those of Markdown and of LaTeX."""
    (protocol,) = group_runs(find_runs([folder])[0])
    console = Console(file=io.StringIO(), width=200)
    pieces = console.render(formats.terminal(protocol))
    bold = [p.text.strip() for p in pieces if p.style and p.style.bold]
    bold = sorted(text for text in bold if text[:1].isdigit())
    assert sorted(re.findall(r"\*\*(.+?)\*\*", formats.markdown(protocol))) == bold
    latex = formats.latex(protocol).replace(r"$\pm$", "±")
    assert sorted(re.findall(r"\\textbf\{(.+?)\}", latex)) == bold
    return bold


def test_the_best_of_our_methods_is_bold_with_ties_as_printed(tmp_path):
    figures = {"l2p": (70.004, 9.5, 1000), "dualprompt": (69.996, 10.0, 999), "naive": (9, 60, 1e4)}
    for method, (accuracy, forgetting, size) in (figures | {"joint": (80, 1.0, 5)}).items():
        write_run(tmp_path / method, method, accuracy, forgetting=forgetting, **FULL)
        costs = {"trainable_parameters": size, "train_seconds": 2e4 - size}
        rewrite(tmp_path / method, **costs, accuracy_matrix=[[50, 50]], task_test_images=[1, 1])
    # The published 86.50 and 5.48 are better, and so is joint in all but time.
    assert bold_in(tmp_path) == ["10,000", "10.00", "10.00", "70.00", "70.00", "9.50", "999"]


def test_a_lone_method_is_not_bold_and_each_domain_has_its_best(tmp_path):
    def write(method, x, y, seed=0):
        folder = tmp_path / f"{method}{seed}"
        write_run(folder, method, 50.0, seed, forgetting=None, scenario="domain", data="photos")
        rewrite(folder, domains=["x", "y"], accuracy_matrix=[[x, y]], train_seconds=x)

    write("joint", 99, 99)
    write("l2p", 60, 40)
    assert bold_in(tmp_path) == []
    write("naive", 30, 69)
    write("naive", 30, 71, seed=1)
    ties = ["0.00", "0.00", "50.00", "50.00 ± 0.00"]
    assert bold_in(tmp_path) == sorted([*ties, "30", "60.00", "70.00 ± 1.41"])


@pytest.mark.parametrize(
    ("method", "changes", "expected"),
    [
        ("ranpac", {}, [(92.2, "RanPAC's main table")]),
        ("simplecil", {}, [(83.4, "RanPAC's main table")]),
        ("inflora", {}, [((86.34 + 84.92 + 86.88 + 86.82 + 86.67) / 5, "InfLoRA's log")]),
        ("coda", {"backbone": "vit_base_patch16_224.augreg_in21k_ft_in1k"}, [(86.25, "CODA")]),
        ("coda", {}, []),  # Its authors' weights were tuned on ImageNet-1k.
        ("ranpac", {"backbone": "vit_base_patch16_224.augreg_in21k_ft_in1k"}, []),
        ("ranpac", {"tasks": 20}, []),
        ("ranpac", {"validation": True, "train_per_class": 400}, []),
    ],
)
def test_the_rivals_figures_have_their_sources(tmp_path, method, changes, expected):
    write_run(tmp_path / "run", method, 50.0, **FULL | changes)
    ((_, *theirs),) = rows_in(tmp_path)
    for row, (accuracy, source) in zip(theirs, expected, strict=True):
        assert (row.accuracy, row.buffer) == (round(accuracy, 2), None)
        assert source in row.source
        assert "augreg_in21k" in row.source


def test_methods_are_chosen_in_order_and_keep_their_figures(tmp_path, capsys):
    write_run(tmp_path / "a", "l2p", 50.0, lr=0.1)
    write_run(tmp_path / "b", "l2p", 60.0, lr=0.2)
    write_run(tmp_path / "c", "naive", 20.0)
    write_run(tmp_path / "d", "joint", 80.0)
    write_run(tmp_path / "e", "single", 70.0, tasks=20)
    with pytest.raises(SystemExit, match=r"'niave'.* Did you mean naive\?"):
        report(tmp_path, "--methods", "l2p", "niave")
    with pytest.raises(SystemExit):
        report(tmp_path, "--width", "650")
    assert "--width is in inches" in capsys.readouterr().err
    assert not (tmp_path / "report").exists()
    rows = report(tmp_path, "--methods", "naive", "l2p (lr=0.2)", "l2p", "--width", "5.5")
    found = [(row["method"], float(row["gap_to_joint"])) for row in rows]
    assert found == [("naive", 60), ("l2p (lr=0.2)", 20), ("l2p (lr=0.1)", 30)]
    for name in ("curves", "matrices"):
        assert ElementTree.parse(tmp_path / f"report/{name}.svg").getroot().get("width") == "396pt"
        pdf = (tmp_path / f"report/{name}.pdf").read_bytes()
        assert b"/MediaBox [ 0 0 396 " in pdf
        assert b"/FontFile2" in pdf
        assert b"/Type3" not in pdf


def test_overwrite_clears_the_earlier_report_and_nothing_else(tmp_path):
    def files():
        return {path.name: path.read_bytes() for path in out.iterdir()}

    out = tmp_path / "report"
    write_run(tmp_path / "a", "l2p", 50.0)
    write_run(tmp_path / "b", "naive", 50.0, scenario="domain")
    rewrite(tmp_path / "b", domains=["x", "y"])
    report(tmp_path)
    copy = (out / "curves-1.pdf").read_bytes()
    users = {"curves-3.pdf": copy, "figure.pdf": copy, "matrices-2.svg": b"mine", "notes": b""}
    for name, content in (users | {"curves.pdf": b"mine"}).items():
        (out / name).write_bytes(content)
    before = files()
    with pytest.raises(SystemExit, match=r"curves\.pdf was not written by avl-prompts"):
        report(tmp_path, "--overwrite", "--methods", "l2p")
    assert files() == before
    (out / "curves.pdf").unlink()
    report(tmp_path, "--overwrite", "--methods", "l2p")
    ours = [f"{name}.{kind}" for name in ("curves", "matrices") for kind in ("png", "pdf", "svg")]
    assert files().keys() == {*users, *ours, "report.md", "report.csv", "report.tex"}
    assert users.items() <= files().items()
    before = files()
    report(tmp_path, "--overwrite", "--methods", "l2p", "--width", "4")
    assert all(files()[name] != before[name] for name in ours)
