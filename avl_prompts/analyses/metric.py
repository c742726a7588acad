"""All the analyses as one Avalanche metric."""

from collections.abc import Iterable, Iterator
from typing import Any

from avalanche.evaluation import PluginMetric
from avalanche.evaluation.metric_results import AlternativeValues, MetricValue
from matplotlib.figure import Figure

from avl_prompts.analyses import figures, selection
from avl_prompts.analyses.features import (
    Checkpoint,
    angles_by_task_gap,
    contrast_outputs,
    corresponding_angles,
    eigenspace,
    eigenspace_alignment,
    take_checkpoint,
    tsne,
    weighted_projection_angles,
)
from avl_prompts.checks import check_counts
from avl_prompts.data.experiences import is_online
from avl_prompts.evaluation.drift import feature_drift
from avl_prompts.models.probing import find_head
from avl_prompts.plugins.contrast import PromptContrastPlugin
from avl_prompts.training.template import PromptTemplate
from avl_prompts.view import StrategyView

_TSNE_CHECKPOINTS = 4
_TSNE_IMAGES = 300

Values = Iterator[tuple[str, Figure | float]]


class AnalysisMetric(PluginMetric):
    """An Avalanche metric that logs every analysis that applies to the strategy, under `Analysis/`.

    It records the features and logits after each experience, and keeps them in
    `checkpoints`. On an online stream it does so at each evaluation that follows training.

    Args:
        test_stream: Features come from its first experience, and prompt selection from all.
        joint: A strategy trained on all tasks at once, whose features serve as a reference.
        max_images: The most images of the first experience to use.
        head: The name of the model's submodule that reads the pooled features.
    """

    def __init__(
        self,
        test_stream: Iterable[Any],
        *,
        joint: StrategyView | None = None,
        max_images: int = 1000,
        head: str = "head",
    ) -> None:
        super().__init__()
        check_counts(max_images=max_images)
        self.test_stream = list(test_stream)
        if not self.test_stream:
            raise ValueError("The test stream is empty")
        self.max_images = max_images
        self.head = head
        self.joint = None if joint is None else self._take_checkpoint(joint)
        self.reset()

    def reset(self) -> None:
        self.checkpoints: list[Checkpoint] = []
        self._values: dict[str, Figure | float] = {}
        self._due = False

    def result(self) -> dict[str, Figure | float]:
        """The latest checkpoint's figures and numbers."""
        return self._values

    def state_dict(self) -> dict[str, Any]:
        return {"checkpoints": [vars(point) for point in self.checkpoints], "due": self._due}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.checkpoints = [Checkpoint(**point) for point in state["checkpoints"]]
        self._due = state["due"]

    def before_training_exp(self, strategy: StrategyView) -> None:
        find_head(strategy.model, self.head)
        if strategy.clock.train_exp_counter == 0:
            self.reset()

    def after_training_iteration(self, strategy: StrategyView) -> None:
        self._due = is_online(strategy.experience)

    def after_training_exp(self, strategy: StrategyView) -> list[MetricValue]:
        return [] if is_online(strategy.experience) else self._analyse(strategy)

    def after_eval(self, strategy: StrategyView) -> list[MetricValue]:
        return self._analyse(strategy) if self._due else []

    def _take_checkpoint(self, strategy: StrategyView) -> Checkpoint:
        return take_checkpoint(strategy, self.test_stream[0], self.max_images, self.head)

    def _analyse(self, strategy: StrategyView) -> list[MetricValue]:
        self._due = False
        self.checkpoints.append(self._take_checkpoint(strategy))
        found = [
            *self._angles(),
            *self._tsne(),
            *self._spectra(strategy),
            *self._selection(strategy),
        ]
        self._values = {f"Analysis/{name}": value for name, value in found}
        step = strategy.clock.train_iterations
        return [
            # Text loggers skip a wrapped figure, and TensorBoard's unwraps it.
            MetricValue(self, name, AlternativeValues(v) if isinstance(v, Figure) else v, step)
            for name, v in self._values.items()
        ]

    def _angles(self) -> Values:
        features = [checkpoint.features for checkpoint in self.checkpoints]
        if len({own.shape[1] for own in features}) > 1:  # Angles need one space.
            return
        if len(features) > 1:
            yield "Feature_Drift", feature_drift(features[0], features[-1]) or 0.0
            gaps = {"Averaged by task gap": angles_by_task_gap(features)}
            yield "Corresponding_Angle", figures.gaps_figure(gaps)
            curves = {
                f"onto checkpoint {i + 1}": weighted_projection_angles(old, features[-1])
                for i, old in figures.evenly_spaced(list(enumerate(features[:-1])), 2)
            }
            title = f"Weighted projection angle of checkpoint {len(features)}"
            yield "Weighted_Projection_Angle", figures.curves_figure({title: curves})
        if self.joint is not None:
            pair = self.joint.features, features[-1]
            curves = {
                "corresponding angle": corresponding_angles(*pair),
                "weighted projection angle": weighted_projection_angles(*pair),
            }
            yield "Joint_Alignment", figures.curves_figure({"Against the joint prompt": curves})

    def _tsne(self) -> Values:
        shown = figures.evenly_spaced(list(enumerate(self.checkpoints)), _TSNE_CHECKPOINTS)
        labels = self.checkpoints[0].labels
        if len(labels) > 1 and self.checkpoints[0].logits.shape[1] > 1:
            rows = figures.evenly_spaced(range(len(labels)), _TSNE_IMAGES)
            points = tsne([checkpoint.logits[rows] for _, checkpoint in shown])
            titles = [f"Checkpoint {i + 1}" for i, _ in shown]
            yield "Logits_TSNE", figures.tsne_figure(points, labels[rows], titles)

    def _spectra(self, strategy: StrategyView) -> Values:
        for plugin in strategy.plugins:
            if isinstance(plugin, PromptContrastPlugin) and plugin.has_trained_projector:
                z, q = contrast_outputs(plugin, self.checkpoints[-1].features)
                spectra = eigenspace(z).values, eigenspace(q).values
                alignment = eigenspace_alignment(z, q)
                yield "Projector_Spectra", figures.spectra_figure(*spectra, alignment)

    def _selection(self, strategy: StrategyView) -> Values:
        if not isinstance(strategy, PromptTemplate):
            return
        if selection.selects_prompts(strategy.model):
            usage = selection.prompt_usage(strategy, self.test_stream)
            yield "Prompt_Usage", figures.usage_figure({"Prompt usage": usage})
        if selection.has_expert_per_task(strategy.model):
            try:
                found = selection.task_identification(strategy, self.test_stream)
            except selection.UnknownTasks:
                return
            yield "Task_Identification_Accuracy", found.task_accuracy
            yield "Oracle_Prompt_Accuracy", found.oracle_accuracy
