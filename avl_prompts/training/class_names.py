"""The name of each label, checked against every dataset that the model meets."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any


class ClassNames:
    """`given` are the user's names, which may be worded differently from the datasets' own."""

    def __init__(self, checks: bool) -> None:
        self.checks = checks
        self.given: list[Any] = []
        self.found: dict[int, str] = {}

    def as_list(self) -> list[Any] | None:
        """A label that has no name yet, below one that has, is None."""
        names = self.found | _by_label(self.given)
        return [names.get(label) for label in range(max(names) + 1)] if names else None

    def assign(self, names: Sequence[Any] | None) -> None:
        self.given = list(names or ())
        if names is None:
            self.found = {}

    def check(self, names: Mapping[int, str], as_given: bool = False) -> None:
        """With `as_given`, the user's names must match to the letter if none were found yet."""
        if not self.checks:
            return
        given, uses = _by_label(self.given), Counter(names.values())
        known = self.found or (given if as_given else {})
        labels = {name: label for label, name in given.items()}
        for label, name in names.items():
            if known.get(label, name) != name:
                _refuse(f"Label {label} was {known[label]!r} until now, but is {name!r}")
            if name in labels and given.get(label) != name and uses[name] == 1:
                _refuse(f"{name!r} was label {labels[name]} until now, but is label {label}")

    def add(self, names: Mapping[int, str]) -> None:
        self.found = dict(names) | self.found


def _by_label(names: Sequence[Any]) -> dict[int, str]:
    return {label: name for label, name in enumerate(names) if name is not None}


def _refuse(conflict: str) -> None:
    raise ValueError(
        f"{conflict} in this benchmark. Build it from images.after(strategy.class_names), which "
        "keeps known classes' labels. If they are the same classes under other names, set "
        "strategy.class_names = None, or build the strategy with check_class_names=False."
    )
