"""Run a timm ViT's blocks, each a `Block` or an `EvaBlock`, with edits.

`rope` holds every token's rotary sines and cosines, as (batch, tokens, heads, 2 * head_dim). The
functions that run all blocks take it with a leading dimension for the layers.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from timm.layers import Mlp, apply_rot_embed_cat
from timm.models.vision_transformer import Block
from torch import Tensor

from avl_prompts.backbones.edits import NO_EDIT, Edit, Site, cast_edits
from avl_prompts.backbones.hardware import as_float64
from avl_prompts.backbones.tokens import of_images, of_layer, prepend_unrotated

ALL = slice(None)
Taps = tuple[tuple[int, slice], ...]
"""Pairs of a layer and some rows, whose mean is read where they enter that layer."""
# A strategy has up to six kinds of pass, and a process may run many strategies in turn.
_MAX_GRAPHS = 128
_NUMBERS_PER_THREAD = 350_000  # About two images' tokens in ViT-B/16.


def run_stack(
    vit: Any, x: Tensor, edits: Mapping[int, Edit], rows: slice, rope: Tensor | None, taps: Taps
) -> Tensor:
    """Run all blocks, and return the normalised `rows`, followed by one row for each tap.

    The last block computes no other rows.
    """
    last, tapped = len(vit.blocks) - 1, []
    if not torch.compiler.is_compiling():  # A compiler joins the conversions by itself.
        edits = cast_edits(edits, vit.patch_embed.proj.weight.dtype)
    for layer, block in enumerate(vit.blocks):
        tapped += [x[:, part].mean(dim=1, keepdim=True) for own, part in taps if own == layer]
        own_rows = rows if layer == last else ALL
        x = run_block(block, x, edits.get(layer, NO_EDIT), own_rows, of_layer(rope, layer))
    return torch.cat([vit.norm(x), *tapped], dim=1) if taps else vit.norm(x)


def run_in_parts(
    vit: Any, x: Tensor, edits: Mapping[int, Edit], rows: slice, rope: Tensor | None, taps: Taps
) -> Tensor:
    """Like `run_stack`, but for a few images at a time on a CPU.

    Large tensors go back to the system when they are freed, and cost page faults in every step.
    """
    size = max(_NUMBERS_PER_THREAD * torch.get_num_threads() // x.shape[1:].numel(), 1)
    if x.device.type != "cpu" or len(x) <= size:
        return run_stack(vit, x, edits, rows, rope, taps)
    outputs = []
    for number, part in enumerate(x.split(size)):
        images = slice(number * size, (number + 1) * size)
        own = {layer: edit.for_images(images) for layer, edit in edits.items()}
        outputs.append(run_stack(vit, part, own, rows, of_images(rope, images), taps))
    return torch.cat(outputs)


def run_compiled(*arguments: Any, as_graph: bool) -> Tensor:
    """Like `run_stack`, but compiled for static shapes, and perhaps as a CUDA graph."""
    with torch._dynamo.config.patch(recompile_limit=_MAX_GRAPHS):
        # A CUDA graph's next replay overwrites its output.
        return _compiled(as_graph)(*arguments).clone()


@cache
def _compiled(cuda: bool) -> Callable[..., Tensor]:
    mode = "reduce-overhead" if cuda else None
    return torch.compile(run_stack, dynamic=False, fullgraph=True, mode=mode)


def run_block(block: Any, x: Tensor, edit: Edit, rows: slice, rope: Tensor | None = None) -> Tensor:
    """Run one block for the tokens in `rows`, which attend to the prefix and to all of `x`."""
    x, rows, rope = _with_tokens(x, edit, rows, rope)
    x, _ = _after_attention(block, x, edit, rows, rope)
    normed = block.norm2(x)
    mlp = block.mlp
    if "fc1" in edit.low_rank or "fc2" in edit.low_rank:
        hidden = _mlp_hidden(mlp, normed, edit)
        output = x + _layer_scale(block, 2, _add_low_rank(mlp.fc2(hidden), hidden, edit, "fc2"))
    else:
        output = x + _layer_scale(block, 2, mlp(normed))
    return output if edit.adapter is None else output + edit.adapter(x.float()).to(x.dtype)


def block_activations(
    block: Any, x: Tensor, edit: Edit, rows: slice, rope: Tensor | None = None
) -> Iterator[tuple[str, Tensor]]:
    """Yield the name of each part of the edit, and the activations that it is multiplied with.

    A prefix's "keys" get the queries, after any rotation, and its "values" get the attention
    weights on the prefix. A low-rank change gets the input of its site, and the "adapter" its own.
    Prompt "tokens" get rows whose second moment is that of each head's queries times its key
    weights, and their "token_weights" are the attention weights on them.
    """
    if edit.tokens is not None:
        yield from _token_activations(block, edit, *_with_tokens(x, edit, ALL, rope))
    x, rows, rope = _with_tokens(x, edit, rows, rope)
    normed, attn = block.norm1(x), block.attn
    if edit.prefix is not None:
        q, k, _ = _attention_inputs(block, normed, edit, rows, rope)
        weights = _attention_weights(attn, q, k)
        yield "keys", q
        yield "values", weights[..., : edit.prefix.keys.shape[-2]]
    inputs = {"q": normed[:, rows], "k": normed, "v": normed}
    if edit.adapter is not None or edit.low_rank.keys() - inputs.keys():
        x, inputs["proj"] = _after_attention(block, x, edit, rows, rope)
        inputs["fc1"] = block.norm2(x)
    if "fc2" in edit.low_rank:
        inputs["fc2"] = _mlp_hidden(block.mlp, inputs["fc1"], edit)
    yield from ((site, inputs[site]) for site in edit.low_rank)
    if edit.adapter is not None:
        yield "adapter", x


def site_shape(block: Any, site: Site) -> tuple[int, int]:
    """Return the numbers of inputs and outputs of one of a block's linear maps."""
    attn = block.attn
    if site not in ("q", "k", "v"):
        linear = attn.proj if site == "proj" else getattr(_plain_mlp(block.mlp), site)
    elif attn.qkv is None:
        linear = getattr(attn, f"{site}_proj")
    else:
        return attn.qkv.in_features, attn.qkv.out_features // 3
    return linear.in_features, linear.out_features


def fuses_attention(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether to use torch's fused attention, which is several times slower in bf16 on a CPU."""
    return device.type != "cpu" or dtype != torch.bfloat16


def _with_tokens(
    x: Tensor, edit: Edit, rows: slice, rope: Tensor | None
) -> tuple[Tensor, slice, Tensor | None]:
    """Put the edit's tokens before `x`, and move `rows` so that it leaves them out."""
    if edit.tokens is None:
        return x, rows, rope
    length, (start, stop, _) = edit.tokens.shape[-2], rows.indices(x.shape[1])
    x = torch.cat([edit.tokens.to(x.dtype).expand(x.shape[0], -1, -1), x], dim=1)
    rope = None if rope is None else prepend_unrotated(rope, length)
    return x, slice(length + start, length + stop), rope


def _token_activations(
    block: Any, edit: Edit, x: Tensor, rows: slice, rope: Tensor | None
) -> Iterator[tuple[str, Tensor]]:
    attn, first = block.attn, 0 if edit.prefix is None else edit.prefix.keys.shape[-2]
    q, k, _ = _attention_inputs(block, block.norm1(x), edit, rows, rope)
    keys = attn.k_proj.weight if attn.qkv is None else attn.qkv.weight.chunk(3)[1]
    keys = as_float64(keys).unflatten(0, (-1, q.shape[-1]))
    # A head's queries are first reduced to as many rows as they have columns.
    queries = torch.linalg.qr(as_float64(q.transpose(0, 1).flatten(1, 2)), mode="r").R
    yield "tokens", queries @ keys.repeat_interleave(len(queries) // len(keys), dim=0)
    weights = _attention_weights(attn, q, k)
    yield "token_weights", weights[..., first : first + rows.start]


def _attention_weights(attn: Any, q: Tensor, k: Tensor) -> Tensor:
    return (q.float() @ k.float().mT * attn.scale).softmax(dim=-1)


def _after_attention(
    block: Any, x: Tensor, edit: Edit, rows: slice, rope: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Return the tokens after attention, and the input of attention's output projection."""
    attn = block.attn
    normed = block.norm1(x)
    mixed = _attend(*_attention_inputs(block, normed, edit, rows, rope))
    mixed = attn.norm(mixed.transpose(1, 2).flatten(2))
    if (gate := getattr(attn, "gate", None)) is not None:
        mixed = mixed * gate(normed[:, rows]).sigmoid()
    return x[:, rows] + _layer_scale(
        block, 1, _add_low_rank(attn.proj(mixed), mixed, edit, "proj")
    ), mixed


def _attention_inputs(
    block: Any, normed: Tensor, edit: Edit, rows: slice, rope: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries of `rows` and all keys and values, as (batch, heads, tokens, head_dim)."""
    attn = block.attn
    q, k, v = _projections(attn, normed, rows)
    q = attn.q_norm(_add_low_rank(q, normed[:, rows], edit, "q"))
    k, v = attn.k_norm(_add_low_rank(k, normed, edit, "k")), _add_low_rank(v, normed, edit, "v")
    if rope is not None:
        half = getattr(attn, "rotate_half", False)
        q = apply_rot_embed_cat(q, rope[:, rows], half=half).type_as(v)
        k = apply_rot_embed_cat(k, rope, half=half).type_as(v)
    if (groups := getattr(attn, "num_kv_groups", 1)) > 1:
        k, v = k.repeat_interleave(groups, dim=2), v.repeat_interleave(groups, dim=2)
    if edit.prefix is not None:  # A prefix has no position, so its keys are not rotated.
        k, v = _prepend(edit.prefix.keys, k), _prepend(edit.prefix.values, v)
    return q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)


def _projections(attn: Any, normed: Tensor, rows: slice) -> tuple[Tensor, Tensor, Tensor]:
    """Return the queries of `rows` and all keys and values, as (batch, tokens, heads, head_dim)."""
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


def _layer_scale(block: Any, branch: int, x: Tensor) -> Tensor:
    """Apply the layer scale of attention (branch 1) or of the MLP (branch 2)."""
    if isinstance(block, Block):
        return block.ls1(x) if branch == 1 else block.ls2(x)
    gamma = block.gamma_1 if branch == 1 else block.gamma_2
    return x if gamma is None else gamma * x


def _mlp_hidden(mlp: Any, normed: Tensor, edit: Edit) -> Tensor:
    return mlp.norm(mlp.act(_add_low_rank(_plain_mlp(mlp).fc1(normed), normed, edit, "fc1")))


def _plain_mlp(mlp: Any) -> Any:
    if type(mlp) is not Mlp:
        raise ValueError(f"Low-rank changes to fc1 and fc2 need an Mlp, not {type(mlp).__name__}")
    return mlp


def _add_low_rank(output: Tensor, x: Tensor, edit: Edit, site: Site) -> Tensor:
    """Add the edit's change at `site` to the `output` that the linear map gave for `x`."""
    if site not in edit.low_rank:
        return output
    down, up = edit.low_rank[site]
    return output + (x @ down.to(x.dtype).mT @ up.to(x.dtype).mT).view_as(output)


def _attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if fuses_attention(q.device, q.dtype):
        return F.scaled_dot_product_attention(q, k, v)
    return (q * q.shape[-1] ** -0.5 @ k.contiguous().mT).softmax(dim=-1) @ v


def _prepend(prefix: Tensor, tokens: Tensor) -> Tensor:
    """Put a prefix before the tokens, which are (batch, tokens, heads, head_dim)."""
    prefix = prefix.to(tokens.dtype).transpose(-3, -2).expand(tokens.shape[0], -1, -1, -1)
    return torch.cat([prefix, tokens], dim=1)
