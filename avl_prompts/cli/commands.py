"""What `report` and `predict` do and print."""

import csv
import io
import sys

from avl_prompts.cli.arguments import Predict, Report
from avl_prompts.text import as_csv_path, as_csv_text, printable, terminal


def report(arguments: Report) -> None:
    from avl_prompts.reports import formats
    from avl_prompts.reports.grouping import find_runs, group_runs

    console, (runs, others) = terminal(), find_runs(arguments.folders)
    for path in others:
        console.print(f"Skipped {path}, which is not a run's", soft_wrap=True)
    protocols = group_runs(runs, arguments.mean_over_orders)
    for protocol in protocols:
        console.print(formats.terminal(protocol))
    from avl_prompts.reports.writing import write_report

    out = (arguments.out or arguments.folders[0] / "report").expanduser()
    names = write_report(protocols, out, arguments.overwrite)
    console.print(f"Wrote {', '.join(names)} in {out}", soft_wrap=True)


def predict(arguments: Predict) -> None:
    from avl_prompts.data.files import FileFinder
    from avl_prompts.deploy import loading, prediction

    finder = FileFinder()
    files = prediction.find_images(arguments.images, finder)
    if finder.skipped:
        example = printable(str(min(finder.skipped)))
        print(f"Skipped {len(finder.skipped)} other file(s), such as {example}", file=sys.stderr)
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name keeps its bytes, whatever the locale.
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape")
    model = loading.load_model(
        arguments.folder,
        method=arguments.method,
        backbone=arguments.backbone,
        device=arguments.device,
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
