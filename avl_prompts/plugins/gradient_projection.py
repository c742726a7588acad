"""Prompt Gradient Projection (Qiao et al., 2024) as an Avalanche plugin."""

from typing import Any, Literal

import torch
from avalanche.core import SupervisedPlugin
from avalanche.evaluation.metric_results import MetricValue
from torch import Tensor

from avl_prompts.checks import check_choice, check_counts, check_fractions
from avl_prompts.data.experiences import check_offline, image_batches
from avl_prompts.plugins.spaces import collect_grams, from_rows, list_prompts, parameter_rows
from avl_prompts.plugins.subspace import Subspace, stacked, summed
from avl_prompts.protocol import Prompt

_COMBINE = {"stacked": stacked, "summed": summed}


class GradientProjectionPlugin(SupervisedPlugin):
    """Keep changes to prompts orthogonal to the activations of earlier experiences.

    Works with any strategy whose model follows `avl_prompts.protocol.Prompted`. After each
    experience it logs every basis's rank and captured energy, as means over attention heads.

    Args:
        threshold: The share of an experience's activation energy to protect, for token prompts
            and prefixes.
        pool_key_threshold: The same for the keys of a prompt pool.
        space: How a space with several sources, such as patch tokens and prompts, joins them.
            "stacked" protects each. "summed" is the paper's, and protects only their sum.
        protect_values: Whether value prefixes are protected too. The paper protects only keys.
        project_step: Whether the optimizer's step is projected as well as the gradient. The
            paper projects only the gradient, which Adam, momentum and weight decay undo in part.
        num_samples: How many of an experience's images its activations are taken from.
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
    ) -> None:
        super().__init__()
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
        self._spaces: dict[str, Prompt] = {}  # One prompt of each, for its kind and shape.
        self._starts: list[tuple[Prompt, Tensor]] = []

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        check_offline(strategy.experience)
        if strategy.clock.train_exp_counter == 0 and self.subspaces:
            raise ValueError(
                "This GradientProjectionPlugin holds the bases of another strategy's run. "
                "Give each strategy a plugin of its own."
            )
        prompts = [
            prompt
            for prompt in list_prompts(strategy.model)
            if self.protect_values or prompt.kind != "prefix_values"
        ]
        self._spaces = {prompt.space: prompt for prompt in prompts}
        if not self.subspaces:
            self._grams(strategy, [0])  # A model that breaks the protocol fails before training.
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

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        # A private generator: the run's batches and crops are the same without the plugin.
        seed = (torch.initial_seed() + strategy.clock.train_exp_counter) % 2**63
        order = torch.randperm(
            len(strategy.experience.dataset), generator=torch.Generator().manual_seed(seed)
        )
        indices = order[: self.num_samples].tolist()
        for space, grams in self._grams(strategy, indices, kwargs.get("num_workers", 0)).items():
            gram = _COMBINE[self.space](grams)
            if space not in self.subspaces:
                self.subspaces[space] = Subspace(len(gram), gram.shape[-1], gram.device)
            subspace = self.subspaces[space]
            kind = self._spaces[space].kind
            threshold = self.pool_key_threshold if kind == "pool_keys" else self.threshold
            energy = subspace.extend(gram, threshold)
            self._log(strategy, f"Projection_Rank/{space}", sum(subspace.ranks) / len(gram))
            self._log(strategy, f"Projection_Energy/{space}", energy.mean().item())
        self._starts = []

    def _protected_part(self, change: Tensor, prompt: Prompt) -> Tensor:
        rows = parameter_rows(change, prompt.kind)
        return from_rows(self.subspaces[prompt.space].component(rows), prompt)

    def _grams(
        self, strategy: Any, indices: list[int], workers: int = 0
    ) -> dict[str, list[Tensor]]:
        dataset = strategy.experience.dataset.subset(indices)
        batches = image_batches(dataset, strategy.train_mb_size, strategy.device, workers)
        return collect_grams(strategy.model, batches, self._spaces)

    def _log(self, strategy: Any, name: str, value: float) -> None:
        step = strategy.clock.train_iterations
        strategy.evaluator.publish_metric_value(MetricValue(self, name, value, step))
