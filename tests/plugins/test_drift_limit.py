import pytest
import torch
from avalanche.benchmarks import split_online_stream
from helpers import Hooks, colour_benchmark, images_of, make, same_weights, weights_of
from torch.nn.utils import parameters_to_vector
from torch.testing import assert_close

from avl_prompts import BestPrompt, ClassStatisticsPlugin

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


def test_the_first_task_and_online_streams_are_not_limited():
    def train(limit):
        strategy = after_first_task(limit)
        strategy.train(split_online_stream(STREAM[1:], 8, seed=0))
        return weights_of(strategy.model)

    assert same_weights(train(1e-6), train(None))


def test_other_plugins_see_the_prompt_that_is_kept():
    seen = []
    strategy = after_first_task(1e-3, Hooks(after_training_exp=lambda s: seen.append(prompt_of(s))))
    strategy.train(STREAM[1])
    assert strategy.evaluator.get_last_metrics()["Drift_Limit/Kept"] < 0.5
    assert torch.equal(seen[1], prompt_of(strategy))
    statistics = strategy.model.head.statistics
    expanded = statistics.expand(strategy.model.features(images_of(STREAM[1])))
    assert_close(statistics.sums[2:4].sum(dim=0).float(), expanded.sum(dim=0), rtol=1e-4, atol=1e-3)


def test_a_task_of_one_image_keeps_its_training():
    def step(limit):
        strategy, experience = after_first_task(limit), STREAM[1]
        experience.dataset = experience.dataset.subset([0])
        start = prompt_of(strategy)
        strategy.train(experience)
        return prompt_of(strategy) - start

    assert step(None).any()
    assert torch.equal(step(1e-3), step(None))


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
