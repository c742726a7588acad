"""Prompt Gradient Projection (Qiao et al., 2024) as an Avalanche plugin."""

import math
from typing import Any, Literal

import torch
from torch import Tensor

from avl_prompts.checks import check_choice, check_counts, check_fractions
from avl_prompts.data.experiences import image_batches, is_online
from avl_prompts.plugins.spaces import GramSums, from_rows, list_prompts, parameter_rows
from avl_prompts.plugins.stages import StagedPlugin
from avl_prompts.plugins.subspace import Subspace, stacked, summed
from avl_prompts.protocol import Prompt

_COMBINE = {"stacked": stacked, "summed": summed}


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
        protect_values: Whether value prefixes are protected too. The paper protects only keys.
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
        space: Literal["stacked", "summed"] = "stacked",
        protect_values: bool = True,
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
        self.protect_values = protect_values
        self.project_step = project_step
        self.num_samples = num_samples
        self.subspaces: dict[str, Subspace] = {}
        self._sums = GramSums({})
        self._starts: list[tuple[Prompt, Tensor]] = []

    def begin_stage(self, strategy: Any) -> None:
        prompts = [
            prompt
            for prompt in list_prompts(strategy.model)
            if self.protect_values or prompt.kind != "prefix_values"
        ]
        spaces = {prompt.space: prompt for prompt in prompts}
        if not self.subspaces:  # A model that breaks the protocol fails before training.
            self._add_images(GramSums(spaces), strategy, [0])
        self._sums = GramSums(spaces)
        self._starts = [
            (prompt, prompt.parameter.detach().to(torch.float64, copy=True))
            for prompt in prompts
            if prompt.space in self.subspaces and prompt.parameter.requires_grad
        ]

    @torch.no_grad()
    def before_update(self, strategy: Any, **kwargs: Any) -> None:
        for prompt, _ in self._starts:
            if (grad := prompt.parameter.grad) is not None:
                grad.sub_(self._protected_part(grad, prompt))

    @torch.no_grad()
    def after_update(self, strategy: Any, **kwargs: Any) -> None:
        if not self.project_step:
            return
        for prompt, start in self._starts:
            if prompt.parameter.grad is not None:
                # Earlier steps are already orthogonal, so projecting the whole move since the
                # start projects this step, and rounding cannot build up in the subspace.
                prompt.parameter.sub_(self._protected_part(prompt.parameter - start, prompt))

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if is_online(strategy.experience):
            # No image can be kept for later, so evenly spaced minibatches are read as they pass.
            x = strategy.mb_x[: self.num_samples]
            stride = math.ceil(self.consolidate_every * strategy.train_mb_size / self.num_samples)
            if (self.consolidate_every - 1 - self.stage_updates) % stride == 0:
                self._sums.add(strategy.model, x)
        super().after_training_iteration(strategy, **kwargs)

    def consolidate(self, strategy: Any, workers: int) -> None:
        if not is_online(strategy.experience):
            self._add_images(self._sums, strategy, self._sample(strategy), workers)
        for space, grams in self._sums.result().items():
            gram = _COMBINE[self.space](grams)
            if space not in self.subspaces:
                self.subspaces[space] = Subspace(len(gram), gram.shape[-1], gram.device)
            subspace = self.subspaces[space]
            kind = self._sums.spaces[space].kind
            threshold = self.pool_key_threshold if kind == "pool_keys" else self.threshold
            energy = subspace.extend(gram, threshold)
            self.log(strategy, f"Projection_Rank/{space}", sum(subspace.ranks) / len(gram))
            self.log(strategy, f"Projection_Energy/{space}", energy.mean().item())
        self._sums, self._starts = GramSums({}), []

    def _protected_part(self, change: Tensor, prompt: Prompt) -> Tensor:
        rows = parameter_rows(change, prompt.kind)
        return from_rows(self.subspaces[prompt.space].component(rows), prompt)

    def _sample(self, strategy: Any) -> list[int]:
        # A private generator: the run's batches and crops are the same without the plugin.
        seed = (torch.initial_seed() + strategy.clock.train_exp_counter) % 2**63
        order = torch.randperm(
            len(strategy.experience.dataset), generator=torch.Generator().manual_seed(seed)
        )
        return order[: self.num_samples].tolist()

    def _add_images(
        self, sums: GramSums, strategy: Any, indices: list[int], workers: int = 0
    ) -> None:
        dataset = strategy.experience.dataset.subset(indices)
        for x in image_batches(dataset, strategy.train_mb_size, strategy.device, workers):
            sums.add(strategy.model, x)
