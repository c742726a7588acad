"""A step must launch the same operations each time, so that a recording can stand for it."""

from functools import partial

import pytest
import torch
from helpers import colour_benchmark, make, weights_of
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import avl_prompts
from avl_prompts import GradientProjectionPlugin, PromptContrastPlugin, SinglePrompt


def with_tensor_rate(parameters, lr):
    return torch.optim.Adam(parameters, torch.tensor(lr), fused=True)


class Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            shapes = tree_map_only(torch.Tensor, lambda x: (x.shape, x.dtype), (args, kwargs))
            self.calls.append(f"{func}{shapes}")
        return func(*args, **kwargs or {})


def steps_of_the_second_task(strategy):
    first, second, *_ = colour_benchmark().train_stream
    strategy.train(first)
    step, steps = strategy.training_step, []

    def recorded(**kwargs):
        with Recording() as recording:
            step(**kwargs)
        steps.append(recording.calls)

    strategy.training_step = recorded
    strategy.train(second)
    return steps[1:]  # The first also makes the optimizer's state.


@pytest.mark.parametrize(
    ("name", "plugins"),
    [
        *((name, []) for name in ("L2P", "DualPrompt", "BestPrompt", "CODAPrompt", "InfLoRA")),
        ("DualPrompt", [GradientProjectionPlugin]),
        ("SinglePrompt", [PromptContrastPlugin]),
    ],
)
def test_every_step_has_the_same_operations_and_reads_nothing_back(name, plugins):
    options = {} if name in ("L2P", "DualPrompt") else {"schedule": "cosine"}
    options |= {"plugins": [plugin() for plugin in plugins], "optimizer": with_tensor_rate}
    strategy = make(getattr(avl_prompts, name), train_mb_size=4, train_epochs=1, **options)
    first, *others = steps_of_the_second_task(strategy)
    assert others
    assert all(other == first for other in others)
    assert not [call for call in first if "_local_scalar_dense" in call]


def test_a_rate_that_is_a_number_follows_the_same_schedule_but_changes_the_step():
    weights, kinds_of_step = [], []
    for optimizer in (with_tensor_rate, partial(torch.optim.Adam, fused=True)):
        torch.manual_seed(0)
        strategy = make(SinglePrompt, train_mb_size=4, schedule="cosine", optimizer=optimizer)
        kinds_of_step.append(len(set(map(tuple, steps_of_the_second_task(strategy)))))
        weights.append(weights_of(strategy.model))
    assert kinds_of_step == [1, 3]
    assert_close(*weights)
