"""DualPrompt: a general prefix for all tasks, and an expert prefix for each."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.backbones.block import Prefix
from avl_prompts.backbones.vit import FrozenViT
from avl_prompts.checks import check_choice, check_counts, check_non_negative
from avl_prompts.models.base import PromptModel, uniform_parameter
from avl_prompts.models.pool import cosine_distances
from avl_prompts.models.prefix import Prefixes, prefix_activations
from avl_prompts.protocol import Prompt

Keys = Literal["solved", "learned"]


class Expert(nn.Module):
    def __init__(self, backbone: FrozenViT, lengths: Mapping[int, int]) -> None:
        super().__init__()
        self.key = uniform_parameter(backbone.width)
        self.prompt = Prefixes(backbone, lengths)


class DualPromptModel(PromptModel):
    """Starts with `num_experts` experts, and adds one whenever an experience finds none left.

    "learned" keys follow the key loss. "solved" ones are set by `solve_key`.
    """

    needs_boundaries = "DualPrompt"
    uses_query = True

    def __init__(
        self,
        backbone: FrozenViT,
        num_classes: int,
        *,
        general_layers: Sequence[int],
        general_length: int,
        expert_layers: Sequence[int],
        expert_length: int,
        num_experts: int,
        keys: Keys,
        key_loss_weight: float,
        key_images: int | None = None,
    ) -> None:
        super().__init__(backbone, num_classes)
        check_counts(
            general_length=general_length,
            expert_length=expert_length,
            num_experts=num_experts,
            key_images=key_images,
        )
        check_choice("keys", keys, get_args(Keys))
        check_non_negative(key_loss_weight=key_loss_weight)
        if shared := sorted(set(general_layers) & set(expert_layers)):
            raise ValueError(f"Layers {shared} are in both general_layers and expert_layers")
        self.settings = {
            "general_layers": list(general_layers),
            "general_length": general_length,
            "expert_layers": list(expert_layers),
            "expert_length": expert_length,
            "num_experts": num_experts,
            "keys": keys,
            "key_loss_weight": key_loss_weight,
            "key_images": key_images,
        }
        self.key_images = key_images
        self.key_loss_weight = key_loss_weight
        self.expert_lengths = dict.fromkeys(expert_layers, expert_length)
        self.experts_used = 0
        self.general = Prefixes(backbone, dict.fromkeys(general_layers, general_length))
        # Registered last: online EWC pairs parameters by position, so new ones must come last.
        self.experts: Any = nn.ModuleList(
            Expert(backbone, self.expert_lengths) for _ in range(num_experts)
        )

    @property
    def solves_keys(self) -> bool:
        return self.settings["keys"] == "solved"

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
    def solve_key(self, queries: Tensor) -> None:
        """Set the current key to the key loss's optimum: the mean of the unit queries."""
        if not queries.isfinite().all():
            raise FloatingPointError(
                "The task's queries are not finite, which would give a non-finite loss. Look for "
                "NaN or infinite values in the images."
            )
        self._active_experts()[-1].key.copy_(F.normalize(queries, dim=-1).mean(dim=0))

    def features(self, x: Tensor, experience: Tensor | None = None) -> Tensor:
        tokens, queries = self.backbone.embed_and_query(x)
        experts, chosen = self._active_experts(), self._nearest(queries)
        if experience is not None:
            chosen = torch.where(experience >= 0, experience, chosen)
        prefixes = self.general()
        candidates = [expert.prompt() for expert in experts]
        for layer in self.expert_lengths:
            keys, values = zip(*(candidate[layer] for candidate in candidates), strict=True)
            prefixes[layer] = Prefix(torch.stack(keys)[chosen], torch.stack(values)[chosen])
        return self.backbone(tokens, prefixes=prefixes)

    def selection(self, x: Tensor) -> Tensor:
        """Whether each image picks each of the experts trained so far."""
        chosen = self._nearest(self.backbone.embed_and_query(x)[1])
        return chosen[:, None] == torch.arange(len(self._active_experts()), device=chosen.device)

    def training_features(self, x: Tensor) -> tuple[Tensor, Tensor | float]:
        if self.solves_keys:
            return self.backbone(self.backbone.embed(x), prefixes=self._current_prefixes()), 0.0
        if self.key_images is None:
            tokens, queries = self.backbone.embed_and_query(x)
        else:
            tokens = self.backbone.embed(x)
            queries = self.backbone(tokens[: self.key_images].detach())
        distance = cosine_distances(queries, self._active_experts()[-1].key[None]).mean()
        features = self.backbone(tokens, prefixes=self._current_prefixes())
        return features, self.key_loss_weight * distance

    def prompt_parameters(self) -> Iterator[Prompt]:
        """Experts share their layers' spaces: an old image may pick a later expert."""
        yield from self.general.prompt_parameters()
        for expert in self.experts:
            yield from expert.prompt.prompt_parameters()

    def prompt_activations(self, x: Tensor) -> Iterator[tuple[str, Tensor]]:
        return prefix_activations(self.backbone, x, self._current_prefixes())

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

    def _current_prefixes(self) -> dict[int, Prefix]:
        return self.general() | self._active_experts()[-1].prompt()
