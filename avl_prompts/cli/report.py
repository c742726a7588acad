"""The command `report`. It loads its libraries only when it runs."""

from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from avl_prompts.text import terminal


@dataclass(frozen=True)
class Report:
    """Tabulate and plot finished runs, in the terminal and as Markdown, CSV and LaTeX."""

    folders: Positional[tuple[Path, ...]]
    """Folders of run or compare. They are searched for results.json."""
    out: Path | None = None
    """Where the files go. Unset: report/ in the first folder."""
    overwrite: bool = False
    """Replace an earlier report's files."""
    mean_over_orders: bool = False
    """Let any runs that differ in their class order share a row, as those of --class-order-seeds
    always do."""

    def __post_init__(self) -> None:
        if not self.folders:
            raise ValueError("report needs at least one folder")

    def execute(self) -> None:
        from avl_prompts.reports import formats
        from avl_prompts.reports.grouping import find_runs, group_runs

        console, (runs, others) = terminal(), find_runs(self.folders)
        for path in others:
            console.print(f"Skipped {path}, which is not a run's", soft_wrap=True)
        protocols = group_runs(runs, self.mean_over_orders)
        for protocol in protocols:
            console.print(formats.terminal(protocol))
        from avl_prompts.reports.writing import write_report

        out = (self.out or self.folders[0] / "report").expanduser()
        names = write_report(protocols, out, self.overwrite)
        console.print(f"Wrote {', '.join(names)} in {out}", soft_wrap=True)
