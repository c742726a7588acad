"""Print the tables of docs/results.md from the records in benchmarks/results.

python benchmarks/tables.py
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from avl_prompts.reports.grouping import find_runs, group_runs
from avl_prompts.reports.protocol import Protocol
from avl_prompts.reports.rows import domain_rows, rows_of

RECORDS = Path(__file__).parent / "results"
DATASETS = {"cifar100": "CIFAR-100", "omniglot": "Omniglot", "pacs": "PACS"}
# By the number of random features. These are from the table for CIFAR-100 in RanPAC's repository.
FROZEN = {None: ("Class means", 83.4), 10_000: ("Ridge regression on 10,000 random features", 89.0)}


def protocol_in(folder: str) -> Protocol:
    (protocol,) = group_runs(find_runs([RECORDS / folder])[0])
    return protocol


def table(header: Sequence[str], rows: Iterable[Sequence[str | float | None]]) -> str:
    lines = [
        [f"{cell:.1f}" if isinstance(cell, float) else cell or "" for cell in row]
        for row in (header, *rows)
    ]
    first, *others = (f"| {' | '.join(line)} |" for line in lines)
    return "\n".join([first, "|---|" + "--:|" * (len(header) - 1), *others])


def methods() -> str:
    """Final accuracy on each dataset."""
    columns = []
    for protocol in map(protocol_in, DATASETS):
        pairs = zip(protocol.variants, rows_of(protocol), strict=False)  # Published rows follow.
        columns.append({v.settings["method"]: row.final_accuracy for v, row in pairs})
    rows = ([f"`{name}`", *(column.get(name) for column in columns)] for name in columns[0])
    return table(["Method", *DATASETS.values()], rows)


def domains() -> str:
    pacs = protocol_in("pacs")
    rows = (
        [f"`{variant.label}`", *(row.accuracy for row in domain_rows(pacs, variant))]
        for variant in pacs.variants
    )
    return table(["Method", *pacs.domains], rows)


def baselines() -> str:
    rows = (
        [f"`{row.method}`", row.final_accuracy, row.forgetting, str(row.buffer or 0)]
        for row in rows_of(protocol_in("baselines"))
    )
    return table(["Method", "Final accuracy", "Forgetting", "Stored images"], rows)


def whole_cifar100() -> str:
    rows = []
    for run in find_runs([RECORDS / "vit-b"])[0].values():
        name, published = FROZEN[(run.settings["statistics"] or {}).get("size")]
        rows.append([name, run.final_accuracy, published])
    return table(["Classifier on the frozen ViT-B/16", "Ours", "Published by RanPAC"], rows)


if __name__ == "__main__":
    print(methods(), domains(), baselines(), whole_cifar100(), sep="\n\n")
