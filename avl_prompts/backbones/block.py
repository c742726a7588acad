"""One timm transformer block, a `Block` or an `EvaBlock`, run with an edit.

`rope` has the rotary sines and cosines of every token, as (batch, tokens, heads, 2 * head_dim).
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp, apply_rot_embed_cat
from timm.models.vision_transformer import Block
from torch import Tensor

from avl_prompts.backbones.edits import Edit, Site


def run_block(block: Any, x: Tensor, edit: Edit, rows: slice, rope: Tensor | None = None) -> Tensor:
    """The block's output for the tokens in `rows`, which attend to the prefix and all of `x`."""
    x, _ = _after_attention(block, x, edit, rows, rope)
    normed = block.norm2(x)
    mlp = block.mlp
    if "fc1" in edit.low_rank or "fc2" in edit.low_rank:
        hidden = _hidden(mlp, normed, edit)
        output = x + _scaled(block, 2, _changed(mlp.fc2(hidden), hidden, edit, "fc2"))
    else:
        output = x + _scaled(block, 2, mlp(normed))
    return output if edit.adapter is None else output + edit.adapter(x.float()).to(x.dtype)


def block_activations(
    block: Any, x: Tensor, edit: Edit, rows: slice, rope: Tensor | None = None
) -> Iterator[tuple[str, Tensor]]:
    """What each part of the edit meets, by its name.

    A prefix's "keys" meet the queries, after any rotation, and its "values" their attention weights
    on the prefix. A low-rank change meets the input of its site, and the "adapter" its own input.
    """
    normed, attn = block.norm1(x), block.attn
    if edit.prefix is not None:
        q, k, _ = _attention_inputs(block, normed, edit, rows, rope)
        weights = (q.float() @ k.float().mT * attn.scale).softmax(dim=-1)
        yield "keys", q
        yield "values", weights[..., : edit.prefix.keys.shape[-2]]
    inputs = {"q": normed[:, rows], "k": normed, "v": normed}
    if edit.adapter is not None or edit.low_rank.keys() - inputs.keys():
        x, inputs["proj"] = _after_attention(block, x, edit, rows, rope)
        inputs["fc1"] = block.norm2(x)
    if "fc2" in edit.low_rank:
        inputs["fc2"] = _hidden(block.mlp, inputs["fc1"], edit)
    yield from ((site, inputs[site]) for site in edit.low_rank)
    if edit.adapter is not None:
        yield "adapter", x


def site_shape(block: Any, site: Site) -> tuple[int, int]:
    """The numbers of inputs and of outputs of a linear map."""
    attn = block.attn
    if site not in ("q", "k", "v"):
        linear = attn.proj if site == "proj" else getattr(_plain(block.mlp), site)
    elif attn.qkv is None:
        linear = getattr(attn, f"{site}_proj")
    else:
        return attn.qkv.in_features, attn.qkv.out_features // 3
    return linear.in_features, linear.out_features


def fuses_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """On a CPU in bf16, torch's fused kernel is several times slower than two plain products."""
    return device.type != "cpu" or dtype != torch.bfloat16


def _after_attention(
    block: Any, x: Tensor, edit: Edit, rows: slice, rope: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The tokens, and the input of attention's output projection."""
    attn = block.attn
    normed = block.norm1(x)
    mixed = _attend(*_attention_inputs(block, normed, edit, rows, rope))
    mixed = attn.norm(mixed.transpose(1, 2).flatten(2))
    if (gate := getattr(attn, "gate", None)) is not None:
        mixed = mixed * gate(normed[:, rows]).sigmoid()
    return x[:, rows] + _scaled(block, 1, _changed(attn.proj(mixed), mixed, edit, "proj")), mixed


def _attention_inputs(
    block: Any, normed: Tensor, edit: Edit, rows: slice, rope: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Queries of `rows`, and all keys and values, each (batch, heads, tokens, head_dim)."""
    attn = block.attn
    q, k, v = _projections(attn, normed, rows)
    q = attn.q_norm(_changed(q, normed[:, rows], edit, "q"))
    k, v = attn.k_norm(_changed(k, normed, edit, "k")), _changed(v, normed, edit, "v")
    if rope is not None:
        half = getattr(attn, "rotate_half", False)
        q = apply_rot_embed_cat(q, rope[:, rows], half=half).type_as(v)
        k = apply_rot_embed_cat(k, rope, half=half).type_as(v)
    if (groups := getattr(attn, "num_kv_groups", 1)) > 1:
        k, v = k.repeat_interleave(groups, dim=2), v.repeat_interleave(groups, dim=2)
    if edit.prefix is not None:  # It has no position, so its keys are not rotated.
        k, v = _prepend(edit.prefix.keys, k), _prepend(edit.prefix.values, v)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _projections(attn: Any, normed: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Queries of `rows`, and all keys and values, each (batch, tokens, heads, head_dim)."""
    if attn.qkv is None:
        q = attn.q_proj(normed[:, rows]).unflatten(-1, (attn.num_heads, -1))
        heads = -1, q.shape[-1]  # Keys and values may have fewer.
        return q, attn.k_proj(normed).unflatten(-1, heads), attn.v_proj(normed).unflatten(-1, heads)
    if getattr(attn, "q_bias", None) is None:
        qkv = attn.qkv(normed)
    else:
        bias = torch.cat([attn.q_bias, attn.k_bias, attn.v_bias])
        separate = attn.qkv_bias_separate
        qkv = attn.qkv(normed) + bias if separate else F.linear(normed, attn.qkv.weight, bias)
    q, k, v = qkv.unflatten(-1, (3, attn.num_heads, -1)).unbind(2)
    return q[:, rows], k, v


def _scaled(block: Any, branch: int, x: Tensor) -> Tensor:
    """With the layer scale of attention, which is branch 1, or of the MLP."""
    if isinstance(block, Block):
        return block.ls1(x) if branch == 1 else block.ls2(x)
    gamma = block.gamma_1 if branch == 1 else block.gamma_2
    return x if gamma is None else gamma * x


def _hidden(mlp: Any, normed: Tensor, edit: Edit) -> Tensor:
    return mlp.norm(mlp.act(_changed(_plain(mlp).fc1(normed), normed, edit, "fc1")))


def _plain(mlp: Any) -> Any:
    if type(mlp) is not Mlp:
        raise ValueError(f"Low-rank changes to fc1 and fc2 need an Mlp, not {type(mlp).__name__}")
    return mlp


def _changed(output: Tensor, x: Tensor, edit: Edit, site: Site) -> Tensor:
    """A linear map's `output` for `x`, with the edit's change to that map."""
    if site not in edit.low_rank:
        return output
    down, up = edit.low_rank[site]
    return output + (x @ down.to(x.dtype).mT @ up.to(x.dtype).mT).view_as(output)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if fuses_attention(q.device, q.dtype):
        return F.scaled_dot_product_attention(q, k, v)
    return (q * q.shape[-1] ** -0.5 @ k.contiguous().mT).softmax(dim=-1) @ v


def _prepend(prefix: Tensor, tokens: Tensor) -> Tensor:
    """Join along tokens, in the (batch, tokens, heads, head_dim) order of fused attention."""
    prefix = prefix.to(tokens.dtype).transpose(-3, -2).expand(tokens.shape[0], -1, -1, -1)
    return torch.cat([prefix, tokens], dim=1)
