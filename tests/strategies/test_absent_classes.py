from functools import partial

import pytest
import torch
from avalanche.benchmarks import split_online_stream
from helpers import Hooks, colour_benchmark, make
from torch.testing import assert_close

from avl_prompts import SinglePrompt
from avl_prompts.training.online import skipping_absent_classes


@pytest.mark.parametrize("shape", [(4, 3), (4,)])
@pytest.mark.parametrize("plain_steps", [0, 3])
@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.Adam,
        partial(torch.optim.Adam, betas=(0.5, 0.9), amsgrad=True, fused=True),
        partial(torch.optim.SGD, momentum=0.9),
    ],
)
def test_each_row_moves_as_a_parameter_of_its_own_would(optimizer, plain_steps, shape):
    whole = torch.randn(shape, requires_grad=True)
    rows = [row.detach().clone().requires_grad_() for row in whole]
    ours, reference = optimizer([whole], lr=0.1), optimizer(rows, lr=0.1)
    for step in range(60):
        active = torch.tensor([step < 20, step < 10 or step % 3 == 0, False, False])
        active[2] = step >= 40
        whole.grad = torch.randn(shape) * active.view(-1, *[1] * (len(shape) - 1))
        for row, gradient, on in zip(rows, whole.grad, active, strict=True):
            row.grad = gradient.clone() if on else None
        reference.step()
        with skipping_absent_classes(ours, [whole] if step >= plain_steps else []):
            ours.step()
    assert_close(whole, torch.stack(rows), atol=1e-4, rtol=0)


def test_online_a_late_class_takes_adams_first_step_and_a_past_one_rests():
    heads = []
    hooks = Hooks(after_update=lambda s: heads.append(s.model.head.weight.detach().clone()))
    strategy = make(SinglePrompt, plugins=[hooks], lr=0.01, recent_batches=1)
    strategy.train(split_online_stream(colour_benchmark(per_class=40).train_stream, 8, seed=0))
    assert_close((heads[20] - heads[19])[4:].abs(), torch.full((2, 32), 0.01), atol=1e-4, rtol=0)
    assert torch.equal(heads[9][:2], heads[-1][:2])
