"""An evaluation in mid-task scores the model as it would be if the task ended now."""

import pytest
import torch
from avalanche.benchmarks import benchmark_with_validation_stream
from avalanche.training.plugins import EarlyStoppingPlugin
from avalanche_parts import PLUGINS, small
from helpers import ACCURACY, FORGETTING, Hooks, OwnModule, colour_benchmark, naive
from torch.testing import assert_close

from avl_prompts import BestPrompt, ClassStatisticsPlugin, DualPrompt, SinglePrompt, baselines

pytestmark = pytest.mark.filterwarnings("ignore")
BENCHMARK = colour_benchmark()


def own_module(*plugins, **options):
    torch.manual_seed(0)
    plugins = [ClassStatisticsPlugin(32), *(plugin(None) for plugin in plugins)]
    return naive(OwnModule(), plugins, **options)


BUILDS = {
    "best": lambda *plugins, **options: small(BestPrompt, *plugins, drift_limit=1e-3, **options),
    "dualprompt": lambda *plugins, **options: small(
        DualPrompt, *plugins, plugins=[ClassStatisticsPlugin(32)], **options
    ),
    "cwr": lambda *plugins, **options: small(
        SinglePrompt, PLUGINS["CWRStarPlugin"], *plugins, **options
    ),
    "icarl": lambda *plugins, **options: small(baselines.ICaRL, *plugins, **options),
    "bic": lambda *plugins, **options: small(baselines.BiC, *plugins, **options),
    "own module": own_module,
}


@pytest.mark.parametrize("name", BUILDS)
def test_it_sees_the_model_of_a_task_that_ends_there(name):
    def second_task(epochs, eval_every):
        outputs = []
        hooks = Hooks(after_eval_iteration=lambda s: outputs.append(s.mb_output))
        strategy = BUILDS[name](lambda s: hooks, train_epochs=1, eval_every=eval_every)
        strategy.train(BENCHMARK.train_stream[0], eval_streams=[])
        strategy.train_epochs = epochs
        strategy.train(BENCHMARK.train_stream[1], eval_streams=[BENCHMARK.test_stream[1]])
        return outputs[1:]  # The first is from before the task.

    ended = [second_task(epochs, eval_every=0)[0] for epochs in (1, 2)]
    assert not torch.equal(*ended)
    assert_close(second_task(2, eval_every=1), ended, rtol=0, atol=0)


@pytest.mark.parametrize(("every", "mode"), [(1, "epoch"), (2, "epoch"), (3, "iteration")])
def test_the_model_and_the_figures_are_the_same_however_often_one_evaluates(every, mode):
    def learn(**options):
        strategy = BUILDS["best"](train_epochs=3, **options)
        for experience in BENCHMARK.train_stream:
            found = strategy.train(experience, eval_streams=[BENCHMARK.test_stream])
        kept = strategy.evaluator.get_all_metrics()["Drift_Limit/Kept"]
        return strategy.model.state_dict(), found[ACCURACY], found[FORGETTING], kept

    assert_close(learn(eval_every=every, peval_mode=mode), learn(eval_every=0), rtol=0, atol=0)


def test_early_stopping_keeps_the_recipes_training():
    benchmark, scores = benchmark_with_validation_stream(BENCHMARK, 0.4, True, seed=0), []
    stopping = EarlyStoppingPlugin(2, "valid_stream")
    strategy = small(BestPrompt, lambda s: stopping, train_epochs=6, eval_every=1)
    for train, valid in zip(benchmark.train_stream, benchmark.valid_stream, strict=True):
        start = strategy.model.prompt.v[0].detach().clone()
        strategy.train(train, eval_streams=[valid])
        assert strategy.clock.train_exp_epochs < 6
        assert not torch.equal(strategy.model.prompt.v[0], start)
        (score,) = (v for k, v in strategy.eval(valid).items() if k.startswith("Top1_Acc_Stream"))
        assert score == stopping.best_val
        scores.append(score)
    assert min(scores) > 0.6


def test_after_early_stopping_the_figures_are_the_restored_models():
    stopping = PLUGINS["EarlyStoppingPlugin"]  # It goes back to the start of each task.
    strategy = small(SinglePrompt, stopping, train_epochs=3, eval_every=1)
    found = strategy.train(BENCHMARK.train_stream[0], eval_streams=[BENCHMARK.test_stream])
    assert found.items() >= strategy.eval(BENCHMARK.test_stream).items()
