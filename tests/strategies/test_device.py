"""A training step neither waits for the device nor makes tensors on another."""

from contextlib import ExitStack, contextmanager
from functools import partial

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from avalanche.training.plugins.evaluation import default_evaluator
from helpers import METHODS, Hooks, both_plugins, colour_benchmark, colour_images, make, tiny_vit
from simulated_cuda.steps import watch_last_step
from simulated_cuda.waits import count_waits
from torch.overrides import TorchFunctionMode
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from avl_prompts import (
    L2P,
    BestPrompt,
    ClassStatisticsPlugin,
    SinglePrompt,
    baselines,
    make_evaluator,
)


class PythonReads(TorchFunctionMode):
    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "numpy", "cpu", "tensor"):
            self.found.append(func.__name__)
        return func(*args, **kwargs or {})


class OperatorReads(TorchDispatchMode):
    """Operators whose result, or its shape, the host must wait for."""

    def __init__(self, found):
        super().__init__()
        self.found = found

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags):
            self.found.append(str(func))
        return func(*args, **kwargs or {})


def train_watched(method, watch, **options):
    """Train three tasks, and `watch` the third's last step from its minibatch to its metrics."""
    strategy = make(method, plugins=both_plugins(), **options)
    stream = colour_benchmark().train_stream
    strategy.train(stream[:2])
    watch_last_step(strategy, stream[2], watch)
    assert strategy.clock.train_iterations == 6


def reads_in_a_step(method, evaluator):
    found = []

    @contextmanager
    def watch():
        with PythonReads(found), OperatorReads(found):
            yield

    # Unfused Adam reads its step count, which is on the host even for CUDA parameters.
    adam = partial(torch.optim.Adam, fused=True)
    train_watched(method, watch, evaluator=evaluator, optimizer=adam)
    return found


@pytest.mark.parametrize("method", METHODS)
def test_a_step_reads_nothing(method):
    assert reads_in_a_step(method, make_evaluator(loggers=[])) == []


@pytest.mark.parametrize("method", METHODS)
def test_a_step_makes_no_tensor_on_the_default_device(method):
    # With meta as the default, a tensor made without naming a device breaks the step.
    train_watched(method, lambda: torch.device("meta"))


def train_online_watched(method, watch, **options):
    """`watch` a step of the third stage, in which projection reads its minibatch's activations."""
    with ExitStack() as watching:

        def start(strategy):
            if strategy.clock.train_iterations == 7:
                watching.enter_context(watch())
                strategy.classes.add_batch(strategy.mb_y)

        hooks = Hooks(
            before_training_iteration=start, after_training_iteration=lambda _: watching.close()
        )
        strategy = make(method, plugins=[*both_plugins(consolidate_every=3), hooks], **options)
        strategy.train_mb_size = 4
        strategy.train(split_online_stream(colour_benchmark().train_stream, 16))
    assert strategy.clock.train_iterations == 12


@pytest.mark.parametrize("method", [L2P, SinglePrompt])
def test_an_online_step_reads_nothing_and_stays_on_its_device(method):
    found = []

    @contextmanager
    def watch():
        with PythonReads(found), OperatorReads(found):
            yield

    train_online_watched(method, watch, optimizer=partial(torch.optim.Adam, fused=True))
    assert found == []
    train_online_watched(method, lambda: torch.device("meta"))


def test_the_watch_sees_the_reads_of_avalanches_evaluator():
    evaluator = default_evaluator()
    evaluator.loggers = []
    assert reads_in_a_step(SinglePrompt, evaluator)


@pytest.mark.cuda
@pytest.mark.parametrize("precision", ["fp32", "auto"])
@pytest.mark.parametrize("method", METHODS)
def test_a_cuda_step_never_synchronises(method, precision):
    @contextmanager
    def watch():
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode("default")

    train_watched(method, watch, device="cuda", precision=precision)
    if method in (L2P, SinglePrompt):
        train_online_watched(method, watch, device="cuda", precision=precision)


def waits_in_a_cuda_step(method, **options):
    """By source line, in the second task."""
    strategy = make(method, backbone=tiny_vit(depth=1), device="cuda", precision="auto", **options)
    stream = colour_benchmark().train_stream
    strategy.train(stream[0])
    return watch_last_step(strategy, stream[1], count_waits)


@pytest.mark.cuda
def test_the_recipes_cuda_step_never_waits():
    assert waits_in_a_cuda_step(BestPrompt, plugins=[ClassStatisticsPlugin(32)]) == {}


@pytest.mark.cuda
@pytest.mark.parametrize("method", [baselines.Naive, baselines.Replay])
def test_a_baselines_cuda_step_never_waits(method):
    """Avalanche's own penalties and losses do wait, in the other baselines."""
    assert waits_in_a_cuda_step(method) == {}


@pytest.mark.cuda
def test_a_plugins_wait_in_a_cuda_step_is_counted():
    reads_loss = Hooks(after_backward=lambda strategy: strategy.loss.item())
    assert waits_in_a_cuda_step(L2P, plugins=[reads_loss]).total() == 1


@pytest.mark.cuda
@pytest.mark.parametrize("method", METHODS)
def test_cuda_learns_and_agrees_with_the_cpu(method):
    plugins, benchmark = both_plugins(), colour_benchmark(task_labels=True)
    strategy = make(
        method, device="cuda", scenario="task", plugins=plugins, train_epochs=5, lr=0.01
    )
    strategy.train(benchmark.train_stream)
    assert strategy.eval(benchmark.test_stream)["Average_Accuracy/eval_phase/test_stream"] > 0.9
    x, _ = colour_images(seed=2)
    on_cuda = strategy.model(x).cpu()
    assert_close(on_cuda, strategy.model.cpu()(x), atol=2e-2, rtol=0)
