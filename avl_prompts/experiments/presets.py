"""The defaults that a preset, a scenario and a named dataset bring.

A method's `PRESETS` add to each of those here, under the same name.
"""

from collections.abc import Mapping
from typing import Any, Literal

from avl_prompts.config.method import Method
from avl_prompts.data.catalogue import DATASET_NAMES
from avl_prompts.experiments.scenarios import SCENARIOS

Preset = Literal["paper", "paper-dino", "paper-sam", "small"]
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


def preset_flags(method: Method, given: Mapping[str, Any]) -> dict[str, Any]:
    """The defaults for a run with the flags `given`, each overriding those before it."""
    own, preset = method.options.PRESETS, given.get("preset")
    scenario = SCENARIOS[given.get("scenario", "class")]
    # A folder's name selects no preset.
    dataset = given["data"] if given.get("data") in DATASET_NAMES else ""
    flags = {"backbone": method.options.BACKBONE, **own.get("always", {})}
    flags |= {**_DATASETS.get(dataset, {}), **own.get(dataset, {}), **scenario.defaults}
    if preset == "small":
        flags |= {**_SMALL, **own.get("small", {})}
        if scenario.single_pass:
            flags["epochs"] = 1
    elif preset is not None:
        flags |= {**_PAPER, "backbone": BACKBONES["paper"]}
        flags |= {**own.get("authors", {}), **own.get(f"authors {dataset}", {})}
        if preset != "paper":
            flags["backbone"] = BACKBONES[preset]
        flags |= own.get("paper", {})
    return flags
