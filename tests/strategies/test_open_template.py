"""What a method's author can set and override, and that none of it is ignored."""

import ast
import inspect
from functools import partial
from pathlib import Path

import pytest
import torch
from avalanche.training.templates import SupervisedTemplate
from helpers import ACCURACY, Hooks, colour_benchmark, colour_images, make, tiny_vit, weights_of
from torch.testing import assert_close

import avl_prompts
from avl_prompts import (
    EASE,
    L2P,
    NSP2,
    AnalysisMetric,
    BestPrompt,
    Edit,
    FrozenViT,
    GradientProjectionPlugin,
    HeadAlignmentPlugin,
    SDLoRA,
    SinglePrompt,
    baselines,
    load_model,
    make_evaluator,
)

BENCHMARK = colour_benchmark()
X = colour_images(per_class=1)[0]


def rates_of(strategy, tasks=2):
    """Each step's rates, by group."""
    rates = []
    strategy.optimizer.register_step_pre_hook(
        lambda optimizer, *_: rates.append([group["lr"] for group in optimizer.param_groups])
    )
    strategy.train(BENCHMARK.train_stream[:tasks])
    return torch.tensor(rates, dtype=torch.float64)


@pytest.mark.parametrize("method", [L2P, baselines.Naive])
def test_the_optimizers_options_give_what_torchs_own_does(method):
    outcomes = []
    for options in (
        {"optimizer": "sgd", "momentum": 0.5, "weight_decay": 0.1},
        {"optimizer": partial(torch.optim.SGD, momentum=0.5, weight_decay=0.1)},
    ):
        torch.manual_seed(0)
        strategy = make(method, num_classes=2, **options)
        strategy.train(BENCHMARK.train_stream[0])
        outcomes.append(weights_of(strategy.model))
    assert_close(*outcomes, atol=0, rtol=0)
    stepped = make(method, lr=0.01, train_epochs=2, schedule="steps", milestones=(0.25, 0.75))
    assert rates_of(stepped)[:, 0].tolist() == pytest.approx([1e-2, 1e-3, 1e-3, 1e-4] * 2)
    with pytest.raises(ValueError, match="momentum"):
        make(method, momentum=0.5)


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "sgd"])
def test_weight_decay_leaves_the_classes_that_do_not_compete(optimizer):
    strategy = make(SinglePrompt, optimizer=optimizer, weight_decay=0.1)
    strategy.train(BENCHMARK.train_stream[0])
    before = strategy.model.head.weight.detach().clone()
    strategy.train(BENCHMARK.train_stream[1])
    assert (strategy.model.head.weight != before).any(dim=1).tolist() == [0, 0, 1, 1, 0, 0]


def test_later_tasks_slow_all_but_the_head_and_new_parameters_find_their_group():
    class Grouped(SDLoRA.Model):
        def parameter_groups(self):
            return {"directions": 3.0}

    method = type("Method", (SDLoRA,), {"Model": Grouped})
    strategy = make(method, lr=0.01, later_lr_scale=0.1)
    expected = [[0.03, 0.01]] * 2 + [[0.003, 0.01]] * 2
    assert_close(rates_of(strategy)[:, 1:], torch.tensor(expected, dtype=torch.float64))
    sizes = [len(group["params"]) for group in strategy.optimizer.param_groups]
    assert sizes == [0, len([*strategy.model.directions.parameters()]), 2]
    Grouped.parameter_groups = lambda self: {"direction": 3.0}
    with pytest.raises(ValueError, match="'direction', which the model lacks"):
        make(method)


def test_prompt_tokens_in_a_layer_are_those_of_deep_prompt_tuning():
    vit, tokens = tiny_vit(depth=3), torch.randn(len(X), 4, 32)
    frozen = FrozenViT(vit)
    x = embedded = frozen.embed(X)
    for layer, block in enumerate(vit.blocks):
        x = block(torch.cat([tokens, x], dim=1))[:, 4:] if layer else block(x)
    edits = {1: Edit(tokens=tokens), 2: Edit(tokens=tokens)}
    assert_close(frozen(embedded, edits), vit.norm(x)[:, 0], atol=1e-5, rtol=0)


@pytest.mark.parametrize("method", [L2P, SinglePrompt])
def test_the_null_space_form_maps_any_prompts_step_by_its_formula(method):
    plugin = GradientProjectionPlugin(form="null-space", strength=0.9)
    strategy = make(method, plugins=[plugin], optimizer="sgd", momentum=0, train_mb_size=16, lr=1)
    strategy.train(BENCHMARK.train_stream[0])
    prompt = next(iter(strategy.model.prompt_parameters()))
    start, basis = prompt.parameter.detach().double(), plugin.subspaces[prompt.space].basis
    strategy.train(BENCHMARK.train_stream[1])
    identity = torch.eye(basis.shape[1], dtype=torch.float64)
    null = identity - basis @ basis.mT
    mapping = 0.9 * null / null.norm(dim=(1, 2), keepdim=True) + 0.1 * identity
    step = -prompt.parameter.grad.double() @ mapping
    assert_close(prompt.parameter.double() - start, step, atol=2e-7, rtol=0)
    assert step.abs().max() > 1e-5


def test_nsp2_without_its_projection_has_no_plugin():
    assert make(NSP2).saved_plugins["GradientProjectionPlugin"].options.form == "null-space"
    assert not make(NSP2, projection=False).saved_plugins


@pytest.mark.parametrize("eval_every", [0, 1])
def test_what_is_logged_in_training_has_seen_the_models_finish(eval_every):
    strategy = make(EASE, eval_every=eval_every, train_epochs=2, backbone=tiny_vit(depth=2))
    logged = strategy.train(BENCHMARK.train_stream, eval_streams=[BENCHMARK.test_stream])
    assert logged[ACCURACY] == strategy.eval(BENCHMARK.test_stream)[ACCURACY] > 0.8


def test_widening_features_are_analysed_saved_and_given_more_classes(tmp_path):
    vit, evaluator = (
        tiny_vit(depth=2),
        make_evaluator(AnalysisMetric(BENCHMARK.test_stream), loggers=[]),
    )
    strategy = make(EASE, backbone=vit, evaluator=evaluator)
    strategy.train(BENCHMARK.train_stream[:2])
    assert strategy.model.features(X).shape == (6, 64)
    strategy.save(tmp_path)
    larger = make(EASE, backbone=vit, num_classes=8)
    larger.load(tmp_path)
    assert_close(larger.model(X)[:, :4], load_model(tmp_path, backbone=vit)(X)[:, :4])


def test_alignment_restores_a_forgetful_head_and_leaves_its_training_alone():
    accuracies, prompts = [], []
    for plugins in ([], [HeadAlignmentPlugin(samples=32, lr=0.05, epochs=40)]):
        torch.manual_seed(0)
        sabotage = Hooks(after_training_epoch=lambda s: s.model.head.bias.data[2:4].fill_(3))
        strategy = make(SinglePrompt, plugins=[sabotage, *plugins], augment=None)
        strategy.train(BENCHMARK.train_stream, shuffle=False)
        accuracies.append(strategy.eval(BENCHMARK.test_stream)[ACCURACY])
        prompts.append(weights_of(strategy.model.prompt))
    assert accuracies[0] < 0.5 < 0.9 < accuracies[1]
    assert_close(*prompts, atol=0, rtol=0)


def test_sd_lora_without_restarting_starts_a_task_where_the_last_ended():
    for restart in (False, True):
        strategy = make(SDLoRA, lr=0.1, restart=restart)
        strategy.train(BENCHMARK.train_stream[0])
        before = strategy.model(X)
        strategy.model.begin_experience()
        assert torch.allclose(strategy.model(X), before, atol=1e-5) != restart


@pytest.mark.parametrize("method", [BestPrompt, baselines.BiC])
def test_every_hook_of_avalanches_template_is_called(method):
    called, of_construction = set(), {"_check_plugin_compatibility", "stop_training"}
    hooks = {
        name
        for name, _ in inspect.getmembers(SupervisedTemplate, inspect.isfunction)
        if not name.startswith("__")
    }

    def noting(name):
        def hook(self, *values, **keywords):
            called.add(name)
            return getattr(method, name)(self, *values, **keywords)

        return hook

    options = {"mem_size": 60} if method is baselines.BiC else {}
    strategy = make(type("Noting", (method,), {name: noting(name) for name in hooks}), **options)
    strategy.train(BENCHMARK.train_stream[0])
    strategy.eval(BENCHMARK.test_stream[0])
    assert hooks - called <= of_construction


def test_an_own_make_optimizer_trains_and_resumes(tmp_path):
    class Own(SinglePrompt):
        def make_optimizer(self, **kwargs):
            self.optimizer = torch.optim.SGD(self.model.head.parameters(), lr=0.1)

    vit = tiny_vit()
    strategy = make(Own, backbone=vit)
    start = weights_of(strategy.model)
    strategy.train(BENCHMARK.train_stream[0])
    moved = {k for k, value in weights_of(strategy.model).items() if not value.equal(start[k])}
    assert moved == {"head.weight", "head.bias"}
    strategy.save(tmp_path)
    make(Own, backbone=vit).load(tmp_path)
    with pytest.raises(ValueError, match="later_lr_scale needs the head in a group"):
        make(Own, later_lr_scale=0.5).train(BENCHMARK.train_stream[0])


def test_own_plugins_without_super_lose_nothing_that_the_options_list():
    class Own(BestPrompt):
        def with_own_plugins(self, plugins):
            return [*plugins, Hooks()]

    strategy = make(Own, schedule="cosine", lr=0.01)
    assert [*strategy.saved_plugins] == ["DriftLimit", "ClassStatisticsPlugin"]
    assert rates_of(strategy, tasks=1)[:, 0].tolist() == pytest.approx([0.01, 0.005])


@pytest.mark.parametrize("folder", ["nsp2", "ease", "slca", "sdlora"])
def test_these_methods_use_only_public_names(folder):
    for name in ("model.py", "strategy.py"):
        file = Path(avl_prompts.__file__).parent / "methods" / folder / name
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("avl_prompts."):
                assert node.module.startswith(f"avl_prompts.methods.{folder}")
            assert not getattr(node, "attr", "").startswith("_") or node.attr == "__init__"
