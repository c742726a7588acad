"""Give a strategy's plugins and metrics our subclasses, and refuse the unsupported ones."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import TYPE_CHECKING, Any

from avalanche.evaluation import metrics as stock_metrics
from avalanche.evaluation.metrics import class_accuracy, labels_repartition, mean_scores
from avalanche.training import DER
from avalanche.training import plugins as stock
from avalanche.training.losses import ICaRLLossPlugin

from avl_prompts.avalanche_support import metrics, plugins
from avl_prompts.avalanche_support.refusals import refusal

if TYPE_CHECKING:
    from avl_prompts.training.base import Strategy

# Each derives from the class of the same name in Avalanche, which is its last base.
_SUBCLASSES = (
    *(plugins.AGEMPlugin, plugins.CWRStarPlugin, plugins.FeatureDistillationPlugin),
    *(plugins.GDumbPlugin, plugins.LFLPlugin, plugins.LwFPlugin, plugins.MIRPlugin),
    *(plugins.RWalkPlugin, plugins.SynapticIntelligencePlugin, plugins.BiCPlugin),
    plugins._ICaRLPlugin,
    *(metrics.ExperienceForwardTransfer, metrics.StreamForwardTransfer),
    *(metrics.TrainedExperienceTopkAccuracy, metrics.TopkAccuracyPluginMetric),
    *(metrics.MeanScoresEvalPluginMetric, metrics.AMCAPluginMetric),
)
# These read `targets`, task labels or the experience's list of classes.
_READ_ATTRIBUTES = (
    *(DER, ICaRLLossPlugin, stock.BiCPlugin, stock.CWRStarPlugin, stock.GDumbPlugin),
    *(stock.LwFPlugin, stock.MIRPlugin, stock.RARPlugin, stock.ReplayPlugin),
    *(metrics.ExperienceForwardTransfer, metrics.StreamForwardTransfer),
    *(metrics.TrainedExperienceTopkAccuracy, metrics.TopkAccuracyPluginMetric),
    *(metrics.AMCAPluginMetric, class_accuracy.ClassAccuracyPluginMetric),
    *(mean_scores.MeanScoresPluginMetricABC, labels_repartition.LabelsRepartitionPlugin),
    *(stock_metrics.CumulativeAccuracyPluginMetric, stock_metrics.CumulativeForgettingPluginMetric),
    stock_metrics.ImagesSamplePlugin,
)


def adapt_parts(strategy: "Strategy") -> None:
    """The user's objects take on our subclasses' methods, and keep their identity and state."""
    for part in _parts(strategy):
        if (adapted := _adapted(part.__class__)) is not part.__class__:
            part.__class__ = adapted


def needs_attributes(strategy: "Strategy") -> bool:
    return any(isinstance(part, _READ_ATTRIBUTES) for part in (strategy, *_parts(strategy)))


def check_parts(
    strategy: "Strategy", first: Any, labels: Sequence[set[Any]], eval_streams: Any
) -> None:
    """`first` is the call's first experience, and `labels` are those of all its tasks."""
    reasons = {
        f"{type(part).__name__} {reason}."
        for part in _parts(strategy)
        if (reason := refusal(part, strategy, first, labels, eval_streams))
    }
    if reasons:
        raise ValueError(f"{type(strategy).__name__} cannot train: {' '.join(sorted(reasons))}")


def _parts(strategy: "Strategy") -> Iterator[Any]:
    yield from strategy.plugins
    yield from strategy.evaluator.metrics


@cache
def _adapted(cls: type) -> type:
    for ours in _SUBCLASSES:
        if issubclass(cls, ours):
            return cls
        if cls is ours.__bases__[-1]:
            return ours
        if issubclass(cls, ours.__bases__[-1]):  # A subclass's own methods still come first.
            members = {"__module__": cls.__module__, "__reduce__": _reduce}
            return type(cls.__name__, (cls, ours), members)
    return cls


def _reduce(part: Any) -> tuple[Any, ...]:
    """Pickle can name only the user's own class."""
    return _new_adapted, (type(part).__bases__[0],), part.__getstate__()


def _new_adapted(cls: type) -> Any:
    return object.__new__(_adapted(cls))
