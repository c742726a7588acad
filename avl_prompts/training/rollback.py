"""Restore a strategy to the start of an experience that an exception interrupted."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from avl_prompts.snapshot import Snapshot
from avl_prompts.training.base import Strategy


@dataclass
class _Call:
    """How far a call of `train` has come, and the state that an exception would restore."""

    begun: int = 0
    between_experiences: bool = False
    start: Snapshot | None = None
    history: dict[str, int] = field(default_factory=dict)


class RollsBack(Strategy):
    """Keeps the strategy, its plugins and its metrics as they were when the experience began."""

    caches: Sequence[Any] = ()
    """They hold nothing that training changes, and are not copied."""

    @contextmanager
    def _guarding(self) -> Iterator[None]:
        call = self._call = _Call()
        self._remember()
        try:
            yield
        except BaseException as error:
            if not call.between_experiences:
                self._go_back()
            if call.begun:
                error.add_note(
                    f"The strategy has kept {call.begun - (not call.between_experiences)} "
                    "experience(s) of this call of train, and is as it was before the next one. "
                    "To continue, train from that next experience."
                )
            raise
        finally:
            call.start = None

    def _before_training_exp(self, **kwargs: Any) -> None:
        if self._call.begun:  # The first goes back further, to before the call's own callbacks.
            self._remember()
        self._call.begun, self._call.between_experiences = self._call.begun + 1, False
        super()._before_training_exp(**kwargs)

    def _after_training_exp(self, **kwargs: Any) -> None:
        super()._after_training_exp(**kwargs)
        self._finish_experience(**kwargs)
        self._call.between_experiences = True

    def _finish_experience(self, num_workers: int = 0, **kwargs: Any) -> None:
        """After the plugins, and the last that an exception takes back."""

    def _after_training(self, **kwargs: Any) -> None:
        self._call.between_experiences = False
        super()._after_training(**kwargs)

    def _remember(self) -> None:
        history = self.evaluator.all_metric_results  # It only grows, and on a stream grows long.
        roots = [self, *self.plugins, *self.evaluator.metrics]
        self._call.start = Snapshot(roots, self.device, skip=[self._call, history, *self.caches])
        self._call.history = {name: len(steps) for name, (steps, _) in history.items()}

    def _go_back(self) -> None:
        assert self._call.start is not None
        self._call.start.restore()
        history, lengths = self.evaluator.all_metric_results, self._call.history
        for name in list(history):
            if name not in lengths:
                del history[name]
            else:
                for column in history[name]:
                    del column[lengths[name] :]
