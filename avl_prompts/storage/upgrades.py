"""Convert what earlier releases stored to the current format."""

import re
from collections.abc import Iterable
from typing import Any

_MODELS = ("CLIPModel", "DualPromptModel", "L2PModel", "SinglePromptModel")


def by_class_name(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """As a checkpoint names plugins and metrics: each repeat of a name gets one more plus sign."""
    found: dict[str, Any] = {}
    for name, value in named:
        while name in found:
            name += "+"
        found[name] = value
    return found


def upgraded_checkpoint(state: dict[str, Any], version: int) -> dict[str, Any]:
    if version < 2:
        _name_plugins(state)
        _gather_options(state)
        _add_what_was_not_stored(state)
        _split_metrics(state["metrics"]["metrics"])
    if version < 3:
        _move_schedule(state["settings"])
        if "DriftLimit" in state["plugins"]:
            counts = state["weights"].get("head.statistics.counts")
            state["plugins"]["DriftLimit"] = {"images": 0 if counts is None else int(counts.sum())}
    return state


def upgraded_run_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings in `run.json` or `results.json`, each under the name of its flag."""
    if "backbone_fingerprint" in settings:
        return settings
    release = "0.2.0" if "defaults_version" in settings else "0.1.0"
    settings = settings if "defaults_version" in settings else _named_as_flags(settings)
    added = {"split_seed": settings.get("seed", 0)}  # The run's seed split a folder.
    return settings | added | ({"release": release} if _is_corrected_since(settings) else {})


def _is_corrected_since(settings: dict[str, Any]) -> bool:
    """Whether the same settings compute something else today, so that it is no run of today's."""
    prompts, clip = settings.get("prompts") or {}, settings.get("clip") or {}
    has_small_tasks = settings.get("shots") or settings.get("first_task_classes")
    return bool(
        (prompts.get("schedule") == "epochs" and settings["epochs"] > 1)
        or {"rank", "threshold", "num_samples"} <= prompts.keys()  # InfLoRA, or a subclass.
        or clip.get("image_prompt_start") == "uniform"
        or (prompts.get("drift_limit") and (has_small_tasks or settings["tasks"] > 10))
    )


def _named_as_flags(settings: dict[str, Any]) -> dict[str, Any]:
    method, prompts = str(settings.get("method")), dict(settings.get("prompts") or {})
    settings = settings | {"defaults_version": 1, "prompts": prompts}
    prompts.pop("class_statistics", None)
    if method.startswith("dualprompt"):
        prompts["keys"] = "learned"
    if method.startswith(("clip", "zero-shot")):
        settings |= {"clip": prompts | (settings.get("clip") or {}), "prompts": {}}
    if not (settings.get("statistics") or {}).get("enabled"):
        settings["statistics"] = None
    for group in ("projection", "contrast"):
        if settings.get(group):
            settings[group] = {"enabled": True} | settings[group]
            if settings.get("consolidate_every"):
                settings[group]["consolidate_every"] = settings["consolidate_every"]
    return settings


def _move_schedule(settings: dict[str, Any]) -> None:
    """The schedule's plugin held its curve, which is now the strategy's option alone."""
    plugin = settings["plugins"].get("TaskSchedule", {})
    by_epoch, cosine = plugin.pop("by_epoch", False), plugin.pop("cosine", False)
    if by_epoch or cosine or "first_scale" in plugin:
        settings["options"]["schedule"] = (
            "epochs" if by_epoch else "cosine" if cosine else "constant"
        )


def _name_plugins(state: dict[str, Any]) -> None:
    """Format 1 numbered the plugins, and kept class statistics inside the trained head."""
    settings, names = state["settings"], state["settings"]["plugins"]
    state["plugins"] = by_class_name(zip(names, state["plugins"], strict=True))
    settings["plugins"] = by_class_name((name, settings[name] or {}) for name in names)
    for name in set(names):
        del settings[name]
    owners = list(state["plugins"])
    solved = any("correct_drift" in options for options in settings["plugins"].values())

    def renamed(name: str) -> str:
        name = re.sub(r"^plugin(\d+)\.", lambda number: f"{owners[int(number[1])]}.", name)
        return re.sub(r"^head\.(?!statistics\.)", "head.trained.", name) if solved else name

    state["weights"] = {renamed(name): value for name, value in state["weights"].items()}
    state["frozen"] = list(map(renamed, state["frozen"]))
    for group in state["optimizer"]:
        group |= {"state": [[renamed(name), own] for name, own in group["state"]], "others": []}


def _gather_options(state: dict[str, Any]) -> None:
    old = state["settings"]
    model, plugins, _ = map(old.pop, ("model", "plugins", "parameter_groups"))
    options = old.pop("prompts") | old | {"flip": "flip=False" not in str(old["augment"])}
    if model == "DualPromptModel":
        options["keys"] = "learned"
    if model == "SinglePromptModel":
        options |= {"layers": [*options["lengths"]], "lengths": [*options["lengths"].values()]}
    state["settings"] = {
        "model": model,
        "package": "avl_prompts" if model in _MODELS else "",
        "options": options,
        "plugins": plugins,
        "unrecorded": ["image_lr_scale"],
    }


def _add_what_was_not_stored(state: dict[str, Any]) -> None:
    state["classes"]["origins"] = [[i, None] for i in range(len(state["classes"]["history"]))]
    state["backbone"]["built_as"], state["found_names"], state["loss_scale"] = None, {}, {}
    state["solved"] = None
    trained = state["clock"]["train_iterations"]
    side = state["extra"].get("image_side") if isinstance(state["extra"], dict) else None
    state["images"] = {  # It took all floats as prepared, and all 16-bit files as 16-bit values.
        **{"stated": "prepared", "guessed": None, "model_scale": "prepared"},
        **{"shapes": [[side, side]] if side else [], "bit_depth": 16},
        "exactly_split": state["classes"]["seen"].nonzero()[:, 0].tolist() if trained else [],
    }


def _split_metrics(metrics: dict[str, Any]) -> None:
    for name, saved in metrics.items():
        if saved and "part" in saved:
            attributes = {"train_exp_id": saved["train_exp_id"]}
            if saved["part"] == "forward_transfer":
                attributes["at_init"] = not saved["values"]["initial"]
            metrics[name] = {"attributes": attributes, "parts": {saved["part"]: saved["values"]}}
