"""Projection of pools of prefixes, of input factors and of tokens, with no code of the model's."""

import pytest
import torch
from helpers import colour_benchmark, images_of, make, weights_of
from torch.testing import assert_close

from avl_prompts import (
    GradientProjectionPlugin,
    LowRankChanges,
    Prefixes,
    PromptModel,
    PromptTemplate,
    PromptTokens,
)


class Pooled(PromptModel):
    def __init__(self, backbone, num_classes, options):
        super().__init__(backbone, num_classes, options)
        self.pool = Prefixes(backbone, {0: 12, 2: 12}, pool_size=3)

    def edits(self, x):
        return self.pool(self.backbone.embed_and_query(x)[1][:, :3].softmax(dim=1))


class Factored(PromptModel):
    def __init__(self, backbone, num_classes, options):
        super().__init__(backbone, num_classes, options)
        self.changes = LowRankChanges(backbone, [0, 2], 2, ["v", "fc2"])
        torch.nn.init.normal_(self.changes.up[0])
        self.changes.up.requires_grad_(False)

    def edits(self, x):
        return self.changes()


class Tokens(PromptModel):
    def __init__(self, backbone, num_classes, options):
        super().__init__(backbone, num_classes, options)
        self.prompt = PromptTokens(backbone, 2)

    def tokens(self, x):
        return self.prompt()


def second_task(model, plugins, per_class):
    """The strategy, and its weights and the first task's features from before the second."""
    method = type("Method", (PromptTemplate,), {"Model": model})
    strategy = make(method, plugins=plugins, lr=0.05, train_epochs=2)
    first, second, _ = colour_benchmark(per_class=per_class).train_stream
    strategy.train(first)
    before = weights_of(strategy.model), strategy.model.features(images_of(first))
    strategy.train(second)
    return strategy, *before, strategy.model.features(images_of(first))


@pytest.mark.parametrize("model", [Pooled, Factored])
def test_protecting_everything_keeps_the_features_while_the_prompt_moves(model):
    plugin = GradientProjectionPlugin(1.0, protect_values=True)
    strategy, weights, before, after = second_task(model, [plugin], per_class=1)
    assert_close(after, before, atol=1e-4, rtol=0)
    moves = [
        (w - weights[k]).abs().max()
        for k, w in weights_of(strategy.model).items()
        if "head" not in k
    ]
    assert max(moves) > 0.01
    *_, before, after = second_task(model, [], per_class=1)
    assert (after - before).abs().max() > 1e-2


def test_tokens_move_only_outside_the_first_tasks_basis():
    plugin = GradientProjectionPlugin(0.9)
    strategy = make(type("Method", (PromptTemplate,), {"Model": Tokens}), plugins=[plugin])
    first, second, _ = colour_benchmark().train_stream
    strategy.train(first)
    basis, start = plugin.subspaces["tokens"].basis[0], strategy.model.prompt.tokens.double()
    strategy.train(second)
    move = strategy.model.prompt.tokens.double() - start
    assert basis.shape[1] > 1
    assert (move @ basis).norm() < 1e-3 * move.norm()
