"""InfLoRA: each task adds a low-rank change that reads only what earlier tasks did not use."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from avl_prompts.backbones.edits import Edit, LowRank
from avl_prompts.backbones.hardware import as_float64
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.methods.inflora import InfLoRAOptions
from avl_prompts.models.blocks import PerTask
from avl_prompts.models.prompt_model import PromptModel
from avl_prompts.plugins.projection.basis import Subspace, gram_matrix

if TYPE_CHECKING:
    from avl_prompts.passes import ImageSet

_NOISE = 1e-6  # Of a layer's energy. Directions with less are not the task's.


class Change(nn.Module):
    """One task's, in every layer: a fixed input factor, and output factors for keys and values."""

    down: Tensor

    def __init__(self, backbone: FrozenViT, rank: int) -> None:
        super().__init__()
        self.register_buffer("down", torch.zeros(backbone.depth, rank, backbone.width))
        outputs = backbone.heads * backbone.head_dim
        self.up = nn.Parameter(torch.zeros(backbone.depth, 2, outputs, rank))


class InfLoRAModel(PromptModel):
    """`protected` has each layer's basis of earlier tasks' inputs, followed by zero columns."""

    options: InfLoRAOptions
    protected: Tensor
    finishing_changes_predictions = False

    def __init__(self, backbone: FrozenViT, num_classes: int, options: InfLoRAOptions) -> None:
        super().__init__(backbone, num_classes, options)
        if options.rank > backbone.width:
            raise ValueError(f"rank ({options.rank}) exceeds the backbone's width")
        self.register_buffer("protected", torch.zeros(backbone.depth, *[backbone.width] * 2))
        self.changes = PerTask(Change(backbone, options.rank))

    def edits(self, x: Tensor) -> dict[int, Edit]:
        """The tasks' changes add up, as one change whose rank is the sum of theirs."""
        downs = torch.cat([change.down for change in self.changes], dim=-2)
        ups = torch.cat([change.up for change in self.changes], dim=-1)
        return {
            layer: Edit(low_rank={"k": LowRank(down, keys), "v": LowRank(down, values)})
            for layer, (down, (keys, values)) in enumerate(zip(downs, ups, strict=True))
        }

    @torch.no_grad()
    def read_experience(self, images: "ImageSet") -> None:
        """The input factor is the task's leading directions outside the protected space."""
        change = self.changes.begin_task()
        change.up.zero_()
        moments, basis = self._second_moments(images), as_float64(self.protected)
        vectors, values, _ = torch.linalg.svd(moments - basis @ (basis.mT @ moments))
        energy = moments.diagonal(dim1=1, dim2=2).sum(dim=1, keepdim=True)
        leading = (vectors * (values > _NOISE * energy)[:, None])[..., : self.options.rank]
        leading = leading - basis @ (basis.mT @ leading)  # Faint directions are not exact.
        change.down.copy_((leading.mT / 3**0.5).float())

    @torch.no_grad()
    def finish_experience(self, images: "ImageSet") -> None:
        """As in the authors' code, the energy is that of the second moment's own columns."""
        start, done = self.options.threshold, self.changes.begun - 1
        progress = min(done, self.options.num_tasks - 1) / self.options.num_tasks
        moments, subspace = self._second_moments(images), Subspace.of(as_float64(self.protected))
        subspace.extend(gram_matrix(moments), start + (1 - start) * progress)
        self.protected[..., : subspace.basis.shape[-1]] = subspace.basis.float()
        for basis, rank in zip(self.protected, subspace.ranks, strict=True):
            if not done:  # They stop short of the share after the first task, and reach it later.
                basis[:, max(rank - 1, 1) :] = 0

    def _second_moments(self, images: "ImageSet") -> Tensor:
        """The second moment of attention's input tokens in each layer."""
        moments = as_float64(torch.zeros_like(self.protected))
        for x, _, shard in images[: self.options.num_samples].batches():
            met = self.backbone.activations(self.backbone.embed(x), self.edits(x))
            inputs = (tokens.flatten(0, 1) for name, tokens in met if name.endswith(".k"))
            moments += shard.sum(torch.stack([gram_matrix(rows) for rows in inputs]))
        if not moments.isfinite().all():
            raise FloatingPointError(
                "The task's activations are not finite. Look for NaN or infinity in its images."
            )
        return moments
