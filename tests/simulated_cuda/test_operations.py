import inspect

import torch
from helpers import colour_benchmark, make, tiny_vit

from avl_prompts import SinglePrompt
from simulated_cuda.operations import OperationCount
from simulated_cuda.steps import watch_last_step


def test_kernels_and_views_are_counted_by_line_forward_and_backward():
    x, gradient = torch.ones(2, 3, requires_grad=True), torch.ones(3, 2)
    first = inspect.currentframe().f_lineno + 2
    with OperationCount() as count:
        y = x.exp()
        z = y.t()
        torch.autograd.grad(z, x, gradient)
    exp, transpose = (f"test_operations.py:{line}" for line in (first, first + 1))
    assert count.kernels == {exp: 1, f"{exp} (backward)": 1}
    assert count.views[transpose] == count.views[f"{transpose} (backward)"] == 1
    assert not count.in_blocks
    assert f"{exp} (backward)" in str(count)


def test_more_blocks_add_nothing_outside_them():
    def count(depth):
        strategy = make(SinglePrompt, backbone=tiny_vit(depth=depth), layers=[0], lengths=5)
        return watch_last_step(strategy, colour_benchmark().train_stream[0], OperationCount)

    shallow, deep = count(2), count(4)
    assert any(line.startswith("avl_prompts/") for line in shallow.kernels)
    assert (deep.kernels, deep.views) == (shallow.kernels, shallow.views)
    assert deep.in_blocks.total() > 1.5 * shallow.in_blocks.total()
