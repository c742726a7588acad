import json
import re
import runpy
from pathlib import Path
from typing import get_args

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avl_prompts import cli
from avl_prompts.experiments.settings import Method

ROOT = Path(__file__).parents[1]


def run_script(path, monkeypatch, *options):
    monkeypatch.setattr("sys.argv", [str(ROOT / path), *map(str, options)])
    runpy.run_path(str(ROOT / path), run_name="__main__")


@pytest.mark.parametrize("method", get_args(Method))
def test_each_method_has_a_script_that_runs(method, backbone_for, tmp_path, monkeypatch, capsys):
    script = f"strategies/{method.replace('-', '_')}.py"
    options = ["--data", "digits", "--tasks", "2", "--backbone", backbone_for(method)]
    options += [] if method == "zero-shot" else ["--epochs", "1"]
    run_script(script, monkeypatch, *options, "--log-dir", tmp_path)
    printed = capsys.readouterr().out
    assert printed.count("Average_Accuracy") == 2
    assert ("Projection_Rank" in printed) == method.endswith("-pgp")
    events = EventAccumulator(str(tmp_path)).Reload()
    assert len(events.Scalars("Average_Accuracy/eval_phase/test_stream")) == 2


def test_the_small_protocol_tabulates_the_timm_methods(
    backbone_name, tmp_path, monkeypatch, capsys
):
    options = ["--data", "digits", "--out", str(tmp_path), "--backbone", backbone_name]
    smaller = ["--tasks", "2", "--image-size", "16", "--train-per-class", "2"]
    run_script("benchmarks/small_protocol.py", monkeypatch, *options, *smaller)
    printed = capsys.readouterr().out
    for method in set(get_args(Method)) - {"clip", "clip-pgp", "zero-shot"}:
        results = json.loads((tmp_path / method / "results.json").read_text())
        lr, accuracy = results["settings"]["lr"], results["average_accuracy"]
        assert f"| `{method}` | {lr} | {accuracy:.1f} |" in printed


def test_the_task_free_script_logs_accuracy_along_the_stream(backbone_name, tmp_path, monkeypatch):
    options = ["--data", "digits", "--backbone", backbone_name, "--epochs", 0.5, "--log-dir"]
    run_script("strategies/contrastive_task_free.py", monkeypatch, *options, tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert len(events.Scalars("Average_Accuracy/eval_phase/test_stream")) == 11
    assert not [tag for tag in events.Tags()["scalars"] if "Forgetting" in tag]


def test_the_stream_benchmarks_print_their_tables(backbone_name, monkeypatch, capsys):
    options = ["--data", "digits", "--backbone", backbone_name, "--image-size", 16]
    sweep = ["--train-per-class", 8, "--streams", "task-free", "online", "--plugin", "contrast"]
    run_script("benchmarks/stream_settings.py", monkeypatch, *options, *sweep)
    run_script("benchmarks/stream_length.py", monkeypatch, "--usual-batches", 10)
    rows = [row for row in capsys.readouterr().out.splitlines() if row.startswith("| ")]
    assert len(rows) == (1 + 2) + (1 + 10)


def test_the_pictures_of_the_analyses_are_drawn(backbone_name, tmp_path, monkeypatch):
    options = ["--data", "digits", "--backbone", backbone_name, "--image-size", 16, "--tasks", 3]
    sizes = ["--train-per-class", 4, "--test-per-class", 4, "--out", tmp_path]
    run_script("benchmarks/analyses.py", monkeypatch, *options, *sizes)
    page = (ROOT / "docs/analyses.md").read_text(encoding="utf-8")
    assert {path.name for path in tmp_path.iterdir()} == set(re.findall(r"images/(\S+png)", page))


def test_a_task_free_run_is_drawn(backbone_name, tmp_path, monkeypatch):
    options = ["--data", "digits", "--train-per-class", "8", "--backbone", backbone_name]
    cli.main(["run", "single", "--scenario", "task-free", *options, "--out", str(tmp_path)])
    run_script("benchmarks/plot_stream.py", monkeypatch, tmp_path, "--out", tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_the_clip_benchmark_scores_both_scenarios_as_separate_runs_would(
    clip_name, tmp_path, monkeypatch, capsys
):
    options = ["--data", "digits", "--backbone", clip_name, "--train-per-class", "4"]
    options += ["--test-per-class", "20", "--tasks", "2"]
    cells = []
    for scenario in ("class", "task"):
        out = tmp_path / scenario
        crops = ["--min-crop-area", "0.5", "--flip", "True"]
        cli.main(["run", "clip", *options, *crops, "--scenario", scenario, "--out", str(out)])
        results = json.loads((out / "results.json").read_text())
        cells += [f"{results[key]:.1f}" for key in ("average_accuracy", "forgetting")]
    run_script("benchmarks/clip_subset.py", monkeypatch, *options, "--of-tasks", 2)
    assert f"| `clip` | {' | '.join(cells)} |" in capsys.readouterr().out
