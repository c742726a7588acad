"""Named sets of settings, and the papers' settings for each dataset.

Both fill only what the user left unset. Light to import.
"""

from typing import Any

from avl_prompts.experiments import methods
from avl_prompts.experiments.settings import RunSettings, filled

BACKBONES = {
    "paper": "vit_base_patch16_224.orig_in21k",
    "paper-dino": "vit_base_patch16_224.dino",
    "paper-sam": "vit_base_patch16_224.sam_in1k",
}


def with_presets(settings: RunSettings) -> RunSettings:
    settings = filled(filled(settings, _named(settings)), _for_data(settings))
    return filled(settings, _earlier_defaults(settings))


def _earlier_defaults(settings: RunSettings) -> dict[str, Any]:
    """The defaults that have changed, as they were for the run's `defaults_version`."""
    if settings.defaults_version > 1:
        return {}
    return {
        "flip": True,
        "prompts.keys": "learned",
        "projection.protect_values": True,
        "consolidate_every": 300 if settings.streams and settings.projects else None,
    }


def _named(settings: RunSettings) -> dict[str, Any]:
    if settings.preset == "small":
        return _small(settings)
    if settings.preset is None:
        return {}
    return {
        "backbone": None if settings.uses_clip else BACKBONES[settings.preset],
        "test_crop": 0.875,
        "clip.preset": "paper",
        "prompts.keys": "learned",
        "projection.space": "summed",
        "projection.protect_values": False,
        "projection.project_step": False,
    }


def _small(settings: RunSettings) -> dict[str, Any]:
    """A size that a CPU finishes in minutes."""
    return {
        "backbone": "ViT-B-32-quickgelu/openai"
        if settings.uses_clip
        else "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
        "image_size": 128,
        "train_per_class": 100,
        "test_per_class": 50,
        "epochs": None if settings.scenario == "online" else 2,
        "min_crop_area": None if settings.method == "best" else 0.3,
        "lr": 0.005 if settings.method in methods.SINGLE else None,
    }


def _for_data(settings: RunSettings) -> dict[str, Any]:
    """Where these differ from the strategies' defaults, which are CIFAR-100's."""
    prefixed = settings.method in methods.DUALPROMPT | methods.SINGLE
    values: dict[str, Any] = {}
    if settings.data == "digits":  # A mirrored digit, or a corner of one, is not that digit.
        values = {"min_crop_area": 0.8, "flip": False}
    elif settings.data == "cub200":
        values = {"tasks": 5, "epochs": 10 if prefixed else None}
    elif settings.data == "tiny-imagenet":
        values = {"epochs": 5}
    elif settings.data == "imagenet-r" and not (settings.uses_clip or settings.method == "best"):
        values = {
            "epochs": 50,
            "lr": 0.00046875 if prefixed else 0.0003125 if settings.method in methods.L2P else None,
            "prompts.top_k": 1,
            "prompts.prompt_length": 30,
            "prompts.expert_length": 20,
            "contrast.weight": 1.0,
            "contrast.previous_weight": 1.0,
        }
    return values | ({"epochs": None} if settings.streams else {})
