"""The `report` command. It loads its libraries only when it runs."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from avl_prompts.text import terminal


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

    def __post_init__(self) -> None:
        if not self.folders:
            raise ValueError("report needs at least one folder")
        if self.width is not None and not 2.5 <= self.width <= 20:
            raise ValueError(f"--width is in inches and must be from 2.5 to 20, not {self.width}")

    def execute(self) -> None:
        from avl_prompts.reports import formats
        from avl_prompts.reports.grouping import find_runs, group_runs
        from avl_prompts.reports.rows import with_methods

        console, (runs, others) = terminal(), find_runs(self.folders)
        for path in others:
            console.print(f"Skipped {path}, which is not a run's results file", soft_wrap=True)
        protocols = with_methods(group_runs(runs, self.mean_over_orders), self.methods)
        for protocol in protocols:
            console.print(formats.terminal(protocol))
        from avl_prompts.reports.writing import report_files, write_report
        from avl_prompts.storage.files import sole_writer

        out = (self.out or self.folders[0] / "report").expanduser()
        files = report_files(protocols, self.width)
        with sole_writer(out, "report.md"):
            removed = write_report(files, out, self.overwrite)
        console.print(f"Wrote {', '.join(files)} in {out}", soft_wrap=True)
        if removed:
            console.print(f"Removed the earlier report's {', '.join(removed)}", soft_wrap=True)
