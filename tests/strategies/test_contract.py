"""What every strategy must do."""

import pytest
import torch
from avalanche.training.plugins import EWCPlugin, LwFPlugin, ReplayPlugin
from avalanche.training.templates import SupervisedTemplate
from helpers import (
    ACCURACY,
    METHODS,
    Hooks,
    colour_benchmark,
    colour_images,
    images_of,
    make,
    same_weights,
    weights_of,
)
from torch.testing import assert_close

from avl_prompts import GradientProjectionPlugin

pytestmark = pytest.mark.parametrize("method", METHODS)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_learns_each_task_with_fp32_prompts_on_an_unchanged_backbone(method, precision):
    options = {"precision": precision, "train_epochs": 5, "lr": 0.01}
    strategy = make(method, scenario="task", plugins=[GradientProjectionPlugin()], **options)
    benchmark, model = colour_benchmark(task_labels=True), strategy.model
    frozen = [weight.clone() for weight in model.backbone.buffers()]
    start = weights_of(model)
    strategy.train(benchmark.train_stream)
    assert isinstance(strategy, SupervisedTemplate)
    assert strategy.eval(benchmark.test_stream)[ACCURACY] > 0.9
    assert all(map(torch.equal, frozen, model.backbone.buffers()))
    assert not any(module.training for module in model.backbone.modules())
    for name, weight in weights_of(model).items():
        unused_expert = name.startswith("experts") and int(name.split(".")[1]) >= 3
        assert torch.equal(weight, start[name]) == unused_expert, name
        assert weight.dtype == torch.float32
    moments = [state["exp_avg"] for state in strategy.optimizer.state.values()]
    assert {moment.dtype for moment in moments} == {torch.float32}


@pytest.mark.parametrize("training_mode", [False, True])
def test_logits_are_the_same_alone_and_in_any_batch(method, training_mode):
    strategy = make(method, lr=0.1, train_epochs=2)
    strategy.train(colour_benchmark().train_stream)
    model, (x, _) = strategy.model, colour_images(per_class=2, seed=2)
    alone = torch.cat([model.eval()(image[None]) for image in x])
    model.train(training_mode)
    assert alone.std(dim=0).min() > 0.1
    for size in (2, 5, 12):
        order = torch.randperm(12)[:size]
        assert_close(model(x[order]), alone[order], atol=1e-4, rtol=0)
    assert_close(model.head(model.features(x)), alone, atol=1e-4, rtol=0)


def test_a_seed_fixes_the_result_whatever_is_evaluated(method):
    outcomes = []
    for eval_every in (-1, 1):
        torch.manual_seed(3)
        strategy = make(
            method, plugins=[GradientProjectionPlugin()], train_epochs=2, eval_every=eval_every
        )
        benchmark = colour_benchmark()
        strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])
        outcomes.append(weights_of(strategy.model))
    assert same_weights(*outcomes)


def test_class_incremental_results_ignore_task_labels(method):
    outputs = []
    for task_labels in (False, True):
        torch.manual_seed(3)
        hooks = Hooks(after_eval_iteration=lambda s: outputs.append(s.mb_output))
        strategy, benchmark = (
            make(method, plugins=[hooks]),
            colour_benchmark(task_labels=task_labels),
        )
        strategy.train(benchmark.train_stream)
        strategy.eval(benchmark.test_stream[1])
    assert torch.equal(*outputs)
    assert_close(outputs[0], strategy.model(images_of(benchmark.test_stream[1])))


@pytest.mark.parametrize(
    "plugin",
    [
        lambda: ReplayPlugin(mem_size=8),
        lambda: LwFPlugin(alpha=100),
        lambda: EWCPlugin(1e4),
        lambda: EWCPlugin(1e4, mode="online", decay_factor=0.9),
    ],
    ids=["replay", "lwf", "ewc", "online ewc"],
)
def test_avalanches_plugins_take_effect(method, plugin):
    outcomes = []
    for extra in ([], [plugin()]):
        torch.manual_seed(3)
        losses = []
        hooks = Hooks(after_backward=lambda s, losses=losses: losses.append(s.loss.item()))
        options = {"num_experts": 1} if method.__name__ == "DualPrompt" else {}
        plugins = [*extra, GradientProjectionPlugin(), hooks]
        strategy = make(method, plugins=plugins, augment=None, lr=0.05, **options)
        strategy.train(colour_benchmark().train_stream, shuffle=False)
        outcomes.append(torch.tensor(losses))
    alone, beside = outcomes
    assert beside.isfinite().all()
    assert torch.equal(alone[:2], beside[:2])  # The first task's two steps.
    assert (alone[2:] - beside[2:]).abs().max() > 1e-3


def test_avalanches_plugins_copy_no_backbone(method):
    ewc, lwf = EWCPlugin(1.0), LwFPlugin()
    strategy = make(method, plugins=[ewc, lwf])
    strategy.train(colour_benchmark().train_stream[0])
    assert not [name for name in ewc.saved_params[0] if "backbone" in name]
    copied, own = lwf.lwf.prev_model.backbone.buffers(), strategy.model.backbone.buffers()
    assert [weight.data_ptr() for weight in copied] == [weight.data_ptr() for weight in own]


def test_no_evaluator_is_silent(method, capfd, recwarn):
    benchmark = colour_benchmark()
    recwarn.clear()
    strategy = make(method, evaluator=None)
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    assert capfd.readouterr() == ("", "")
    assert [str(warning.message) for warning in recwarn] == []
