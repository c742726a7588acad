"""The commands that use a trained model. Each loads its libraries only when it runs."""

import csv
import io
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tyro.conf import Positional

from avl_prompts.text import as_csv_path, as_csv_text, printable


@dataclass(frozen=True)
class Predict:
    """Label images with a trained model, and print them as CSV."""

    folder: Positional[Path]
    """The folder of a run, or of strategy.save."""
    images: Positional[tuple[Path, ...]]
    """Image files, or folders to search for them."""
    method: str | None = None
    """Your own strategy as FILE.py:CLASS or MODULE:CLASS, if the model is that method's."""
    backbone: str | None = None
    """The backbone's name, if it has moved. Unset: the one that the checkpoint names."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto is CUDA where there is one."""

    def __post_init__(self) -> None:
        if not self.images:
            raise ValueError("predict needs at least one image or folder of images")

    def execute(self) -> None:
        from avl_prompts.data.files import FileFinder
        from avl_prompts.deploy import loading, prediction

        finder = FileFinder()
        files = prediction.find_images(self.images, finder)
        if finder.skipped:
            example = printable(str(min(finder.skipped)))
            print(
                f"Skipped {len(finder.skipped)} other file(s), such as {example}", file=sys.stderr
            )
        if isinstance(sys.stdout, io.TextIOWrapper):  # A name keeps its bytes, whatever the locale.
            sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
        model = loading.load_model(
            self.folder,
            method=self.method,
            backbone=self.backbone,
            device=self.device,
        )
        writer, unreadable = csv.writer(sys.stdout, lineterminator="\n"), []
        writer.writerow(["image", "class"])
        for path, answer in prediction.predict(model, files):
            if isinstance(answer, str):
                writer.writerow([as_csv_path(path), as_csv_text(answer)])
            else:
                unreadable.append(str(answer))
        if unreadable:
            raise ValueError("\n".join(unreadable))


COMMANDS: dict[str, Any] = {"predict": Predict}
