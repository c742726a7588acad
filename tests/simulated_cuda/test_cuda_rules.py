"""The simulated devices behave as CUDA does. A real GPU must pass these tests too."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from simulated_cuda.waits import count_waits

pytestmark = pytest.mark.cuda

MIXED = {
    "sum": lambda x, other: x + other,
    "product": lambda x, other: x @ other,
    "join": lambda x, other: torch.cat([x, other]),
    "update": lambda x, other: other.add_(x),
    "keyword": lambda x, other: torch.add(x, x, out=other),
}
WAITS = {
    "item": lambda x: x.sum().item(),
    "truth": lambda x: bool(x.any()),
    "tolist": lambda x: x.tolist(),
    "to the host": lambda x: x.cpu(),
    "from the host": lambda x: torch.ones(2).to(x.device),
    "from a list": lambda x: torch.tensor([1, 2], device=x.device),
    "mask": lambda x: x[x > 0],
    "indices on the host": lambda x: x[torch.tensor([0, 1])],
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "equal": lambda x: torch.equal(x, x + 1),
    "inverse": lambda x: torch.linalg.inv(x),
}


@pytest.mark.parametrize("name", MIXED)
def test_an_operand_on_the_host_is_refused(name):
    x = torch.eye(2, device="cuda")
    MIXED[name](x, x.clone())
    with pytest.raises(RuntimeError, match="device"):
        MIXED[name](x, torch.eye(2))


@pytest.mark.parametrize("name", MIXED)
def test_an_operand_on_another_gpu_is_refused(name, second_gpu):
    with pytest.raises(RuntimeError, match="device"):
        MIXED[name](torch.eye(2, device="cuda"), torch.eye(2, device=second_gpu))


def test_the_host_may_give_scalars_and_indices_but_not_take_them():
    x = torch.arange(3, device="cuda")
    assert (x * torch.tensor(2))[torch.tensor([2, 1])].tolist() == [4, 2]
    with pytest.raises(RuntimeError, match="device"):
        torch.arange(3)[x]
    with pytest.raises(RuntimeError, match="device"):
        torch.tensor(0).add_(x.sum())
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="generator"):
        torch.rand(2, device="cuda", generator=torch.Generator())


@pytest.mark.parametrize("name", WAITS)
def test_a_host_wait_is_counted_at_its_line_or_refused(name):
    x, wait = torch.eye(2, device="cuda"), WAITS[name]
    with count_waits() as waits:
        wait(x)
    assert list(waits) == [f"test_cuda_rules.py:{wait.__code__.co_firstlineno}"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        with pytest.raises(RuntimeError, match="synchronizing"):
            wait(x)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_queued_work_is_no_wait():
    x = torch.eye(2, device="cuda", requires_grad=True)
    with count_waits() as waits:
        rows = torch.tensor([1, 0]).pin_memory().to("cuda", non_blocking=True)
        y = x[rows] @ torch.rand(2, 2, device="cuda") * torch.tensor(2.0)
        y.masked_fill(y > 1, 0).sum().backward()
    assert not waits


def test_a_gpu_has_its_own_random_state():
    host, state = torch.get_rng_state(), torch.cuda.get_rng_state()
    first, second = (torch.rand(4, device="cuda") for _ in range(2))
    assert torch.equal(torch.get_rng_state(), host)
    assert not torch.equal(first, second)
    assert not torch.equal(first.cpu(), torch.rand(4))
    torch.cuda.set_rng_state(state)
    assert torch.equal(torch.rand(4, device="cuda"), first)


def test_cuda_means_the_current_device(second_gpu):
    def made():
        x = torch.ones(1)
        tensors = (
            torch.ones(1, device="cuda"),
            torch.tensor(1, device="cuda"),
            x.cuda(),
            x.to("cuda"),
        )
        return {torch.cuda.current_device(), *(tensor.device.index for tensor in tensors)}

    with torch.cuda.device(second_gpu):
        assert made() == {1}
    x = torch.ones(1, device=second_gpu, requires_grad=True)
    (2 * x).sum().backward()
    assert x.grad.device == second_gpu
    assert made() == {0}
    torch.cuda.set_device(second_gpu)
    assert made() == {1}


def test_a_module_moves_in_place_and_is_copied_apart():
    layer = nn.Linear(2, 2)
    weight, before = layer.weight, layer.weight.detach().clone()
    loss = layer.cuda()(torch.ones(2, device="cuda")).sum()
    loss.backward()
    assert weight.is_cuda
    nn.init.zeros_(copy.deepcopy(layer).weight)
    assert layer.cpu().weight is weight
    assert isinstance(weight, nn.Parameter)
    assert torch.equal(weight, before)
    assert torch.equal(weight.grad, torch.ones(2, 2))


def test_a_shape_changes_in_place():
    x, out = torch.ones(2, 3, device="cuda"), torch.empty(0, device="cuda")
    assert torch.add(x, x, out=out) is out
    assert out.shape == (2, 3)
    assert out.t_().unsqueeze_(0).shape == out.cpu().shape == (1, 3, 2)
    assert out.sum() == 12


def test_inference_mode_changes_no_result_and_hides_no_wait():
    layer, x = nn.Linear(8, 8).cuda(), torch.randn(2, 4, 8, device="cuda")

    def attend():
        return F.scaled_dot_product_attention(x[None], x[None], layer(x)[None]).flatten().cpu()

    expected = attend()
    with torch.inference_mode(), count_waits() as waits:
        assert_close(attend(), expected)
    assert waits.total() == 1


def test_a_gpu_may_lack_bf16(gpu_without_bf16):
    assert torch.cuda.get_device_capability() < (8, 0)


def test_autocast_follows_cudas_lists():
    x = torch.randn(1, 2, 4, 8, device="cuda", requires_grad=True)
    with torch.autocast("cuda"):
        halves = x @ x.mT, F.scaled_dot_product_attention(x, x, x)
        singles = halves[0].softmax(-1), F.layer_norm(halves[1], [8]), halves[0].sum()
    assert {y.dtype for y in halves} == {torch.float16}
    assert {y.dtype for y in singles} == {torch.float32}
    assert_close(halves[1].float(), F.scaled_dot_product_attention(x, x, x), atol=1e-2, rtol=0)
    sum(y.square().sum() for y in singles[:2]).backward()
    assert x.grad.isfinite().all()
    with pytest.raises(RuntimeError, match="type"):
        x.half() @ x.mT


@pytest.mark.parametrize("fused", [True, False])
def test_a_scaler_skips_an_overflow_and_only_a_fused_step_does_not_wait(fused):
    layer, x = nn.Linear(2, 1).cuda(), torch.ones(1, 2, device="cuda")
    optimizer = torch.optim.Adam(layer.parameters(), fused=fused)
    scaler = torch.amp.GradScaler("cuda", init_scale=2.0**16)  # Just beyond fp16.
    for overflows in (True, False):
        before = layer.weight.detach().clone()
        with count_waits() as waits:
            optimizer.zero_grad()
            with torch.autocast("cuda"):
                loss = layer(x).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        assert torch.equal(layer.weight, before) == overflows
        assert scaler.get_scale() == 2**15
    assert bool(waits) != fused
    assert_close(layer.weight.grad, x)
