"""A strategy's state: what a checkpoint holds, and what an exception restores."""

import inspect
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from avalanche.training.plugins import EvaluationPlugin, EWCPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor

from avl_prompts import distributed
from avl_prompts.backbones.frozen import identify
from avl_prompts.evaluation.evaluator import load_metric_state, metric_state
from avl_prompts.heads.base import as_head
from avl_prompts.optimizers import unnamed
from avl_prompts.plugins.base import StatefulPlugin
from avl_prompts.plugins.finishing import ModelFinish
from avl_prompts.snapshot import Snapshot
from avl_prompts.storage.checkpoint import read_checkpoint, write_checkpoint
from avl_prompts.storage.files import sole_writer
from avl_prompts.training.compatibility import check_fits, inherit_options, stored_settings

if TYPE_CHECKING:
    from avl_prompts.training.base import Strategy, Task


def save(strategy: "Strategy", folder: Path, extra: Any) -> None:
    if strategy.mid_training:
        raise RuntimeError(
            "Cannot save part-way through a call of train: the state is incomplete. "
            "Save between calls, such as on slices of a long stream."
        )
    state = state_dict(strategy) | {"extra": extra}
    if state["unsaved_plugins"]:
        warnings.warn(
            f"The state of {', '.join(state['unsaved_plugins'])} is not saved, because it has "
            "no state_dict and load_state_dict methods. To go on without that state, load "
            "will need allow=.",
            stacklevel=3,
        )

    def write() -> None:
        with sole_writer(folder):
            write_checkpoint(folder, state)

    distributed.on_main(write)


def load(strategy: "Strategy", folder: str | Path, allow: Collection[str]) -> Any:
    state = distributed.on_main(lambda: read_checkpoint(folder))
    snapshot = Snapshot([strategy, *strategy.plugins], strategy.device)
    try:
        inherit_options(strategy, state["settings"], allow)
        strategy.make_optimizer()  # An override may build the kind that the checkpoint has.
        activation = check_fits(strategy, state, allow)
        load_state_dict(strategy, state)
        strategy.network.backbone.use_activation(activation)
    except BaseException:
        snapshot.restore()
        raise
    return state["extra"]


def state_dict(strategy: "Strategy") -> dict[str, Any]:
    """All that a checkpoint holds. The tensors are the strategy's own, and not copies."""
    model, device, named = strategy.network, strategy.device, named_parameters(strategy)
    names = strategy.names.given if strategy.options.TAKES_CLASS_NAMES else strategy.class_names
    random = {"cpu": torch.get_rng_state()}
    if device.type != "cpu":
        random[device.type] = torch.get_device_module(device).get_rng_state(device)
    return {
        "backbone": identify(model),
        "class_names": names,
        "found_names": strategy.names.found,
        "images": strategy.reader.state_dict(),
        "num_classes": model.head.out_features,
        "settings": stored_settings(strategy),
        "weights": model.state_dict(),
        **as_head(model.head).solution(),
        "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
        "classes": strategy.classes.state_dict(),
        "plugins": {name: plugin.state_dict() for name, plugin in strategy.saved_plugins.items()},
        "unsaved_plugins": strategy.unsaved_parts(),
        **strategy.own_state(),
        "optimizer": strategy.optimizer_state.collect(strategy.optimizer, named),
        "metrics": metric_state(strategy.evaluator),
        "clock": {name: n for name, n in vars(strategy.clock).items() if isinstance(n, int)},
        "random": random,
        "loss_scale": strategy._scaler.state_dict(),
    }


def load_state_dict(strategy: "Strategy", state: dict[str, Any]) -> None:
    others = unnamed(strategy.optimizer, named_parameters(strategy))
    strategy.network.restore(state["weights"])
    as_head(strategy.network.head).load_solution(state)
    for name, parameter in strategy.network.named_parameters():
        parameter.requires_grad_(name not in state["frozen"]).grad = None
    strategy.classes.load_state_dict(state["classes"])
    if not strategy.options.TAKES_CLASS_NAMES:
        strategy.class_names = state["class_names"]
    strategy.names.found = state["found_names"]
    strategy.reader.load_state_dict(state["images"])
    for name, plugin in strategy.saved_plugins.items():
        plugin.load_state_dict(state["plugins"][name])
        if isinstance(plugin, StatefulPlugin):
            plugin.resume(strategy)
    strategy.load_own_state(state)
    named, same_rate = named_parameters(strategy), state["settings"]["options"]["lr"] == strategy.lr
    strategy.optimizer_state.load(strategy.optimizer, named, others, state["optimizer"], same_rate)
    load_metric_state(strategy.evaluator, state["metrics"])
    vars(strategy.clock).update(state["clock"])
    torch.set_rng_state(state["random"]["cpu"])
    if (device := strategy.device).type in state["random"].keys() - {"cpu"}:
        torch.get_device_module(device).set_rng_state(state["random"][device.type], device)
    if state["loss_scale"]:
        strategy._scaler.load_state_dict(state["loss_scale"])


def named_parameters(strategy: "Strategy") -> dict[str, Tensor]:
    """The parameters of the model and of this library's plugins, by their names in a checkpoint."""
    parameters: dict[str, Tensor] = dict(strategy.network.named_parameters())
    for owner, plugin in strategy.saved_plugins.items():
        own = plugin.named_parameters() if isinstance(plugin, StatefulPlugin) else {}
        parameters |= {f"{owner}.{name}": value for name, value in own.items()}
    return parameters


def loses_state(plugin: Any) -> bool:
    return (
        not hasattr(plugin, "state_dict")
        and not isinstance(plugin, EvaluationPlugin | PeriodicEval | Clock | ModelFinish)
        and not all(map(inspect.isroutine, vars(plugin).values()))
    )


class Rollback:
    """Around a call of `train`: an exception restores the start of the current experience.

    The first experience starts with the call, and the last ends with it. While the stream is asked
    for its next experience, nothing is unfinished, so an exception there restores nothing.
    """

    def __init__(self, strategy: "Strategy") -> None:
        self._strategy = strategy
        self._begun = 0
        self._between_tasks = False

    def __enter__(self) -> Callable[[Iterable["Task"]], Iterator["Task"]]:
        self._remember()
        return self._each

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None and not self._between_tasks:
            self._restore()
        if error is not None and self._begun:
            error.add_note(
                f"The strategy has kept {self._begun - (not self._between_tasks)} "
                "experience(s) of this call of train, and is as it was before the next one. "
                "To continue, train from that next experience."
            )
        del self._start  # A traceback would keep its copies alive.

    def _each(self, tasks: Iterable["Task"]) -> Iterator["Task"]:
        for task in tasks:
            if self._begun:
                self._strategy.experience = None  # The snapshot would keep the last one alive.
                self._remember()
            self._begun, self._between_tasks = self._begun + 1, False
            yield task
            self._between_tasks = True
        self._between_tasks = False

    def _remember(self) -> None:
        strategy = self._strategy
        history = strategy.evaluator.all_metric_results  # It only grows, so it is not copied.
        roots = [strategy, *strategy.plugins, *strategy.evaluator.metrics]
        # EWC's copies of the weights never change, and may be many times the model's size.
        ewc = (plugin for plugin in strategy.plugins if isinstance(plugin, EWCPlugin))
        fixed = [own for p in ewc for own in (*p.saved_params.values(), *p.importances.values())]
        self._start = Snapshot(roots, strategy.device, skip=[history, *fixed])
        self._lengths = {name: len(steps) for name, (steps, _) in history.items()}

    def _restore(self) -> None:
        self._start.restore()
        history = self._strategy.evaluator.all_metric_results
        for name in list(history):
            if name not in self._lengths:
                del history[name]
            else:
                for column in history[name]:
                    del column[self._lengths[name] :]
