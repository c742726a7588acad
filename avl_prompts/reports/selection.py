"""Keep the rows that `--methods` names, in that order."""

from collections.abc import Sequence
from dataclasses import replace

from avl_prompts.config.options import nearest
from avl_prompts.reports.protocol import Protocol, Variant
from avl_prompts.text import printable


def with_methods(protocols: Sequence[Protocol], names: Sequence[str]) -> list[Protocol]:
    """A name is a method's, for all its rows, or one row's. No names choose everything."""
    if not names:
        return list(protocols)
    known = [*dict.fromkeys(n for p in protocols for v in p.variants for n in _names(v))]
    names = [printable(name) for name in names]
    for name in names:
        if name not in known:
            raise ValueError(
                f"--methods names {name!r}, which no run in these folders has."
                f"{nearest(name, known)} The choices are: {'; '.join(known)}"
            )
    chosen = []
    for protocol in protocols:
        everyone = dict(enumerate(protocol.variants))
        shown = {i: v for name in names for i, v in everyone.items() if name in _names(v)}
        left_out = [variant for i, variant in everyone.items() if i not in shown]
        if shown:
            chosen.append(replace(protocol, variants=[*shown.values()], left_out=left_out))
    return chosen


def _names(variant: Variant) -> tuple[str, str]:
    return printable(variant.settings["method"]), printable(variant.label)
