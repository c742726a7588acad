"""Prepare incoming experiences: check their class names, and convert their items."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from avl_prompts.data.experiences import is_online, label_names, origin_task
from avl_prompts.data.reader import prepare_for_eval

if TYPE_CHECKING:
    from avl_prompts.training.calls import CheckedCalls


def for_training(strategy: "CheckedCalls", experiences: Iterable[Any]) -> Iterator[Any]:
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


def for_evaluation(strategy: "CheckedCalls", experiences: Iterable[Any]) -> Iterator[Any]:
    for experience in experiences:
        strategy.names.check(label_names(experience))
        yield prepare_for_eval(strategy, experience)
