"""Read and write `results.json`. Imports no torch."""

import json
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from avl_prompts import __version__
from avl_prompts.config.method import PLUGINS
from avl_prompts.config.registry import METHODS
from avl_prompts.evaluation.matrix import mean, weighted
from avl_prompts.experiments.config import GENERAL, RunOptions
from avl_prompts.experiments.scenarios import SCENARIOS
from avl_prompts.storage.files import write_atomically
from avl_prompts.storage.upgrades import upgraded_run_settings

FORMAT_VERSION = 1
INCIDENTAL: tuple[str, ...] = (
    # These say where and how fast a run happens, or act through other settings.
    *(flag for flag, spec in GENERAL.items() if spec.kind == "incidental"),
    *(flag for flag, spec in RunOptions.specs().items() if spec.kind == "indirect"),
    *("defaults_version", "former_defaults", "source_fingerprint", "resumed_in"),
    *("unrecorded", "own_method", "repeats_orders", "width", "from_script"),
)
_LIBRARIES = ("avalanche-lib", "torch", "torchvision", "timm", "open_clip_torch")


def _versions() -> dict[str, str]:
    own = {"python": platform.python_version(), "avl-prompts": __version__}
    return own | {name: version(name) for name in _LIBRARIES}


@dataclass(frozen=True)
class Results:
    """One finished run. Accuracies are percentages, and None is undefined or not measured."""

    average_accuracy: float
    forgetting: float | None
    feature_drift: float | None
    accuracy_matrix: list[list[float | None]]
    classes: list[str]
    task_classes: list[list[int]]
    train_seconds: float | None
    eval_seconds: float | None
    hardware: str
    settings: dict[str, Any]
    accuracy_curve: list[float] | None = None
    forgetting_curve: list[float | None] | None = None
    trainable_parameters: int | None = None
    inference_ms_per_image: float | None = None
    final_accuracy: float | None = None
    average_incremental_accuracy: float | None = None
    final_accuracy_curve: list[float | None] | None = None
    task_test_images: list[int] | None = None
    domains: list[str] | None = None
    a_auc: float | None = None
    train_images: int | None = None
    inference_flops: int | None = None
    peak_training_bytes: int | None = None
    state_bytes: int | None = None
    versions: dict[str, str] = field(default_factory=_versions)
    format_version: int = FORMAT_VERSION

    def with_test_images(self, counts: Sequence[int]) -> "Results":
        """Add the figures that weigh images equally, given each task's number of test images."""
        sizes, matrix = dict(enumerate(counts)), self.accuracy_matrix
        rows = [{i: value for i, value in enumerate(row) if value is not None} for row in matrix]
        curve = [weighted(row, sizes, set(row)) for row in rows]
        has_stages = SCENARIOS[self.settings["scenario"]].has_tasks and len(curve) == len(counts)
        return replace(
            self,
            final_accuracy=curve[-1],
            average_incremental_accuracy=mean(curve) if has_stages else None,
            final_accuracy_curve=curve,
            task_test_images=list(counts),
        )

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Results":
        try:
            stored = json.loads(path.read_bytes())
            if stored["format_version"] <= FORMAT_VERSION:
                stored["settings"] = upgraded_run_settings(stored["settings"])
                return cls(**{k: v for k, v in stored.items() if k in cls.__dataclass_fields__})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is damaged, or not a run's results ({error})") from error
        raise ValueError(
            f"{path} is in format {stored['format_version']}: it needs a newer release of "
            "avl-prompts"
        )


def recorded_defaults(settings: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """`Method.defaults` and `Method.absent` for a record's method, without importing it."""
    if own := settings.get("own_method"):
        return own["defaults"], own["absent"]
    method = METHODS.get(settings["method"])
    return ({}, {}) if method is None else (method.defaults(), method.absent())


def with_absent(settings: Mapping[str, Any], meant: Mapping[str, Any]) -> dict[str, Any]:
    """Fill the flags that a record lacks from `meant`, but add no plugin that it lacks."""
    settings = dict(settings)
    for flag, value in meant.items():
        group, _, name = flag.rpartition(".")
        if not group:
            settings.setdefault(name, value)
        elif settings.get(group) or group not in PLUGINS:
            settings[group] = dict(settings.get(group) or {})
            settings[group].setdefault(name, value)
    return settings


def file_versions(settings: Mapping[str, Any]) -> set[str | None]:
    """The digests of the versions of a user's method that a run has trained under."""
    own = settings.get("own_method") or {}
    return {own.get("sha256"), *own.get("earlier_sha256", ())}


def file_has_changed(earlier: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    """Whether more than one version of a user's method went into two runs."""
    return len(file_versions(earlier) | file_versions(now)) > 1


def backbone_of(settings: Mapping[str, Any]) -> tuple[str, str | None]:
    """What tells backbones apart, wherever their files are."""
    name, weights = settings["backbone"], settings.get("backbone_fingerprint")
    return re.sub(r"(@|^local-dir:).*", r"\1", name) if weights else name, weights


def write_json(path: Path, content: Any) -> None:
    text = json.dumps(content, indent=2, allow_nan=False, default=str)
    write_atomically(path, f"{text}\n".encode())
