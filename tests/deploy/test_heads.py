import pytest
import torch
from helpers import colour_benchmark, colour_images, make, tiny_vit
from torch import nn
from torch.testing import assert_close

from avl_prompts import ClassStatisticsPlugin, SinglePrompt, load_model
from avl_prompts.heads.base import as_head
from avl_prompts.storage.checkpoint import read_checkpoint, write_checkpoint


class OwnHead(nn.Linear):
    """A user's head whose methods happen to have the names of a `Head`'s."""

    def update(self):
        raise AssertionError

    solve = solution = calibration = exported = update


@pytest.mark.parametrize("kind", [nn.Linear, OwnHead])
def test_a_plain_module_answers_as_a_trained_head(kind):
    module, features, seen = kind(4, 3), torch.randn(2, 4), torch.ones(3, dtype=torch.bool)
    head, scores = as_head(module), module(features)
    assert head.learns_from == "gradients"
    assert head.solution() == {"solved": None, "leverage": None}
    assert torch.equal(head.exported()(features), scores)
    assert_close(head.calibration(seen)(scores, seen), scores.softmax(dim=1))


def test_an_earlier_checkpoint_without_statistics_leaves_them_empty(tmp_path, monkeypatch):
    strategy, (x, _) = (
        make(SinglePrompt, plugins=[ClassStatisticsPlugin(8, features="random")]),
        colour_images(),
    )
    strategy.save(tmp_path)
    state, logits = read_checkpoint(tmp_path), strategy.model(x)
    empty = {
        name: state["weights"].pop(name) for name in [*state["weights"]] if ".statistics." in name
    }
    with monkeypatch.context() as patch:
        patch.setattr("avl_prompts.storage.checkpoint.FORMAT_VERSION", 2)
        write_checkpoint(tmp_path, state)
    strategy.train(colour_benchmark().train_stream[0])
    strategy.load(tmp_path)
    assert_close({name: strategy.model.state_dict()[name] for name in empty}, empty)
    assert_close(load_model(tmp_path, backbone=tiny_vit()).model(x), logits)
