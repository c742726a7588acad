"""Replay a strategy's training steps from a recording, where that cannot change the result."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from avl_prompts import distributed
from avl_prompts.data.transforms import CropAndFlip
from avl_prompts.optimizers import optimized
from avl_prompts.training.foreign import HARMLESS, acting, changed
from avl_prompts.training.graphs import CUDAGraphs, Replayed

if TYPE_CHECKING:
    from avl_prompts.training.template import PromptTemplate

_WITHIN = [
    f"{when}_{part}" for part in ("forward", "backward", "update") for when in ("before", "after")
]
_AROUND = ["before_training_iteration", "after_training_iteration"]
_MOST_UNUSED = 10
_log = logging.getLogger("avl_prompts")


class StepReplay:
    """Runs a strategy's augmentation and its step, each as one CUDA graph if it can.

    A recording lasts until `forget`, or until something that it depends on has changed.
    """

    graphs: Callable[[], CUDAGraphs] | None = None
    """Stands in for CUDA's graphs, on any device. Tests set it."""

    def __init__(self) -> None:
        self._said: set[str] = set()
        self.forget()

    def forget(self) -> None:
        self._recordings: dict[str, tuple[Any, Replayed | None]] = {}
        self._rates: list[Tensor] = []
        self._gradients: list[tuple[Tensor, Tensor | None]] = []
        self._graphs: CUDAGraphs | None = None
        self._unused = 0

    def prepare(
        self, strategy: "PromptTemplate", plain: Callable[[Tensor], Tensor], images: Tensor
    ) -> Tensor:
        augment, preprocess = strategy.augment, strategy.preprocess
        if type(augment) is not CropAndFlip or len(images) < strategy.train_mb_size:
            return plain(images)
        key = augment, strategy.experience.is_augmented, id(preprocess.float_scale)
        return (self._replayed(strategy, "images", plain, [images], key) or plain)(images)

    def step(self, strategy: "PromptTemplate", **kwargs: Any) -> None:
        query, optimizer = (
            strategy.model.backbone.store.held(strategy.mb_x),
            strategy.optimizer,
        )
        inputs, replayed = [*strategy.mbatch, *([] if query is None else [query])], None
        if len(strategy.mb_x) < strategy.train_mb_size:
            self._say("it is short", "The last minibatch of an epoch")
        else:
            step = partial(_step, strategy, kwargs, len(strategy.mbatch))
            replayed = self._replayed(strategy, "step", step, inputs, _dependencies(strategy))
        if replayed is None:
            strategy.training_step(**kwargs)
            return
        was_recorded = replayed.is_recorded
        _take_values(strategy, _values(strategy))  # The last step's autograd graph must be gone.
        with self._rates_as_tensors(strategy):
            _take_values(strategy, replayed(*inputs))
        if not was_recorded:
            self._gradients = [(parameter, parameter.grad) for parameter in optimized(optimizer)]
        for parameter, gradient in self._gradients:  # A short minibatch has replaced them.
            parameter.grad = gradient

    def _replayed(
        self,
        strategy: "PromptTemplate",
        name: str,
        function: Callable[..., Any],
        inputs: list[Tensor],
        key: Any,
    ) -> Replayed | None:
        key = key, [(tensor.shape, tensor.dtype) for tensor in inputs]
        known, replayed = self._recordings.get(name, (None, None))
        if key != known:
            self._unused = 0 if replayed is None or replayed.is_recorded else self._unused + 1
            if self._unused == _MOST_UNUSED:
                self._say("its shapes or settings change before it can be recorded")
            replayed = None
            if (obstacle := _obstacle(strategy, self.graphs is not None)) is not None:
                self._say(obstacle)
            else:
                self._graphs = self._graphs or (self.graphs or CUDAGraphs)()
                replayed = Replayed(function, self._graphs)
        if replayed is not None and not replayed.is_recorded:
            replayed.kept = [*strategy.model.buffers()]
        self._recordings[name] = key, replayed
        if replayed is not None and replayed.obstacle:
            self._say(replayed.obstacle)
            return None
        return replayed

    @contextmanager
    def _rates_as_tensors(self, strategy: "PromptTemplate") -> Iterator[None]:
        """Within it the optimizer can be recorded, and reads its rates from the device."""
        groups, device = strategy.optimizer.param_groups, strategy.mb_x.device
        places: list[Any] = [(group, "lr") for group in groups]
        places += [(strategy.rate_factors, index) for index in range(len(strategy.rate_factors))]
        dtype = torch.float32 if device.type == "cuda" else torch.float64
        self._rates += [
            torch.zeros((), dtype=dtype, device=device) for _ in places[len(self._rates) :]
        ]
        numbers = [owner[name] for owner, name in places]
        for (owner, name), rate in zip(places, self._rates, strict=False):
            owner[name] = rate.fill_(owner[name])
        # For a fused optimizer, this only lifts torch's refusal to record it and a warning.
        switched = [group for group in groups if group.get("capturable") is False]
        vars(strategy.optimizer)["_warned_capturable_if_run_uncaptured"] = True
        for group in switched:
            group["capturable"] = True
        try:
            yield
        finally:
            for (owner, name), number in zip(places, numbers, strict=True):
                owner[name] = number
            for group in switched:
                group["capturable"] = False

    def _say(self, reason: str, subject: str = "The training step") -> None:
        if reason not in self._said:
            self._said.add(reason)
            _log.warning("%s runs without a CUDA graph, because %s.", subject, reason)


def _step(strategy: "PromptTemplate", kwargs: Any, count: int, *inputs: Tensor) -> dict[str, Any]:
    strategy.mbatch = list(inputs[:count])
    with strategy.model.backbone.store.holding(strategy.mb_x, *inputs[count:]):
        strategy.training_step(**kwargs)
    return _values(strategy)


def _values(strategy: "PromptTemplate") -> dict[str, Any]:
    values = {name: getattr(strategy, name) for name in strategy._STEP_VALUES}
    return tree_map_only(Tensor, Tensor.detach, values)


def _take_values(strategy: "PromptTemplate", values: dict[str, Any]) -> None:
    for name, value in values.items():
        setattr(strategy, name, value)


def _dependencies(strategy: "PromptTemplate") -> Any:
    """The Python values that a recorded step holds as constants."""
    clock, optimizer, plugins = strategy.clock, strategy.optimizer, strategy.plugins
    # Between two epochs, another's plugin may have changed anything.
    is_known = all(type(plugin) in HARMLESS or _opts_in(plugin) for plugin in plugins)
    return (
        None if is_known and strategy.online else clock.train_exp_counter,
        None if is_known else clock.train_exp_epochs,
        [(id(plugin), getattr(plugin, "__dict__", {}).get("consolidations")) for plugin in plugins],
        [{k: v for k, v in g.items() if k not in ("params", "lr")} for g in optimizer.param_groups],
        [(id(parameter), parameter.requires_grad) for parameter in optimized(optimizer)],
        strategy.optimizer_state.resets,
        strategy.max_grad_norm,
    )


def _obstacle(strategy: "PromptTemplate", on_any_device: bool) -> str | None:
    """Why the step must not be recorded, as far as that can be told without running it."""
    optimizer, evaluator = strategy.optimizer, strategy.evaluator
    if strategy.device.type != "cuda" and not on_any_device:
        return f"it is on {strategy.device}"
    if distributed.world_size() > 1:
        return "it is shared by several processes"
    if not all(group.get("fused") for group in optimizer.param_groups):
        return f"its {type(optimizer).__name__} was not built with fused=True"
    suspects = acting(strategy.plugins, _WITHIN + _AROUND)
    suspects += acting([*evaluator.metrics, *evaluator.loggers], _WITHIN)
    if not _opts_in(strategy):
        suspects += changed([strategy, strategy._criterion, optimizer, *strategy.model.modules()])
        if any(parameter._backward_hooks for parameter in strategy.model.parameters()):
            return "a parameter has a hook"
    for part in suspects:
        if not _opts_in(part):
            return f"{type(part).__name__} runs code in it that is not declared `replayable = True`"
    return None


def _opts_in(part: Any) -> bool:
    """A subclass has code of its own, so it does not inherit the declaration."""
    own = getattr(part, "__dict__", {})
    return bool(own.get("replayable", vars(type(part)).get("replayable")))
