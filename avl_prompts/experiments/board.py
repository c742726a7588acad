"""A run's TensorBoard events, tagged so that the curves of any two runs share a plot."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from avalanche.logging import TensorboardLogger
from torch.utils.tensorboard.summary import hparams

from avl_prompts.storage.ownership import EVENTS_SUFFIX

ACCURACY, FORGETTING = "Comparison/Average_Accuracy", "Comparison/Forgetting"
# TensorBoard takes its columns from the first run that it finds, so every run has them all.
_NUMBERS = ("seed", "tasks", "image_size", "epochs", "batch_size", "lr")
_TEXTS = ("method", "data", "scenario", "backbone", "precision")


class Board(TensorboardLogger):
    """Also logs accuracy and forgetting by task, since step counts differ between methods."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder, filename_suffix=EVENTS_SUFFIX)

    def describe(self, settings: Mapping[str, Any]) -> None:
        values = {name: float(settings[name] or 0) for name in _NUMBERS}
        values["mem_size"] = float((settings["baseline"] or {}).get("mem_size", 0))
        texts = {name: str(settings[name]) for name in _TEXTS}
        for summary in hparams(texts | values, dict.fromkeys((ACCURACY, FORGETTING), 0)):
            self.writer.file_writer.add_summary(summary)

    def compare(self, task: int, accuracy: float, forgetting: float | None) -> None:
        self.writer.add_scalar(ACCURACY, accuracy, task)
        if forgetting is not None:
            self.writer.add_scalar(FORGETTING, forgetting, task)
