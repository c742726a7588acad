"""Data-parallel training, where each process takes a share of every minibatch.

With a single process, these functions communicate nothing.
"""

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

_Value = TypeVar("_Value")


def world_size() -> int:
    return dist.get_world_size() if dist.is_initialized() else _from_torchrun("WORLD_SIZE", 1)


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else _from_torchrun("RANK", 0)


def local_rank() -> int:
    return _from_torchrun("LOCAL_RANK", 0)


def join(device: torch.device) -> None:
    """Meet the other processes that torchrun started, unless the program already has."""
    if world_size() == 1:
        return
    if device.type == "mps":
        raise ValueError("Several processes need CPUs or CUDA devices, not mps")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    if not dist.is_initialized():
        dist.init_process_group("cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo")
        atexit.register(_leave)


def from_main(value: _Value) -> _Value:
    """Rank 0's value, on every rank."""
    values = [value]
    if world_size() > 1:
        dist.broadcast_object_list(values)
    return values[0]


def on_main(action: Any) -> Any:
    """Call `action` on rank 0 alone. Every rank waits for it, and gets its result or its error."""
    if world_size() == 1:
        return action()
    result, failure = None, None
    if rank() == 0:
        try:
            result = action()
        except Exception as error:
            failure = error
    result, reported = from_main((result, failure))
    if reported is not None:
        raise failure or reported
    return result


def copy_from_main(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors if world_size() > 1 else ():
        dist.broadcast(tensor.detach(), 0)


def share_random_state() -> None:
    """Every rank then shuffles and starts new parameters as a single process would."""
    if world_size() > 1:
        torch.set_rng_state(from_main(torch.get_rng_state()))


@contextmanager
def own_random_state(device: torch.device, step: int) -> Iterator[None]:
    """Draws that differ between ranks and between steps, and leave the shared state as it is."""
    if world_size() == 1:
        yield
        return
    with torch.random.fork_rng(devices=[]):
        seed = int(torch.randint(2**62, ())) + step * world_size() + rank()
        torch.default_generator.manual_seed(seed)
        if device.type == "cuda":
            torch.cuda.manual_seed(seed)
        yield


@dataclass(frozen=True)
class Shard:
    """This rank's rows of a minibatch of `total`. The default is the whole of any minibatch.

    A rank whose share is empty runs the first image as a stand-in, which counts nowhere.
    """

    total: int = 1
    rank: int = 0
    ranks: int = 1

    @property
    def rows(self) -> range:
        return range(*(r * self.total // self.ranks for r in (self.rank, self.rank + 1)))

    @property
    def weight(self) -> float:
        return len(self.rows) / self.total

    def own(self, whole: Tensor) -> Tensor:
        if self.ranks == 1:
            return whole
        return whole[self.rows.start : self.rows.stop] if self.rows else whole[:1]

    def gather(self, own: Tensor) -> Tensor:
        """The rows of all ranks, for a loss that every rank computes in full.

        The own rows' gradient is scaled up by what `average` will scale it down.
        """
        if self.ranks == 1:
            return own
        start, stop = self.rows.start, self.rows.stop
        own = own[: stop - start]
        whole = own.new_zeros(self.total, *own.shape[1:])
        whole[start:stop] = own.detach()
        dist.all_reduce(whole)
        if not own.requires_grad:
            return whole
        own.register_hook(lambda gradient: gradient / (self.weight or 1))
        return torch.cat([whole[:start], own, whole[stop:]])

    def sum(self, own: Tensor) -> Tensor:
        """From each rank's sum over its images, the sum over the minibatch."""
        if self.ranks == 1:
            return own
        total = own.clone() if self.rows else torch.zeros_like(own)
        dist.all_reduce(total)
        return total

    @contextmanager
    def counting(self, counters: list[Tensor]) -> Iterator[None]:
        """Within it each rank counts its own images. Afterwards all have the minibatch's counts."""
        before = [(counter, counter.clone()) for counter in counters if self.ranks > 1]
        yield
        for counter, start in before:
            counter.copy_(start + self.sum(counter - start))

    def average(self, means: list[Tensor]) -> None:
        """Turn each rank's means over its images into those over the minibatch, in place."""
        if self.ranks > 1:
            flat = self.sum(self.weight * torch.cat([mean.flatten() for mean in means]))
            parts = flat.split([mean.numel() for mean in means])
            for mean, part in zip(means, parts, strict=True):
                mean.copy_(part.view_as(mean))


def shard_of(strategy: object) -> Shard:
    """The shard of the strategy's current minibatch."""
    if world_size() > 1 and not hasattr(strategy, "shard"):
        raise ValueError(
            f"{type(strategy).__name__} does not average gradients over processes, so each would "
            "train a model of its own. Use one process, or one of this library's strategies."
        )
    return getattr(strategy, "shard", Shard())


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


def _from_torchrun(name: str, alone: int) -> int:
    return int(os.environ.get(name, alone)) if "RANK" in os.environ else alone
