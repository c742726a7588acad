import json
from pathlib import Path


def _results(folder):
    return json.loads(Path("runs", folder, "results.json").read_text(encoding="utf-8"))


def _command_line(names, printed):
    assert _results("one")["settings"]["lr"] == 0.01
    assert _results("again")["accuracy_matrix"] == _results("l2p")["accuracy_matrix"]
    assert "has the settings and the images of the stored one" in printed
    assert names["results"].settings["projection"]["enabled"]
    assert len(names["by_folder"]) == 4


def _metrics(names, printed):
    assert 0 <= names["metrics"]["Average_Accuracy/eval_phase/test_stream"] <= 1
    assert names["feature_drift"](names["before"], names["after"]) > 0


OUTCOMES = {"docs/reference/command-line.md": _command_line, "docs/reference/metrics.md": _metrics}
