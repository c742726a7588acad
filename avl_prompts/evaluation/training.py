"""Training loss and accuracy per epoch, summed on the device."""

import torch
from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import MetricValue
from avalanche.evaluation.metric_utils import get_metric_name
from torch import Tensor

from avl_prompts.backbones.hardware import float64_device
from avl_prompts.view import StrategyView


class EpochMetrics(PluginMetric):
    """Avalanche's `Loss_Epoch` and `Top1_Acc_Epoch`, without their reads at every step."""

    def __init__(self) -> None:
        super().__init__()
        self.reset()

    def reset(self) -> None:
        self._sums: Tensor | None = None
        self._count = 0

    def result(self) -> dict[str, float]:
        if self._sums is None:
            return {}
        loss, accuracy = (self._sums / self._count).tolist()
        return {"Loss_Epoch": loss, "Top1_Acc_Epoch": accuracy}

    def before_training_epoch(self, strategy: StrategyView) -> None:
        self.reset()

    def after_update(self, strategy: StrategyView) -> None:
        labels = strategy.mb_y
        correct = (strategy.mb_output.argmax(dim=1) == labels).sum()
        sums = torch.stack([strategy.loss.detach().sum() * len(labels), correct])
        sums = sums.double() if float64_device(sums.device) == sums.device else sums
        self._sums = sums if self._sums is None else self._sums + sums
        self._count += len(labels)

    def after_training_epoch(self, strategy: StrategyView) -> list[MetricValue]:
        step = strategy.clock.train_iterations
        return [
            MetricValue(self, get_metric_name(name, strategy), value, step)
            for name, value in self.result().items()
        ]
