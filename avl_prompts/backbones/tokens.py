"""Drop a random share of the patch tokens, and give each token its rotary position."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.models.eva import Eva
from torch import Tensor, nn


def draw_rows(vit: Any, batch: Tensor, share: float) -> Tensor:
    """Draw each image's rows: its class and register tokens, and a random `share` of its patches.

    Every image keeps the same number of patches, so the shape does not depend on the draw.
    """
    first, patches = vit.num_prefix_tokens, vit.patch_embed.num_patches
    draws = torch.rand(len(batch), first + patches, device=batch.device)
    draws[:, :first] = torch.arange(-first, 0, device=batch.device)
    return draws.topk(first + max(round(share * patches), 1), largest=False).indices


def take_rows(tokens: Tensor, rows: Tensor) -> Tensor:
    return tokens.take_along_dim(rows[..., None], dim=1)


@contextmanager
def keeping_rows(vit: Any, rows: Tensor) -> Iterator[None]:
    """A context in which timm's own forward pass reads only these rows of each image's tokens."""
    if not isinstance(vit, Eva):
        with vit.norm_pre.register_forward_pre_hook(lambda _, x: take_rows(x[0], rows)):
            yield
        return
    model: Any = vit
    own, model.patch_drop = model.patch_drop, _EvaPatchDrop(vit.num_prefix_tokens, rows)
    try:
        yield
    finally:
        model.patch_drop = own


class _EvaPatchDrop(nn.Module):
    """Drops patches and returns the kept ones' indices, by which Eva picks their rotations."""

    def __init__(self, prefix_tokens: int, rows: Tensor) -> None:
        super().__init__()
        self.first, self.rows = prefix_tokens, rows

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return take_rows(tokens, self.rows), self.rows[:, self.first :] - self.first


class Rotary(nn.Module):
    """Holds timm's sines and cosines for the model's image size, computed once in fp32.

    Only patches are rotated. Class, register and prompt tokens get an angle of zero.
    """

    table: Tensor

    @torch.no_grad()
    def __init__(self, vit: Any) -> None:
        super().__init__()
        image = torch.zeros(1, vit.patch_embed.proj.in_channels, *vit.patch_embed.img_size)
        _, table = vit._pos_embed(vit.patch_embed(image))
        # Learned frequencies differ by layer and head, and all others are shared.
        table = table.transpose(1, 2) if vit.rope_mixed else table[None, :, None]
        table = prepend_unrotated(table, vit.num_prefix_tokens)
        self.register_buffer("table", table, persistent=False)

    def forward(self, tokens: Tensor, prompts: Tensor | None) -> Tensor:
        """Return the table for `prompts` followed by `tokens`.

        Its shape is (layers, batch, tokens, heads, 2 * head_dim). Layers, batch and heads have size
        1 where they share their values.
        """
        rows = getattr(tokens, "kept_rows", None)
        table = self.table[:, None] if rows is None else self.table[:, rows]
        if table.shape[2] != tokens.shape[1]:
            raise ValueError(
                "A backbone with rotary position embeddings must know the position of each "
                f"token, but it got {tokens.shape[1]} tokens where an image has {table.shape[2]}. "
                "Pass extra tokens as prompts=. With keep_patches below 1, pass the same tensor "
                "that embed returned, not a copy or a slice of it."
            )
        return table if prompts is None else prepend_unrotated(table, prompts.shape[-2])


def take_rows_with_positions(tokens: Tensor, rows: Tensor) -> Tensor:
    """Like `take_rows`, but the result carries `kept_rows`, which `Rotary` reads.

    A copy or a slice loses that attribute. `Rotary` then refuses it for its length, unless no patch
    was dropped, in which case the sorting has left every patch in its place.
    """
    rows = rows.sort().values
    kept: Any = take_rows(tokens, rows)
    kept.kept_rows = rows
    return kept


def of_layer(rope: Tensor | None, layer: int) -> Tensor | None:
    return None if rope is None else rope[layer if len(rope) > 1 else 0]


def of_images(rope: Tensor | None, images: slice) -> Tensor | None:
    return rope if rope is None or rope.shape[1] == 1 else rope[:, images]


def prepend_unrotated(table: Tensor, count: int) -> Tensor:
    *leading, _, heads, both = table.shape
    sines = table.new_zeros(*leading, count, heads, both // 2)
    return torch.cat([torch.cat([sines, sines + 1], dim=-1), table], dim=-3)
