"""Convert what earlier releases stored to the current format."""

import re
from collections.abc import Iterable
from typing import Any

from avl_prompts.storage.files import EVENTS_SUFFIX

SETTINGS_VERSION = 3
"""The version of a run's or a comparison's settings, stored as `defaults_version`."""
_PAPER_WEIGHTS = {"paper": "orig_in21k", "paper-dino": "dino", "paper-sam": "sam_in1k"}
_QUICK_GELU = r"_clip_\d+\.(openai|metaclip_(2pt5b|400m)|dfn[25]b)$"  # They were run with GELU.
_MODELS = ("CLIPModel", "DualPromptModel", "L2PModel", "SinglePromptModel")


def by_class_name(named: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """Name plugins or metrics for a checkpoint. Each repeat of a name gets one more plus sign."""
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
        from avl_prompts.storage.earlier_statistics import upgrade_statistics  # It needs torch.

        _move_optimizer_settings(state)
        upgrade_statistics(state)
        if "DriftLimit" in state["plugins"]:
            counts = state["weights"].get("head.statistics.counts")
            state["plugins"]["DriftLimit"] = {"images": 0 if counts is None else int(counts.sum())}
    return state


def upgraded_run_settings(settings: dict[str, Any]) -> dict[str, Any]:
    """The settings in `run.json` or `results.json`, as they would be recorded today.

    Three entries say what else sets an earlier run apart: its `former_defaults`, the settings that
    were left `unrecorded`, and its `release` if the method has been corrected since.
    """
    if "backbone_fingerprint" in settings:
        return settings
    release = "0.2.0" if "defaults_version" in settings else "0.1.0"
    settings = dict(settings if "defaults_version" in settings else _named_as_flags(settings))
    version, seed = settings["defaults_version"], settings.get("seed", 0)
    settings |= {
        "split_seed": seed,  # The run's seed split a folder.
        "former_defaults": _former_defaults(version, settings) | {"split_seed": seed},
        "unrecorded": ["backbone_fingerprint", *(["split", "bit_depth"] if version < 2 else [])],
    }
    is_corrected = _is_corrected_since(settings)
    settings.pop("activation", None)
    return settings | ({"release": release} if is_corrected else {})


def upgraded_comparison(content: dict[str, Any]) -> dict[str, Any]:
    """Runs that have yet to begin get the defaults of those that have."""
    for method in content["methods"] if content["defaults_version"] < 3 else ():
        flags = content["flags"] | method["flags"] | {"method": method["name"]}
        has_shared = content["flags"].keys() & {"prompts.schedule", "grid.prompts.schedule"}
        if has_shared and method["name"].removesuffix("-pgp") in ("l2p", "dualprompt"):
            method["flags"]["prompts.schedule"] = "constant"  # They did not take it.
        method["former_defaults"] = _former_defaults(content["defaults_version"], flags)
    return content


def events_pattern(settings: dict[str, Any]) -> str:
    """Release 0.1.0 gave a run's TensorBoard events no suffix to tell them from a user's."""
    return "events.out.tfevents.*" + (
        "" if settings.get("defaults_version") == 1 else EVENTS_SUFFIX
    )


def _former_defaults(version: int, run: dict[str, Any]) -> dict[str, Any]:
    """The defaults of this run that have since changed, by flag. None stands for an unset flag."""
    method, preset, is_digits = run.get("method"), run.get("preset"), run.get("data") == "digits"
    is_paper, is_stream = preset in _PAPER_WEIGHTS, run.get("scenario") in ("online", "task-free")
    former: dict[str, Any] = {"clip.schedule": "cosine", "prompts.min_first_task": 0}
    former["statistics.features"] = "random"
    if is_stream:
        former["prompts.drift_limit"] = None
    if method == "ranpac":
        former["prompts.schedule"] = "cosine"
    if is_paper:
        former |= dict.fromkeys(("pixel_mean", "pixel_std", "interpolation")) | {"test_crop": 0.875}
    if is_paper and method in ("coda", "inflora", "ranpac", "simplecil"):
        former["backbone"] = f"vit_base_patch16_224.{_PAPER_WEIGHTS[str(preset)]}"
        former["min_crop_area"] = 0.8 if is_digits else None
    if version > 1:
        return former
    former |= {"split": "exact", "bit_depth": 16, "max_grad_norm": 1.0, "prompts.keys": "learned"}
    former |= {"statistics.size": 2000, "projection.protect_values": not is_paper}
    former |= dict.fromkeys(("clip.weight_decay", "clip.first_task_weight_decay"))
    if method == "best":
        former |= {"lr": 0.02, "prompts.rank": 0, "flip": not is_digits}
    if is_stream and run.get("projection"):
        former["consolidate_every"] = 300  # The contrast had projection's interval.
    return former


def _is_corrected_since(settings: dict[str, Any]) -> bool:
    """Whether the same settings compute something else today, so that it is no run of today's."""
    prompts, clip = settings.get("prompts") or {}, settings.get("clip") or {}
    has_small_tasks = settings.get("shots") or settings.get("first_task_classes")
    return bool(
        (prompts.get("schedule") == "epochs" and settings["epochs"] > 1)
        or {"rank", "threshold", "num_samples"} <= prompts.keys()  # InfLoRA, or a subclass.
        or clip.get("image_prompt_start") == "uniform"
        or (settings["defaults_version"] < 2 and re.search(_QUICK_GELU, str(settings["backbone"])))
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


def _move_optimizer_settings(state: dict[str, Any]) -> None:
    """A plugin held the schedule, and the optimizer its momentum and decay. All are options now."""
    options, own = state["settings"]["options"], state["settings"]["options"]["optimizer_options"]
    options["momentum"], decay = own.pop("momentum", 0.9), own.pop("weight_decay", 0)
    if options.get("weight_decay") is None:
        options["weight_decay"] = decay
    state["plugins"].pop("TaskSchedule", None)
    if (plugin := state["settings"]["plugins"].pop("TaskSchedule", None)) is not None:
        by_epoch, cosine, scale = map(plugin.get, ("by_epoch", "cosine", "first_scale"))
        options["schedule"] = "epochs" if by_epoch else "cosine" if cosine else "constant"
        if scale not in (None, 1):
            options.setdefault("first_task_lr", float(f"{scale * options['lr']:.12g}"))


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
