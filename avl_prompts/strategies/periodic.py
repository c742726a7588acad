"""`eval_every` for online streams."""

from typing import Any

from avalanche.training.templates.base_sgd import PeriodicEval


class StreamPeriodicEval(PeriodicEval):
    """Counts updates or sub-experiences along the whole of an online stream.

    Avalanche's counts start again with each sub-experience, so it would evaluate after every one
    whatever `eval_every` is. On other streams this is Avalanche's.
    """

    def before_training(self, strategy: Any, **kwargs: Any) -> None:
        if not (strategy.online and strategy.clock.train_iterations):
            super().before_training(strategy, **kwargs)

    def after_training_iteration(self, strategy: Any, **kwargs: Any) -> None:
        if not strategy.online:
            super().after_training_iteration(strategy, **kwargs)
        elif self.peval_mode == "iteration":
            self._maybe_peval(strategy, strategy.clock.train_iterations + 1, **kwargs)

    def after_training_epoch(self, strategy: Any, **kwargs: Any) -> None:
        if not strategy.online:
            super().after_training_epoch(strategy, **kwargs)

    def after_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        if not strategy.online or self.eval_every == 0:
            super().after_training_exp(strategy, **kwargs)
        elif self.peval_mode != "iteration":
            self._maybe_peval(strategy, strategy.clock.train_exp_counter + 1, **kwargs)
