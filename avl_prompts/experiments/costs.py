"""Measure what a method costs: parameters, state, inference, and the memory of training."""

import platform
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from avalanche.models import avalanche_forward
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from avl_prompts import distributed
from avl_prompts.models.probing import evaluating
from avl_prompts.passes import ImageSet
from avl_prompts.training.base import Strategy

_TIMED_IMAGES = 256
_SAMPLING_SECONDS = 0.02


def model_costs(strategy: Any, experience: Any) -> dict[str, Any]:
    """The fields of `Results` that a trained strategy can tell. `experience` has test images."""
    model, images = strategy.model, ImageSet.of_test(strategy, experience)[:_TIMED_IMAGES]
    batches = [x for x, _, _ in images.batches()]
    with evaluating(model):
        # On CUDA the first pass of each shape chooses its kernels.
        for x in batches if strategy.device.type == "cuda" else [batches[0][:1]]:
            _predict(model, x).cpu()
        start = time.perf_counter()
        for x in batches:  # The model alone, on images that are on the device, with nothing reused.
            _predict(model, x).cpu()
        seconds = time.perf_counter() - start
        with (
            torch.compiler.set_stance("force_eager"),
            sdpa_kernel(SDPBackend.MATH),  # The counter misses some fused kernels.
            FlopCounterMode(display=False) as counter,
        ):
            _predict(model, batches[0][:1])
    costs = {
        "inference_ms_per_image": 1000 * seconds / len(images),
        "inference_flops": counter.get_total_flops(),
        "trainable_parameters": sum(p.numel() for p in model.parameters() if p.requires_grad),
    }
    if isinstance(strategy, Strategy):
        learned = strategy.network.learned_parameters() if strategy.options.TAKES_STEPS else 0
        costs |= {"trainable_parameters": learned, "state_bytes": _state_bytes(strategy)}
    return costs


def _predict(model: Any, x: Tensor) -> Tensor:
    return avalanche_forward(model, x, torch.zeros(len(x), dtype=torch.long, device=x.device))


def _state_bytes(strategy: Strategy) -> int:
    """All that the next task needs of the earlier ones, apart from a frozen backbone."""
    plugins = [plugin.state_dict() for plugin in strategy.saved_plugins.values()]
    parts = [strategy.network.state_dict(), plugins, strategy.own_state().get("memory")]
    return sum(leaf.nbytes for leaf in tree_leaves(parts) if isinstance(leaf, Tensor))


@contextmanager
def watching_memory(device: torch.device) -> Iterator[list[int]]:
    """On exit, the list's largest value is the peak: of CUDA's tensors, or of the whole process."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        yield (samples := [0])
        samples.append(torch.cuda.max_memory_allocated(device))
        return
    process, done = psutil.Process(), threading.Event()
    samples = [process.memory_info().rss]

    def watch() -> None:
        while not done.wait(_SAMPLING_SECONDS):
            samples[0] = max(samples[0], process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()


def hardware_of(device: torch.device) -> str:
    name = f"{platform.machine()} CPU, {torch.get_num_threads()} thread(s)"
    if device.type == "mps":
        name = "Apple GPU"
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    return name if (ranks := distributed.world_size()) == 1 else f"{ranks} processes, each {name}"
