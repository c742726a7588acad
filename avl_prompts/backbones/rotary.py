"""The rotary position of each token in a pass through one of timm's Eva models."""

from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts.backbones.patch_dropout import take_rows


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
        table = _prepend_unrotated(table, vit.num_prefix_tokens)
        self.register_buffer("table", table, persistent=False)

    def forward(self, tokens: Tensor, prompts: Tensor | None) -> Tensor:
        """For `prompts`, then `tokens`: (layers, batch, tokens, heads, 2 * head_dim).

        Layers, batch and heads have size 1 where they share their values.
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
        return table if prompts is None else _prepend_unrotated(table, prompts.shape[-2])


def take_with_places(tokens: Tensor, rows: Tensor) -> Tensor:
    """Each image's `rows`, as a tensor that tells `Rotary` which they were.

    A tensor made from it does not tell. It is refused for its length unless no patch was dropped,
    and then the sorting has left every patch in its place.
    """
    rows = rows.sort().values
    kept: Any = take_rows(tokens, rows)
    kept.kept_rows = rows
    return kept


def of_layer(rope: Tensor | None, layer: int) -> Tensor | None:
    return None if rope is None else rope[layer if len(rope) > 1 else 0]


def of_images(rope: Tensor | None, images: slice) -> Tensor | None:
    return rope if rope is None or rope.shape[1] == 1 else rope[:, images]


def _prepend_unrotated(table: Tensor, count: int) -> Tensor:
    *leading, _, heads, both = table.shape
    sines = table.new_zeros(*leading, count, heads, both // 2)
    return torch.cat([torch.cat([sines, sines + 1], dim=-1), table], dim=-3)
