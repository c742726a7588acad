"""The sentences under a protocol's table, which say how to read it."""

from avl_prompts.reports.protocol import Protocol
from avl_prompts.reports.rows import MEASURED, rows_of
from avl_prompts.text import printable


def notes_of(protocol: Protocol) -> str:
    machines = dict.fromkeys(
        name for v in protocol.variants for run in v.runs for name in run.hardware.split(" and ")
    )
    sources = dict.fromkeys(row.source for row in rows_of(protocol) if row.source != MEASURED)
    notes = [
        *_repetitions(protocol),
        *_meanings(protocol),
        *_emphasis(protocol),
        f"Times were measured on {' and '.join(machines)}, and inference time is per image",
        *(
            f"The runs of {v.label} come from several versions of its file"
            for v in protocol.variants
            if v.mixes_versions
        ),
        *(source[0].upper() + source[1:] for source in sources),
    ]
    return printable(". ".join(notes) + ".")


def _repetitions(protocol: Protocol) -> list[str]:
    note = "Figures are percentages, as mean ± sample standard deviation over seeds"
    orders = protocol.orders
    if len(orders) == 1:
        return [note]
    partial = [variant for variant in protocol.variants if len(variant.orders) < len(orders)]
    return [
        f"{note} and {protocol.scenario.shuffles} orders ({', '.join(orders)})",
        *(f"The runs of {v.label} cover only {', '.join(v.orders)}" for v in partial),
    ]


def _meanings(protocol: Protocol) -> list[str]:
    if not protocol.scenario.has_tasks:
        return ["Average and final accuracy are both over all test images"]
    task = protocol.scenario.phase_name
    unknown = any(run.final_accuracy is None for v in protocol.variants for run in v.runs)
    lacking = [
        "Older runs lack final and average incremental accuracy if they did not record their "
        "numbers of test images"
    ]
    return [
        f"Average accuracy, forgetting and the gap to joint training weigh {task}s equally",
        f"Final accuracy weighs test images equally, and average incremental accuracy is its mean "
        f"over the evaluations after each {task}",
        *(lacking if unknown else ()),
    ]


def _emphasis(protocol: Protocol) -> list[str]:
    contenders = [variant for variant in protocol.variants if not variant.is_upper_bound]
    aside = ", not counting joint training" if len(contenders) < len(protocol.variants) else ""
    return [f"The best measured figures are in bold{aside}"] if len(contenders) > 1 else []
