"""Subclasses of the Avalanche metrics that masked logits or resuming would make wrong."""

from typing import TYPE_CHECKING, Any

import torch
from avalanche.evaluation import metrics
from avalanche.evaluation.metrics import mean_scores, topk_acc
from torch import Tensor

if TYPE_CHECKING:
    from avl_prompts.training.base import Strategy


class _ForwardTransfer(metrics.GenericExperienceForwardTransfer):
    """Scores a task that is yet to come among the same classes before and after training."""

    def metric_update(self, strategy: "Strategy") -> None:
        logits = strategy.unmasked_output
        if strategy.classes.scenario == "task":
            own = list(strategy.experience.classes_in_this_experience)
            logits, every = torch.full_like(logits, -torch.inf), logits
            logits[:, own] = every[:, own]
        self._current_metric.update(logits, strategy.mb_y, 0)


class ExperienceForwardTransfer(_ForwardTransfer, metrics.ExperienceForwardTransfer):
    pass


class StreamForwardTransfer(_ForwardTransfer, metrics.StreamForwardTransfer):
    pass


class MeanScoresEvalPluginMetric(mean_scores.MeanScoresEvalPluginMetric):
    def before_eval(self, strategy: "Strategy") -> None:
        self.mean_scores.label2mean.clear()  # Avalanche averages in the earlier evaluations.

    def update(self, strategy: "Strategy") -> None:
        self.mean_scores.update(strategy.unmasked_output, strategy.mb_y)


class TopkAccuracyPluginMetric(topk_acc.TopkAccuracyPluginMetric):
    """Never counts a masked class among the top k, as Avalanche's does if fewer are unmasked."""

    def update(self, strategy: "Strategy") -> None:
        logits: Tensor = strategy.mb_output.detach()
        labels, tasks = strategy.mb_y[:, None], strategy.mb_task_id
        best = logits.topk(min(self._metric.top_k, logits.shape[1]))
        hits = ((best.indices == labels) & best.values.isfinite()).any(dim=1).cpu().double()
        for task in tasks.unique().tolist():
            own = hits[tasks.cpu() == task]
            self._metric._topk_acc_dict[task].update(own.mean(), len(own))


class TrainedExperienceTopkAccuracy(topk_acc.TrainedExperienceTopkAccuracy):
    def update(self, strategy: "Strategy") -> None:
        if strategy.experience.current_experience <= self._current_experience:
            TopkAccuracyPluginMetric.update(self, strategy)


class AMCAPluginMetric(metrics.AMCAPluginMetric):
    """Its value is a mean over all evaluations so far, so checkpoints must keep those."""

    def state_dict(self) -> dict[str, Any]:
        streams = {}
        for name, amca in self._ms_amca._amcas.items():
            streams[name] = {task: list(past) for task, past in amca._prev_exps_accuracies.items()}
            for task, latest in amca._get_curr_task_acc().items():
                streams[name].setdefault(task, []).append(latest)
        return {"streams": streams}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._ms_amca.reset()
        for name, past in state["streams"].items():
            self._ms_amca.set_stream(name)
            self._ms_amca._amcas[name]._prev_exps_accuracies.update(past)
