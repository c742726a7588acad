"""What the prompt methods share: a frozen backbone, a head, and plain logits."""

from abc import abstractmethod
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.models.feature_model import FeatureModel, linear_head
from avl_prompts.protocol import Prompt


class PromptModel(FeatureModel):
    """A prompted classifier.

    `forward` and `features` are inference in either module mode, and treat each image on its
    own. Avalanche leaves a model in training mode, and LwF calls its copy that way, so choices
    that belong to training live in `training_features` alone.
    """

    needs_boundaries: str | None = None
    """What keeps the model from learning on online streams, named as a user would know it."""
    uses_query = False
    """Whether inference reads the unprompted backbone's feature."""
    growing: tuple[str, ...] = (
        *("head.weight", "head.bias", "head.trained.weight", "head.trained.bias"),
        *("head.statistics.sums", "head.statistics.counts"),
    )
    """The entries of the state dict that may have more rows than a checkpoint's."""

    def __init__(self, backbone: FrozenViT, head: int | nn.Module) -> None:
        """`head` is a number of classes for a linear head, or a module with `out_features`."""
        super().__init__()
        self.backbone = backbone
        self.settings: dict[str, Any] = {}  # The keywords that built it, for checkpoints.
        self.head = head if isinstance(head, nn.Module) else linear_head(backbone.width, head)

    @abstractmethod
    def features(self, x: Tensor, experience: Tensor | None = None) -> Tensor:
        """The pooled features that the head reads.

        In task-incremental evaluation, `experience` says for each image which experience taught
        its task, counted from 0, or -1 if none did.
        """

    def training_features(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        """Features for a training step, and the method's own term of the loss."""
        return self.features(x), 0.0

    def begin_experience(self, classes: Collection[int] = ()) -> None:
        """Called once before the first step of each experience, and never on online streams."""

    def learned_parameters(self) -> int:
        """How many numbers training has had to set so far."""
        return sum(parameter.numel() for parameter in self.parameters())

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        """Load a checkpoint's state dict, in place of all that the model has learned.

        Where the head or the pool is larger than the saved one, its other rows stay as they are.
        """
        own = self.state_dict()
        if statistics := [name for name in own if name.startswith("head.statistics.")]:
            self.head.statistics.clear()  # Format 1 holds none before the first experience.
            weights = {name: own[name] for name in statistics} | dict(weights)
        self.load_state_dict(
            {
                name: grown(saved, own[name])
                if name in own and name.startswith(self.growing)
                else saved
                for name, saved in weights.items()
            }
        )

    @abstractmethod
    def prompt_parameters(self) -> Iterator[Prompt]: ...

    @abstractmethod
    def prompt_activations(self, x: Tensor) -> Iterator[tuple[str, Tensor]]: ...


def uniform_parameter(*shape: int) -> nn.Parameter:
    """The papers' start for prompts and keys."""
    return nn.Parameter(torch.empty(shape).uniform_(-1, 1))


def grown(saved: Tensor, current: Tensor) -> Tensor:
    """`saved` on the device of `current`, followed by any further rows of that."""
    saved = saved.to(current.device)
    return torch.cat([saved, current.detach()[len(saved) :]]) if saved.ndim else saved
