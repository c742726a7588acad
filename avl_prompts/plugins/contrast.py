"""The knowledge-accumulating contrastive prompt as an Avalanche plugin."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts import losses
from avl_prompts.backbones.hardware import as_float64, float64_device
from avl_prompts.config.plugins import ContrastOptions
from avl_prompts.distributed import Shard, copy_from_main, shard_of
from avl_prompts.heads.base import as_head
from avl_prompts.models.probing import HeadInput, evaluating, find_head, run_with, stop_at_head
from avl_prompts.models.prompt_model import PromptModel
from avl_prompts.models.versions import current_version, grown
from avl_prompts.optimizers import add_parameters
from avl_prompts.plugins.base import StagedPlugin
from avl_prompts.plugins.projection.activations import list_prompts
from avl_prompts.view import StrategyView

LOSSES: dict[str, Callable[[int], nn.Module]] = {
    "simsiam": lambda width: losses.SimSiamLoss(),
    "infonce": lambda width: losses.InfoNCELoss(),
    "barlow": lambda width: losses.BarlowTwinsLoss(),
    "vicreg": lambda width: losses.VICRegLoss(),
    "podnet": lambda width: losses.PODNetLoss(),
    "vid": losses.VIDLoss,
    "afc": losses.AFCLoss,
}
_TERMS = ("Loss_Contrast", "Loss_Previous")


class _BatchNorm(nn.BatchNorm1d):
    """A batch of one has no variance, so it is normalised with the running statistics."""

    def forward(self, x: Tensor) -> Tensor:
        if len(x) > 1:
            return super().forward(x)
        assert self.running_mean is not None
        assert self.running_var is not None
        statistics = self.running_mean, self.running_var
        return F.batch_norm(x, *statistics, self.weight, self.bias, eps=self.eps)


class ContrastHeads(nn.Module):
    """A linear projector to half the width with batch normalisation, and a square predictor.

    `previous_projector` is None until `freeze_projector` is called.
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        half = max(width // 2, 1)
        self.projector = nn.Sequential(nn.Linear(width, half, bias=False), _BatchNorm(half))
        self.predictor = nn.Linear(half, half)
        self.previous_projector: nn.Module | None = None

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """The projector's output z, and the predictor's q."""
        z = self.projector(features)
        return z, self.predictor(z)

    @torch.no_grad()
    def targets(self, previous_features: Tensor) -> list[Tensor]:
        """The features through the projector, and through the previous one if there is one."""
        projectors = (self.projector, self.previous_projector)
        return [projector(previous_features) for projector in projectors if projector is not None]

    def freeze_projector(self) -> None:
        self.previous_projector = copy.deepcopy(self.projector).requires_grad_(False).eval()
        self.previous_projector.zero_grad()


class PromptContrastPlugin(StagedPlugin):
    """Pulls an image's features under the current prompt towards those under the previous one.

    With v and v' the two features, W the projector and q = predictor(W v), the second task adds
    `contrast_weight * loss(q, W v')` to the loss. Later tasks also add `previous_weight * loss(q,
    W' v')`, where W' is W at the end of the previous task. No gradient passes through a target.
    After each task, the unweighted means of these terms are logged.

    It works with any Avalanche strategy whose model has the methods `prompt_parameters` and
    `prompt_activations`, as a `PromptModel` does.

    Its keywords are the fields of `ContrastOptions`, of which the two weights may be given by
    position. `loss` may also be a module that takes (prediction, target), whose parameters are then
    trained too. A `losses.Distillation` gives the single term `loss(v, v')`.

    The method is from the anonymous paper "Knowledge Accumulating Contrastive Prompt for Continual
    Learning".
    """

    Options = ContrastOptions
    options: ContrastOptions
    replayable = True

    def __init__(self, *values: Any, **keywords: Any) -> None:
        self._own_loss = (
            keywords.pop("loss") if isinstance(keywords.get("loss"), nn.Module) else None
        )
        super().__init__(*values, **keywords)
        if (own := self._own_loss) is not None and type(own).__module__ != losses.__name__:
            self.replayable = vars(type(own)).get("replayable", False)
        self.previous_prompts: dict[str, Tensor] = {}
        # Both are built at the first step, which tells the width of the features.
        self.loss: nn.Module | None = None
        self.heads: ContrastHeads | None = None
        self._width: int | None = None
        self._tap: HeadInput | None = None
        self._features: Tensor | None = None
        self._sums: Any = 0
        self._steps = 0

    @property
    def has_trained_projector(self) -> bool:
        return self.heads is not None and self.consolidations >= 2

    def stored_options(self) -> dict[str, Any]:
        own = {} if self._own_loss is None else {"loss": type(self._own_loss).__name__}
        return super().stored_options() | own

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {
            "width": self._width,
            "modules": self._modules().state_dict(),
            "previous_prompts": self.previous_prompts,
            "sums": self._sums,
            "steps": self._steps,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        super().load_state_dict(state)
        self.previous_prompts, self._sums = state["previous_prompts"], state["sums"]
        self._steps, self._width, self.heads, self.loss = state["steps"], None, None, None
        if state["width"] is not None:
            self._build(state["width"], torch.device("cpu"))
            if self.heads and any("previous_projector" in name for name in state["modules"]):
                self.heads.freeze_projector()
            self._modules().load_state_dict(state["modules"])

    def resume(self, strategy: StrategyView) -> None:
        super().resume(strategy)
        self._modules().to(strategy.device)
        self._sums = self._sums.to(float64_device(strategy.device)) if self._steps else 0
        current = dict(strategy.model.named_parameters())
        self.previous_prompts = {
            name: grown(saved, current[name]) for name, saved in self.previous_prompts.items()
        }

    def named_parameters(self) -> dict[str, Tensor]:
        return dict(self._modules().named_parameters())

    def before_training_exp(self, strategy: StrategyView, **kwargs: Any) -> None:
        super().before_training_exp(strategy, **kwargs)
        self._join_optimizer(strategy)  # Avalanche's strategies may have rebuilt its groups.

    def begin_stage(self, strategy: StrategyView) -> None:
        model = strategy.model
        find_head(model, self.options.head)
        # Taken now rather than at the last stage's end, so that DualPrompt's new expert, which
        # starts as a copy, stands for the previous one.
        version = current_version(model, self.options.head)
        if not (version and isinstance(model, PromptModel)):  # In those, all that trains counts.
            listed = {id(prompt.parameter) for prompt in list_prompts(model)}
            version = {k: v for k, v in version.items() if id(model.get_parameter(k)) in listed}
        self.previous_prompts = version if self.consolidations else {}

    def before_forward(self, strategy: StrategyView, **kwargs: Any) -> None:
        if self._tap is not None:
            self._tap.close()  # The last forward pass raised.
        self._tap = HeadInput(strategy.model, self.options.head)

    def after_forward(self, strategy: StrategyView, **kwargs: Any) -> None:
        assert self._tap is not None
        tap, self._tap = self._tap, None
        self._features = tap.take()
        if self.loss is None:
            self._build(self._features.shape[1], self._features.device)
            copy_from_main(self.named_parameters().values())
            self._join_optimizer(strategy)

    def before_backward(self, strategy: StrategyView, **kwargs: Any) -> None:
        features, self._features = self._features, None
        assert features is not None
        shard = shard_of(strategy)
        if isinstance(self.loss, losses.Distillation) and features.requires_grad:
            self.loss.observe(*_over_all_ranks(features, strategy.loss, shard))
        if not self.consolidations:
            return
        # Batch normalisation and several of the losses need the whole minibatch.
        pair = features.float(), self._previous_features(strategy).float()
        terms = self._terms(*map(shard.gather, pair))
        weights = self.options.contrast_weight, self.options.previous_weight
        for weight, term in zip(weights, terms, strict=False):
            strategy.loss = strategy.loss + weight * term
        self._sums += as_float64(torch.stack(terms).detach())

    def after_training_iteration(self, strategy: StrategyView, **kwargs: Any) -> None:
        self._steps += bool(self.consolidations)
        super().after_training_iteration(strategy, **kwargs)

    def consolidate(self, strategy: StrategyView, workers: int) -> None:
        if self._steps:
            for name, mean in zip(_TERMS, (self._sums / self._steps).tolist(), strict=False):
                self.log(strategy, name, mean)
            if self.heads is not None:
                self.heads.freeze_projector()
        if isinstance(self.loss, losses.Distillation):
            self.loss.consolidate()
        self._sums, self._steps = 0, 0

    def _terms(self, features: Tensor, previous: Tensor) -> list[Tensor]:
        assert self.loss is not None
        if self.heads is None:
            return [self.loss(features, previous)]
        _, prediction = self.heads(features)
        return [self.loss(prediction, target) for target in self.heads.targets(previous)]

    def _previous_features(self, strategy: StrategyView) -> Tensor:
        model = strategy.model
        forward = partial(run_with, model, self.previous_prompts, strategy.forward)
        with evaluating(model):
            features = stop_at_head(model, self.options.head, forward)
        return as_head(find_head(model, self.options.head)).last_layer(features)

    def _build(self, width: int, device: torch.device) -> None:
        own, self._width = self._own_loss, width
        # The run's batches and crops stay the same as without the plugin.
        with torch.random.fork_rng(devices=[]):
            self.loss = LOSSES[self.options.loss](width) if own is None else own
            if not isinstance(self.loss, losses.Distillation):
                self.heads = ContrastHeads(width)
        self._modules().to(device)

    def _modules(self) -> nn.Module:
        modules = {"heads": self.heads, "loss": self.loss}
        return nn.ModuleDict({name: m for name, m in modules.items() if m is not None})

    def _join_optimizer(self, strategy: StrategyView) -> None:
        add_parameters(strategy.optimizer, self.named_parameters().items())


def _over_all_ranks(features: Tensor, loss: Tensor, shard: Shard) -> tuple[Tensor, Tensor]:
    """The whole minibatch's features, and a stand-in for its loss that has the same gradient."""
    if shard.ranks == 1:
        return features, loss
    (gradient,) = torch.autograd.grad(loss, features, retain_graph=True)
    whole = shard.gather(features.detach()).requires_grad_()
    return whole, (whole * shard.gather(shard.weight * gradient)).sum()
