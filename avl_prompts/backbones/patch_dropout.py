"""Train on a random share of each image's patch tokens."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from timm.models.eva import Eva
from torch import Tensor, nn


def draw_rows(tokens: Tensor, others: int, share: float) -> Tensor:
    """The first `others` rows, and equally many patches of each image, without repeats.

    The shape does not depend on the draw.
    """
    patches = tokens.shape[1] - others
    draws = torch.rand(tokens.shape[:2], device=tokens.device)
    draws[:, :others] = torch.arange(-others, 0, device=tokens.device)
    return draws.topk(others + max(round(share * patches), 1), largest=False).indices


def take_rows(tokens: Tensor, rows: Tensor) -> Tensor:
    return tokens.take_along_dim(rows[..., None], dim=1)


def drop_patches(tokens: Tensor, others: int, share: float) -> Tensor:
    """The tokens must already have their positions."""
    return take_rows(tokens, draw_rows(tokens, others, share))


@contextmanager
def dropping_patches(vit: Any, share: float) -> Iterator[None]:
    """Within it, timm's own pass reads a random `share` of each image's patches."""
    others = vit.num_prefix_tokens
    if not isinstance(vit, Eva):
        with vit.norm_pre.register_forward_pre_hook(lambda _, x: drop_patches(x[0], others, share)):
            yield
        return
    model: Any = vit
    own, model.patch_drop = model.patch_drop, _EvaPatchDrop(others, share)
    try:
        yield
    finally:
        model.patch_drop = own


class _EvaPatchDrop(nn.Module):
    """Also returns the numbers of the kept patches, by which Eva picks their rotations."""

    def __init__(self, others: int, share: float) -> None:
        super().__init__()
        self.others, self.share = others, share

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        rows = draw_rows(tokens, self.others, self.share)
        return take_rows(tokens, rows), rows[:, self.others :] - self.others
