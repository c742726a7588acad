"""Tell online streams from tasks, and refuse what cannot learn from them."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

from avl_prompts.data.experiences import is_online

if TYPE_CHECKING:
    from avl_prompts.training.calls import CheckedCalls


def of_one_kind(experiences: Iterable[Any]) -> tuple[Any, Iterator[Any]]:
    """The first experience or None, and all of them, checked against it as they are read."""
    remaining = iter(experiences)
    first = list(islice(remaining, 1))
    online = any(map(is_online, first))
    checked = (_checked(experience, online) for experience in chain(first, remaining))
    return next(iter(first), None), checked


def check_online(strategy: "CheckedCalls", eval_streams: Any) -> None:
    if strategy.needs_boundaries or strategy.classes.scenario == "task":
        culprit = strategy.needs_boundaries or "scenario='task'"
        raise ValueError(
            f"{culprit} needs task boundaries, so it cannot learn from an online or task-free "
            "stream. For a single pass, train on the unsplit tasks with train_epochs=1."
        )
    if eval_streams is None and strategy.eval_every >= 0:
        raise ValueError("On an online stream, eval_every needs train(..., eval_streams=[...])")


def _checked(experience: Any, online: bool) -> Any:
    if is_online(experience) != online:
        raise ValueError("Pass whole tasks and online streams in separate calls of train")
    if online and len(experience.dataset) == 0:
        raise ValueError("A sub-experience of the online stream is empty")
    return experience
