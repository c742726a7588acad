import copy

import pytest
import torch
import torch.nn.functional as F
from avalanche.training.plugins import EWCPlugin, LRSchedulerPlugin, LwFPlugin, ReplayPlugin
from helpers import (
    METHODS,
    Hooks,
    OwnModule,
    colour_benchmark,
    colour_images,
    images_of,
    make,
    naive,
    same_weights,
    weights_of,
)
from torch import nn
from torch.testing import assert_close

from avl_prompts import (
    L2P,
    DualPrompt,
    GradientProjectionPlugin,
    PromptContrastPlugin,
    SinglePrompt,
    losses,
)
from avl_prompts.evaluation.drift import collect_features, feature_drift
from avl_prompts.plugins.contrast import LOSSES
from avl_prompts.plugins.projection.activations import parameter_rows


def four_tasks():
    return colour_benchmark(tasks=4, classes=8).train_stream


def test_training_follows_algorithm_1():
    """The reference is written out in plain tensors, from the paper's equations 3 to 6."""
    model, plugin, start = OwnModule(), PromptContrastPlugin(0.7, 0.3), {}
    model.head = nn.Linear(8, 8)

    def record_start(strategy):
        if not start:
            start.update(weights_of(model) | weights_of(plugin.heads))

    naive(model, [plugin, Hooks(before_backward=record_start)]).train(four_tasks(), shuffle=False)

    p = {name: weight.requires_grad_() for name, weight in start.items()}
    mean, var, old_prompt, old = torch.zeros(4), torch.ones(4), None, None

    def project(v):
        nonlocal mean, var
        h = v @ p["projector.0.weight"].T
        mean, var = (0.9 * mean + 0.1 * h.mean(0)).detach(), (0.9 * var + 0.1 * h.var(0)).detach()
        h = (h - h.mean(0)) / (h.var(0, correction=0) + 1e-5).sqrt()
        return h * p["projector.1.weight"] + p["projector.1.bias"]

    def pull(q, z):
        return -(F.normalize(q) * F.normalize(z.detach())).sum(1).mean()

    for task, experience in enumerate(four_tasks(), start=1):
        labels = torch.tensor(list(experience.dataset.targets))
        pixels = images_of(experience).flatten(1) / 255
        for x, y in zip(pixels.split(8), labels.split(8), strict=True):
            v = (x @ p["prompt"].T).tanh()
            loss = F.cross_entropy(v @ p["head.weight"].T + p["head.bias"], y)
            if task >= 2:
                v_old = (x @ old_prompt.T).tanh()
                q = project(v) @ p["predictor.weight"].T + p["predictor.bias"]
                loss = loss + 0.7 * pull(q, project(v_old))
            if task >= 3:
                h = (v_old @ old["projector.0.weight"].T - old["mean"]) / (old["var"] + 1e-5).sqrt()
                loss = loss + 0.3 * pull(q, h * old["projector.1.weight"] + old["projector.1.bias"])
            gradients = torch.autograd.grad(loss, list(p.values()), materialize_grads=True)
            for weight, gradient in zip(p.values(), gradients, strict=True):
                weight.data -= 0.1 * gradient
        old = {name: weight.detach().clone() for name, weight in p.items()}
        old, old_prompt = old | {"mean": mean, "var": var}, old["prompt"]

    trained = weights_of(model) | weights_of(plugin.heads)
    for name, weight in p.items():
        assert_close(trained[name], weight, atol=2e-3, rtol=0, msg=name)


@pytest.mark.parametrize("method", METHODS)
def test_each_loss_starts_at_its_stage(method):
    plugin, added, before = PromptContrastPlugin(loss=_One(), previous_weight=0.25), [], {}
    plugins = [
        Hooks(before_backward=lambda s: before.update(loss=s.loss.item())),
        plugin,
        Hooks(before_backward=lambda s: added.append(s.loss.item() - before["loss"])),
    ]
    strategy = make(method, num_classes=8, plugins=plugins)
    logged = [set(strategy.train(experience)) for experience in four_tasks()]
    assert added == pytest.approx([0, 0, 0.5, 0.5, 0.75, 0.75, 0.75, 0.75], abs=1e-5)
    assert ["Loss_Contrast" in names for names in logged] == [False, True, True, True]
    assert ["Loss_Previous" in names for names in logged] == [False, False, True, True]


class _One(nn.Module):
    def forward(self, prediction, target):
        assert prediction.requires_grad
        assert not target.requires_grad
        return 1 + 0 * prediction.sum()


@pytest.mark.parametrize("method", METHODS)
def test_the_previous_prompt_and_projector_stay_as_the_last_task_left_them(method):
    plugin, stream = PromptContrastPlugin(), four_tasks()
    strategy = make(method, num_classes=8, plugins=[plugin], lr=0.05)
    strategy.train(stream[0])
    untrained = weights_of(plugin.heads)
    strategy.train(stream[1])
    heads, projector = weights_of(plugin.heads), copy.deepcopy(plugin.heads.projector.state_dict())
    assert not any(torch.equal(heads[name], untrained[name]) for name in untrained)
    prompts = weights_of(strategy.model)
    prompts |= {n.replace("experts.1", "experts.2"): w for n, w in prompts.items() if "ts.1" in n}
    steps = []

    def check(strategy):
        assert same_weights(plugin.heads.previous_projector.state_dict(), projector)
        assert plugin.previous_prompts
        assert all(torch.equal(w, prompts[n]) for n, w in plugin.previous_prompts.items())
        frozen = [*plugin.previous_prompts.values(), *plugin.heads.previous_projector.parameters()]
        assert not any(w.requires_grad or w.grad is not None for w in frozen)
        steps.append(1)

    strategy.plugins.insert(0, Hooks(after_update=check))
    strategy.train(stream[2])
    assert len(steps) == 2
    assert not any(torch.equal(heads[name], weights_of(plugin.heads)[name]) for name in untrained)


@pytest.mark.parametrize("method", METHODS)
def test_the_target_is_the_last_tasks_model_on_the_same_view(method):
    class Recorder(losses.Distillation):
        def forward(self, student, teacher):
            assert_close(teacher, earlier.training_features(strategy.mb_x)[0])
            same.append(torch.allclose(student, teacher, atol=1e-5))
            return 0 * student.sum()

    same, stream = [], colour_benchmark().train_stream
    strategy = make(method, plugins=[PromptContrastPlugin(loss=Recorder())], lr=0.05)
    strategy.train(stream[0])
    for experience in stream[1:]:
        earlier = copy.deepcopy(strategy.model)
        strategy.train(experience)
    assert same == [True, False, True, False]


@pytest.mark.parametrize("method", METHODS)
def test_with_no_weight_training_is_as_without_the_plugin(method):
    """So the plugin takes no random number, key loss or prompt count from the method."""
    states = []
    for plugins in ([], [PromptContrastPlugin(0, 0)]):
        torch.manual_seed(3)
        strategy = make(method, plugins=plugins, max_grad_norm=None)
        strategy.train(colour_benchmark().train_stream)
        states.append(strategy.model.state_dict())
    assert same_weights(*states)


def test_the_previous_prompts_pass_leaves_the_steps_own_key_loss():
    before, after = [], []
    hooks = Hooks(
        after_forward=lambda strategy: before.append(strategy.mb_method_loss),
        after_backward=lambda strategy: after.append(strategy.mb_method_loss),
    )
    make(L2P, plugins=[PromptContrastPlugin(), hooks]).train(colour_benchmark().train_stream[:2])
    assert torch.equal(torch.stack(before), torch.stack(after))


@pytest.mark.parametrize(("method", "own"), [(SinglePrompt, 1), (L2P, 2), (DualPrompt, 2)])
def test_a_step_costs_one_more_pass_without_gradients_and_inference_none(method, own):
    plugin, stream, passes = PromptContrastPlugin(), colour_benchmark().train_stream, []
    strategy = make(method, plugins=[plugin], train_mb_size=16)
    strategy.train(stream[:2])
    vit = strategy.model.backbone.vit
    vit.norm.register_forward_hook(lambda _, x, y: passes.append(y.requires_grad))
    strategy.train(stream[2])
    assert passes == [False] * (own - 1) + [True, False]
    passes.clear()
    plugin.heads = None
    strategy.model(colour_images()[0])
    assert len(passes) == own
    assert not strategy.model.head._forward_pre_hooks


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("batch_size", [1, 5])
def test_every_loss_trains_even_on_a_minibatch_of_one(loss, batch_size):
    outcomes = []
    for plugins in ([], [PromptContrastPlugin(loss=loss)]):
        torch.manual_seed(3)
        strategy = make(SinglePrompt, plugins=plugins, train_mb_size=batch_size)
        strategy.train(colour_benchmark(per_class=3).train_stream)
        outcomes.append(weights_of(strategy.model))
    assert all(weight.isfinite().all() for weight in outcomes[1].values())
    needs_a_batch = loss in ("infonce", "barlow") and batch_size == 1
    assert torch.allclose(*(o["prompt.v.0"] for o in outcomes), atol=1e-6) == needs_a_batch
    if loss == "vid":
        assert not torch.equal(plugins[0].loss.weight, torch.eye(32))
    if loss == "afc":
        assert plugins[0].loss.importance.std() > 0


@pytest.mark.parametrize("method", METHODS)
def test_distillation_holds_the_features(method):
    drifts = []
    for plugins in ([], [PromptContrastPlugin(200, loss="podnet")]):
        torch.manual_seed(3)
        benchmark = colour_benchmark(tasks=2)
        strategy = make(method, plugins=plugins, train_epochs=5, lr=0.02)
        features = []
        for experience in benchmark.train_stream:
            strategy.train(experience)
            features.append(collect_features(strategy, benchmark.test_stream[1]))
        drifts.append(feature_drift(*features))
    assert drifts[1] < drifts[0] / 2


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("method", METHODS)
def test_projection_holds_beside_the_contrast(method, order, precision):
    projection, stream = GradientProjectionPlugin(), colour_benchmark().train_stream
    plugins = [projection, PromptContrastPlugin()][::order]
    strategy = make(method, plugins=plugins, lr=0.05, precision=precision)
    strategy.train(stream[:2])
    prompt = next(iter(strategy.model.prompt_parameters()))
    basis, start = projection.subspaces[prompt.space].basis, prompt.parameter.detach().clone()
    assert "Loss_Previous" in strategy.train(stream[2])
    move = parameter_rows(prompt.parameter - start, prompt.kind).double()
    assert (move @ basis).norm() < 1e-4 * move.norm()


@pytest.mark.parametrize(
    "other", [lambda: ReplayPlugin(mem_size=8), LwFPlugin, lambda: EWCPlugin(1.0)]
)
@pytest.mark.parametrize("order", [1, -1])
def test_beside_avalanches_plugins(other, order):
    strategy = make(L2P, plugins=[other(), PromptContrastPlugin()][::order])
    assert -1 <= strategy.train(colour_benchmark().train_stream)["Loss_Previous"] <= 1


def test_a_scheduler_and_another_head_name():
    class Renamed(OwnModule):
        def __init__(self):
            super().__init__()
            self.norm, self.fc = nn.BatchNorm1d(8), self.head
            del self.head

        def forward(self, x):
            return self.fc(self.norm(x.flatten(1) / 255 @ self.prompt.T))

    stream = colour_benchmark().train_stream
    strategy = naive(Renamed(), [PromptContrastPlugin()])
    with pytest.raises(ValueError, match=r"no submodule 'head'.*head=.*'fc'"):
        strategy.train(stream)
    assert strategy.clock.train_iterations == 0

    strategy = naive(Renamed(), [PromptContrastPlugin(head="fc")], train_epochs=2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(strategy.optimizer, 0.5)
    strategy.plugins.insert(0, LRSchedulerPlugin(scheduler))
    strategy.train(stream)
    assert len(strategy.optimizer.param_groups[0]["params"]) == 5 + 5
    assert strategy.model.norm.num_batches_tracked == strategy.clock.train_iterations


def test_bad_input():
    stream = colour_benchmark().train_stream
    with pytest.raises(ValueError, match="loss must be one of 'simsiam'"):
        PromptContrastPlugin(loss="simclr")
    with pytest.raises(ValueError, match="previous_weight must be"):
        PromptContrastPlugin(0.5, -1)
    with pytest.raises(ValueError, match="consolidate_every must be"):
        PromptContrastPlugin(consolidate_every=0)
    unlisted = nn.Sequential()
    unlisted.head = nn.Linear(16, 6)
    with pytest.raises(TypeError, match="does not list its prompts"):
        naive(unlisted, [PromptContrastPlugin()]).train(stream)
    unused = OwnModule()
    unused.spare = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="'spare' must be called once per forward pass"):
        naive(unused, [PromptContrastPlugin(head="spare")]).train(stream)
    plugin = PromptContrastPlugin()
    make(SinglePrompt, plugins=[plugin]).train(stream[0])
    with pytest.raises(ValueError, match="another strategy's run"):
        make(SinglePrompt, plugins=[plugin]).train(stream[0])
