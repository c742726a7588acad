"""Train on a random share of each image's patch tokens."""

import torch
from torch import Tensor


def drop_patches(tokens: Tensor, others: int, share: float) -> Tensor:
    """Keeps the first `others` tokens, and equally many patches of each image, without repeats.

    The tokens must already have their positions. The shape does not depend on the draw.
    """
    patches = tokens.shape[1] - others
    draws = torch.rand(tokens.shape[:2], device=tokens.device)
    draws[:, :others] = torch.arange(-others, 0, device=tokens.device)
    kept = draws.topk(others + max(round(share * patches), 1), largest=False).indices
    return tokens.take_along_dim(kept[..., None], dim=1)
