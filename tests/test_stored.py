"""What users stored with a release opens and goes on. The stored files must never be made again."""

import json
import shutil

import pytest
import torch
from helpers import both_plugins, colour_benchmark, make
from safetensors.torch import load_file
from stored_cases import (
    FORMAT_2_PROGRAMS,
    FORMAT_2_RUNS,
    PROGRAMS,
    RUNS,
    STORED,
    SWEEP,
    command,
    parts,
    stored_clip,
    stored_vit,
    write_backbones,
    write_images,
)
from torch.testing import assert_close

from avl_prompts import (
    BestPrompt,
    ClassStatisticsPlugin,
    DualPrompt,
    load_images,
    load_model,
    split_benchmark,
)
from avl_prompts.cli import main, parse
from avl_prompts.reports.grouping import find_runs, group_runs
from avl_prompts.storage.checkpoint import read_checkpoint

CLOSE = {"atol": 1e-4, "rtol": 0}


@pytest.fixture
def wide(request, monkeypatch):
    """Whether the stored ViT gets the defaults of ViT-B, which the release did not have."""
    if request.param:
        monkeypatch.setattr("avl_prompts.config.options.WIDE", stored_vit().embed_dim)
    assert PROGRAMS["best"]().options.rank == 16 * request.param


def also_wide(names):
    return [*((name, False) for name in names), ("best", True)]


@pytest.mark.parametrize(("program", "wide"), also_wide(PROGRAMS), indirect=["wide"])
def test_a_program_goes_on_as_the_release_would_have(program, wide, tmp_path):
    folder = STORED / "format-1-programs" / program
    stored = load_file(folder / "reference.safetensors")
    model = load_model(folder, backbone=stored_clip() if "clip" in program else stored_vit())
    seen = model.seen
    assert_close(model(stored["images"])[:, seen], stored["logits"][:, seen], **CLOSE)

    for source in (folder, tmp_path):  # And again, once this release has saved it.
        strategy = PROGRAMS[program]()
        strategy.load(source)
        strategy.save(tmp_path)
        assert_close(strategy.model(stored["images"]), stored["logits"], **CLOSE)
        strategy.train(parts(program)[2])
        assert_close(strategy.model(stored["images"]), stored["next_logits"], **CLOSE)


@pytest.mark.parametrize("program", FORMAT_2_PROGRAMS)
def test_a_checkpoint_in_format_2_predicts_and_goes_on(program):
    folder = STORED / "format-2-programs" / program
    stored = load_file(folder / "reference.safetensors")
    strategy = FORMAT_2_PROGRAMS[program]()
    strategy.load(folder)  # The release went on after the random draws of the next line, too.
    model = load_model(folder, backbone=stored_clip() if "clip" in program else stored_vit())
    assert_close(model.probabilities(stored["images"]), stored["probabilities"], **CLOSE)
    assert_close(strategy.model(stored["images"]), stored["logits"], **CLOSE)
    strategy.train(parts(program)[2])
    assert_close(strategy.model(stored["images"]), stored["next_logits"], **CLOSE)


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    write_backbones(folder)
    write_images(folder)
    return folder


@pytest.fixture
def stored_run(inputs, tmp_path, monkeypatch):
    monkeypatch.chdir(inputs)
    return lambda run, state, out=tmp_path / "run": shutil.copytree(runs_of(run) / state, out)


def runs_of(run):
    return STORED / f"format-{1 if run in RUNS else 2}-runs" / run


def results_in(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.parametrize(("run", "wide"), also_wide(RUNS | FORMAT_2_RUNS), indirect=["wide"])
def test_a_stopped_run_resumes_with_its_own_command(run, wide, stored_run, capsys):
    folder = stored_run(run, "stopped")
    main([*command(run, str(folder)), "--resume"])
    assert "Resuming after" in "".join(capsys.readouterr())
    released, now = results_in(runs_of(run) / "finished"), results_in(folder)
    corrected = {"clip-paper": "0.1.0", "clip-preset": "0.2.0", "coda-paper": "0.2.0"}
    assert now["settings"].get("release") == corrected.get(run)
    if run == "coda-paper":  # Its later tasks have the corrected schedule.
        assert now["accuracy_matrix"][:2] == released["accuracy_matrix"][:2]
        return
    assert now["feature_drift"] == pytest.approx(released["feature_drift"], rel=1e-3, abs=1e-5)
    if run != "task-free":  # There the release's head favoured the classes with more images.
        assert now["accuracy_matrix"] == released["accuracy_matrix"]


@pytest.mark.parametrize(("run", "wide"), also_wide(RUNS | FORMAT_2_RUNS), indirect=["wide"])
def test_a_finished_run_is_kept_and_reported(run, wide, stored_run, capsys):
    folder = stored_run(run, "finished")
    before = results_in(folder)
    main([*command(run, str(folder)), "--resume"])
    assert "has already finished" in " ".join("".join(capsys.readouterr()).split())
    assert results_in(folder) == before
    main(["report", str(folder)])
    assert f"{before['average_accuracy']:.2f}" in capsys.readouterr().out


def test_a_checkpoint_with_all_plugins_still_predicts_and_learns():
    folder, vit = STORED / "format-1", stored_vit()
    stored = load_file(folder / "reference.safetensors")
    assert_close(load_model(folder, backbone=vit)(stored["images"]), stored["logits"], **CLOSE)

    plugins = [*both_plugins(), ClassStatisticsPlugin(16)]
    layers = {"general_layers": [0], "expert_layers": [1], "num_experts": 1}
    strategy = make(DualPrompt, backbone=vit, plugins=plugins, **layers)
    strategy.load(folder)
    benchmark = colour_benchmark()
    strategy.train(benchmark.train_stream[2])
    assert "Average_Forgetting/eval_phase/test_stream" in strategy.eval(benchmark.test_stream)
    assert (strategy.model.experts_used, plugins[1].consolidations) == (3, 3)


def test_a_checkpoint_of_the_recipe_goes_on_with_its_own_limit_and_schedule():
    folder, vit = STORED / "format-1-best", stored_vit()
    images = load_file(STORED / "format-1/reference.safetensors")["images"]
    logits = load_file(folder / "reference.safetensors")["logits"]
    assert_close(load_model(folder, backbone=vit)(images)[:, :4], logits[:, :4], **CLOSE)

    options = {"backbone": vit, "plugins": [ClassStatisticsPlugin(16)]}
    with pytest.raises(ValueError, match=r"DriftLimit\.limit was None and is now 0\.05"):
        make(BestPrompt, schedule="cosine", **options).load(folder)
    with pytest.raises(ValueError, match="schedule was 'cosine' and is now 'constant'"):
        make(BestPrompt, drift_limit=None, **options).load(folder)
    strategy = make(BestPrompt, drift_limit=None, schedule="cosine", **options)
    strategy.load(folder)
    assert_close(strategy.model(images), logits, **CLOSE)
    strategy.train(colour_benchmark().train_stream[2])
    assert torch.equal(strategy.model.head.statistics.counts, torch.full((6,), 8))


def test_a_new_run_in_an_earlier_runs_folder_has_todays_defaults(stored_run):
    folder = stored_run("dualprompt-pgp", "finished")
    arguments = command("dualprompt-pgp", str(folder))
    with pytest.raises(SystemExit, match="keys was 'learned' and is now 'solved'"):
        main([*arguments, "--resume", "--prompts.keys", "solved"])
    main([*arguments, "--resume", "--overwrite", "--seed", "1"])
    settings = results_in(folder)["settings"]
    assert (settings["prompts"]["keys"], settings["projection"]["protect_values"]) == (
        "solved",
        False,
    )


def test_each_plugin_keeps_its_own_interval(stored_run, tmp_path):
    main(command("task-free", str(tmp_path)))
    saved = read_checkpoint(tmp_path)["settings"]
    plugins = ("GradientProjectionPlugin", "PromptContrastPlugin")
    assert [saved["plugins"][plugin]["consolidate_every"] for plugin in plugins] == [300, 100]
    settings = results_in(tmp_path)["settings"]
    assert [settings[g]["consolidate_every"] for g in ("projection", "contrast")] == [300, 100]
    assert settings["flip"] is False


def test_an_earlier_model_is_not_tested_on_a_new_split_of_its_folder(inputs):
    strategy = PROGRAMS["l2p"]()
    strategy.load(STORED / "format-1-programs/l2p")

    def tests(**options):
        return split_benchmark(load_images(inputs / "data/train", **options), 3).test_stream

    with pytest.raises(ValueError, match="split='exact'"):
        strategy.eval(tests())
    for stream in (tests(split="exact"), tests(split="stable"), tests()[2:]):
        assert strategy.eval(stream)


def test_a_stopped_sweep_ends_as_the_release_would_have(inputs, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(inputs)
    for name, words in (("short", ["compare"]), ("whole", SWEEP)):
        out = shutil.copytree(STORED / "format-2-sweep/stopped", tmp_path / name)
        main([*words, "--resume", "--out", str(out)])
        printed = capsys.readouterr().out
        assert "Resuming after" in printed
        assert "Best of 2: best --statistics.size 16 --lr 0.01" in printed
    finished = STORED / "format-2-sweep/finished"
    runs = [path.parent for path in finished.rglob("results.json")]
    assert len(runs) == 4
    for run in runs:
        released, now = results_in(run), results_in(tmp_path / "short" / run.relative_to(finished))
        assert now["accuracy_matrix"] == released["accuracy_matrix"]
        assert now["feature_drift"] == pytest.approx(released["feature_drift"], rel=1e-3)


def test_a_run_of_a_method_that_was_corrected_is_not_averaged_with_a_new_one(stored_run, tmp_path):
    stored_run("coda-paper", "finished", tmp_path / "old")
    again = ["--seed", "1", "--out", str(tmp_path / "new")]
    main(["run", "--config", str(tmp_path / "old/run.json"), *again])
    (protocol,) = group_runs(find_runs([tmp_path])[0])
    assert sorted(variant.label for variant in protocol.variants) == [
        "coda",
        "coda (release=0.2.0)",
    ]


def test_a_run_that_its_seed_split_repeats_and_has_a_table_of_its_own(stored_run, tmp_path):
    old = results_in(stored_run("split-by-seed", "finished", tmp_path / "both/old"))
    main(["run", "--config", str(tmp_path / "both/old/run.json"), "--out", str(tmp_path / "again")])
    assert results_in(tmp_path / "again")["accuracy_matrix"] == old["accuracy_matrix"]
    main(command("split-by-seed", str(tmp_path / "both/new")))
    assert len(group_runs(find_runs([tmp_path / "both"])[0])) == 2


def test_a_stored_comparisons_shared_schedule_still_passes_over_l2p(tmp_path):
    methods = [{"name": n, "defined_in": None, "words": [], "flags": {}} for n in ("l2p", "single")]
    flags = {"data": "digits", "prompts.schedule": "cosine"}
    content = {"avl_prompts_comparison": 1, "methods": methods, "flags": flags}
    (tmp_path / "comparison.json").write_text(json.dumps(content | {"defaults_version": 2}))
    runs = parse(["compare", "--resume", "--out", str(tmp_path)])
    found = [(run.run.out.parent.name, run.options["schedule"]) for run in runs]
    assert found == [("l2p", "constant"), ("single", "cosine")]
