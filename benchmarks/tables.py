"""Print the tables of docs/results.md from the records in benchmarks/results.

python benchmarks/tables.py
"""

from collections.abc import Iterable, Sequence
from pathlib import Path

from avl_prompts.experiments.results import Results
from avl_prompts.reports.grouping import find_runs, group_runs
from avl_prompts.reports.protocol import Protocol
from avl_prompts.reports.published import published
from avl_prompts.reports.rows import domain_rows, rows_of

RECORDS = Path(__file__).parent / "results"
DATASETS = {"cifar100": "CIFAR-100", "omniglot": "Omniglot", "pacs": "PACS"}
# Each run's label, the table that has its published figure, and whether it has that one's protocol.
WHOLE = {
    "vit-b-best/best": ("`best` with a head of random features", None, None),
    "vit-b-ranpac/ranpac": ("`ranpac`", "ranpac", "Yes, in another class order"),
    "vit-b-ridge/simplecil_statistics.size_10000": ("`simplecil` with a ridge head", None, "Yes"),
    "vit-b/simplecil": ("`simplecil`", "ranpac", "Yes"),
    "vit-b-papers/l2p": ("`l2p`", "pgp-5", "Yes, on other weights"),
    "vit-b-papers/l2p-pgp": ("`l2p-pgp`", "pgp-5", "Yes, on other weights"),
    "vit-b-papers/dualprompt_epochs_5": ("`dualprompt`", "pgp-5", "No, it has 20 epochs"),
    "vit-b-papers/dualprompt-pgp_epochs_5": ("`dualprompt-pgp`", "pgp-5", "No, it has 20 epochs"),
    "vit-b-papers/single_epochs_5": ("`single`", None, None),
    "vit-b-papers/contrastive_epochs_5": ("`contrastive`", "contrastive-1", "No, it is not stated"),
}
# The runs without and with a plugin.
PAIRS = {
    ("Projection", "ViT-B/16, the paper's form"): ("vit-b-papers/l2p", "vit-b-papers/l2p-pgp"),
    ("Projection", "the same"): (
        "vit-b-papers/dualprompt_epochs_5",
        "vit-b-papers/dualprompt-pgp_epochs_5",
    ),
    ("Projection", "ViT-B/16, our form"): (
        "vit-b/dualprompt_epochs_5",
        "vit-b/dualprompt-pgp_epochs_5",
    ),
    ("Projection", "the small protocol"): ("cifar100/dualprompt", "cifar100/dualprompt-pgp"),
    ("The contrast", "ViT-B/16"): (
        "vit-b-papers/single_epochs_5",
        "vit-b-papers/contrastive_epochs_5",
    ),
    ("The contrast", "the Gaussian stream"): ("dino-stream/single", "dino-stream/contrastive"),
    ("The contrast", "the small protocol"): ("cifar100/single", "cifar100/contrastive"),
}
# The ridge head's is from the table for CIFAR-100 in RanPAC's repository.
PUBLISHED = {(None, "simplecil"): (89.0, None)} | {
    (cell.table, cell.method): (cell.accuracy, cell.forgetting)
    for cell in published()
    if (cell.data, cell.scenario, cell.tasks) == ("cifar100", "class", 10)
}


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


def record(run: str) -> Results:
    return Results.read(RECORDS / run / "seed0/results.json")


def whole_cifar100() -> str:
    rows = []
    for folder, (label, source, reproduces) in WHOLE.items():
        run = record(folder)
        accuracy, forgetting = PUBLISHED.get((source, run.settings["method"]), (None, None))
        figures = [f"{run.final_accuracy:.2f}", accuracy and str(accuracy)]
        figures += [run.forgetting and f"{run.forgetting:.2f}", forgetting and str(forgetting)]
        rows.append([label, str(run.settings["epochs"] or 0), *figures, reproduces])
    header = ["Accuracy", "Published", "Forgetting", "Published", "Reproduction"]
    return table(["Method", "Epochs", *header], rows)


def rates_of_best() -> str:
    rates, folder = (0.0015, 0.005, 0.02, 0.06), "vit-b-sweep/best_statistics.size_10000"
    rows = (
        [f"`rank={rank}`"]
        + [record(f"{folder}_lr_{lr}_prompts.rank_{rank}").final_accuracy for lr in rates]
        for rank in (0, 16)
    )
    return table(["`lr`", *map(str, rates)], rows)


def plugins() -> str:
    rows = []
    for (plugin, setting), folders in PAIRS.items():
        plain, added = map(record, folders)
        before, after = plain.final_accuracy, added.final_accuracy
        figures = f"{before:.2f}", f"{after:.2f}", f"{after - before:+.2f}"
        drift = plain.feature_drift and f"{plain.feature_drift:.1f} to {added.feature_drift:.1f}"
        rows.append([f"{plugin} on `{plain.settings['method']}`, {setting}", *figures, drift])
    return table(["Plugin and setting", "Without", "With", "Change", "Feature drift"], rows)


def losses() -> str:
    runs = [record("cifar100/contrastive"), *find_runs([RECORDS / "cifar100-losses"])[0].values()]
    rows = ([f"`{run.settings['contrast']['loss']}`", run.final_accuracy] for run in runs)
    return table(["Loss", "Accuracy"], [["None", record("cifar100/single").final_accuracy], *rows])


if __name__ == "__main__":
    tables = whole_cifar100, plugins, methods, domains, baselines, rates_of_best, losses
    print(*(printed() for printed in tables), sep="\n\n")
