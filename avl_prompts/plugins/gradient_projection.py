"""Prompt Gradient Projection (Qiao et al., 2024) as an Avalanche plugin."""

import math
import zlib
from typing import Any, Literal

import torch
from torch import Tensor

from avl_prompts.checks import check_choice, check_counts, check_fractions
from avl_prompts.data.experiences import is_online
from avl_prompts.distributed import shard_of
from avl_prompts.models.base import grown
from avl_prompts.plugins.protection import Protected, Protection
from avl_prompts.plugins.spaces import GramSums, list_prompts
from avl_prompts.plugins.stages import StagedPlugin, log, random_order, sharded_batches
from avl_prompts.plugins.subspace import Subspace, stacked, summed

_COMBINE = {"stacked": stacked, "summed": summed, "random": stacked}


class GradientProjectionPlugin(StagedPlugin):
    """Keep changes to prompts orthogonal to the activations of earlier experiences.

    Works with any strategy whose model follows `avl_prompts.protocol.Prompted`. After each
    stage it logs every basis's rank and captured energy, as means over attention heads.

    Args:
        threshold: The share of an experience's activation energy to protect, for token prompts
            and prefixes.
        pool_key_threshold: The same for the keys of a prompt pool.
        space: How a space with several sources, such as patch tokens and prompts, joins them.
            "stacked" protects each. "summed" is the paper's, and protects only their sum.
            "random" is a control: it protects as many directions as "stacked", chosen at random.
        protect_values: Whether value prefixes are protected too. By default they are not, as in
            the paper, unless a checkpoint that protects them is loaded.
        project_step: Whether the optimizer's step is projected as well as the gradient. The
            paper projects only the gradient, which Adam, momentum and weight decay undo in part.
        num_samples: How many of a stage's images its activations are taken from.
        consolidate_every: The updates in a stage of an online stream. Elsewhere a stage is an
            experience.
    """

    def __init__(
        self,
        threshold: float = 0.5,
        *,
        pool_key_threshold: float = 0.97,
        space: Literal["stacked", "summed", "random"] = "stacked",
        protect_values: bool | None = None,
        project_step: bool = True,
        num_samples: int = 768,
        consolidate_every: int = 300,
    ) -> None:
        super().__init__(consolidate_every)
        check_fractions(threshold=threshold, pool_key_threshold=pool_key_threshold)
        check_choice("space", space, _COMBINE)
        check_counts(num_samples=num_samples)
        self.threshold = threshold
        self.pool_key_threshold = pool_key_threshold
        self.space = space
        self.protect_values = bool(protect_values)
        self._values_unset = protect_values is None
        self.project_step = project_step
        self.num_samples = num_samples
        self.subspaces: dict[str, Subspace] = {}
        self._sums = GramSums({})
        self._starts: dict[str, Tensor] = {}  # The protected prompts as the stage found them.
        self._protection = Protection([])

    @property
    def settings(self) -> dict[str, Any]:
        names = ("threshold", "pool_key_threshold", "space", "protect_values", "project_step")
        return super().settings | {name: getattr(self, name) for name in (*names, "num_samples")}

    def inherit_defaults(self, saved: dict[str, Any]) -> None:
        if self._values_unset:
            self.protect_values = saved["protect_values"]

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "subspaces": {name: vars(subspace) for name, subspace in self.subspaces.items()},
            "grams": self._sums.grams,
            "starts": self._starts,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.subspaces = {name: Subspace(0, 0) for name in state["subspaces"]}
        for name, subspace in self.subspaces.items():
            vars(subspace).update(state["subspaces"][name])
        self._sums, self._starts, self._protection = GramSums({}), state["starts"], Protection([])
        self._sums.grams = state["grams"]

    def resume(self, strategy: Any) -> None:
        super().resume(strategy)
        for subspace in self.subspaces.values():
            subspace.basis = subspace.basis.to(strategy.device)
        if self.stage_updates:
            grams = self._sums.grams
            self._open_stage(strategy, self._starts)
            self._sums.grams = {
                space: {source: gram.to(strategy.device) for source, gram in found.items()}
                for space, found in grams.items()
            }

    def begin_stage(self, strategy: Any) -> None:
        self._open_stage(strategy, {})
        if not self.subspaces:  # A model that breaks the protocol fails before training.
            self._add_images(GramSums(self._sums.spaces), strategy, [0])

    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        self._protection.project_gradients()

    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        if self.project_step:
            self._protection.project_moves()

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if is_online(strategy.experience):
            # No image can be kept for later, so evenly spaced minibatches are read as they pass.
            x = strategy.mb_x[: self.num_samples]
            stride = math.ceil(self.consolidate_every * strategy.train_mb_size / self.num_samples)
            if (self.consolidate_every - 1 - self.stage_updates) % stride == 0:
                self._sums.add(strategy.model, x, shard_of(strategy))
        super().after_training_iteration(strategy, **kwargs)

    def consolidate(self, strategy: Any, workers: int) -> None:
        if not is_online(strategy.experience):
            sample = random_order(strategy)[: self.num_samples]
            self._add_images(self._sums, strategy, sample, workers)
        for space, grams in self._sums.result().items():
            gram = _COMBINE[self.space](grams)
            if space not in self.subspaces:
                self.subspaces[space] = Subspace(len(gram), gram.shape[-1], gram.device)
            subspace = self.subspaces[space]
            kind = self._sums.spaces[space].kind
            threshold = self.pool_key_threshold if kind == "pool_keys" else self.threshold
            energy = subspace.extend(gram, threshold)
            log(self, strategy, f"Projection_Rank/{space}", sum(subspace.ranks) / len(gram))
            log(self, strategy, f"Projection_Energy/{space}", energy.mean().item())
        self._sums, self._starts, self._protection = GramSums({}), {}, Protection([])

    def _open_stage(self, strategy: Any, saved_starts: dict[str, Tensor]) -> None:
        prompts = [
            prompt
            for prompt in list_prompts(strategy.model)
            if self.protect_values or prompt.kind != "prefix_values"
        ]
        self._sums = GramSums({prompt.space: prompt for prompt in prompts})
        names = {id(parameter): name for name, parameter in strategy.model.named_parameters()}
        self._starts, protected = {}, []
        for prompt in prompts:
            if prompt.space in self.subspaces and prompt.parameter.requires_grad:
                name = names[id(prompt.parameter)]
                start = prompt.parameter.detach().to(torch.float64, copy=True)
                start = self._starts[name] = grown(saved_starts.get(name, start), start)
                protected.append(Protected(prompt, start, self._basis(prompt.space)))
        self._protection = Protection(protected)

    def _basis(self, space: str) -> Tensor:
        subspace = self.subspaces[space]
        return (
            subspace.random_basis(zlib.crc32(space.encode()))
            if self.space == "random"
            else subspace.basis
        )

    def _add_images(
        self, sums: GramSums, strategy: Any, indices: list[int], workers: int = 0
    ) -> None:
        dataset = strategy.experience.dataset.subset(indices)
        for x, _, shard in sharded_batches(strategy, dataset, workers):
            sums.add(strategy.model, x, shard)
