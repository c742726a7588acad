import json
import runpy
from pathlib import Path
from typing import get_args

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avl_prompts.experiments.settings import Method

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize("method", get_args(Method))
def test_each_method_has_a_script_that_runs(method, backbone_name, tmp_path, monkeypatch, capsys):
    script = str(ROOT / "strategies" / f"{method.replace('-', '_')}.py")
    options = ["--data", "digits", "--tasks", "2", "--epochs", "1", "--backbone", backbone_name]
    monkeypatch.setattr("sys.argv", [script, *options, "--log-dir", str(tmp_path)])
    runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    assert printed.count("Average_Accuracy") == 2
    assert ("Projection_Rank" in printed) == method.endswith("-pgp")
    events = EventAccumulator(str(tmp_path)).Reload()
    assert len(events.Scalars("Average_Accuracy/eval_phase/test_stream")) == 2


def test_the_small_protocol_tabulates_every_method(backbone_name, tmp_path, monkeypatch, capsys):
    script = str(ROOT / "benchmarks/small_protocol.py")
    options = ["--data", "digits", "--out", str(tmp_path), "--backbone", backbone_name]
    smaller = ["--tasks", "2", "--image-size", "16", "--train-per-class", "2"]
    monkeypatch.setattr("sys.argv", [script, *options, *smaller])
    runpy.run_path(script, run_name="__main__")
    printed = capsys.readouterr().out
    for method in get_args(Method):
        results = json.loads((tmp_path / method / "results.json").read_text())
        lr, accuracy = results["settings"]["lr"], results["average_accuracy"]
        assert f"| `{method}` | {lr} | {accuracy:.1f} |" in printed
