"""On a backbone as wide as ViT-B, `best` and the class statistics have other defaults."""

import json
from dataclasses import dataclass

import pytest
from helpers import colour_benchmark, colour_images, make, naive, tiny_vit
from torch import nn
from torch.testing import assert_close

from avl_prompts import BestPrompt, ClassStatisticsPlugin, SinglePrompt, load_model
from avl_prompts.cli import main
from avl_prompts.heads.statistics import ClassStatistics
from avl_prompts.methods.single import BestPromptOptions

NARROW, WIDE = (0.02, 0, 2000), (0.005, 16, 4000)


@pytest.fixture(autouse=True)
def _small_sums(monkeypatch):
    """A hundredth of the random features, which are quicker to solve."""
    build = ClassStatistics.__init__

    def smaller(self, width, num_classes, size, *others):
        build(self, width, num_classes, size // 100 if size >= 2000 else size, *others)

    monkeypatch.setattr(ClassStatistics, "__init__", smaller)


@pytest.fixture(scope="module")
def vit():
    return tiny_vit(embed_dim=768, depth=1, mlp_ratio=0.1)


def acting(strategy):
    """The rate, the rank and the size, read from the optimizer and the model."""
    (group,), model = strategy.optimizer.param_groups, strategy.model
    assert {*map(id, group["params"])} == {*map(id, model.parameters())}
    assert group["lr"] == strategy.lr == strategy.options.lr
    rank = len(model.changes.down[0]) if model.changes.down else 0
    return group["lr"], rank, 100 * model.head.statistics.blocks[0]


def with_values(vit, lr, rank, size):
    return make(BestPrompt, backbone=vit, lr=lr, rank=rank, plugins=[ClassStatisticsPlugin(size)])


def test_the_width_chooses_the_defaults_and_a_given_value_holds(vit):
    assert acting(make(BestPrompt, backbone=tiny_vit(embed_dim=384, depth=1))) == NARROW
    assert acting(make(BestPrompt, backbone=vit)) == WIDE
    assert acting(with_values(vit, *NARROW)) == NARROW
    tuned = [ClassStatisticsPlugin(drift_samples=8)]
    assert acting(make(BestPrompt, backbone=vit, lr=0.1, plugins=tuned)) == (0.1, *WIDE[1:])
    single = make(SinglePrompt, backbone=vit, layers=[0], lengths=2).options
    assert (single.lr, single.rank) == (0.0028125, 0)


def test_a_subclasses_own_default_holds_at_any_width(vit):
    @dataclass(frozen=True, kw_only=True)
    class SlowOptions(BestPromptOptions):
        lr: float = 0.001

    class Slow(BestPrompt):
        Options = SlowOptions

    assert acting(make(Slow, backbone=vit)) == (0.001, *WIDE[1:])


def test_a_users_module_gets_the_size_for_its_features():
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.head = nn.Linear(768, 6)

        def forward(self, x):
            return self.head(x.flatten(1) / 255)

    for features, size, blocks in (("all", 4000, [40, 768]), ("random", 10_000, [100])):
        strategy = naive(Own(), [plugin := ClassStatisticsPlugin(features=features)])
        strategy.train(colour_benchmark().train_stream[0])
        assert (plugin.options.size, plugin.statistics(strategy).blocks) == (size, blocks)


def test_unset_values_are_those_of_each_checkpoint_that_is_loaded(vit, tmp_path):
    first, second, _ = colour_benchmark().train_stream
    x, strategy = colour_images(seed=2)[0], make(BestPrompt, backbone=vit)
    for values in (NARROW, WIDE):
        saved = with_values(vit, *values)
        saved.train(first)
        saved.save(tmp_path)
        assert_close(load_model(tmp_path, backbone=vit)(x)[:, :2], saved.model(x)[:, :2])
        saved.train(second)
        strategy.load(tmp_path)
        strategy.train(second)
        assert acting(strategy) == values
        assert_close(strategy.model(x), saved.model(x), rtol=0, atol=0)


def test_a_refused_checkpoint_leaves_the_defaults(vit, tmp_path):
    with_values(vit, *NARROW).save(tmp_path)
    for keywords, error in (({"rank": 16}, "rank was 0"), ({"temperature": 3}, "temperature")):
        strategy = make(BestPrompt, backbone=vit, **keywords)
        with pytest.raises(ValueError, match=error):
            strategy.load(tmp_path)
        assert acting(strategy) == WIDE
    strategy = make(BestPrompt, backbone=vit)
    strategy.load(tmp_path, allow=["lr"])
    assert acting(strategy) == (WIDE[0], *NARROW[1:])


def test_a_run_records_them_and_a_report_takes_them_as_defaults(
    backbone_name, tmp_path, monkeypatch
):
    monkeypatch.setattr("avl_prompts.config.options.WIDE", 32)
    monkeypatch.setattr("avl_prompts.reports.writing._PICTURES", {})
    options = ["--data", "digits", "--tasks", "2", "--train-per-class", "4", "--epochs", "1"]
    main(["run", "best", *options, "--backbone", backbone_name, "--out", str(tmp_path)])
    settings = json.loads((tmp_path / "results.json").read_bytes())["settings"]
    assert (settings["lr"], settings["prompts"]["rank"], settings["statistics"]["size"]) == WIDE
    main(["report", str(tmp_path)])
    table = (tmp_path / "report/report.csv").read_text()
    assert ",best," in table
    assert "rank" not in table
