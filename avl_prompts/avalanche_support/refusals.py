"""Why one of Avalanche's plugins or metrics would crash a run, or make it wrong."""

from collections.abc import Sequence
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from avalanche.evaluation import metrics
from avalanche.evaluation.metrics.mac import MACPluginMetric
from avalanche.models import NCMClassifier
from avalanche.training import plugins as stock
from avalanche.training.supervised.icarl import _ICaRLPlugin
from torch import nn

from avl_prompts import distributed
from avl_prompts.config.training import PromptOptions
from avl_prompts.heads.cosine import ClassMeans
from avl_prompts.heads.solved import SolvedHead
from avl_prompts.plugins.base import StagedPlugin
from avl_prompts.plugins.drift_limit import DriftLimit

if TYPE_CHECKING:
    from avl_prompts.training.base import Strategy

_MIXES_IMAGES = (
    "would mix raw images with ones that are already resized and normalised for the backbone. "
    "Use ReplayPlugin"
)
_OWN_HEAD = "updates a classifier that this model lacks. Use ClassStatisticsPlugin"
_NEVER = {
    stock.GSS_greedyPlugin: _MIXES_IMAGES,
    stock.GenerativeReplayPlugin: _MIXES_IMAGES,
    stock.TrainGeneratorAfterExpPlugin: "needs GenerativeReplayPlugin, which is not supported",
    stock.CoPEPlugin: "replaces the head and the loss, so the outputs are not class logits",
    stock.CurrentDataFeCAMUpdate: _OWN_HEAD,
    stock.MemoryFeCAMUpdate: _OWN_HEAD,
    stock.FeCAMOracle: _OWN_HEAD,
    MACPluginMetric: "miscounts a layer that reads many tokens, and leaves attention out. Use "
    "torch.utils.flop_counter",
}
_NCM = (stock.CurrentDataNCMUpdate, stock.MemoryNCMUpdate, stock.NCMOracle)
_RESTARTING = (stock.GDumbPlugin, stock.FromScratchTrainingPlugin)
_OWN_LOADER = (stock.ReplayPlugin, stock.RARPlugin, stock.BiCPlugin)
_OWN_GRADIENTS = (stock.AGEMPlugin, stock.GEMPlugin, stock.MIRPlugin, stock.RWalkPlugin)
_TRAINED_HEAD = (stock.BiCPlugin, stock.CWRStarPlugin)
_CUMULATIVE = (metrics.CumulativeAccuracyPluginMetric, metrics.CumulativeForgettingPluginMetric)


def refusal(
    part: Any, strategy: "Strategy", first: Any, labels: Sequence[set[Any]], eval_streams: Any
) -> str | None:
    """The reason, as the rest of a sentence that begins with the part's name."""
    return (
        next((reason for kind, reason in _NEVER.items() if isinstance(part, kind)), None)
        or _for_setup(part, strategy)
        or _for_model(part, strategy)
        or _for_stream(part, strategy, first, labels)
        or _for_evaluations(part, strategy, labels, eval_streams)
    )


def _for_setup(part: Any, strategy: "Strategy") -> str | None:
    if isinstance(part, stock.RARPlugin) and part.use_adversarial_replay:
        return (
            "needs float images in [0, 1] and a traceable model for its adversarial replay. Pass "
            "use_adversarial_replay=False, or use ReplayPlugin"
        )
    if isinstance(part, stock.GEMPlugin) and find_spec("quadprog") is None:
        return "needs the package quadprog, which is not installed"
    loaders = [plugin for plugin in strategy.plugins if isinstance(plugin, _OWN_LOADER)]
    if isinstance(part, _OWN_LOADER) and part is not loaders[-1]:
        return (
            f"sets the data loader, which {type(loaders[-1]).__name__} would then replace. Use "
            "only one of them"
        )
    if isinstance(part, stock.GDumbPlugin) and loaders:
        return (
            f"chooses the training images, and so does {type(loaders[-1]).__name__}. Use only one "
            "of them"
        )
    if isinstance(part, (*_OWN_LOADER, *_OWN_GRADIENTS)) and distributed.world_size() > 1:
        return "has its own data loader or gradients, and works with one process only"
    return None


def _for_model(part: Any, strategy: "Strategy") -> str | None:
    model, head = strategy.model, strategy.network.head
    by_means = isinstance(getattr(model, "eval_classifier", None), NCMClassifier)
    if isinstance(part, _NCM) and not by_means:
        return _OWN_HEAD
    if isinstance(part, _TRAINED_HEAD) and (by_means or isinstance(head, SolvedHead)):
        return (
            "corrects the trained head, but this model predicts from class statistics or class "
            "means, so the correction would have no effect"
        )
    if isinstance(part, stock.CWRStarPlugin) and not (
        part.model is model and isinstance(head, nn.Linear) and part.get_cwr_layer() is head
    ):
        return "needs the strategy's own linear head: build it as CWRStarPlugin(strategy.model)"
    if isinstance(part, stock.EWCPlugin | stock.RWalkPlugin | stock.MIRPlugin) and by_means:
        return "needs gradients of predictions or a loss per image, which iCaRL lacks"
    if isinstance(part, stock.RWalkPlugin | stock.MIRPlugin) and (
        strategy.options.TRAINS_FIRST_TASK_ONLY or not strategy.options.TAKES_STEPS
    ):
        return (
            "needs training steps in every task, but this strategy trains on the first task "
            "only, or not at all"
        )
    if isinstance(part, stock.EWCPlugin | stock.MASPlugin) and isinstance(
        strategy.network.trained_head, ClassMeans
    ):
        return "needs weights to train, and this model has none"
    if isinstance(part, _RESTARTING) and (
        (isinstance(strategy.options, PromptOptions) and strategy.needs_boundaries)
        or by_means
        or isinstance(head, SolvedHead)
        or any(isinstance(plugin, StagedPlugin | DriftLimit) for plugin in strategy.plugins)
    ):
        return "resets the weights at each experience, and this method builds on the earlier ones"
    return None


def _for_stream(
    part: Any, strategy: "Strategy", first: Any, labels: Sequence[set[Any]]
) -> str | None:
    if strategy.online and isinstance(part, stock.AGEMPlugin | stock.BiCPlugin):
        return "needs task boundaries, which an online stream does not give"
    if strategy.online and isinstance(part, _CUMULATIVE):
        listed = hasattr(first.logging().origin_experience, "classes_in_this_experience")
        if not (listed and first.access_task_boundaries):
            return "needs access_task_boundaries=True, and tasks that list their classes"
    if isinstance(part, stock.BiCPlugin | _ICaRLPlugin):
        tasks = [{label for label, _ in task} for task in (*strategy.classes.history, *labels)]
        if sum(map(len, tasks)) > len(set().union(*tasks)):
            return "needs each class to come in one experience only"
    return None


def _for_evaluations(
    part: Any, strategy: "Strategy", labels: Sequence[set[Any]], eval_streams: Any
) -> str | None:
    if isinstance(part, metrics.GenericExperienceForwardTransfer):
        blind = part.at_init and eval_streams is None and len(labels) == 1
        if strategy.online or strategy.eval_every < 0 or blind:
            return (
                "needs whole tasks, and all of them evaluated before training: set eval_every=0, "
                "and pass train(..., eval_streams=[test_stream])"
            )
    return None
