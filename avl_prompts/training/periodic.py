"""`eval_every` for online streams, and for tasks that end early."""

from typing import TYPE_CHECKING, Any

from avalanche.training.templates.base_sgd import PeriodicEval

from avl_prompts.plugins.preview import as_if_ended

if TYPE_CHECKING:
    from avl_prompts.training.calls import CheckedCalls


class StreamPeriodicEval(PeriodicEval):
    """Counts updates or sub-experiences along the whole of an online stream.

    Avalanche's counts start again with each sub-experience, so it would evaluate after every one
    whatever `eval_every` is. On other streams this is Avalanche's.
    """

    def before_training(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        if not (strategy.online and strategy.clock.train_iterations):
            super().before_training(strategy, **kwargs)

    def after_training_iteration(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        if not strategy.online:
            super().after_training_iteration(strategy, **kwargs)
        elif self.peval_mode == "iteration":
            self._maybe_peval(strategy, strategy.clock.train_iterations + 1, **kwargs)

    def after_training_epoch(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        if not strategy.online:
            super().after_training_epoch(strategy, **kwargs)

    def after_training_exp(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        if strategy.clock.train_exp_epochs < strategy.train_epochs:
            # Early stopping may have gone back to a model other than the one last evaluated.
            self.do_final = self.eval_every >= 0
        if not strategy.online or self.eval_every == 0:
            super().after_training_exp(strategy, **kwargs)
        elif self.peval_mode != "iteration":
            self._maybe_peval(strategy, strategy.clock.train_exp_counter + 1, **kwargs)

    def _peval(self, strategy: "CheckedCalls", **kwargs: Any) -> None:
        with as_if_ended(strategy, kwargs.get("num_workers", 0)):  # Once for all the streams.
            super()._peval(strategy, **kwargs)
