"""The commands that do not train. Each loads its libraries only when it runs."""

import csv
import sys
import warnings
from dataclasses import dataclass, replace
from itertools import compress
from pathlib import Path
from typing import Annotated, Any, Literal

from tyro.conf import Positional, arg

from avl_prompts.checks import check_choice, check_counts
from avl_prompts.text import as_csv_path, as_csv_text, printable, terminal


@dataclass(frozen=True)
class Report:
    """Tabulate and plot finished runs, in the terminal and as Markdown, CSV and LaTeX."""

    folders: Positional[tuple[Path, ...]]
    """Output folders of run or compare. They are searched for results.json files."""
    out: Path | None = None
    """The folder for the report. Unset: report/ in the first folder."""
    overwrite: bool = False
    """Replace an earlier report, and remove any of its files that this one does not write."""
    mean_over_orders: bool = False
    """Average runs that differ only in their class order in one row. Runs that were made with
    --class-order-seeds always are."""
    methods: tuple[str, ...] = ()
    """Show only these methods, in this order. To choose one row, quote its whole name."""
    width: float | None = None
    """The plots' width in inches. Unset: 3.25 (one column), or 6.75 if there are many rows."""
    title: bool = True
    """Write the protocol above each plot. Leave it out if your paper's caption says it."""
    metrics: tuple[str, ...] = ()
    """The tables' columns, such as final_accuracy, forgetting, state or inference_flops."""
    baseline: str | None = None
    """Give each row's difference from this row or method, paired by seed, with its 95% interval."""
    side_by_side: bool = False
    """Put all datasets and protocols in one table, with a group of columns for each."""

    def __post_init__(self) -> None:
        if not self.folders:
            raise ValueError("report needs at least one folder")
        if self.width is not None and not 2.5 <= self.width <= 20:
            raise ValueError(f"--width is in inches and must be from 2.5 to 20, not {self.width}")

    def execute(self) -> None:
        from avl_prompts.reports import formats
        from avl_prompts.reports.grouping import find_runs, group_runs
        from avl_prompts.reports.rows import with_baseline, with_methods
        from avl_prompts.reports.tables import METRICS

        for metric in (metrics := [*dict.fromkeys(own.replace("-", "_") for own in self.metrics)]):
            check_choice("--metrics", metric, METRICS)
        console, (runs, others) = terminal(), find_runs(self.folders)
        for path in others:
            console.print(f"Skipped {path}, which is not a run's results file", soft_wrap=True)
        protocols = with_methods(group_runs(runs, self.mean_over_orders), self.methods)
        protocols = [replace(protocol, metrics=metrics) for protocol in protocols]
        if self.baseline is not None:
            protocols = with_baseline(protocols, self.baseline)
        for protocol in protocols:
            console.print(formats.terminal(protocol))
        from avl_prompts.reports.writing import report_files, write_report
        from avl_prompts.storage.files import sole_writer

        out = (self.out or self.folders[0] / "report").expanduser()
        files = report_files(protocols, self.width, self.title, self.side_by_side)
        with sole_writer(out, "report.md"):
            removed = write_report(files, out, self.overwrite)
        console.print(f"Wrote {', '.join(files)} in {out}", soft_wrap=True)
        if removed:
            console.print(f"Removed the earlier report's {', '.join(removed)}", soft_wrap=True)


@dataclass(frozen=True, kw_only=True)
class _OnModel:
    folder: Positional[Annotated[Path, arg(metavar="RUN")]]
    """A folder with a trained model, as written by run, teach or strategy.save."""
    method: str | None = None
    """Your own strategy as FILE.py:CLASS or MODULE:CLASS, if it trained the model."""
    backbone: str | None = None
    """The backbone's name or path, if its weights have moved. Unset: the one in the checkpoint."""


@dataclass(frozen=True, kw_only=True)
class _OnTask(_OnModel):
    task: int | Literal["all"] | None = None
    """For a task-incremental model, the images' task, counted from 0. all ranks every class."""


@dataclass(frozen=True, kw_only=True)
class Predict(_OnTask):
    """Label images with a trained model, and print them with their probabilities as CSV."""

    images: Positional[tuple[Path, ...]]
    """Image files, or folders to search for them."""
    top_k: int = 1
    """How many classes to print for each image, one per row and the most probable first."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto is CUDA where there is one."""

    def __post_init__(self) -> None:
        if not self.images:
            raise ValueError("predict needs at least one image or folder of images")
        check_counts(top_k=self.top_k)

    def execute(self) -> None:
        from avl_prompts.data.layout import FileFinder
        from avl_prompts.deploy import classifier, loading

        finder = FileFinder()
        files = classifier.find_images(self.images, finder)
        if finder.skipped:
            example = printable(str(min(finder.skipped)))
            print(
                f"Skipped {len(finder.skipped)} other file(s), such as {example}", file=sys.stderr
            )
        options = {name: vars(self)[name] for name in ("task", "method", "backbone", "device")}
        try:
            with warnings.catch_warnings(action="error", category=loading.UnknownTaskWarning):
                model = loading.load_model(self.folder, **options)
        except loading.UnknownTaskWarning as refusal:
            raise ValueError(refusal) from None
        if model.task is not None:
            names = ", ".join(compress(model.class_names, model.seen.tolist()))
            print(f"Task {model.task} has the classes {printable(names)}", file=sys.stderr)
        writer, unreadable = csv.writer(sys.stdout, lineterminator="\n"), []
        writer.writerow(["image", "class", "probability"])
        for path, answer in classifier.predict(model, files, self.top_k):
            if isinstance(answer, ValueError):
                unreadable.append(str(answer))
                continue
            for name, probability in answer:
                writer.writerow([as_csv_path(path), as_csv_text(name), f"{probability:.4f}"])
        if unreadable:
            raise ValueError("\n".join(unreadable))


@dataclass(frozen=True, kw_only=True)
class Teach(_OnModel):
    """Add new classes, or more images of known ones, to a copy of a trained model."""

    data: Path | None = None
    """A folder with one sub-folder of images per class. Known classes are matched by name."""
    names: tuple[str, ...] = ()
    """New classes to add without images, for zero-shot, or for clip with class statistics."""
    out: Path
    """A new or empty folder for the taught model."""
    solve_head: bool = False
    """Replace the head with one that is solved from --data alone, which must hold every class.
    A model whose head was trained by gradients needs this once."""
    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto is CUDA where there is one."""

    def execute(self) -> None:
        from avl_prompts.deploy.teaching import teach

        lesson = teach(**vars(self))
        print(f"{lesson}\nSaved the model in {printable(str(self.out))}")


@dataclass(frozen=True, kw_only=True)
class Export(_OnTask):
    """Write a trained model as one file that runs without this library."""

    file: Positional[Annotated[Path, arg(metavar="FILE")]]
    """NAME.pt2 for torch.export.load, or NAME.onnx for onnxruntime."""
    overwrite: bool = False
    """Replace the file if it exists."""

    def execute(self) -> None:
        from avl_prompts.deploy.exporting import export

        shape = ", ".join(map(str, export(**vars(self))["image_shape"]))
        print(
            f"Wrote {printable(str(self.file))}. It takes uint8 images as (batch, {shape}), and "
            "returns logits and probabilities."
        )


COMMANDS: dict[str, Any] = {"report": Report, "predict": Predict, "teach": Teach, "export": Export}
