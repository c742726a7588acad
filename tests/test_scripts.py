import gc
import io
import runpy
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import ACCURACY, PROMPT_NAMES
from manual import stand_ins
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from avl_prompts import cli

ROOT = Path(__file__).parents[1]


@pytest.fixture
def small_sizes(monkeypatch):
    """The scripts have no flags for most of them."""
    stand_ins.use_few_digits(monkeypatch, 16)  # With fewer, BestPrompt would train no prompt.
    stand_ins.use_small_solved_heads(monkeypatch)


def run_script(path, monkeypatch, *options):
    monkeypatch.setattr("sys.argv", [str(ROOT / path), *map(str, options)])
    runpy.run_path(str(ROOT / path), run_name="__main__")
    gc.collect()  # As at the end of a process, this closes the loggers, which write in a thread.


@pytest.mark.parametrize("method", PROMPT_NAMES)
@pytest.mark.usefixtures("small_sizes")
def test_each_method_has_a_script_that_runs(method, backbone_for, tmp_path, monkeypatch, capsys):
    script = f"strategies/{method.replace('-', '_')}.py"
    options = ["--data", "digits", "--tasks", "2", "--backbone", backbone_for(method)]
    options += [] if method in ("zero-shot", "simplecil") else ["--epochs", "1"]
    options += ["--random-features", "32"] if method == "ranpac" else []
    run_script(script, monkeypatch, *options, "--log-dir", tmp_path)
    printed = capsys.readouterr().out
    assert printed.count("Average_Accuracy") == 2
    assert ("Projection_Rank" in printed) == method.endswith(("-pgp", "nsp2"))
    events = EventAccumulator(str(tmp_path)).Reload()
    assert len(events.Scalars("Average_Accuracy/eval_phase/test_stream")) == 2


@pytest.mark.usefixtures("small_sizes")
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

    def in_this_process(args, **options):
        with redirect_stdout(io.StringIO()) as output:
            run_script("benchmarks/speed/worker.py", monkeypatch, shrunk(args[-1]))
        output.seek(0)
        return nullcontext(SimpleNamespace(stdin=io.StringIO(), stdout=output, wait=lambda: 0))

    def shrunk(job):
        for large, small in {"vit_tiny_patch16_224": "test_vit", "100, 64": "4, 4"}.items():
            job = job.replace(large, small)
        return job.replace("10, 640", "3, 8").replace("[500]", "[20]").replace("[5000]", "[40]")

    stand_ins.use_small_solved_heads(monkeypatch)
    monkeypatch.syspath_prepend(ROOT / "benchmarks/speed")
    monkeypatch.setattr("turns.subprocess", SimpleNamespace(Popen=in_this_process, PIPE=None))
    monkeypatch.setattr("builtins.input", str)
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


def test_workers_take_turns_and_one_that_fails_is_named(tmp_path, monkeypatch):
    in_turns = runpy.run_path(ROOT / "benchmarks/speed/turns.py")["in_turns"]
    log = tmp_path / "log"

    def worker(name, turns, end):
        turn = f"turns.wait_for_turn(); open({str(log)!r}, 'a').write({name!r}); "
        code = f"import turns; {turn * turns}{end}"
        return {"args": [sys.executable, "-c", code], "cwd": ROOT / "benchmarks/speed"}

    done = """print('{"rate": 1}')"""
    figures = in_turns({"a": worker("a", 3, done), "b": worker("b", 2, done)})
    assert (log.read_text(), figures) == ("ababa", {"a": {"rate": 1}, "b": {"rate": 1}})
    with pytest.raises(RuntimeError, match="worker for b failed"):
        in_turns({"a": worker("a", 3, done), "b": worker("b", 1, "exit(1)")})


def test_the_task_free_script_logs_accuracy_along_the_stream(backbone_name, tmp_path, monkeypatch):
    options = ["--data", "digits", "--backbone", backbone_name, "--epochs", 0.5, "--log-dir"]
    run_script("strategies/contrastive_task_free.py", monkeypatch, *options, tmp_path)
    events = EventAccumulator(str(tmp_path)).Reload()
    assert len(events.Scalars("Average_Accuracy/eval_phase/test_stream")) == 11
    assert not [tag for tag in events.Tags()["scalars"] if "Forgetting" in tag]


def test_a_task_free_run_is_drawn(backbone_name, tmp_path, monkeypatch):
    options = ["--data", "digits", "--train-per-class", "8", "--backbone", backbone_name]
    cli.main(["run", "single", "--scenario", "task-free", *options, "--out", str(tmp_path)])
    run_script("benchmarks/plot_stream.py", monkeypatch, tmp_path, "--out", tmp_path / "run.png")
    assert (tmp_path / "run.png").read_bytes().startswith(b"\x89PNG")


def test_the_long_stream_prints_ten_blocks(monkeypatch, capsys):
    run_script("benchmarks/stream_length.py", monkeypatch, "--usual-batches", 10)
    assert sum(row.startswith("| ") for row in capsys.readouterr().out.splitlines()) == 1 + 10
