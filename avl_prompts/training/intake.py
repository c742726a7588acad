"""Prepare incoming experiences: check their class names, and convert their items."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from avl_prompts.data.catalogue import unsupported_data_hint
from avl_prompts.data.experiences import is_online, label_names, origin_task
from avl_prompts.data.reader import prepare_for_eval

if TYPE_CHECKING:
    from avl_prompts.training.base import Strategy


def each_experience(experiences: Any) -> Iterator[Any]:
    """Iterate over a stream, a list or a single experience, and refuse anything else."""
    for experience in experiences if isinstance(experiences, Iterable) else [experiences]:
        if not hasattr(experience, "origin_stream"):
            raise TypeError(
                f"This takes a benchmark's experiences. {unsupported_data_hint(experiences)}"
            )
        yield experience


def for_training(strategy: "Strategy", experiences: Iterable[Any]) -> Iterator[Any]:
    """The pieces of an online stream that come from one task are read alike."""
    task = reading = None
    for experience in experiences:
        origin = origin_task(experience)
        is_new = reading is None or origin is not task or not is_online(experience)
        if is_new or origin is None:
            names = label_names(origin or experience)
            strategy.names.check(names, as_given=not strategy.options.TAKES_CLASS_NAMES)
            strategy.names.add(names)
        if is_new:
            task, reading = origin, strategy.reader.plan((origin or experience).dataset, True)
        assert reading is not None
        yield reading.of(experience)


def for_evaluation(strategy: "Strategy", experiences: Iterable[Any]) -> Iterator[Any]:
    for experience in experiences:
        strategy.names.check(label_names(experience))
        yield prepare_for_eval(strategy, experience)


class ClassNames:
    """The name of each label, checked against every dataset that the model meets.

    `given` are the user's names, which may be worded differently from those `found` in datasets.
    """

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
