"""Fill unset flags from the preset, the scenario and the dataset. Imports no torch.

A method's `PRESETS` add to each of those here, under the same name.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from avl_prompts.config.options import wide_defaults
from avl_prompts.config.registry import PLUGINS
from avl_prompts.config.rivals import RanPACOptions
from avl_prompts.data.catalogue import NAMES
from avl_prompts.data.order import order_seed
from avl_prompts.experiments.settings import RunSettings

BACKBONES = {
    "paper": "vit_base_patch16_224.orig_in21k",
    "paper-dino": "vit_base_patch16_224.dino",
    "paper-sam": "vit_base_patch16_224.sam_in1k",
}
_PAPER = {
    "test_crop": 0.875,
    "projection.space": "summed",
    "projection.protect_values": False,
    "projection.project_step": False,
}
_SMALL = {  # A size that a CPU finishes in minutes.
    "backbone": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "image_size": 128,
    "train_per_class": 100,
    "test_per_class": 50,
    "epochs": 2,
    "min_crop_area": 0.3,
}
_DATASETS: dict[str, dict[str, Any]] = {  # Where a dataset's settings differ from CIFAR-100's.
    "digits": {"min_crop_area": 0.8, "flip": False},  # Part of a digit, or its mirror, is none.
    "cub200": {"tasks": 5},
    "tiny-imagenet": {"epochs": 5},
}


def with_presets(settings: RunSettings) -> RunSettings:
    own, stream = settings.method.options.PRESETS, settings.stream
    dataset = settings.data if settings.data in NAMES else ""  # A folder's name selects nothing.
    defaults = {"backbone": settings.method.options.BACKBONE, **own.get("always", {})}
    defaults |= {**_former_defaults(settings), **_DATASETS.get(dataset, {}), **own.get(dataset, {})}
    defaults |= stream.defaults
    if settings.preset == "small":
        defaults |= {
            **_SMALL,
            **own.get("small", {}),
            **({"epochs": 1} if stream.single_pass else {}),
        }
    elif settings.preset is not None:
        defaults |= {**_PAPER, "backbone": BACKBONES["paper"]}
        for name in ("authors", f"authors {dataset}") if settings.defaults_version > 2 else ():
            defaults |= own.get(name, {})
        if settings.preset != "paper":
            defaults["backbone"] = BACKBONES[settings.preset]
        defaults |= own.get("paper", {})
    settings = _with_defaults(settings, defaults)
    if every := settings.consolidate_every:
        settings = _with_defaults(settings, {f"{p}.consolidate_every": every for p in PLUGINS})
    return replace(
        settings, class_order_seed=order_seed(settings.class_order_seed, settings.class_order)
    )


def _former_defaults(settings: RunSettings) -> dict[str, Any]:
    """The defaults that have changed, as they were in the release that began the run."""
    if settings.defaults_version > 2:
        return {}
    specs = settings.method.specs()
    former: dict[str, Any] = {"clip.schedule": "cosine", "prompts.min_first_task": 0}
    if not settings.in_sweep:  # Its winners are tested on the images that the seed 0 holds out.
        former["split_seed"] = settings.seed
    if not settings.stream.has_boundaries:
        former["prompts.drift_limit"] = None
    if issubclass(settings.method.options, RanPACOptions):
        former["prompts.schedule"] = "cosine"
    if settings.defaults_version > 1:
        return former
    former |= {flag: specs[flag].default for flag in wide_defaults(specs)}
    former |= {k: spec.first_default for k, spec in specs.items() if spec.first_default is not ...}
    if "projection" in settings.plugins and not settings.stream.has_boundaries:
        former["consolidate_every"] = 300  # The contrast had projection's interval.
    return former | {"clip.weight_decay": None, "clip.first_task_weight_decay": None}


def _with_defaults(settings: RunSettings, defaults: Mapping[str, Any]) -> RunSettings:
    """With those that are unset, and that the method and its plugins take."""
    given, known, off = settings.flags(), settings.method.specs(), PLUGINS.keys() - settings.plugins
    unset = {flag: value for flag, value in defaults.items() if flag not in given}
    general = {flag: value for flag, value in unset.items() if "." not in flag}
    dotted = {
        k: v for k, v in unset.items() if "." in k and k in known and k.split(".")[0] not in off
    }
    return replace(settings, options={**settings.options, **dotted}, **general)
