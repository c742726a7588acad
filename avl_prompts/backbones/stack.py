"""Run all of a ViT's blocks: on the whole batch, on a few images at a time, or compiled."""

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from avl_prompts.backbones.block import run_block
from avl_prompts.backbones.edits import NO_EDIT, Edit
from avl_prompts.backbones.rotary import of_images, of_layer

ALL = slice(None)
# A strategy has up to six kinds of pass, and a process may run many strategies in turn.
_GRAPHS = 128
_NUMBERS_PER_THREAD = 350_000  # The tokens of two images in ViT-B/16.


def run_stack(
    vit: Any, x: Tensor, edits: Mapping[int, Edit], rows: slice, rope: Tensor | None
) -> Tensor:
    """The normalised outputs of `rows`. The last block computes no others."""
    last = len(vit.blocks) - 1
    for layer, block in enumerate(vit.blocks):
        own_rows = rows if layer == last else ALL
        x = run_block(block, x, edits.get(layer, NO_EDIT), own_rows, of_layer(rope, layer))
    return vit.norm(x)


def run_in_parts(
    vit: Any, x: Tensor, edits: Mapping[int, Edit], rows: slice, rope: Tensor | None
) -> Tensor:
    """`run_stack`, on a CPU for a few images at a time.

    Large tensors go back to the system when they are freed, and cost page faults in every step.
    """
    size = max(_NUMBERS_PER_THREAD * torch.get_num_threads() // x.shape[1:].numel(), 1)
    if x.device.type != "cpu" or len(x) <= size:
        return run_stack(vit, x, edits, rows, rope)
    outputs = []
    for number, part in enumerate(x.split(size)):
        images = slice(number * size, (number + 1) * size)
        own = {layer: edit.of(images) for layer, edit in edits.items()}
        outputs.append(run_stack(vit, part, own, rows, of_images(rope, images)))
    return torch.cat(outputs)


def run_compiled(
    vit: Any, x: Tensor, edits: Mapping[int, Edit], rows: slice, rope: Tensor | None
) -> Tensor:
    """`run_stack` for static shapes, and on CUDA as a CUDA graph."""
    with torch._dynamo.config.patch(recompile_limit=_GRAPHS):
        # A CUDA graph's next replay overwrites its output.
        return _compiled(x.is_cuda)(vit, x, edits, rows, rope).clone()


@cache
def _compiled(cuda: bool) -> Callable[..., Tensor]:
    mode = "reduce-overhead" if cuda else None
    return torch.compile(run_stack, dynamic=False, fullgraph=True, mode=mode)
