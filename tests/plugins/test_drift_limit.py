import pytest
import torch
from avalanche.benchmarks import nc_benchmark, split_online_stream
from helpers import (
    Hooks,
    colour_benchmark,
    colour_images,
    images_of,
    labelled,
    make,
    same_weights,
    tiny_vit,
    weights_of,
)
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from avl_prompts import BestPrompt, ClassStatisticsPlugin, SimpleCIL, load_model

STREAM = colour_benchmark().train_stream


def after_first_task(drift_limit, *plugins, **options):
    torch.manual_seed(0)
    plugins = [ClassStatisticsPlugin(32, correct_drift=False), *plugins]
    strategy = make(BestPrompt, drift_limit=drift_limit, plugins=plugins, lr=0.2, **options)
    strategy.train(STREAM[0])
    return strategy


def prompt_of(strategy):
    return parameters_to_vector(strategy.model.prompt.parameters()).detach()


def second_task(drift_limit, **options):
    """The strategy, its prompt's step, and its features' squared move over their variance."""
    strategy = after_first_task(drift_limit, **options)
    images = images_of(STREAM[1]).to(strategy.device)
    start, old = prompt_of(strategy), strategy.model.features(images).detach().cpu().numpy()
    strategy.train(STREAM[1])
    new = strategy.model.features(images).detach().cpu().numpy()
    move = ((new - old) ** 2).mean(axis=0).sum() / old.var(axis=0, ddof=1).sum()
    return strategy, prompt_of(strategy) - start, move


@pytest.mark.parametrize("share", [0.5, 0.1, 0.001])
def test_the_prompt_goes_straight_back_until_the_features_are_just_within_the_limit(share):
    _, free_step, free_move = second_task(None)
    limit = float(share * free_move)
    strategy, step, move = second_task(limit)
    assert limit / 2 < move <= limit
    logged = strategy.evaluator.get_last_metrics()
    assert logged["Drift_Limit/Move"] == pytest.approx(move, rel=1e-3)
    assert_close(step, logged["Drift_Limit/Kept"] * free_step)


def test_a_task_within_the_limit_is_left_alone():
    free, _, move = second_task(None)
    limited, _, _ = second_task(float(1.01 * move))
    assert same_weights(weights_of(free.model), weights_of(limited.model))


def test_the_first_task_is_not_limited():
    assert same_weights(*(weights_of(after_first_task(limit).model) for limit in (1e-6, None)))


def test_each_piece_of_an_online_stream_is_limited():
    strategy = after_first_task(1e-4)
    strategy.train(split_online_stream(STREAM[1:], 8, seed=0))
    logged = strategy.evaluator.get_all_metrics()
    assert [0 < move <= 1e-4 for move in logged["Drift_Limit/Move"][1]] == [True] * 4
    assert max(logged["Drift_Limit/Kept"][1]) < 1


def test_a_small_task_gets_its_share_of_the_limit_also_after_loading(tmp_path):
    def build():
        return make(BestPrompt, drift_limit=1e-3, plugins=[ClassStatisticsPlugin(32)], lr=0.2)

    first, strategy = build(), build()
    first.train(colour_benchmark(per_class=192).train_stream[0])
    first.save(tmp_path)
    strategy.load(tmp_path)
    strategy.train(STREAM[1])  # 16 of 400 images, which is 0.4 of a tenth.
    assert 0.2e-3 < strategy.evaluator.get_last_metrics()["Drift_Limit/Move"] <= 0.4e-3


def test_other_plugins_see_the_prompt_that_is_kept():
    seen = []
    strategy = after_first_task(1e-3, Hooks(after_training_exp=lambda s: seen.append(prompt_of(s))))
    strategy.train(STREAM[1])
    assert strategy.evaluator.get_last_metrics()["Drift_Limit/Kept"] < 0.5
    assert torch.equal(seen[1], prompt_of(strategy))
    statistics = strategy.model.head.statistics
    expanded = statistics.expand(strategy.model.head_input(images_of(STREAM[1])))
    assert_close(8 * statistics.means[2:4].sum(dim=0), expanded.sum(dim=0), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize("images", [1, 8])
def test_a_task_of_one_class_is_taken_back_whole(images):
    def step(limit):
        strategy, experience = after_first_task(limit), STREAM[1]
        own = [i for i, label in enumerate(experience.dataset.targets) if label == 2]
        experience.dataset = experience.dataset.subset(own[:images])
        start = prompt_of(strategy)
        strategy.train(experience)
        return prompt_of(strategy) - start

    assert step(None).any()
    assert not step(10).any()


@pytest.mark.parametrize(("tasks", "per_class"), [(6, 70), (3, 31)])
def test_after_too_small_a_first_task_the_recipe_is_the_frozen_backbone(tasks, per_class, tmp_path):
    train = labelled(*colour_images(per_class=per_class))
    stream = nc_benchmark(train, train, tasks, task_labels=False, shuffle=False).train_stream
    best = make(BestPrompt, plugins=[ClassStatisticsPlugin(32)], min_first_task=...)
    frozen, x = make(SimpleCIL, plugins=[ClassStatisticsPlugin(32)]), colour_images(seed=2)[0]
    with pytest.warns(UserWarning, match="too little to train a prompt on"):
        best.train(stream)
    frozen.train(stream)
    best.save(tmp_path)
    for model in (best.model, load_model(tmp_path, backbone=tiny_vit())):
        assert_close(model(x), frozen.model(x), atol=1e-4, rtol=0)


def test_a_first_task_of_64_images_trains_the_prompt():
    strategy = make(BestPrompt, plugins=[ClassStatisticsPlugin(32)], min_first_task=...)
    start = prompt_of(strategy)
    strategy.train(colour_benchmark(per_class=32).train_stream[0])
    assert (prompt_of(strategy) != start).any()


def test_noise_in_a_datasets_transform_does_not_pass_for_drift():
    def noisy(image):
        return image // 2 + torch.randint_like(image, 128)

    strategy = after_first_task(0.01)
    strategy.train(colour_benchmark(eval_transform=noisy).train_stream[1])
    logged = strategy.evaluator.get_last_metrics()
    assert 0.005 < logged["Drift_Limit/Move"] <= 0.01


@pytest.mark.parametrize("limit", [0, -1, float("inf"), float("nan")])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="drift_limit must be a finite number above 0"):
        make(BestPrompt, drift_limit=limit)


@pytest.mark.cuda
def test_on_cuda():
    assert 0 < second_task(0.01, device="cuda")[2] <= 0.0101
