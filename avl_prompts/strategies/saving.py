"""A strategy's whole state, out and back in."""

import inspect
import warnings
from collections.abc import Collection
from functools import partial
from typing import Any

import torch
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor

from avl_prompts.backbones.identity import check_same_backbone, identify
from avl_prompts.evaluation.history import load_metric_state, metric_state
from avl_prompts.optimizers import unnamed
from avl_prompts.snapshot import Snapshot
from avl_prompts.storage.settings import differences

# What may differ from the checkpoint if the user says so. None of it shapes what was learned.
CHANGEABLE = (
    *("lr", "train_mb_size", "train_epochs", "augment", "max_grad_norm", "precision"),
    *("test_crop", "recent_batches", "weight_decay", "first_task_weight_decay"),
)


def collect_state(strategy: Any) -> dict[str, Any]:
    if strategy.mid_training:
        raise RuntimeError(
            "Cannot save part-way through a call of train: the state is not whole. Save between "
            "calls, such as on slices of a long stream."
        )
    if unsaved := _unsaved_plugins(strategy):
        warnings.warn(
            f"The state of {', '.join(unsaved)} is not saved, for want of state_dict and "
            "load_state_dict methods. load will need allow= to go on without it.",
            stacklevel=3,
        )
    model, device = strategy.model, strategy.device
    return {
        "backbone": identify(model),
        "class_names": strategy.names.given if strategy.takes_class_names else strategy.class_names,
        "found_names": strategy.names.found,
        "images": strategy.reader.state_dict(),
        "num_classes": model.head.out_features,
        "settings": _settings(strategy),
        "weights": model.state_dict(),
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "classes": strategy.classes.state_dict(),
        "plugins": [plugin.state_dict() for plugin in _saved_plugins(strategy)],
        "unsaved_plugins": unsaved,
        "optimizer": strategy.optimizer_state.collect(
            strategy.optimizer, named_parameters(strategy)
        ),
        "metrics": metric_state(strategy.evaluator),
        "clock": {name: n for name, n in vars(strategy.clock).items() if isinstance(n, int)},
        "random": {"cpu": torch.get_rng_state()}
        | ({"cuda": torch.cuda.get_rng_state(device)} if device.type == "cuda" else {}),
    }


def restore_state(strategy: Any, state: dict[str, Any], allow: Collection[str]) -> None:
    """A checkpoint that is refused changes nothing."""
    snapshot = Snapshot([strategy, *strategy.plugins], strategy.device, skip=[strategy.queries])
    try:
        allow = [allow] if isinstance(allow, str) else allow
        _inherit_defaults(strategy, state["settings"], allow)
        activation = _check(strategy, state, allow)
        _load(strategy, state)
        strategy.model.backbone.use_activation(activation)
    except BaseException:
        snapshot.restore()
        raise


def _inherit_defaults(strategy: Any, saved: dict[str, Any], allow: Collection[str]) -> None:
    """Where a default has changed and the user has set nothing, the checkpoint's value holds."""
    if saved["model"] == type(strategy.model).__name__:
        strategy.inherit_defaults({k: v for k, v in saved.items() if k not in allow})
    for plugin in strategy.plugins:
        if hasattr(plugin, "inherit_defaults") and (own := saved.get(type(plugin).__name__)):
            plugin.inherit_defaults(own)


def _load(strategy: Any, state: dict[str, Any]) -> None:
    model, optimizer = strategy.model, strategy.optimizer
    others = unnamed(optimizer, named_parameters(strategy))
    try:
        model.restore(state["weights"])
    except RuntimeError as error:
        raise ValueError(f"The checkpoint does not fit the model: {error}") from error
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name not in state["frozen"]).grad = None
    strategy.classes.load_state_dict(state["classes"])
    if not strategy.takes_class_names:
        strategy.class_names = state["class_names"]
    strategy.names.found = state["found_names"]
    strategy.reader.load_state_dict(state["images"])
    for plugin, saved in zip(_saved_plugins(strategy), state["plugins"], strict=True):
        plugin.load_state_dict(saved)
        if hasattr(plugin, "resume"):
            plugin.resume(strategy)
    same_rate = state["settings"]["lr"] == strategy.lr
    named = named_parameters(strategy)
    strategy.optimizer_state.load(optimizer, named, others, state["optimizer"], same_rate)
    load_metric_state(strategy.evaluator, state["metrics"])
    vars(strategy.clock).update(state["clock"])
    torch.set_rng_state(state["random"]["cpu"])
    if strategy.device.type == "cuda" and "cuda" in state["random"]:
        torch.cuda.set_rng_state(state["random"]["cuda"], strategy.device)


def _check(strategy: Any, state: dict[str, Any], allow: Collection[str]) -> Any:
    """Returns the activation that the checkpoint's backbone had."""
    if unknown := sorted({*allow} - {*CHANGEABLE, *state["unsaved_plugins"]}):
        raise ValueError(f"allow cannot take {unknown}. It takes {', '.join(CHANGEABLE)}.")
    saved, now = state["settings"], _settings(strategy)
    grown = ["prompts.num_experts"]
    if now["prompts"].get("pool_size", 0) > saved["prompts"].get("pool_size", 0):
        grown.append("prompts.pool_size")
    if changed := differences(saved, now, [*CHANGEABLE, *grown]):
        raise ValueError(f"The checkpoint has other settings: {changed}")
    activation = check_same_backbone(state["backbone"], strategy.model)
    if changed := differences(saved, now, [*allow, *grown]):
        raise ValueError(
            f"The checkpoint has other settings: {changed}. To train on with the new ones, name "
            "them in load(folder, allow=[...])."
        )
    if lost := [name for name in state["unsaved_plugins"] if name not in allow]:
        raise ValueError(
            f"The checkpoint lacks the state of {', '.join(lost)}, so training would not go on as "
            f"before. Pass allow={lost} to load the rest."
        )
    count, names = state["num_classes"], state["class_names"]
    if strategy.model.head.out_features < count:
        raise ValueError(f"The checkpoint has {count} classes, more than the strategy's head")
    if strategy.takes_class_names and strategy.class_names[:count] != names:
        raise ValueError(f"class_names must begin with the checkpoint's: {names}")
    return activation


def _settings(strategy: Any) -> dict[str, Any]:
    model, preprocess = strategy.model, strategy.preprocess
    plugins = _saved_plugins(strategy)
    return {
        "model": type(model).__name__,
        "prompts": model.settings,
        "image_size": preprocess.size,
        "test_crop": preprocess.test_crop,
        "precision": "bf16" if model.backbone.dtype == torch.bfloat16 else "fp32",
        "scenario": strategy.classes.scenario,
        "recent_batches": strategy.classes.recent_batches,
        "lr": strategy.lr,
        "train_mb_size": strategy.train_mb_size,
        "train_epochs": strategy._train_epochs,
        "augment": _described(strategy.augment),
        "max_grad_norm": strategy.max_grad_norm,
        "optimizer": type(strategy.optimizer).__name__,
        "optimizer_options": {
            name: value
            for name, value in strategy.optimizer.defaults.items()
            if name in ("betas", "eps", "weight_decay", "momentum", "nesterov", "amsgrad")
        },
        **strategy.training_settings,
        "plugins": [type(plugin).__name__ for plugin in plugins],
        **{type(plugin).__name__: getattr(plugin, "settings", None) for plugin in plugins},
    }


def _described(augment: Any) -> str | None:
    """By its repr, unless that holds an address, which changes from run to run."""
    if augment is None:
        return None
    function = augment.func if isinstance(augment, partial) else augment
    name = getattr(function, "__name__", type(function).__name__)
    return name if " at 0x" in repr(augment) else repr(augment)


def _saved_plugins(strategy: Any) -> list[Any]:
    return [plugin for plugin in strategy.plugins if hasattr(plugin, "state_dict")]


def _unsaved_plugins(strategy: Any) -> list[str]:
    return [
        type(plugin).__name__
        for plugin in strategy.plugins
        if not hasattr(plugin, "state_dict")
        and not isinstance(plugin, EvaluationPlugin | PeriodicEval | Clock)
        and not all(map(inspect.isroutine, vars(plugin).values()))
    ]


def named_parameters(strategy: Any) -> dict[str, Tensor]:
    parameters = dict(strategy.model.named_parameters())
    for number, plugin in enumerate(_saved_plugins(strategy)):
        own = plugin.own_parameters() if hasattr(plugin, "own_parameters") else {}
        parameters |= {f"plugin{number}.{name}": value for name, value in own.items()}
    return parameters
