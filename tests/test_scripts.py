import gc
import io
import json
import re
import runpy
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from helpers import ACCURACY, PROMPT_NAMES
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avl_prompts import cli
from avl_prompts.config.plugins import StatisticsOptions
from avl_prompts.config.rivals import RanPACOptions

ROOT = Path(__file__).parents[1]


def run_script(path, monkeypatch, *options):
    monkeypatch.setattr("sys.argv", [str(ROOT / path), *map(str, options)])
    runpy.run_path(str(ROOT / path), run_name="__main__")
    gc.collect()  # As at the end of a process, this closes the loggers, which write in a thread.


@pytest.mark.parametrize("method", PROMPT_NAMES)
def test_each_method_has_a_script_that_runs(method, backbone_for, tmp_path, monkeypatch, capsys):
    script = f"strategies/{method.replace('-', '_')}.py"
    options = ["--data", "digits", "--tasks", "2", "--backbone", backbone_for(method)]
    options += [] if method in ("zero-shot", "simplecil") else ["--epochs", "1"]
    options += ["--random-features", "32"] if method == "ranpac" else []
    run_script(script, monkeypatch, *options, "--log-dir", tmp_path)
    printed = capsys.readouterr().out
    assert printed.count("Average_Accuracy") == 2
    assert ("Projection_Rank" in printed) == method.endswith("-pgp")
    events = EventAccumulator(str(tmp_path)).Reload()
    assert len(events.Scalars("Average_Accuracy/eval_phase/test_stream")) == 2


def test_the_comparison_script_logs_every_method_with_avalanches_evaluator(
    backbone_name, tmp_path, monkeypatch, capsys
):
    options = ["--data", "digits", "--tasks", 2, "--train-per-class", 4, "--epochs", 1]
    places = ["--backbone", backbone_name, "--log-dir", tmp_path, "--mem-size", 100]
    run_script("strategies/comparison.py", monkeypatch, *options, *places)
    printed = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert len(printed) == 12
    for name, shown in printed.items():
        points = EventAccumulator(str(tmp_path / name)).Reload().Scalars(ACCURACY)
        assert len(points) == (1 if name == "joint" else 2)
        assert 100 * points[-1].value == pytest.approx(float(shown[:-1]), abs=0.051)


def test_the_small_protocol_tabulates_its_parts(
    backbone_name, clip_name, tmp_path, monkeypatch, capsys
):
    options = ["--data", "digits", "--out", tmp_path, "--seeds", 0]
    smaller = ["--tasks", 2, "--image-size", 16, "--train-per-class", 2, "--test-per-class", 2]
    monkeypatch.setitem(RanPACOptions.PRESETS["small"], "statistics.size", 32)
    monkeypatch.setattr(StatisticsOptions.__init__, "__defaults__", (32,))
    for backbone, *parts in (backbone_name, "methods", "controls", "ablation"), (clip_name, "clip"):
        chosen = ["--parts", *parts, "--backbone", backbone]
        run_script("benchmarks/small_protocol.py", monkeypatch, *chosen, *options, *smaller)
    printed = capsys.readouterr().out
    for method in PROMPT_NAMES:
        (path,) = tmp_path.glob(f"*/{method}/seed0/results.json")
        results = json.loads(path.read_text())
        assert f"| `{method}` | {results['average_accuracy']:.2f} |" in printed
    assert "| Frozen backbone" in printed


def test_a_papers_table_shows_no_published_figure_beside_a_subset(
    backbone_name, cifar_download, tmp_path, monkeypatch, capsys
):
    options = ["--backbone", backbone_name, "--download-dir", cifar_download.root, "--epochs", 1]
    table = ["pgp-7", "--only", "l2p", "--out", tmp_path, "--first-classes", 20]
    run_script("benchmarks/papers.py", monkeypatch, *table, *options)
    rows = capsys.readouterr().out.splitlines()[2:]
    assert [row.split(" | ")[1] for row in rows] == ["task, 10", "task, 20"]
    assert all(row.count("other protocol") == 2 and "failed" not in row for row in rows)


def test_the_speed_benchmark_measures_every_part(monkeypatch, capsys):
    """In one process and on a tiny ViT. No figure is judged."""

    def in_this_process(command, **options):
        with redirect_stdout(io.StringIO()) as output:
            run_script("benchmarks/speed/worker.py", monkeypatch, shrunk(command[-1]))
        return output.getvalue()

    def shrunk(job):
        for large, small in {"vit_tiny_patch16_224": "test_vit", "100, 64": "4, 4"}.items():
            job = job.replace(large, small)
        return job.replace("10, 640", "3, 8").replace("[500]", "[20]").replace("[5000]", "[40]")

    monkeypatch.syspath_prepend(ROOT / "benchmarks/speed")
    monkeypatch.setattr("subprocess.check_output", in_this_process)
    options = ["--architecture", "test_vit", "--image-size", 32, "--batch-size", 4, "--peer", "no"]
    methods = ["--methods", "l2p", "dualprompt", "contrastive", "--device", "cpu"]
    run_script("benchmarks/speed/__main__.py", monkeypatch, *options, *methods)
    printed = capsys.readouterr().out
    assert printed.count("| plain fp32 |") == 2
    assert printed.count("\n| dualprompt-pgp |") == 1 + 3
    assert "no peer" in printed
    assert "| Extra passes |" in printed
    assert printed.count("keep_patches=0.5") == 3
    assert "| All else |" in printed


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
