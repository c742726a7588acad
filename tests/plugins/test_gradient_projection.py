from functools import partial

import pytest
import torch
from avalanche.benchmarks import nc_benchmark
from avalanche.training import Naive
from helpers import (
    METHODS,
    Hooks,
    colour_benchmark,
    images_of,
    labelled,
    make,
    same_weights,
    tiny_vit,
    weights_of,
)
from torch import nn
from torch.testing import assert_close

from avl_prompts import (
    L2P,
    CLIPPrompt,
    DualPrompt,
    GradientProjectionPlugin,
    Prompt,
    SinglePrompt,
    make_evaluator,
)

OPTIMIZERS = {
    "adam": {"optimizer": torch.optim.Adam},
    "sgd": {"optimizer": partial(torch.optim.SGD, momentum=0.9, weight_decay=0.05), "lr": 0.1},
}


def protected_shares(method, plugin, **options):
    """Per space, the largest share of any step's norm in the basis, after the first task."""
    before, shares = {}, {}

    def remember(strategy):
        before.update({p.parameter: p.parameter.double() for p in model.prompt_parameters()})

    def measure(strategy):
        for prompt in model.prompt_parameters():
            step = prompt.parameter.double() - before[prompt.parameter]
            if prompt.space in plugin.subspaces and step.any():
                basis = plugin.subspaces[prompt.space].basis
                inside = basis.mT @ step if prompt.kind == "prefix_values" else step @ basis
                share = (inside.norm() / step.norm()).item()
                shares[prompt.space] = max(share, shares.get(prompt.space, 0))

    hooks = Hooks(before_training_iteration=remember, after_training_iteration=measure)
    strategy = make(method, plugins=[plugin, hooks], train_epochs=2, **options)
    model = strategy.model
    strategy.train(colour_benchmark().train_stream)
    return shares


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
@pytest.mark.parametrize("space", ["stacked", "summed"])
@pytest.mark.parametrize("method", METHODS)
def test_steps_stay_out_of_the_protected_subspace(method, space, optimizer):
    plugin = GradientProjectionPlugin(space=space, protect_values=True)
    shares = protected_shares(method, plugin, **OPTIMIZERS[optimizer])
    assert len(shares) == {L2P: 2, CLIPPrompt: 1}.get(method, 10)
    assert all(min(subspace.ranks) > 0 for subspace in plugin.subspaces.values())
    assert max(shares.values()) < 1e-4


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_projecting_only_the_gradient_leaks(optimizer):
    plugin = GradientProjectionPlugin(project_step=False)
    assert min(protected_shares(SinglePrompt, plugin, **OPTIMIZERS[optimizer]).values()) > 0.01


def test_projecting_only_the_gradient_suffices_for_plain_sgd():
    plugin = GradientProjectionPlugin(project_step=False)
    shares = protected_shares(L2P, plugin, optimizer=torch.optim.SGD, lr=1.0)
    assert max(shares.values()) < 1e-3


def test_by_default_only_keys_are_protected():
    shares = protected_shares(DualPrompt, GradientProjectionPlugin())
    assert sorted(shares) == [f"layer{layer}.keys" for layer in range(5)]


def second_task_changes(plugins):
    """How far each prompt moves in a second task, and how far the first task's features do."""
    vit = tiny_vit(embed_dim=64)  # 2 images of 5 tokens leave room in 32 channels and 20 slots.
    strategy = make(SinglePrompt, backbone=vit, lengths=20, plugins=plugins, lr=0.03)
    strategy.train_epochs = 10
    stream = colour_benchmark(per_class=1).train_stream
    strategy.train(stream[0])
    model, x = strategy.model, images_of(stream[0])
    features, prompts = model.features(x), weights_of(model.prompt)
    strategy.train(stream[1])
    moves = [(new - prompts[name]).abs().max() for name, new in weights_of(model.prompt).items()]
    return min(moves), (model.features(x) - features).abs().max()


def test_full_protection_moves_the_prompts_and_not_the_old_features():
    moved, drift = second_task_changes([GradientProjectionPlugin(1.0, protect_values=True)])
    assert moved > 0.05
    assert drift < 1e-4


def test_old_features_move_without_protected_values():
    assert second_task_changes([])[1] > 0.1
    assert second_task_changes([GradientProjectionPlugin(1.0, protect_values=False)])[1] > 0.1


def test_l2p_protects_patch_tokens_used_prompts_and_queries():
    vit, plugin = (
        tiny_vit(num_classes=0).eval(),
        GradientProjectionPlugin(1.0, pool_key_threshold=1),
    )
    strategy = make(L2P, backbone=vit, plugins=[plugin], top_k=1, prompt_length=2)
    x = torch.randn(4, 3, 16, 16)
    data = labelled(x, torch.arange(4))
    strategy.train(nc_benchmark(data, data, 2, task_labels=False, shuffle=False).train_stream[0])
    pool, queries = strategy.model.pool, vit(x[:2])
    used = torch.cosine_similarity(queries[:, None], pool.keys, dim=-1).argmax(dim=1).unique()
    patches = vit._pos_embed(vit.patch_embed(x[:2]))[:, 1:]
    tokens = torch.cat([patches.flatten(0, 1), pool.prompts[used].flatten(0, 1)])
    for space, rows in [("pool.prompts", tokens), ("pool.keys", queries)]:
        basis = plugin.subspaces[space].basis[0].float()
        assert basis.shape[1] == len(rows)
        assert_close(rows @ basis @ basis.T, rows, atol=1e-4, rtol=0)


def test_pool_keys_have_a_threshold_of_their_own():
    plugin = GradientProjectionPlugin(0.01, pool_key_threshold=1.0, num_samples=7)
    make(L2P, plugins=[plugin]).train(colour_benchmark().train_stream[0])
    assert {k: v.ranks for k, v in plugin.subspaces.items()} == {
        "pool.prompts": [1],
        "pool.keys": [7],
    }


def test_the_plugin_leaves_the_first_task_and_the_random_state_alone():
    outcomes = []
    for plugins in ([], [GradientProjectionPlugin()]):
        torch.manual_seed(1)
        strategy = make(DualPrompt, plugins=plugins)
        strategy.train(colour_benchmark().train_stream[0])
        outcomes.append(weights_of(strategy.model) | {"next draw": torch.rand(1)})
    assert same_weights(*outcomes)


class GatedModel(nn.Module):
    """A user's own module, whose prompt rows meet the raw input."""

    def __init__(self):
        super().__init__()
        self.prompt = nn.Parameter(torch.randn(3, 8))
        self.head = nn.Linear(3, 4)

    def forward(self, x):
        return self.head((x @ self.prompt.T).tanh())

    def prompt_parameters(self):
        return [Prompt("input", self.prompt)]

    def prompt_activations(self, x):
        return [("input", x)]


def naive(model, plugin):
    return Naive(
        model=model,
        optimizer=torch.optim.AdamW(model.parameters(), lr=0.05),
        train_mb_size=2,
        train_epochs=5,
        plugins=[plugin],
        evaluator=make_evaluator(loggers=[]),
    )


def axis_stream():
    """The first task's inputs lie along four axes, with energies 16, 9, 4 and 1."""
    x = torch.cat([torch.eye(4, 8) * torch.tensor([[4], [3], [2], [1]]), torch.randn(4, 8)])
    data = labelled(x, torch.arange(4).repeat_interleave(2))
    return nc_benchmark(data, data, 2, task_labels=False, shuffle=False).train_stream


def test_a_users_module_in_naive_is_protected_and_logged():
    model, stream = GatedModel(), axis_stream()
    strategy = naive(model, GradientProjectionPlugin(0.8))
    metrics = strategy.train(stream[0])
    assert metrics["Projection_Rank/input"] == 2
    assert metrics["Projection_Energy/input"] == pytest.approx(25 / 30)
    before = model.prompt.detach().clone()
    strategy.train(stream[1])
    moved = (model.prompt - before).abs().amax(dim=0)
    assert moved[:2].max() < 1e-6
    assert moved[2:].min() > 0.01


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("prompt_parameters", None, "does not list its prompts"),
        ("prompt_parameters", lambda self: [], "lists no prompt"),
        ("prompt_parameters", lambda self: [Prompt("input", self.prompt[:1])], "not a slice"),
        ("prompt_activations", lambda self, x: [("inputs", x)], "nothing for the space 'input'"),
        ("prompt_activations", lambda self, x: [("input", x[:, :4])], r"must be \(\.\.\., 8\)"),
    ],
)
def test_a_broken_protocol_is_refused_before_the_first_step(name, method, message):
    strategy = naive(type("Broken", (GatedModel,), {name: method})(), GradientProjectionPlugin())
    with pytest.raises((TypeError, ValueError), match=message):
        strategy.train(axis_stream()[0])
    assert strategy.clock.train_iterations == 0


def test_a_plugin_cannot_carry_bases_into_another_strategy():
    plugin = GradientProjectionPlugin()
    naive(GatedModel(), plugin).train(axis_stream()[0])
    with pytest.raises(ValueError, match="another strategy"):
        naive(GatedModel(), plugin).train(axis_stream()[0])


@pytest.mark.parametrize("name", ["threshold", "pool_key_threshold"])
@pytest.mark.parametrize("value", [0, -0.5, 1.01, float("nan")])
def test_thresholds_outside_the_range_are_refused(name, value):
    with pytest.raises(ValueError, match=rf"{name} must be in \(0, 1\]"):
        GradientProjectionPlugin(**{name: value})
