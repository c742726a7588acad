"""Take back the experience that an exception cut short."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from avl_prompts.snapshot import Snapshot


class Rollback:
    """Keeps a strategy, its plugins and its metrics as the current experience found them.

    `caches` hold nothing that training changes, and are not copied.
    """

    def __init__(self, strategy: Any, *caches: Any) -> None:
        self._strategy = strategy
        self._caches = caches
        self._start: Snapshot | None = None
        self._history: dict[str, int] = {}
        self._begun = 0
        self.between_experiences = False
        """Whether one has ended and the stream is being asked for the next."""

    @contextmanager
    def guarding(self) -> Iterator[None]:
        """Around a call of `train`."""
        self._begun, self.between_experiences = 0, False
        self._remember()
        try:
            yield
        except BaseException as error:
            if not self.between_experiences:
                self._restore()
            if self._begun:
                kept = self._begun - (not self.between_experiences)
                error.add_note(
                    f"The strategy has kept {kept} experience(s) of this call of train, and "
                    "nothing of the next. Train on from that one."
                )
            raise
        finally:
            self._start = None

    def begin_experience(self) -> None:
        if self._begun:  # The first goes back further, to before the call's own callbacks.
            self._remember()
        self._begun, self.between_experiences = self._begun + 1, False

    def _remember(self) -> None:
        strategy, evaluator = self._strategy, self._strategy.evaluator
        history = evaluator.all_metric_results  # It only grows, and on a stream grows long.
        roots = [strategy, *strategy.plugins, *evaluator.metrics]
        self._start = Snapshot(roots, strategy.device, skip=[self, history, *self._caches])
        self._history = {name: len(steps) for name, (steps, _) in history.items()}

    def _restore(self) -> None:
        assert self._start is not None
        self._start.restore()
        history = self._strategy.evaluator.all_metric_results
        for name in list(history):
            if name not in self._history:
                del history[name]
            else:
                for column in history[name]:
                    del column[self._history[name] :]
