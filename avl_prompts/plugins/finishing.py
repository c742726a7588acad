"""Call a model's `finish_experience` among the plugins, so that evaluations see its effect."""

from typing import Any

from avalanche.core import SupervisedPlugin

from avl_prompts.models.prompt_model import PromptModel
from avl_prompts.passes import ImageSet


class ModelFinish(SupervisedPlugin):
    replayable = True
    unfinished = False

    def before_training_exp(self, strategy: Any, **kwargs: Any) -> None:
        model = strategy.network
        finishes = getattr(model.finish_experience, "__func__", None) is not _NOTHING
        self.unfinished = finishes and model.finishing_changes_predictions and not strategy.online

    def after_training_exp(self, strategy: Any, num_workers: int = 0, **kwargs: Any) -> None:
        if not strategy.online:
            self.finish_task(strategy, num_workers)

    def finish_task(self, strategy: Any, workers: int) -> None:
        self.unfinished = False
        strategy.network.finish_experience(ImageSet.of_task(strategy, workers))


_NOTHING = PromptModel.finish_experience


def with_model_finish(plugins: list[Any]) -> list[Any]:
    """The model finishes after the plugins, except for those that fit a head to its features."""
    fitting = (i for i, plugin in enumerate(plugins) if getattr(plugin, "fits_head", False))
    place = next(fitting, len(plugins))
    return [*plugins[:place], ModelFinish(), *plugins[place:]]
