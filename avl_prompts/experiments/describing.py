"""A run's settings for its records, read from the strategy that was built."""

from dataclasses import fields
from typing import Any

from avl_prompts.backbones.hardware import precision_of
from avl_prompts.config.registry import PLUGINS, imported
from avl_prompts.data.images import ImageData
from avl_prompts.experiments.settings import RunSettings, Settings
from avl_prompts.training.base import Strategy


def describe(settings: RunSettings, data: ImageData, strategy: Strategy) -> dict[str, Any]:
    method, backbone = settings.method, strategy.network.backbone
    fingerprint, pooled = data.fingerprints()
    record = {field.name: getattr(settings, field.name) for field in fields(Settings)}
    record |= dict.fromkeys(("prompts", *PLUGINS, "clip", "baseline"))
    record |= dict.fromkeys(("epochs", "min_crop_area", "flip", "recent_batches"))
    for flag, value in _acting_options(strategy).items():
        group, _, name = flag.rpartition(".")
        record[group or name] = (record.get(group) or {}) | {name: value} if group else value
    record |= (
        {"recent_batches": None}
        if settings.stream.has_boundaries
        else {"epochs": 1 if settings.stream.single_pass else settings.epochs}
    )
    record |= {
        "method": method.name,
        "seed": settings.seed,
        "repeats_orders": settings.repeats_orders,
        "defaults_version": settings.defaults_version,
        "data_fingerprint": fingerprint,
        "source_fingerprint": pooled or fingerprint,
        "split": None if settings.split == "stable" or data.pool is None else settings.split,
        "split_seed": settings.split_seed or 0,
        "width": backbone.vit.embed_dim,
        "image_size": strategy.preprocess.size[0],
        "device": str(strategy.device),
        "precision": precision_of(backbone.dtype),
        "optimizer": type(strategy.optimizer).__name__,
        "max_grad_norm": strategy.max_grad_norm,
    }
    if settings.defaults_version > 1:
        record["bit_depth"] = data.train.bit_depth
        if getattr(backbone.vit, "corrected_activation", False):
            record["activation"] = "quick_gelu"
    return record if method.is_ours else record | _own_method(settings)


def _acting_options(strategy: Strategy) -> dict[str, Any]:
    options = strategy.options.by_flag()
    for name, (_, kind) in PLUGINS.items():
        for plugin in strategy.plugins:
            if isinstance(plugin, imported(kind)):
                options |= {f"{name}.enabled": True, **plugin.options.by_flag()}
    return options


def _own_method(settings: RunSettings) -> dict[str, Any]:
    """What a report must know of a method that it cannot import."""
    method = settings.method
    return {
        "defined_in": method.defined_in,
        "own_method": {
            "sha256": method.sha256,
            "defaults": method.defaults(),
            "absent": method.absent(),
            "given": sorted(settings.flags()),  # Its constructor may fix the others.
        },
    }
