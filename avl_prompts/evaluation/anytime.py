"""A_AUC, the mean accuracy along a stream without task boundaries."""

from typing import Any

import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from torch import Tensor

from avl_prompts.checks import check_counts
from avl_prompts.data.catalogue import ANYTIME_IMAGES
from avl_prompts.data.experiences import item_labels, stream_length
from avl_prompts.evaluation.matrix import mean
from avl_prompts.view import StrategyView


class AnytimeAccuracy(PluginMetric):
    """An Avalanche metric that gives `A_AUC` after each `eval` of a whole stream, as a fraction.

    It is the mean of the accuracies after every 1,000 training images, each on the test images of
    the classes seen by then. It needs an evaluation after each sub-experience that reaches such a
    count, and is left out if one is missing. Other evaluations do not count.

    Args:
        every: The number of training images between two accuracies.
    """

    def __init__(self, every: int = ANYTIME_IMAGES) -> None:
        super().__init__()
        check_counts(every=every)
        self.every = every
        self.reset()

    def reset(self) -> None:
        self._images, self._is_due = 0, False
        self._seen: set[int] = set()
        self._curves: dict[str, dict[int, float]] = {}
        self._counts: dict[str, dict[int, Tensor]] = {}  # (correct, scored) for each experience.

    def result(self) -> dict[str, float]:
        points = range(1, self._images // self.every + 1)
        areas = {stream: mean(map(curve.get, points)) for stream, curve in self._curves.items()}
        return {f"A_AUC/eval_phase/{k}_stream": v for k, v in areas.items() if v is not None}

    def state_dict(self) -> dict[str, Any]:
        progress = {"images": self._images, "is_due": self._is_due}
        return progress | {"seen": self._seen, "curves": self._curves}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._images, self._is_due = state["images"], state["is_due"]
        self._seen, self._curves = state["seen"], state["curves"]

    def before_training_exp(self, strategy: StrategyView) -> None:
        if strategy.clock.train_exp_counter == 0:
            self.reset()
        labels = item_labels(strategy.experience.dataset, with_tasks=False)
        self._is_due = self._images % self.every + len(labels) >= self.every
        self._images += len(labels)
        self._seen |= {label for label, _ in labels}

    def after_training_iteration(self, strategy: StrategyView) -> None:
        for curve in self._curves.values() if self._is_due else ():
            curve.pop(self._images // self.every, None)  # That evaluation came too early.

    def before_eval(self, strategy: StrategyView) -> None:
        self._counts = {}
        self._classes = torch.tensor(sorted(self._seen), device=strategy.device)

    def before_eval_exp(self, strategy: StrategyView) -> None:
        self._sums = torch.zeros(2, dtype=torch.long, device=strategy.device)

    def after_eval_iteration(self, strategy: StrategyView) -> None:
        scored = (strategy.mb_y[:, None] == self._classes).any(dim=1)
        right = scored & (strategy.mb_output.argmax(dim=1) == strategy.mb_y)
        self._sums = self._sums + torch.stack([right.sum(), scored.sum()])

    def after_eval_exp(self, strategy: StrategyView) -> None:
        experience, stream = strategy.experience, strategy.experience.origin_stream.name
        counts = self._counts.setdefault(stream, {})
        counts[experience.current_experience] = self._sums
        if self._is_due and len(counts) == stream_length(experience):
            correct, scored = torch.stack([*counts.values()]).sum(dim=0).tolist()
            if scored:
                self._curves.setdefault(stream, {})[self._images // self.every] = correct / scored

    def after_eval(self, strategy: StrategyView) -> list[MetricValue]:
        step = strategy.clock.train_iterations
        return [MetricValue(self, name, value, step) for name, value in self.result().items()]
