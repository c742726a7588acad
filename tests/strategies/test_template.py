import pytest
import torch
import torch.nn.functional as F
from avalanche.training.plugins import ReplayPlugin
from helpers import Hooks, colour_benchmark, images_of, make, tiny_vit
from torch.testing import assert_close

from avl_prompts import L2P, BestPrompt, DualPrompt, PromptContrastPlugin, SinglePrompt


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        (L2P, (0.001875, 16, 5)),
        (DualPrompt, (0.0028125, 24, 20)),
        (SinglePrompt, (0.0028125, 24, 20)),
    ],
)
def test_defaults_are_the_papers(method, expected):
    strategy = method(backbone=tiny_vit(), num_classes=2)
    lr = strategy.optimizer.param_groups[0]["lr"]
    assert (lr, strategy.train_mb_size, strategy.train_epochs) == expected


@pytest.mark.parametrize("method", [SinglePrompt, BestPrompt])
@pytest.mark.parametrize(
    ("options", "scales"), [({}, [1, 1, 1]), ({"schedule": "cosine"}, [1, 0.75, 0.25])]
)
def test_the_rate_is_constant_unless_a_cosine_is_asked_for(method, options, scales):
    strategy, rates = make(method, lr=0.01, **options), []
    strategy.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    strategy.train(colour_benchmark(per_class=12).train_stream[:2])
    assert rates == pytest.approx([0.01 * scale for scale in scales] * 2)


@pytest.mark.parametrize("replay", [False, True])
def test_the_loss_covers_current_classes_and_replayed_labels(replay):
    steps = []
    hooks = Hooks(before_backward=lambda s: steps.append((s.mb_output, s.mb_y, s.loss.item())))
    plugins = [ReplayPlugin(mem_size=4, batch_size_mem=1)] if replay else []
    strategy = make(SinglePrompt, plugins=[*plugins, hooks], train_mb_size=1)
    stream = colour_benchmark(per_class=2).train_stream
    strategy.train(stream[0])
    steps.clear()
    strategy.train(stream[1])
    assert len(steps) == 4
    for logits, labels, loss in steps:
        rivals = sorted({2, 3, *labels.tolist()})
        assert len(rivals) == 2 + replay
        assert logits.isfinite().all()
        targets = torch.tensor([rivals.index(label) for label in labels])
        assert loss == pytest.approx(F.cross_entropy(logits[:, rivals], targets).item(), abs=1e-6)


def test_an_experience_of_one_class_is_still_learned():
    strategy, benchmark = make(SinglePrompt, train_epochs=10), colour_benchmark(tasks=6)
    strategy.train(benchmark.train_stream[4])
    assert strategy.model(images_of(benchmark.test_stream[4])).argmax(dim=1).tolist() == [4] * 8


@pytest.mark.parametrize(
    ("scenario", "rivals"),
    [("class", [[0, 1, 2, 3]] * 3), ("task", [[0, 1], [2, 3], [0, 1, 2, 3]])],
)
def test_which_classes_compete_in_evaluation(scenario, rivals):
    seen = []
    hooks = Hooks(after_eval_iteration=lambda s: seen.append((s.mb_output, s.loss)))
    strategy = make(SinglePrompt, scenario=scenario, plugins=[hooks])
    benchmark = colour_benchmark(task_labels=True)
    strategy.train(benchmark.train_stream[:2])
    strategy.eval(benchmark.test_stream)
    for (logits, loss), expected in zip(seen, rivals, strict=True):
        assert logits.isfinite().tolist() == [[c in expected for c in range(6)]] * 16
        assert loss.isfinite()


def test_an_evaluation_in_training_reports_no_part_of_the_training_loss():
    strategy = make(L2P, plugins=[PromptContrastPlugin()], eval_every=0)
    benchmark, name = colour_benchmark(), "Loss_Stream/eval_phase/test_stream/Task000"
    found = strategy.train(benchmark.train_stream[:2], eval_streams=[benchmark.test_stream])
    assert found[name] == strategy.eval(benchmark.test_stream)[name]


def test_task_incremental_dualprompt_uses_the_tasks_own_expert():
    outputs = []
    hooks = Hooks(after_eval_iteration=lambda s: outputs.append(s.mb_output))
    strategy = make(DualPrompt, scenario="task", plugins=[hooks], lr=0.1)
    benchmark, model = colour_benchmark(task_labels=True), strategy.model
    strategy.train([benchmark.train_stream[2], benchmark.train_stream[0]])
    model.experts[0].key.data = model.experts[1].key.data  # Routing by key would pick expert 0.
    strategy.eval(benchmark.test_stream[0])
    tokens = model.backbone.embed(images_of(benchmark.test_stream[0]))
    features = model.backbone(tokens, model.general() | model.experts[1].prompt())
    assert_close(outputs[0][:, :2], model.head(features)[:, :2])


def test_experiences_beyond_the_experts_get_new_ones_that_train():
    strategy = make(DualPrompt, num_experts=1)
    strategy.train(colour_benchmark().train_stream)
    keys = [expert.prompt.k[0] for expert in strategy.model.experts]
    assert len(keys) == 3
    assert 0 < (keys[2] - keys[1]).abs().max() < 0.01


@pytest.mark.parametrize(("options", "steps"), [({}, 2), ({"reset_optimizer_state": False}, 6)])
def test_the_optimizer_restarts_at_each_experience(options, steps):
    strategy = make(SinglePrompt)
    strategy.train(colour_benchmark().train_stream, **options)
    assert {int(state["step"]) for state in strategy.optimizer.state.values()} == {steps}


def test_gradients_are_clipped():
    norms = []

    def record(strategy):
        norms.append(torch.cat([p.grad.flatten() for p in strategy.model.parameters()]).norm())

    strategy = make(SinglePrompt, plugins=[Hooks(after_backward=record, after_update=record)])
    strategy.train(colour_benchmark().train_stream[0])
    assert norms[0] > 1.1
    assert norms[1].item() == pytest.approx(1, abs=1e-4)


def test_pixels_are_augmented_once_per_training_step_and_never_in_evaluation():
    calls, views = [], []

    def blacken(x, size):
        calls.append(size)
        return 0 * x

    hooks = Hooks(before_training_iteration=lambda s: views.append(s.mb_x))
    strategy, benchmark = make(L2P, augment=blacken, plugins=[hooks]), colour_benchmark()
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    assert calls == [(16, 16)] * 2
    black = -torch.tensor([0.485 / 0.229, 0.456 / 0.224, 0.406 / 0.225])
    assert_close(torch.cat(views), black.view(3, 1, 1).expand(16, 3, 16, 16))


def test_a_generator_of_experiences_is_trained_on():
    strategy = make(SinglePrompt)
    strategy.train(experience for experience in colour_benchmark().train_stream)
    assert strategy.clock.train_iterations == 6


def test_eval_returns_no_stale_metrics_and_plugins_still_see_them():
    visible = {}
    hooks = Hooks(before_training=lambda s: visible.update(s.evaluator.get_last_metrics()))
    strategy, benchmark = make(SinglePrompt, plugins=[hooks]), colour_benchmark()
    strategy.train(benchmark.train_stream[0])
    first = strategy.eval(benchmark.test_stream[0])
    strategy.train(benchmark.train_stream[1])
    second = strategy.eval(benchmark.test_stream[1])
    assert "Average_Accuracy/eval_phase/test_stream" in first
    assert not [name for name in second if "Average" in name or "Exp000" in name or "train" in name]
    assert first.items() < visible.items()
