import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from avalanche.training.plugins import ReplayPlugin
from helpers import (
    ACCURACY,
    COLOURS,
    Hooks,
    colour_benchmark,
    colour_images,
    gaussian_colours,
    images_of,
    make,
    same_weights,
    tiny_clip,
    weights_of,
)
from open_clip import tokenize
from torch.testing import assert_close

from avl_prompts import CLIPPrompt, GradientProjectionPlugin, PromptContrastPlugin, ZeroShotCLIP

PER = pytest.mark.parametrize("context_per", ["class", "task"])


def contexts_of(model):
    return torch.stack([model.head.contexts[owner] for owner in model.head.owners]).detach()


def written_out(model, x):
    """open_clip's own text tower at full length, with each class's context in place."""
    clip, contexts = tiny_clip(), contexts_of(model)
    filler = "x " * contexts.shape[1]
    tokens = tokenize([f"{filler}{name.replace('_', ' ')}." for name in COLOURS[:6]], 24)
    clip.token_embedding.register_forward_hook(
        lambda _, ids, out: torch.cat([out[:, :1], contexts, out[:, 1 + contexts.shape[1] :]], 1)
    )
    texts = clip.encode_text(tokens, normalize=True)
    return clip.logit_scale.exp() * F.normalize(model.features(x)) @ texts.T


@PER
@pytest.mark.parametrize("context", ["a photo of a", 7])
def test_logits_are_never_stale(context_per, context):
    def check(strategy):
        assert_close(strategy.mb_output, written_out(model, strategy.mb_x), atol=1e-4, rtol=0)

    options = {"context": context, "context_per": context_per, "lr": 0.05}
    strategy = make(CLIPPrompt, plugins=[Hooks(after_forward=check)], **options)
    model, (x, _) = strategy.model, colour_images(per_class=1)
    strategy.train(colour_benchmark().train_stream[:2])
    saved, logits = copy.deepcopy(model.state_dict()), model(x)
    for mode in (torch.inference_mode, torch.no_grad, torch.enable_grad):
        model.head.contexts[1].data.add_(torch.randn(16))
        with mode():
            assert_close(model(x), written_out(model, x), atol=1e-4, rtol=0)
            assert not torch.allclose(model(x), logits, atol=1e-2)
    model.load_state_dict(saved)
    assert_close(model(x), logits, atol=1e-4, rtol=0)
    strategy.train(colour_benchmark().train_stream[2])


@PER
@pytest.mark.parametrize(
    "optimizer",
    [partial(torch.optim.SGD, momentum=0.9, weight_decay=0.1), torch.optim.AdamW],
)
def test_a_context_changes_only_in_its_own_task(context_per, optimizer):
    plugins = [ReplayPlugin(mem_size=8), GradientProjectionPlugin(), PromptContrastPlugin()]
    strategy = make(CLIPPrompt, context_per=context_per, optimizer=optimizer, plugins=plugins)
    for task, experience in enumerate(colour_benchmark().train_stream):
        before = contexts_of(strategy.model)
        strategy.train(experience, reset_optimizer_state=False)
        after = contexts_of(strategy.model)
        changed = [not torch.equal(a, b) for a, b in zip(before, after, strict=True)]
        assert changed == [label // 2 == task for label in range(6)]
        assert torch.equal(after[2 * task], after[2 * task + 1]) == (context_per == "task")


@pytest.mark.parametrize("scenario", ["class", "task"])
@pytest.mark.parametrize("batch_size", [1, 5, 64])
def test_every_seen_class_competes_whatever_is_in_the_batch(scenario, batch_size):
    outputs, benchmark = [], colour_benchmark(tasks=4, classes=8, task_labels=True)
    hooks = Hooks(after_eval_iteration=lambda s: outputs.append(s.mb_output))
    options = {"num_classes": 8, "scenario": scenario, "eval_mb_size": batch_size}
    strategy = make(CLIPPrompt, plugins=[hooks], **options)
    strategy.train(benchmark.train_stream[:3])
    strategy.eval(benchmark.test_stream[0])  # The paper's code would rank this task's classes.
    expected = strategy.model(images_of(benchmark.test_stream[0])).detach()
    expected[:, 6 if scenario == "class" else 2 :] = -torch.inf
    assert_close(torch.cat(outputs), expected, atol=1e-4, rtol=0)


def test_only_the_texts_that_can_have_changed_are_encoded_and_only_to_their_end():
    plugins, benchmark, shapes = [PromptContrastPlugin()], colour_benchmark(), []
    strategy = make(CLIPPrompt, plugins=plugins, eval_mb_size=4)
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream)
    transformer = strategy.model.head.tower.transformer
    transformer.register_forward_pre_hook(lambda _, x: shapes.append(tuple(x[0].shape[:2])))
    short, long = 8, 9  # Start, "a photo of a", "blue" or "shocking pink", full stop, end.
    strategy.train(benchmark.train_stream[1])
    assert shapes == [(2, short)] * 2
    strategy.train(benchmark.train_stream[2])
    shapes.clear()
    strategy.eval(benchmark.test_stream)
    strategy.eval(benchmark.test_stream)
    assert shapes == [(1, long)] * 2


def test_the_papers_schedule():
    rates = []
    strategy = CLIPPrompt(
        backbone=tiny_clip(),
        class_names=COLOURS[:6],
        train_mb_size=8,
        train_epochs=2,
        evaluator=None,
        device="cpu",
        **CLIPPrompt.PAPER,
    )
    strategy.optimizer.register_step_pre_hook(lambda o, *_: rates.append(o.param_groups[0]["lr"]))
    strategy.train(colour_benchmark().train_stream)
    cosine = [1, 1, 0.5, 0.5]
    assert rates == pytest.approx([lr * scale for lr in (0.001, 0.01, 0.01) for scale in cosine])
    assert strategy.optimizer.defaults["momentum"] == 0.9
    assert contexts_of(strategy.model).shape == (6, 16, 16)


def test_by_default_the_image_prompt_learns_200_times_as_fast_as_the_context():
    def check(strategy):
        for parameter, start, lr in zip(parameters, starts, (1.0, 0.005), strict=True):
            assert_close(start - parameter, lr * parameter.grad, atol=1e-6, rtol=0)
            assert parameter.grad.norm() > 1e-3

    options = {"train_epochs": 1, "evaluator": None, "device": "cpu", "precision": "fp32"}
    strategy = CLIPPrompt(
        backbone=tiny_clip(), class_names=COLOURS, plugins=[Hooks(after_update=check)], **options
    )
    parameters = strategy.model.image_prompt, strategy.model.head.contexts[0]
    starts = [parameter.detach().clone() for parameter in parameters]
    strategy.train(colour_benchmark().train_stream[0])
    assert strategy.clock.train_iterations == 1


def test_zero_shot_learns_nothing_and_ranks_the_classes_so_far():
    strategy, benchmark = make(ZeroShotCLIP), colour_benchmark()
    before = weights_of(strategy.model)
    strategy.train(benchmark.train_stream[:2])
    assert same_weights(before, weights_of(strategy.model))
    labels = torch.arange(4).repeat_interleave(8)
    x = torch.cat([images_of(e) for e in benchmark.test_stream[:2]])
    expected = (written_out(strategy.model, x)[:, :4].argmax(dim=1) == labels).float().mean()
    assert strategy.eval(benchmark.test_stream)[ACCURACY] == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"context": "a photo of a {}"}, "the words before the class name"),
        ({"context": " "}, "the words before the class name"),
        ({"context": 0}, "context must be a whole number"),
        ({"context": 30}, "leaves room for 0"),
        ({"context_per": "image"}, "context_per must be one of"),
        ({"image_prompt_length": -1}, "image_prompt_length must be"),
        ({"image_prompt_start": "zeros"}, "image_prompt_start must be one of"),
        ({"schedule": "linear"}, "schedule must be one of"),
        ({"first_task_lr": 0}, "first_task_lr must be"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(ValueError, match=message):
        make(CLIPPrompt, **options)


def test_pairings_that_cannot_work_are_refused():
    with pytest.raises(ValueError, match="CLIPPrompt needs task boundaries"):
        make(CLIPPrompt).train(gaussian_colours().train_stream)
    for plugin in (GradientProjectionPlugin(), PromptContrastPlugin()):
        strategy = make(CLIPPrompt, image_prompt_length=0, plugins=[plugin])
        with pytest.raises(ValueError, match="lists no prompt"):
            strategy.train(colour_benchmark().train_stream)


def test_the_papers_settings_decay_the_weights_and_do_not_clip():
    """Against SGD's first step of each task, which has no momentum yet."""
    steps = []

    def note(strategy):
        prompt = strategy.model.image_prompt
        prompt.grad.fill_(0.5)  # Its norm is far above 1.
        steps.append(prompt.detach().double())

    hooks = Hooks(before_update=note, after_update=note)
    options = {"optimizer": partial(torch.optim.SGD, momentum=0.9), "train_mb_size": 16}
    options |= {"lr": 1.0, "first_task_lr": 1.0, "plugins": [hooks]}
    make(CLIPPrompt, **CLIPPrompt.PAPER | options).train(colour_benchmark().train_stream)
    for start, end, decay in zip(steps[::2], steps[1::2], (5e-4, 2e-4, 2e-4), strict=True):
        torch.testing.assert_close(end, start - 0.5 - decay * start, atol=1e-6, rtol=0)
