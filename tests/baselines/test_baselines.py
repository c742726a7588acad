import pytest
import torch
import torch.nn.functional as F
from avalanche import training
from avalanche.benchmarks import split_online_stream
from avalanche.training.plugins import bic as avalanches_bic
from helpers import (
    ACCURACY,
    FORGETTING,
    Hooks,
    colour_benchmark,
    colour_images,
    make,
    same_weights,
    tiny_vit,
    weights_of,
)
from torch.testing import assert_close

from avl_prompts import SinglePrompt, baselines
from avl_prompts.avalanche_support.plugins import BiCPlugin

BUFFERED = [baselines.Replay, baselines.DERPlusPlus, baselines.BiC, baselines.ICaRL, baselines.AGEM]
ALL = [baselines.Naive, baselines.EWC, baselines.LwF, *BUFFERED, baselines.JointTraining]


def build(method, **options):
    buffer = {"mem_size": 60} if method in BUFFERED else {}
    return make(method, **{"lr": 3e-3, "train_epochs": 3} | buffer | options)


def learn(strategy, benchmark):
    joint = isinstance(strategy, baselines.JointTraining)
    for experience in [benchmark.train_stream] if joint else benchmark.train_stream:
        strategy.train(experience)
        metrics = strategy.eval(benchmark.test_stream)
    return metrics


@pytest.mark.parametrize("method", ALL)
def test_each_learns_its_tasks_and_leaves_the_users_objects_alone(method):
    vit, plugins = tiny_vit(), []
    before = weights_of(vit)
    strategy = build(method, backbone=vit, scenario="task", plugins=plugins)
    metrics = learn(strategy, colour_benchmark(per_class=16, task_labels=True))
    assert metrics[ACCURACY] > 0.9
    assert (FORGETTING in metrics) == (method is not baselines.JointTraining)
    assert same_weights(before, weights_of(vit))
    assert plugins == []


@pytest.mark.parametrize("method", [*BUFFERED, baselines.JointTraining])
def test_old_images_beat_fine_tuning(method):
    benchmark = colour_benchmark(per_class=16)
    assert learn(build(method), benchmark)[ACCURACY] > 0.6


def test_naive_takes_avalanches_own_steps_and_forgets():
    benchmark = colour_benchmark(per_class=16)
    ours = build(baselines.Naive, augment=None, max_grad_norm=None)
    model = build(baselines.Naive).model
    model.load_state_dict(ours.model.state_dict())
    theirs = training.Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters(), lr=3e-3),
        train_mb_size=8,
        train_epochs=3,
    )
    for strategy in (ours, theirs):
        strategy.train(benchmark.train_stream, shuffle=False)
    assert_close(weights_of(ours.model), weights_of(model))
    assert ours.eval(benchmark.test_stream)[ACCURACY] < 0.55


def test_images_are_prepared_as_for_the_prompt_methods():
    x, _ = colour_images()
    options = {"image_size": 32, "test_crop": 0.875}
    frozen = make(SinglePrompt, layers=(), lengths=1, **options)
    assert_close(build(baselines.Naive, **options).model.features(x), frozen.model.features(x))


def test_unseen_classes_do_not_compete():
    outputs = []
    hooks = Hooks(after_eval_iteration=lambda strategy: outputs.append(strategy.mb_output))
    strategy, benchmark = build(baselines.ICaRL, plugins=[hooks]), colour_benchmark()
    strategy.train(benchmark.train_stream[0])
    strategy.eval(benchmark.test_stream[0])
    assert outputs[0].isfinite().all(dim=0).tolist() == [True] * 2 + [False] * 4


def test_der_replays_prepared_images_even_from_a_small_buffer():
    batches = []
    hooks = Hooks(after_forward=lambda strategy: batches.append(strategy.mb_x))
    strategy = build(baselines.DERPlusPlus, mem_size=4, plugins=[hooks], train_epochs=1)
    strategy.train(colour_benchmark().train_stream[:2])
    assert [len(x) for x in batches] == [8, 8, 12, 12]
    assert all(x.abs().max() < 3 for x in batches)


def test_lwf_distils_every_earlier_task():
    strategy = build(baselines.LwF, scenario="task", train_epochs=1)
    strategy.train(colour_benchmark(task_labels=True).train_stream[:2])
    assert strategy.plugins[0].lwf.prev_classes_by_task[0] == {0, 1, 2, 3}


def test_bic_distils_over_classes_and_patches_nothing():
    new, old = torch.randn(2, 5, 3)
    expected = -((old / 2).softmax(dim=1) * F.log_softmax(new / 2, dim=1)).sum(dim=1).mean()
    assert_close(BiCPlugin().cross_entropy(new, old), expected)
    assert avalanches_bic.MultiStepLR is torch.optim.lr_scheduler.MultiStepLR


def test_bic_keeps_training_images_and_the_users_experiences():
    experiences = list(colour_benchmark().train_stream)
    strategy = build(baselines.BiC, mem_size=5000, train_epochs=1)
    strategy.train(experiences)
    assert [len(experience.dataset) for experience in experiences] == [16] * 3
    assert strategy.plugins[0].bias_layer.alpha != 1
    with pytest.raises(ValueError, match="a mem_size of 60"):
        build(baselines.BiC, mem_size=59).train(experiences)


def test_agem_shares_its_buffer_among_more_tasks_than_a_minibatch_holds():
    strategy = build(baselines.AGEM, mem_size=12, train_mb_size=2, train_epochs=1)
    strategy.train(colour_benchmark(per_class=4).train_stream)
    assert [len(buffer) for buffer in strategy.plugins[0].buffers] == [4, 4, 4]


@pytest.mark.parametrize("method", ALL)
def test_an_online_stream_is_one_pass_or_is_refused(method):
    strategy = build(method, train_epochs=None)
    stream = split_online_stream(colour_benchmark().train_stream, 8)
    if method in (baselines.Naive, baselines.Replay, baselines.DERPlusPlus):
        strategy.train(stream)
        assert strategy.clock.train_iterations == 6
    else:
        with pytest.raises(ValueError, match="needs task boundaries"):
            strategy.train(stream)


def test_a_masked_loss_leaves_other_classes_rows_alone():
    strategy = build(baselines.Naive, masked_loss=True)
    before = strategy.model.head.weight.detach().clone()
    strategy.train(colour_benchmark().train_stream[1])
    changed = (strategy.model.head.weight != before).any(dim=1)
    assert changed.tolist() == [False, False, True, True, False, False]
    with pytest.raises(ValueError, match="takes no masked_loss"):
        build(baselines.Replay, masked_loss=True)


def test_a_misspelt_keyword_and_a_diverging_run_are_errors():
    with pytest.raises(TypeError, match="ewc_lamda"):
        build(baselines.EWC, ewc_lamda=1)
    with pytest.raises(FloatingPointError):
        build(baselines.Naive, lr=1e30).train(colour_benchmark().train_stream)


@pytest.mark.cuda
@pytest.mark.parametrize("method", ALL)
def test_each_learns_on_cuda(method):
    strategy = build(method, scenario="task", device="cuda", precision="auto")
    assert learn(strategy, colour_benchmark(per_class=16, task_labels=True))[ACCURACY] > 0.9
