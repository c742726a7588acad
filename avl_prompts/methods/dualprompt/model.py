"""DualPrompt: a general prefix for all tasks, and an expert prefix for each."""

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.backbones.edits import Edit, Edits, Prefix
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.methods.dualprompt import DualPromptOptions
from avl_prompts.models.blocks import Prefixes, cosine_distances, uniform_parameter
from avl_prompts.models.prompt_model import PromptModel

if TYPE_CHECKING:
    from avl_prompts.passes import ImageSet

_KEY_SAMPLES = 256


class Expert(nn.Module):
    def __init__(self, backbone: FrozenViT, lengths: Mapping[int, int]) -> None:
        super().__init__()
        self.key = uniform_parameter(backbone.width)
        self.prompt = Prefixes(backbone, lengths)


class DualPromptModel(PromptModel):
    """Starts with `num_experts` experts, and adds one whenever an experience finds none left.

    Experts share their layers' spaces in projection, since an old image may pick a later expert.
    """

    options: DualPromptOptions
    uses_query = True

    def __init__(self, backbone: FrozenViT, num_classes: int, options: DualPromptOptions) -> None:
        super().__init__(backbone, num_classes, options)
        self.expert_lengths = dict.fromkeys(options.expert_layers, options.expert_length)
        self.experts_used = 0
        self.general = Prefixes(
            backbone, dict.fromkeys(options.general_layers, options.general_length)
        )
        # Registered last: online EWC pairs parameters by position, so new ones must come last.
        self.experts: Any = nn.ModuleList(
            Expert(backbone, self.expert_lengths) for _ in range(options.num_experts)
        )

    @property
    def solves_keys(self) -> bool:
        return self.options.keys == "solved"

    def edits(self, x: Tensor) -> Edits:
        """The edits as in training, with the latest expert."""
        return self.general() | self._active_experts()[-1].prompt()

    def begin_experience(self, classes: Collection[int] = ()) -> None:
        """Only the current expert trains. Some plugins expect a gradient of all that do."""
        if self.experts_used == len(self.experts):
            self._add_expert()
        current = self.experts[self.experts_used]
        if self.experts_used:
            current.prompt.load_state_dict(self.experts[self.experts_used - 1].prompt.state_dict())
        self.experts.requires_grad_(False).zero_grad()
        current.requires_grad_(True).key.requires_grad_(not self.solves_keys)
        self.experts_used += 1

    @torch.no_grad()
    def read_experience(self, images: "ImageSet") -> None:
        """A solved key is the key loss's optimum: the mean unit query, which training leaves."""
        if not self.solves_keys:
            return
        _, queries = images[:_KEY_SAMPLES].collect(lambda x: self.backbone.embed_and_query(x)[1:])
        if not queries.isfinite().all():
            raise FloatingPointError(
                "The task's queries are not finite, which would give a non-finite loss. Look for "
                "NaN or infinite values in the images."
            )
        self._active_experts()[-1].key.copy_(F.normalize(queries, dim=-1).mean(dim=0))

    def features(
        self, x: Tensor, experience: Tensor | None = None, layers: Sequence[int] = ()
    ) -> Tensor:
        tokens, queries = self.backbone.embed_and_query(x)
        experts, chosen = self._active_experts(), self._nearest(queries)
        if experience is not None:
            chosen = torch.where(experience >= 0, experience, chosen)
        edits = self.general()
        candidates = [expert.prompt() for expert in experts]
        for layer in self.expert_lengths:
            parts = zip(*(candidate[layer].prefix for candidate in candidates), strict=True)
            edits[layer] = Edit(Prefix(*(torch.stack(part)[chosen] for part in parts)))
        return self.backbone(tokens, edits, layers=layers)

    def selection(self, x: Tensor) -> Tensor:
        """Whether each image picks each of the experts trained so far."""
        chosen = self._nearest(self.backbone.embed_and_query(x)[1])
        return chosen[:, None] == torch.arange(len(self._active_experts()), device=chosen.device)

    def training_features(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        weight, key_images = self.options.key_loss_weight, self.options.key_images
        if weight is None:
            return self.backbone(self.backbone.embed(x), self.edits(x)), 0.0
        _, queries = self.backbone.embed_and_query(x if key_images is None else x[:key_images])
        distance = cosine_distances(queries, self._active_experts()[-1].key[None]).mean()
        return self.backbone(self.backbone.embed(x), self.edits(x)), weight * distance

    def learned_parameters(self) -> int:
        unused = self.experts[self.experts_used :].parameters()
        return super().learned_parameters() - sum(parameter.numel() for parameter in unused)

    def restore(self, weights: Mapping[str, Tensor]) -> None:
        count = sum(name.startswith("experts.") and name.endswith(".key") for name in weights)
        del self.experts[count:]
        super().restore(weights)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.experts_used)

    def set_extra_state(self, state: Tensor) -> None:
        self.experts_used = int(state)

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *others: Any) -> None:
        with torch.random.fork_rng(devices=[]):
            while f"{prefix}experts.{len(self.experts)}.key" in state:
                self._add_expert()
        super()._load_from_state_dict(state, prefix, *others)

    def _add_expert(self) -> None:
        self.experts.append(Expert(self.backbone, self.expert_lengths).to(self.experts[0].key))

    def _active_experts(self) -> list[Expert]:
        return list(self.experts)[: max(self.experts_used, 1)]

    def _nearest(self, queries: Tensor) -> Tensor:
        keys = torch.stack([expert.key for expert in self._active_experts()])
        return cosine_distances(queries, keys).argmin(dim=1)
