"""`results.json`, and the output folder that holds it."""

import json
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1
_LIBRARIES = ("avl-prompts", "avalanche-lib", "torch", "torchvision", "timm", "open_clip_torch")


def _versions() -> dict[str, str]:
    return {"python": platform.python_version()} | {name: version(name) for name in _LIBRARIES}


@dataclass(frozen=True)
class Results:
    """One finished run. Accuracies are percentages, and None is undefined or not measured."""

    average_accuracy: float
    forgetting: float | None
    feature_drift: float | None
    accuracy_matrix: list[list[float | None]]
    classes: list[str]
    task_classes: list[list[int]]
    train_seconds: float
    eval_seconds: float
    hardware: str
    settings: dict[str, Any]
    versions: dict[str, str] = field(default_factory=_versions)
    format_version: int = FORMAT_VERSION


class OutputFolder:
    """Holds one run: `results.json`, and the events in `tensorboard/`."""

    def __init__(self, path: Path, overwrite: bool) -> None:
        self.results = path / "results.json"
        self.tensorboard = path / "tensorboard"
        if not overwrite and (self.results.exists() or self._events()):
            raise FileExistsError(
                f"{path} holds an earlier run. Choose another --out, or pass --overwrite."
            )

    @contextmanager
    def replacing_events(self) -> Iterator[None]:
        """Keep one run's events: the block's if it succeeds, or else any earlier run's."""
        earlier = set(self._events())
        stale = earlier
        try:
            yield
        except BaseException:
            stale = set(self._events()) - earlier if earlier else set()
            raise
        finally:
            for file in stale:
                file.unlink()

    def write(self, results: Results) -> None:
        text = json.dumps(asdict(results), indent=2, allow_nan=False, default=str)
        partial = self.results.with_suffix(".json.partial")
        partial.write_text(text + "\n", encoding="utf-8")
        partial.replace(self.results)

    def _events(self) -> list[Path]:
        return list(self.tensorboard.glob("events.out.tfevents.*"))
