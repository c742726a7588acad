"""Prompt Gradient Projection (Qiao et al., 2024) as an Avalanche plugin."""

import math
import zlib
from typing import Any

from torch import Tensor

from avl_prompts.backbones.hardware import as_float64, float64_device
from avl_prompts.config.plugins import ProjectionOptions
from avl_prompts.data.experiences import is_online
from avl_prompts.distributed import shard_of
from avl_prompts.models.versions import grown
from avl_prompts.passes import ImageSet
from avl_prompts.plugins.base import StagedPlugin
from avl_prompts.plugins.projection.activations import GramSums, list_prompts
from avl_prompts.plugins.projection.basis import Subspace, stacked, summed
from avl_prompts.plugins.projection.step import Protected, StepProjector
from avl_prompts.view import StrategyView

_COMBINE = {"stacked": stacked, "summed": summed, "random": stacked}


class GradientProjectionPlugin(StagedPlugin):
    """Keeps changes to the prompts orthogonal to the activations of earlier tasks.

    It works with any Avalanche strategy whose model has the methods `prompt_parameters` and
    `prompt_activations`, as a `PromptModel` does. After each task it logs the rank and the captured
    energy of every basis, as means over the attention heads.

    Its keywords are the fields of `ProjectionOptions`, of which `threshold` may be given by
    position.

    Qiao et al., [Prompt Gradient Projection for Continual
    Learning](https://openreview.net/forum?id=EH2O3h7sBI), ICLR 2024. The form "null-space" is from
    Lu et al., [Visual Prompt Tuning in Null Space for Continual
    Learning](https://arxiv.org/abs/2406.05658), NeurIPS 2024.

    Attributes:
        subspaces (dict): The protected subspaces by name. Each has a `basis` of the shape (heads or
            1, dimension, rank).
    """

    Options = ProjectionOptions
    options: ProjectionOptions
    replayable = True

    def __init__(self, *values: Any, **keywords: Any) -> None:
        super().__init__(*values, **keywords)
        self.subspaces: dict[str, Subspace] = {}
        self._sums = GramSums({})
        self._starts: dict[str, Tensor] = {}  # The protected prompts as the stage found them.
        self._projector = StepProjector([])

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
        self._sums, self._starts, self._projector = GramSums({}), state["starts"], StepProjector([])
        self._sums.grams = state["grams"]

    def resume(self, strategy: StrategyView) -> None:
        super().resume(strategy)
        device = float64_device(strategy.device)
        for subspace in self.subspaces.values():
            subspace.basis = subspace.basis.to(device)
        if self.stage_updates:
            grams = self._sums.grams
            self._open_stage(strategy, self._starts)
            self._sums.grams = {
                space: {source: gram.to(device) for source, gram in found.items()}
                for space, found in grams.items()
            }

    def begin_stage(self, strategy: StrategyView) -> None:
        self._open_stage(strategy, {})
        if not self.subspaces:  # A model that breaks the protocol fails before training.
            self._add_images(GramSums(self._sums.spaces), strategy, 1)

    def before_update(self, strategy: StrategyView, **kwargs: Any) -> None:
        self._projector.before_step()

    def after_update(self, strategy: StrategyView, **kwargs: Any) -> None:
        if self.options.project_step:
            self._projector.after_step()

    def after_training_iteration(self, strategy: StrategyView, **kwargs: Any) -> None:
        if is_online(strategy.experience):
            # No image can be kept for later, so evenly spaced minibatches are read as they pass.
            updates, count = self.options.consolidate_every, self.options.num_samples
            x, stride = strategy.mb_x[:count], math.ceil(updates * strategy.train_mb_size / count)
            if (updates - 1 - self.stage_updates) % stride == 0:
                self._sums.add(strategy.model, x, shard_of(strategy))
        super().after_training_iteration(strategy, **kwargs)

    def consolidate(self, strategy: StrategyView, workers: int) -> None:
        if not is_online(strategy.experience):
            self._add_images(self._sums, strategy, self.options.num_samples, workers)
        for space, grams in self._sums.result().items():
            gram = _COMBINE[self.options.space](grams)
            if space not in self.subspaces:
                self.subspaces[space] = Subspace(len(gram), gram.shape[-1], gram.device)
            subspace = self.subspaces[space]
            of_keys, options = self._sums.spaces[space].kind == "pool_keys", self.options
            if options.form == "null-space":  # Each task counts by its energy.
                energy = subspace.cut(gram * grams[0].diagonal(0, 1, 2).sum(1)[:, None, None])
            else:
                share = options.pool_key_threshold if of_keys else options.threshold
                energy = subspace.extend(gram, share)
            self.log(strategy, f"Projection_Rank/{space}", sum(subspace.ranks) / len(gram))
            self.log(strategy, f"Projection_Energy/{space}", energy.mean().item())
        self._sums, self._starts, self._projector = GramSums({}), {}, StepProjector([])

    def _open_stage(self, strategy: StrategyView, saved_starts: dict[str, Tensor]) -> None:
        prompts = [
            prompt
            for prompt in list_prompts(strategy.model)
            if self.options.protect_values or not prompt.is_weighted
        ]
        self._sums = GramSums({prompt.space: prompt for prompt in prompts})
        names = {id(parameter): name for name, parameter in strategy.model.named_parameters()}
        self._starts, protected = {}, []
        for prompt in prompts:
            if prompt.space in self.subspaces and prompt.parameter.requires_grad:
                name = names[id(prompt.parameter)]
                start = as_float64(prompt.parameter.detach()).clone()
                start = self._starts[name] = grown(saved_starts.get(name, start), start)
                protected.append(Protected(prompt, start, self._basis(prompt.space)))
        is_null_space = self.options.form == "null-space"
        self._projector = StepProjector(protected, self.options.strength if is_null_space else None)

    def _basis(self, space: str) -> Tensor:
        subspace = self.subspaces[space]
        return (
            subspace.random_basis(zlib.crc32(space.encode()))
            if self.options.space == "random"
            else subspace.basis
        )

    def _add_images(
        self, sums: GramSums, strategy: StrategyView, count: int, workers: int = 0
    ) -> None:
        for x, _, shard in ImageSet.of_task(strategy, workers)[:count].batches():
            sums.add(strategy.model, x, shard)
