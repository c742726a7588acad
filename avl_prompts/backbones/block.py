"""One timm transformer block, run with an optional key/value prefix."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from timm.models.vision_transformer import Block
from torch import Tensor


class Prefix(NamedTuple):
    """Extra attention keys and values for one layer, each (heads, length, head_dim).

    With a leading batch dimension, each image has its own.
    """

    keys: Tensor
    values: Tensor

    def of(self, images: slice) -> "Prefix":
        return Prefix(*(part[images] if part.ndim == 4 else part for part in self))


def attention_inputs(
    block: Block, normed: Tensor, prefix: Prefix | None, rows: slice
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries of `rows`, and all keys and values, each (batch, heads, tokens, head_dim)."""
    attn: Any = block.attn
    q, k, v = attn.qkv(normed).unflatten(-1, (3, attn.num_heads, -1)).unbind(2)
    q, k = attn.q_norm(q[:, rows]), attn.k_norm(k)
    if prefix is not None:
        k, v = _prepend(prefix.keys, k), _prepend(prefix.values, v)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def run_block(block: Block, x: Tensor, prefix: Prefix | None, rows: slice) -> Tensor:
    """The block's output for the tokens in `rows`, which attend to the prefix and all of `x`."""
    attn: Any = block.attn
    normed = block.norm1(x)
    mixed = _attend(*attention_inputs(block, normed, prefix, rows))
    mixed = attn.norm(mixed.transpose(1, 2).flatten(2))
    if (gate := getattr(attn, "gate", None)) is not None:
        mixed = mixed * gate(normed[:, rows]).sigmoid()
    x = x[:, rows] + block.ls1(attn.proj(mixed))
    return x + block.ls2(block.mlp(block.norm2(x)))


def fuses_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """On a CPU in bf16, torch's fused kernel is several times slower than two plain products."""
    return device.type != "cpu" or dtype != torch.bfloat16


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if fuses_attention(q.device, q.dtype):
        return F.scaled_dot_product_attention(q, k, v)
    return (q * q.shape[-1] ** -0.5 @ k.contiguous().mT).softmax(dim=-1) @ v


def _prepend(prefix: Tensor, tokens: Tensor) -> Tensor:
    """Join along tokens, in the (batch, tokens, heads, head_dim) order of fused attention."""
    prefix = prefix.to(tokens.dtype).transpose(-3, -2).expand(len(tokens), -1, -1, -1)
    return torch.cat([prefix, tokens], dim=1)
