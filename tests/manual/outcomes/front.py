"""What the README and the pages of measurements promise, beyond running without an error."""

from pathlib import Path

from manual.pages import ROOT, text_of


def readme(names, printed):
    assert names["strategy"].model.head.statistics.counts.min() > 0
    assert len(Path("runs/digits/report/report.csv").read_text().splitlines()) == 1 + 3


def results(names, printed):
    tables = printed[printed.rindex("| Method | Epochs") :].strip().split("\n\n")
    assert [f"\n\n{table}\n\n" in text_of("docs/results.md") for table in tables] == [True] * 7
    assert f"\n\n{tables[0]}\n\n" in text_of("README.md")
    kept = ROOT / "benchmarks/results/pacs"
    assert {path.parts[-3] for path in Path("runs/pacs").rglob("results.json")} == {
        path.name for path in kept.iterdir()
    }


OUTCOMES = {"README.md": readme, "docs/results.md": results}
