"""Call a model's `finish_experience` among the plugins, so that evaluations see its effect."""

from typing import Any

from avalanche.core import SupervisedPlugin
from avalanche.training.plugins import EvaluationPlugin

from avl_prompts.models.prompt_model import PromptModel
from avl_prompts.passes import ImageSet


class ModelFinish(SupervisedPlugin):
    replayable = True
    unfinished = False

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        self.unfinished = strategy.network.finishing_changes_predictions and not strategy.online

    def after_training_exp(self, strategy: Any, num_workers: int = 0, **kwargs: Any) -> None:
        if not strategy.online:
            self.finish_task(strategy, num_workers)

    def finish_task(self, strategy: Any, workers: int) -> None:
        self.unfinished = False
        strategy.network.finish_experience(ImageSet.of_task(strategy, workers))


def add_model_finish(model: PromptModel, plugins: list[Any]) -> None:
    """The model finishes after the plugins, except those that fit a head or evaluate."""
    is_empty = getattr(model.finish_experience, "__func__", None) is PromptModel.finish_experience
    if not (is_empty or any(isinstance(plugin, ModelFinish) for plugin in plugins)):
        later = (getattr(p, "fits_head", False) or isinstance(p, EvaluationPlugin) for p in plugins)
        plugins.insert([*later].index(True), ModelFinish())
