"""Chosen columns, paired differences, and several protocols in one table."""

import csv
from dataclasses import replace

import pytest
from manual.pages import ROOT
from scipy.stats import ttest_rel

from avl_prompts import cli
from avl_prompts.experiments.results import Results
from avl_prompts.reports.grouping import find_runs, group_runs
from avl_prompts.reports.pictures import curves
from avl_prompts.reports.rows import rows_of
from avl_prompts.reports.tables import side_by_side

RECORDS = ROOT / "benchmarks/results"
SCORES = {"single": [50.0, 60.0, 70.0], "contrastive": [51.0, 60.5, 72.0], "l2p": [40.0, 45.0]}


@pytest.fixture
def report(tmp_path):
    for method, scores in SCORES.items():
        run = Results.read(RECORDS / "cifar100" / method / "seed0/results.json")
        for seed, score in enumerate(scores):
            own = replace(
                run,
                average_accuracy=score,
                final_accuracy=score,
                settings=run.settings | {"seed": seed, "split_seed": 0},
            )
            (tmp_path / f"{method}{seed}").mkdir()
            own.write(tmp_path / f"{method}{seed}/results.json")

    def run(*words):
        cli.main(["report", str(tmp_path), *map(str, words), "--out", str(tmp_path / "out")])
        return (tmp_path / "out/report.md").read_text(), (tmp_path / "out/report.tex").read_text()

    return run


def test_a_paired_difference_has_students_interval_and_needs_the_same_seeds(report, tmp_path):
    text, _ = report("--baseline", "Single prompt")
    low, high = ttest_rel(SCORES["contrastive"], SCORES["single"]).confidence_interval()
    with (tmp_path / "out/report.csv").open() as file:
        rows = {row["method"]: row for row in csv.DictReader(file)}
    found = [float(rows["contrastive"][f"difference{end}"]) for end in ("", "_low", "_high")]
    assert found == pytest.approx([3.5 / 3, low, high])
    assert rows["l2p"]["difference"] == rows["single"]["difference"] == ""
    assert "| Method | Seeds | Average accuracy | Difference" in text
    assert rf"+1.17 \[{low:+.2f}, {high:+.2f}\]" in text
    assert "Final accuracy equals average accuracy, and is left out" in text


def test_protocols_stand_side_by_side_under_what_tells_them_apart(report):
    text, latex = report(
        RECORDS / "pacs",
        "--side-by-side",
        "--metrics",
        "final_accuracy",
        "--methods",
        "l2p",
        "contrastive",
    )
    assert text.splitlines()[:4] == [
        "| Method | CIFAR-100: Final accuracy | pacs: Final accuracy |",
        "|---|--:|--:|",
        "| L2P | 42.50 ± 3.54 | n/a |",
        "| Contrastive prompt | **61.17 ± 10.52** | 73.29 |",
    ]
    assert latex.count(r"\begin{table}") == 1
    assert r"\multicolumn{1}{c}{pacs}" in latex


def test_a_heading_keeps_a_whole_class_order_although_it_has_commas():
    run = Results.read(RECORDS / "cifar100/l2p/seed0/results.json")
    runs = {
        ROOT / str(last): replace(run, settings=run.settings | {"class_order": [5, 7, last]})
        for last in (1, 2)
    }
    headings = [heading for heading, _ in side_by_side(group_runs(runs)).groups]
    assert [heading.partition(" (")[0] for heading in headings] == [
        "order 5, 7, 1, ...",
        "order 5, 7, 2, ...",
    ]


@pytest.mark.parametrize(
    ("words", "message"), [(["--metrics", "speed"], "one of"), (["--baseline", "L2B"], "no run")]
)
def test_an_unknown_choice_is_refused(report, words, message):
    with pytest.raises(SystemExit, match=message):
        report(*words)


def test_compared_panels_share_their_scale_and_the_title_can_go():
    (protocol,) = group_runs(find_runs([RECORDS / "baselines"])[0])
    figure = curves(protocol, titled=False)
    limits = [axes.get_ylim() for axes in figure.axes if axes.get_ylabel().startswith("Average")]
    assert len(limits) > len(set(limits)) == 1
    assert figure.get_suptitle() == "" != curves(protocol).get_suptitle()


def test_a_folder_with_all_of_cifar100_gets_its_published_rows():
    def published(run):
        (protocol,) = group_runs({ROOT: run})
        return [row.accuracy for row in rows_of(protocol)[1:]]

    run = Results.read(RECORDS / "vit-b-ranpac/ranpac/seed0/results.json")
    run = replace(run, settings=run.settings | {"data": "/sets/c100"})
    assert published(run) == published(replace(run, train_images=50_000)) == [92.2]
    assert published(replace(run, train_images=5000)) == []
    assert published(replace(run, classes=run.classes[::-1])) == []
