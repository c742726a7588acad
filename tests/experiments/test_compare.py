import json
import shlex
from pathlib import Path
from types import SimpleNamespace

import pytest
from helpers import BASELINE_NAMES
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

from avl_prompts.cli import main, parse
from avl_prompts.experiments.plan import plan_comparison
from avl_prompts.reports.published import published


@pytest.fixture
def compare(backbone_name, tmp_path):
    def compare(*arguments):
        small = "--data digits --epochs 1 --train-per-class 4 --test-per-class 4 --tasks 2"
        places = ["--backbone", backbone_name, "--out", str(tmp_path), "--device", "cpu"]
        methods = [word for word in arguments if not isinstance(word, list)]
        options = [word for words in arguments if isinstance(words, list) for word in words]
        main(["compare", *methods, *small.split(), *places, *options])

    return compare


def results_in(folder):
    paths = folder.rglob("results.json")
    return {str(p.parent.relative_to(folder)): json.loads(p.read_text()) for p in paths}


def test_all_baselines_share_the_stream_and_the_tags(compare, tmp_path, capsys):
    options = ["--baseline.mem-size", "100", "--class-order-seed", "3"]
    compare("l2p-pgp", *BASELINE_NAMES, [*options, "--projection.threshold", "0.7"])
    runs = results_in(tmp_path)
    assert len(runs) == 10
    assert len({json.dumps(run["task_classes"]) for run in runs.values()}) == 1
    assert runs["l2p-pgp/seed0"]["settings"]["projection"]["threshold"] == 0.7
    assert runs["derpp/seed0"]["settings"]["baseline"]["mem_size"] == 100
    assert runs["joint/seed0"]["forgetting"] is None
    # The pool's 10 * 5 prompt tokens and 10 keys, and 10 rows of the head with their biases.
    assert runs["l2p-pgp/seed0"]["trainable_parameters"] == (50 + 10 + 10) * 32 + 10
    for name, run in runs.items():
        events = EventAccumulator(str(tmp_path / name / "tensorboard")).Reload()
        last = events.Scalars("Comparison/Average_Accuracy")[-1]
        assert (last.step, last.value) == (2, pytest.approx(run["average_accuracy"]))
        start = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
        hparams = metadata.parse_session_start_info_plugin_data(start).hparams
        assert hparams["method"].string_value == name.split("/")[0]
        assert hparams["lr"].number_value == run["settings"]["lr"]
    assert "Gap to joint" in capsys.readouterr().out


@pytest.mark.parametrize("scenario", ["task", "online", "task-free"])
def test_baselines_in_the_other_scenarios(compare, tmp_path, scenario):
    compare("naive", "replay", "derpp", "joint", ["--scenario", scenario, "--batch-size", "2"])
    runs = results_in(tmp_path)
    assert [len(runs[f"{m}/seed0"]["accuracy_matrix"]) for m in ("replay", "joint")] == [2, 1]


def test_finished_runs_are_kept_and_a_failure_loses_no_other(compare, tmp_path):
    with pytest.raises(SystemExit, match=r"(?s)2 of 4 runs failed.*non-finite"):
        compare("single --lr 1e37", "naive", ["--seeds", "0", "1"])
    assert set(results_in(tmp_path)) == {"naive/seed0", "naive/seed1"}
    files = {p: p.read_bytes() for p in tmp_path.glob("naive/*/**/*") if p.is_file()}
    compare("naive", ["--seeds", "0", "1", "2", "--overwrite"])
    with pytest.raises(SystemExit, match=r"lr was .* and is now 0\.01"):
        compare("naive", ["--lr", "0.01"])
    assert {path: path.read_bytes() for path in files} == files
    assert len(results_in(tmp_path)) == 3
    compare("naive", ["--lr", "0.01", "--overwrite"])
    assert results_in(tmp_path)["naive/seed0"]["settings"]["lr"] == 0.01


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["nave"], "Did you mean naive?"),
        (["naive", ["--projection.threshold", "0.9"]], "No other method"),
        (["naive --seed 4"], "of its own"),
        (["naive --lrr 4"], "--lrr"),
        (["naive", "ewc", ["--scenario", "online"]], "EWC needs task boundaries"),
    ],
)
def test_bad_arguments_start_nothing(compare, tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit) as stop:
        compare(*arguments)
    assert message in f"{stop.value.code} {capsys.readouterr().err}"
    assert not list(tmp_path.iterdir())


def test_each_entry_gets_a_folder_of_its_own_inside_the_output():
    entries = ["clip --clip.context 'a/../b'", "clip --clip.context 'a-..-b'", "clip"]
    runs = plan_comparison(entries, {"data": "digits", "out": Path("out")})
    assert len({run.run.out for run in runs}) == 3
    assert {run.run.out.parents[1] for run in runs} == {Path("out")}
    assert runs[0].options["context"] == "a/../b"


def resolved(command):
    settings = parse(["run", *shlex.split(command), "--out", "out"])
    return settings, settings.method.options.of(settings.options)


@pytest.mark.parametrize(
    ("command", "expected", "prompts"),
    [
        ("l2p --data cifar100", (0.001875, 16, 5, 10), {"top_k": 5, "prompt_length": 5}),
        ("l2p --data cub200", (0.001875, 16, 5, 5), {"pool_size": 10}),
        ("l2p --data imagenet-r", (0.0003125, 16, 50, 10), {"top_k": 1, "prompt_length": 30}),
        ("dualprompt --data cub200", (0.0028125, 24, 10, 5), {"expert_length": 5}),
        ("dualprompt --data tiny-imagenet", (0.0028125, 24, 5, 10), {"expert_length": 5}),
        ("dualprompt --data imagenet-r", (0.00046875, 24, 50, 10), {"expert_length": 20}),
        ("l2p --data imagenet-r --lr 1 --prompts.top-k 2", (1, 16, 50, 10), {"top_k": 2}),
    ],
)
def test_each_dataset_has_the_papers_settings(command, expected, prompts):
    settings, found = resolved(command)
    assert (found.lr, found.train_mb_size, found.train_epochs, settings.run.tasks or 10) == expected
    assert prompts.items() <= found.values().items()


def test_a_preset_gives_way_to_options_even_where_they_are_the_defaults():
    settings, _ = resolved("l2p-pgp --data cub200 --preset paper-sam")
    assert settings.run.backbone == "vit_base_patch16_224.sam_in1k"
    assert settings.options["test_crop"] == 0.875
    assert settings.plugins["projection"] == {
        "space": "summed",
        "protect_values": False,
        "project_step": False,
    }
    options = "--preset paper --test-crop 1 --projection.project-step True"
    settings, _ = resolved(f"l2p-pgp --data cub200 {options}")
    assert (settings.options["test_crop"], settings.plugins["projection"]["project_step"]) == (
        1,
        True,
    )
    assert [*resolved("best --data cub200 --preset paper")[0].plugins] == ["statistics"]


def test_every_published_figure_has_a_command_on_its_own_protocol():
    for cell in {(c.method, c.options, c.scenario, c.preset): c for c in published()}.values():
        stream = f"--data {cell.data} --scenario {cell.scenario} --tasks {cell.tasks}"
        settings, _ = resolved(f"{cell.method} {cell.options} {stream} --preset {cell.preset}")
        record = vars(settings.run) | {"image_size": 224, "method": settings.method.name}
        unknown = {"classes": [], "task_test_images": None, "train_images": None}
        assert cell.shares_protocol(SimpleNamespace(settings=record, **unknown))


def test_a_shared_option_tunes_plugins_and_one_in_quotes_adds_them():
    entries = [
        "l2p",
        "l2p-pgp",
        "best",
        "dualprompt --contrast.weight 1 --prompts.drift-limit 1",
        "ewc",
    ]
    shared = "--projection.threshold 0.7 --prompts.drift-limit 0.2 --data digits --out out"
    runs = parse(["compare", *entries, *shared.split()])
    assert [[*run.plugins] for run in runs] == [
        [],
        ["projection"],
        ["statistics"],
        ["contrast"],
        [],
    ]
    assert [run.given.get("prompts.drift_limit") for run in runs] == [None, None, 0.2, 1, None]
    runs = parse(
        ["compare", "l2p", "clip", "ewc", "--projection.enabled", "True", *shared.split()[4:]]
    )
    assert [run.plugins["projection"] for run in runs[:2]] == [
        {},
        {"threshold": 0.9},
    ]
    assert [[*run.plugins] for run in runs] == [["projection"], ["projection"], []]
