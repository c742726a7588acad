"""Each method's defining rule, against a value that is worked out here."""

import copy
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import Hooks, colour_benchmark, colour_images, images_of, make, tiny_vit, weights_of
from sklearn.linear_model import Ridge
from torch.testing import assert_close

from avl_prompts import (
    BestPrompt,
    ClassStatisticsPlugin,
    CODAPrompt,
    Edit,
    GradientProjectionPlugin,
    InfLoRA,
    Prefix,
    RanPAC,
    SimpleCIL,
)

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
STREAM = colour_benchmark().train_stream
X = colour_images(per_class=2, seed=2)[0]


def timms(vit, strategy, images):
    return vit.forward_head(vit.forward_features(strategy.preprocess(images)), pre_logits=True)


def test_simplecil_scores_by_the_cosine_to_each_mean_even_of_a_class_that_returns():
    strategy, (x, y) = make(SimpleCIL), colour_images()
    strategy.train(STREAM)
    more = colour_benchmark().test_stream[0]
    strategy.train(more)
    x, y = torch.cat([x, images_of(more)]), torch.cat([y, torch.tensor(list(more.dataset.targets))])
    features = timms(tiny_vit(), strategy, x)
    means = torch.stack([features[y == label].mean(dim=0) for label in range(6)])
    expected = F.cosine_similarity(timms(tiny_vit(), strategy, X)[:, None], means, dim=-1)
    assert_close(strategy.model(X), expected, **CLOSE)


def test_ranpac_trains_adapters_once_and_predicts_by_ridge_on_their_random_features():
    strategy = make(RanPAC, plugins=[ClassStatisticsPlugin(64)], lr=1.0, train_epochs=2)
    strategy.train(STREAM[0])
    first = weights_of(strategy.model)
    strategy.train(STREAM[1:])
    assert_close(weights_of(strategy.model), first, atol=0, rtol=0)

    vit, inputs = tiny_vit(), []
    for block, adapter in zip(vit.blocks, strategy.model.adapters, strict=True):
        block.norm2.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
        block.register_forward_hook(
            lambda _, __, out, own=adapter: out + 0.1 * own.up(own.down(inputs[-1]).relu())
        )
    assert (timms(vit, strategy, X) - timms(tiny_vit(), strategy, X)).abs().max() > 1e-2
    statistics, (x, y) = strategy.model.head.statistics, colour_images()
    scores = strategy.model(X)
    train, test = (
        (timms(vit, strategy, i) @ statistics.projection).relu().detach() for i in (x, X)
    )
    ridge = Ridge(statistics.penalty, fit_intercept=False).fit(train.double(), np.eye(6)[y])
    assert_close(scores, torch.tensor(ridge.predict(test.double())).float(), atol=1e-3, rtol=0)


def test_codas_prefix_is_the_weighted_sum_of_all_components_and_earlier_ones_stay():
    starts = []
    hooks = Hooks(
        before_training_exp=lambda s: starts.append(copy.deepcopy(list(s.model.components)))
    )
    strategy = make(CODAPrompt, layers=[1, 3], pool_size=12, num_tasks=3, lr=0.05, plugins=[hooks])
    strategy.train(STREAM)
    model, tasks = strategy.model, list(strategy.model.components)
    for start in starts[1:]:
        for task, then in zip(tasks, start, strict=False):
            same = all(map(torch.equal, task.parameters(), then.parameters()))
            assert same == (then is not start[-1])
    for rows in (
        [task.keys[1] for task in starts[2]],
        [task.attention[0] for task in starts[2]],
        [torch.cat([t.prefixes.k[1], t.prefixes.v[1]], 1).flatten(1) for t in starts[2]],
    ):
        assert_close(rows[2] @ torch.cat(rows).T, torch.eye(12)[8:], atol=1e-5, rtol=0)

    query, edits = timms(tiny_vit(), strategy, X[:1])[0], {}
    for index, layer in enumerate([1, 3]):
        keys = values = 0
        for task in tasks:
            for n in range(4):
                weight = F.cosine_similarity(
                    query * task.attention[index, n], task.keys[index, n], 0
                )
                keys = keys + weight * task.prefixes.k[index][n]
                values = values + weight * task.prefixes.v[index][n]
        edits[layer] = Edit(Prefix(keys, values))
    assert_close(model.features(X[:1]), model.backbone(model.backbone.embed(X[:1]), edits), **CLOSE)


def test_the_authors_schedule_changes_once_per_epoch():
    rates = []
    strategy = make(CODAPrompt, train_epochs=3, lr=0.1)
    strategy.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    strategy.train(STREAM[:2])
    expected = [0.1 * math.cos(0.495 * math.pi * k / 2) for k in (0, 0, 0, 0, 1, 1)]
    assert rates == pytest.approx(2 * expected)


def merged_vit(model):
    vit = tiny_vit()
    for change in model.changes:
        for block, down, up in zip(vit.blocks, change.down, change.up, strict=True):
            block.attn.qkv.weight.data[32:] += (up @ down).flatten(0, 1)
    return vit


def second_moment(strategy, experience, layer):
    vit, inputs = merged_vit(strategy.model), []
    vit.blocks[layer].attn.qkv.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    timms(vit, strategy, images_of(experience))
    tokens = inputs[0].detach().flatten(0, 1).double().numpy()
    return tokens.T @ tokens


def test_infloras_input_factor_is_the_new_tasks_leading_space_outside_the_protected_one():
    strategy, layer = make(InfLoRA, rank=3, num_tasks=2, threshold=0.9, lr=0.02), 2
    model = strategy.model
    strategy.train(STREAM[0])
    first = copy.deepcopy(model.changes.tasks[0].state_dict())
    vectors, values, _ = np.linalg.svd(second_moment(strategy, STREAM[0], layer))
    protected = vectors[:, : np.searchsorted(np.cumsum(values**2) / (values**2).sum(), 0.9) or 1]
    own = model.protected[layer].double()
    assert_close((own @ own.T).numpy(), protected @ protected.T, **CLOSE)

    moment = second_moment(strategy, STREAM[1], layer)
    leading = np.linalg.svd(moment - protected @ protected.T @ moment)[0][:, :3]
    strategy.train(STREAM[1])
    down = model.changes.tasks[1].down[layer].double().numpy()
    assert abs(down @ protected).max() < 1e-5
    assert_close(3 * down.T @ down, leading @ leading.T, atol=1e-3, rtol=0)
    assert_close(model.changes.tasks[0].state_dict(), first, atol=0, rtol=0)
    assert model.changes.tasks[1].up.abs().max() > 1e-2
    assert_close(model.features(X), timms(merged_vit(model), strategy, X), **CLOSE)

    moment, basis = (
        second_moment(strategy, STREAM[1], layer),
        model.protected[layer].double().numpy(),
    )
    shares = ((basis.T @ moment) ** 2).sum(axis=1) / (moment**2).sum()
    assert shares.sum() >= 0.95  # Half way from 0.9 to 1.
    assert shares[: np.count_nonzero(shares) - 1].sum() < 0.95


def test_the_recipes_low_rank_changes_are_those_of_the_weights():
    strategy = make(BestPrompt, layers=[], rank=2, rank_scale=0.1, class_statistics=False)
    strategy.train(STREAM)
    vit, changes = tiny_vit(), strategy.model.changes
    for (layer, site), down, up in zip(changes.places, changes.down, changes.up, strict=True):
        vit.blocks[layer].attn.qkv.weight.data.chunk(3)["qkv".index(site)].add_(
            0.1 * (up @ down).detach()
        )
    assert len(changes.places) == 10
    assert (timms(vit, strategy, X) - timms(tiny_vit(), strategy, X)).abs().max() > 1e-2
    assert_close(strategy.model.features(X), timms(vit, strategy, X), **CLOSE)


@pytest.mark.parametrize("method", [SimpleCIL, RanPAC, InfLoRA])
def test_a_plugin_with_nothing_to_act_on_is_refused(method):
    with pytest.raises(ValueError, match="nothing for GradientProjectionPlugin"):
        make(method, plugins=[GradientProjectionPlugin()])


@pytest.mark.parametrize("method", [CODAPrompt, InfLoRA])
def test_an_interruption_takes_back_the_tasks_new_parts(method):
    def stop(strategy):
        if stops:
            raise stops.pop()

    outcomes = []
    for interrupted in (False, True):
        torch.manual_seed(0)
        stops, strategy = [], make(method, plugins=[Hooks(after_training_exp=stop)])
        strategy.train(STREAM[0])
        if interrupted:
            stops.append(KeyboardInterrupt())
            with pytest.raises(KeyboardInterrupt):
                strategy.train(STREAM[1])
        strategy.train(STREAM[1])
        outcomes.append(strategy.model.state_dict())
    assert_close(*outcomes, atol=0, rtol=0)
