"""Check that a strategy's settings match those of the checkpoint that it loads."""

from collections.abc import Collection
from functools import partial
from typing import TYPE_CHECKING, Any

from avl_prompts.backbones.frozen import check_same_backbone
from avl_prompts.backbones.hardware import precision_of
from avl_prompts.config.options import Options
from avl_prompts.config.values import differences
from avl_prompts.data.transforms import CropAndFlip
from avl_prompts.plugins.base import StatefulPlugin

if TYPE_CHECKING:
    from avl_prompts.training.base import Strategy


def stored_settings(strategy: "Strategy") -> dict[str, Any]:
    """The options as they act: a user may have changed the strategy's attributes since."""
    model, optimizer = strategy.network, strategy.optimizer
    acting = {
        "image_size": strategy.preprocess.size,
        "test_crop": strategy.preprocess.test_crop,
        "precision": precision_of(model.backbone.dtype),
        "lr": strategy.lr,
        "train_mb_size": strategy.train_mb_size,
        "train_epochs": strategy._train_epochs,
        "augment": described_augment(strategy.augment),
        "max_grad_norm": strategy.max_grad_norm,
        "optimizer": type(optimizer).__name__,
        "momentum": optimizer.defaults.get("momentum", strategy.options.momentum),
        "weight_decay": strategy.decay_in_use,
        "optimizer_options": {
            name: value
            for name, value in optimizer.defaults.items()
            if name in ("betas", "eps", "nesterov", "amsgrad")
        },
    }
    return {
        "model": type(model).__name__,
        "package": type(model).__module__.partition(".")[0],
        "options": model.stored_options() | acting,
        "plugins": {
            name: plugin.stored_options() if isinstance(plugin, StatefulPlugin) else {}
            for name, plugin in strategy.saved_plugins.items()
        },
    }


def inherit_options(strategy: "Strategy", saved: dict[str, Any], allow: Collection[str]) -> None:
    """Where a default has changed and the user has set nothing, the checkpoint's value holds."""
    for name, plugin in strategy.saved_plugins.items():
        if isinstance(plugin, StatefulPlugin):
            plugin.inherit_options(strategy, saved["plugins"].get(name, {}))
    if saved["model"] != type(strategy.network).__name__:
        return
    changed = {*allow, "flip"} if "augment" in allow else allow
    kept = {
        k: v for k, v in (strategy.Options.absent() | saved["options"]).items() if k not in changed
    }
    inherited = strategy.Options.inherited(strategy.given, kept)
    width = strategy.network.backbone.width
    options: Any = strategy.Options.at_width(width, {**strategy.given, **inherited})
    if options.lr != strategy.options.lr:
        strategy.lr = options.lr
    strategy.options = strategy.network.options = options
    strategy.max_grad_norm = inherited.get("max_grad_norm", strategy.max_grad_norm)
    if "flip" in inherited and strategy.augment is strategy._default_augment is not None:
        augment = CropAndFlip(options.min_crop_area, options.flip)
        strategy.augment = strategy._default_augment = augment


def check_fits(strategy: "Strategy", state: dict[str, Any], allow: Collection[str]) -> Any:
    """Returns the activation that the checkpoint's backbone had."""
    specs = strategy.Options.specs()
    changeable = [*(name for name in specs if specs[name].kind == "training"), "augment"]
    if unknown := sorted({*allow} - {*changeable, *state["unsaved_plugins"]}):
        raise ValueError(f"allow cannot take {unknown}. It takes {', '.join(changeable)}.")
    if changed := _changes(strategy, state["settings"], changeable):
        raise ValueError(f"The checkpoint has other settings: {changed}")
    activation = check_same_backbone(state["backbone"], strategy.network)
    if changed := _changes(strategy, state["settings"], allow):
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
    if strategy.network.head.out_features < count:
        raise ValueError(
            f"The checkpoint has {count} classes, more than the strategy's head. Build the "
            "strategy with at least that many."
        )
    if strategy.options.TAKES_CLASS_NAMES and strategy.class_names[:count] != names:
        raise ValueError(f"class_names must begin with the checkpoint's: {names}")
    return activation


def _changes(strategy: "Strategy", saved: dict[str, Any], ignored: Collection[str]) -> str:
    now = stored_settings(strategy)
    if saved["model"] != now["model"]:
        return f"model was {saved['model']!r} and is now {now['model']!r}"
    old, new = _compared(strategy.Options, saved["options"], now["options"])
    for side, settings in ((old, saved), (new, now)):
        side |= {"plugins": sorted(settings["plugins"]), **settings["plugins"]}
    for name, plugin in strategy.saved_plugins.items():
        if name in saved["plugins"]:
            options = plugin.Options if isinstance(plugin, StatefulPlugin) else None
            old[name], new[name] = _compared(options, old[name], new[name]) if options else ({}, {})
    return differences(old, new, [*ignored, *saved.get("unrecorded", ())])


def _compared(options: type[Options], *sides: dict[str, Any]) -> list[dict[str, Any]]:
    """The saved options and today's, without those that are free to differ as they do."""
    saved, now = options.absent() | sides[0], sides[1]
    free = {
        name
        for name, spec in options.specs().items()
        if spec.kind == "indirect" or (spec.grows and now[name] > saved[name])
    }
    return [{k: v for k, v in side.items() if k not in free} for side in (saved, now)]


def described_augment(augment: Any) -> str | None:
    """By its repr, unless that holds an address, which changes from run to run."""
    if augment is None:
        return None
    function = augment.func if isinstance(augment, partial) else augment
    name = getattr(function, "__name__", type(function).__name__)
    return name if " at 0x" in repr(augment) else repr(augment)
