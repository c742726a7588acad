"""The kept results are those of the configuration files that the manual says repeat them."""

import json

import pytest

from avl_prompts.cli import parse
from avl_prompts.config.options import wide_defaults
from avl_prompts.config.registry import METHODS
from avl_prompts.experiments.request import read_keywords
from avl_prompts.experiments.results import with_absent
from manual.pages import ROOT

CONFIGS = ROOT / "benchmarks/configs"


def runs_of(name):
    return parse(["compare", "--config", str(CONFIGS / f"{name}.toml")])


def records_of(name):
    paths = (ROOT / "benchmarks/results" / name).rglob("results.json")
    return [json.loads(path.read_bytes()) for path in paths]


def flags_of(record):
    settings = record["settings"]
    return read_keywords(with_absent(settings, METHODS[settings["method"]].absent()))


@pytest.fixture(autouse=True)
def _data_folders(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("cifar100", "omniglot", "pacs"):
        (tmp_path / "data" / name).mkdir(parents=True)


@pytest.mark.parametrize("name", sorted(p.name for p in (ROOT / "benchmarks/results").iterdir()))
def test_each_record_has_the_settings_of_its_configuration(name):
    records = [flags_of(record) for record in records_of(name)]
    by_folder = {record["out"]: record for record in records}
    runs = runs_of(name)
    assert {run.run.out.as_posix() for run in runs} == by_folder.keys()
    for run in runs:
        asked = json.loads(json.dumps(dict(run.given), default=str))
        assert asked == {flag: by_folder[asked["out"]][flag] for flag in asked}


def test_the_recipes_defaults_for_vit_b_won_its_sweep_and_are_those_of_its_full_run():
    sweep, (full,) = records_of("vit-b-sweep"), records_of("vit-b-best")
    assert all(record["settings"]["validation"] for record in sweep)
    best = METHODS["best"]
    defaults = best.defaults() | wide_defaults(best.specs())
    defaults |= {"image_size": 224, "precision": "bf16", "recent_batches": None}
    defaults |= {"statistics.size": 10_000}  # Those runs have RanPAC's head, and its default size.
    for record in (max(sweep, key=lambda record: record["final_accuracy"]), full):
        settings = read_keywords(record["settings"])
        shared = defaults.keys() & settings.keys() - {"device", "compile"}
        assert {"lr", "prompts.rank", "statistics.size"} < shared
        assert {flag: settings[flag] for flag in shared} == {k: defaults[k] for k in shared}


@pytest.mark.parametrize("name", ["cifar100", "omniglot", "pacs"])
def test_each_rivals_rate_is_in_its_sweep_on_validation_images(name):
    sweep = runs_of(f"{name}-rates")
    assert all(run.run.validation for run in sweep)
    chosen = {
        (run.method.name, run.given.get("lr")) for run in runs_of(name) if run.given.get("lr")
    }
    assert len(chosen) == (7 if name == "cifar100" else 3)
    assert chosen <= {(run.method.name, run.given.get("lr")) for run in sweep}


@pytest.mark.parametrize("path", sorted((CONFIGS / "planned").iterdir()), ids=lambda p: p.stem)
def test_a_planned_comparison_is_on_the_whole_of_cifar100(path):
    runs = runs_of(f"planned/{path.stem}")
    assert {(run.run.data, run.run.train_per_class) for run in runs} == {("data/cifar100", None)}
