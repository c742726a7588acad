import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets, dataset_benchmark, ni_benchmark
from avalanche.benchmarks.utils import AvalancheDataset
from avalanche.evaluation.metrics import accuracy_metrics, loss_metrics
from avalanche.logging import BaseLogger, TensorboardLogger
from avalanche.training import Naive
from avalanche.training.plugins import EvaluationPlugin
from helpers import Hooks, colour_benchmark, colour_images, labelled, make
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils.data import TensorDataset

from avl_prompts import PaperMetrics, SinglePrompt, make_evaluator
from avl_prompts.evaluation.drift import feature_drift

ACCURACY = "Average_Accuracy/eval_phase/test_stream"
FORGETTING = "Average_Forgetting/eval_phase/test_stream"
FINAL = "Final_Accuracy/eval_phase/test_stream"
INCREMENTAL = "Average_Incremental_Accuracy/eval_phase/test_stream"

# Row j: each task's accuracy after learning task j. The first task peaks after the second.
SCRIPT = [[0.6, 0.1, 0.1], [0.9, 0.8, 0.1], [0.5, 0.7, 1.0]]
# Of the tasks' 10, 40 and 20 images, so many are right at each stage.
STAGES = [6 / 10, (9 + 32) / 50, (5 + 28 + 20) / 70]
AT_THE_END = {ACCURACY: 2.2 / 3, FORGETTING: 0.25, FINAL: STAGES[2], INCREMENTAL: sum(STAGES) / 3}


class Scripted(nn.Module):
    """An input is (task, position in [0, 1)), and is classified right below the scripted value."""

    def __init__(self):
        super().__init__()
        self.unused = nn.Parameter(torch.zeros(()))
        self.checkpoint = -1

    def advance(self, strategy):
        self.checkpoint += 1

    def forward(self, x):
        margin = torch.tensor(SCRIPT[self.checkpoint])[x[:, 0].long()] - x[:, 1]
        return torch.stack([margin, -margin], dim=1) + 0 * self.unused


def task_data(task, size):
    x = torch.stack([torch.full((size,), task), (torch.arange(size) + 0.5) / size], dim=1)
    return AvalancheDataset([TensorDataset(x, torch.zeros(size, dtype=torch.long))])


@pytest.fixture
def benchmark():
    data = [task_data(task, size) for task, size in enumerate([10, 40, 20])]
    return benchmark_from_datasets(train=data, test=data, whole=[data[0].concat(data[1])])


def scripted_strategy(*loggers, metric=None, **options):
    model = Scripted()
    return Naive(
        model=model,
        optimizer=torch.optim.SGD(model.parameters()),
        train_mb_size=20,
        eval_mb_size=7,
        plugins=[Hooks(before_training_exp=model.advance)],
        evaluator=EvaluationPlugin(metric or PaperMetrics(), loggers=[BaseLogger(), *loggers]),
        **options,
    )


def test_the_papers_figures_reach_tensorboard(benchmark, tmp_path):
    logger = TensorboardLogger(tmp_path)
    strategy = scripted_strategy(logger)
    for experience in benchmark.train_stream:
        strategy.train(experience)
        strategy.eval(benchmark.train_stream[0])
        strategy.eval(benchmark.test_stream)
    logger.writer.close()
    events = EventAccumulator(str(tmp_path)).Reload()
    curves = {tag: {e.step: e.value for e in events.Scalars(tag)} for tag in (ACCURACY, FORGETTING)}
    assert curves[ACCURACY] == pytest.approx({1: 0.6, 3: 0.85, 4: 2.2 / 3})
    assert curves[FORGETTING] == pytest.approx({3: -0.3, 4: (0.4 + 0.1) / 2})


def test_experiences_may_be_evaluated_one_by_one(benchmark):
    strategy = scripted_strategy()
    for experience in benchmark.train_stream:
        strategy.train(experience)
        for test in benchmark.test_stream:
            metrics = strategy.eval(test)
    assert metrics == pytest.approx(AT_THE_END)


@pytest.mark.parametrize("peval_mode", ["epoch", "iteration"])
def test_periodic_evaluation_gives_the_same_figures(benchmark, peval_mode):
    strategy = scripted_strategy(train_epochs=2, eval_every=1, peval_mode=peval_mode)
    metrics = strategy.train(benchmark.train_stream, eval_streams=[benchmark.test_stream])
    assert metrics == pytest.approx(AT_THE_END)


def test_undefined_figures_are_absent(benchmark):
    strategy = scripted_strategy()
    assert strategy.eval(benchmark.test_stream) == {}
    strategy.train(benchmark.train_stream[0])
    assert strategy.eval(benchmark.whole_stream) == {}
    strategy.train(benchmark.train_stream[1])
    assert strategy.eval(benchmark.test_stream[1]) == {}
    assert strategy.eval(benchmark.test_stream) == pytest.approx({ACCURACY: 0.85, FINAL: 0.82})


def test_a_reused_metric_forgets_the_earlier_run(benchmark):
    metric = PaperMetrics()
    scripted_strategy(metric=metric).train(benchmark.train_stream)
    strategy = scripted_strategy(metric=metric)
    strategy.train(benchmark.train_stream[0])
    assert strategy.eval(benchmark.test_stream) == pytest.approx(
        dict.fromkeys((ACCURACY, FINAL, INCREMENTAL), 0.6)
    )


def by_classes():
    x, y = colour_images()
    tasks = [labelled(x[y // 2 == task], y[y // 2 == task]) for task in range(3)]
    return dataset_benchmark(tasks, [labelled(*colour_images(seed=1))], complete_test_set_only=True)


def by_instances():
    return ni_benchmark(labelled(*colour_images()), labelled(*colour_images(seed=1)), 3, seed=0)


@pytest.mark.parametrize("build", [by_instances, by_classes])
def test_a_single_test_set_is_scored_on_the_classes_seen(build):
    benchmark, strategy, (x, y) = build(), make(SinglePrompt), colour_images(seed=1)
    seen, stages = [], []
    for experience in benchmark.train_stream:
        strategy.train(experience)
        metrics = strategy.eval(benchmark.test_stream)
        seen = sorted({*seen, *map(int, experience.dataset.targets)})
        labels = torch.tensor(seen)
        right = labels[strategy.model.eval()(x)[:, labels].argmax(dim=1)] == y
        stages.append(right[torch.isin(y, labels)].float().mean().item())
        assert [metrics[ACCURACY], metrics[FINAL]] == pytest.approx(2 * stages[-1:])
        assert metrics[INCREMENTAL] == pytest.approx(sum(stages) / len(stages))
        assert FORGETTING not in metrics


def test_another_benchmarks_single_test_set_changes_no_figure(benchmark):
    whole, strategy = task_data(0, 30), scripted_strategy()
    for experience in benchmark.train_stream:
        strategy.train(experience)
        strategy.eval(benchmark.test_stream)
        strategy.eval(benchmark_from_datasets(test=[whole]).test_stream)
    assert strategy.eval(benchmark.test_stream[2]) == pytest.approx(AT_THE_END)


def test_epoch_metrics_equal_avalanches():
    theirs = EvaluationPlugin(
        accuracy_metrics(epoch=True), loss_metrics(epoch=True), loggers=BaseLogger()
    )
    strategy = make(
        SinglePrompt, plugins=[theirs], train_mb_size=5, train_epochs=2, evaluator=make_evaluator()
    )
    ours = strategy.train(colour_benchmark().train_stream[0])
    assert len(ours) == 2
    assert ours == pytest.approx(theirs.get_last_metrics())


def test_feature_drift():
    before, after = torch.tensor([[1.0, 0], [1, 0]]), torch.tensor([[5.0, 0], [3, 4]])
    assert feature_drift(before, after) == pytest.approx(100 * (0 + 0.4) / 2)
    assert all(0 <= feature_drift(x, x) < 1e-9 for x in torch.randn(50, 1, 8))
