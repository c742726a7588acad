"""Fill unset flags from the preset, the scenario and the dataset. Imports no torch.

A method's `PRESETS` add to each of those here, under the same name.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from avl_prompts.config.methods import CLIPOptions
from avl_prompts.config.options import wide_defaults
from avl_prompts.config.registry import PLUGINS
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
    named: dict[str, Any] = {}
    if settings.preset == "small":
        named = {**_SMALL, **own.get("small", {})} | ({"epochs": 1} if stream.single_pass else {})
    elif settings.preset is not None:
        named = {**_PAPER, "backbone": BACKBONES[settings.preset], **own.get("paper", {})}
    for_data = {**_DATASETS.get(settings.data, {}), **own.get(settings.data, {})}
    always = {"backbone": settings.method.options.BACKBONE, **own.get("always", {})}
    for defaults in (named, stream.defaults, for_data, always):
        settings = _with_defaults(settings, defaults)
    if settings.defaults_version == 1:
        settings = _with_defaults(settings, _first_defaults(settings))
    if every := settings.consolidate_every:
        settings = _with_defaults(settings, {f"{p}.consolidate_every": every for p in PLUGINS})
    return replace(
        settings, class_order_seed=order_seed(settings.class_order_seed, settings.class_order)
    )


def _first_defaults(settings: RunSettings) -> dict[str, Any]:
    """The defaults that have changed, as they were in release 0.1.0."""
    specs = settings.method.specs()
    first = {flag: specs[flag].default for flag in wide_defaults(specs)}
    first |= {k: spec.first_default for k, spec in specs.items() if spec.first_default is not ...}
    if "projection" in settings.plugins and not settings.stream.has_boundaries:
        first["consolidate_every"] = 300  # The contrast had projection's interval.
    if issubclass(settings.method.options, CLIPOptions):
        first |= {"clip.weight_decay": None, "clip.first_task_weight_decay": None}
    return first


def _with_defaults(settings: RunSettings, defaults: Mapping[str, Any]) -> RunSettings:
    """With those that are unset, and that the method and its plugins take."""
    given, known, off = settings.flags(), settings.method.specs(), PLUGINS.keys() - settings.plugins
    unset = {flag: value for flag, value in defaults.items() if flag not in given}
    general = {flag: value for flag, value in unset.items() if "." not in flag}
    dotted = {
        k: v for k, v in unset.items() if "." in k and k in known and k.split(".")[0] not in off
    }
    return replace(settings, options={**settings.options, **dotted}, **general)
