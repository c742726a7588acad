"""Save a strategy's whole state to a checkpoint, and load it again."""

import inspect
import warnings
from collections.abc import Collection
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from avalanche.training.plugins import EvaluationPlugin
from avalanche.training.plugins.clock import Clock
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import Tensor

from avl_prompts import distributed
from avl_prompts.backbones.frozen import identify
from avl_prompts.evaluation.evaluator import load_metric_state, metric_state
from avl_prompts.heads.solved import solution_of
from avl_prompts.models.prompt_model import PromptModel
from avl_prompts.optimizers import OptimizerState, unnamed
from avl_prompts.plugins.base import StatefulPlugin
from avl_prompts.snapshot import Snapshot
from avl_prompts.storage.checkpoint import read_checkpoint, write_checkpoint
from avl_prompts.storage.files import sole_writer
from avl_prompts.storage.upgrades import by_class_name
from avl_prompts.training.base import Strategy
from avl_prompts.training.compatibility import check_fits, inherit_options, stored_settings


class Saves(Strategy):
    model: PromptModel
    clock: Any

    def save(self, folder: str | Path, extra: Any = None) -> None:
        """Write a checkpoint with everything that training needs to continue, except the backbone.

        Call it between calls of `train`. Under torchrun, call it on every rank, and rank 0 writes.

        Args:
            folder: Where to write. An earlier checkpoint there is replaced atomically.
            extra: Your own tensors, numbers and strings, in lists and dictionaries.
        """
        if self.mid_training:
            raise RuntimeError(
                "Cannot save part-way through a call of train: the state is incomplete. "
                "Save between calls, such as on slices of a long stream."
            )
        state = self._state() | {"extra": extra}
        if state["unsaved_plugins"]:
            warnings.warn(
                f"The state of {', '.join(state['unsaved_plugins'])} is not saved, because it has "
                "no state_dict and load_state_dict methods. To go on without that state, load "
                "will need allow=.",
                stacklevel=2,
            )

        def write() -> None:
            with sole_writer(path := Path(folder).expanduser()):
                write_checkpoint(path, state)

        distributed.on_main(write)

    def load(self, folder: str | Path, allow: Collection[str] = ()) -> Any:
        """Restore the strategy and torch's random state from a checkpoint, to continue training.

        The strategy must have been built as the saved one was, except that it may have more classes
        and a larger pool. If the checkpoint is refused, the strategy is unchanged.

        Args:
            folder: A checkpoint's folder, or a run's.
            allow: The names of training options that differ from the checkpoint's on purpose, such
                as "lr".

        Returns:
            The `extra` that was passed to `save`.
        """
        state = distributed.on_main(lambda: read_checkpoint(folder))
        snapshot = Snapshot([self, *self.plugins], self.device, skip=self.caches)
        try:
            allow = [allow] if isinstance(allow, str) else allow
            inherit_options(self, state["settings"], allow)
            activation = check_fits(self, state, allow)
            self._load_state(state)
            self.model.backbone.use_activation(activation)
        except BaseException:
            snapshot.restore()
            raise
        return state["extra"]

    @property
    def saved_plugins(self) -> dict[str, Any]:
        """Those that a checkpoint holds, by their names there."""
        saved = [plugin for plugin in self.plugins if hasattr(plugin, "state_dict")]
        return by_class_name((type(plugin).__name__, plugin) for plugin in saved)

    @cached_property
    def optimizer_state(self) -> OptimizerState:
        return OptimizerState()

    def _state(self) -> dict[str, Any]:
        model, device = self.model, self.device
        return {
            "backbone": identify(model),
            "class_names": self.names.given if self.options.TAKES_CLASS_NAMES else self.class_names,
            "found_names": self.names.found,
            "images": self.reader.state_dict(),
            "num_classes": model.head.out_features,
            "settings": stored_settings(self),
            "weights": model.state_dict(),
            **solution_of(model.head),
            "frozen": [name for name, p in model.named_parameters() if not p.requires_grad],
            "classes": self.classes.state_dict(),
            "plugins": {name: plugin.state_dict() for name, plugin in self.saved_plugins.items()},
            "unsaved_plugins": [type(p).__name__ for p in self.plugins if _loses_state(p)],
            "optimizer": self.optimizer_state.collect(self.optimizer, self._named_parameters()),
            "metrics": metric_state(self.evaluator),
            "clock": {name: n for name, n in vars(self.clock).items() if isinstance(n, int)},
            "random": {"cpu": torch.get_rng_state()}
            | (
                {}
                if device.type == "cpu"
                else {device.type: torch.get_device_module(device).get_rng_state(device)}
            ),
            "loss_scale": self._guard.scaler.state_dict(),
        }

    def _load_state(self, state: dict[str, Any]) -> None:
        others = unnamed(self.optimizer, self._named_parameters())
        self.model.restore(state["weights"])
        for name, parameter in self.model.named_parameters():
            parameter.requires_grad_(name not in state["frozen"]).grad = None
        self.classes.load_state_dict(state["classes"])
        if not self.options.TAKES_CLASS_NAMES:
            self.class_names = state["class_names"]
        self.names.found = state["found_names"]
        self.reader.load_state_dict(state["images"])
        for name, plugin in self.saved_plugins.items():
            plugin.load_state_dict(state["plugins"][name])
            if isinstance(plugin, StatefulPlugin):
                plugin.resume(self)
        named, same_rate = self._named_parameters(), state["settings"]["options"]["lr"] == self.lr
        self.optimizer_state.load(self.optimizer, named, others, state["optimizer"], same_rate)
        load_metric_state(self.evaluator, state["metrics"])
        vars(self.clock).update(state["clock"])
        torch.set_rng_state(state["random"]["cpu"])
        if (device := self.device).type in state["random"].keys() - {"cpu"}:
            torch.get_device_module(device).set_rng_state(state["random"][device.type], device)
        if state["loss_scale"]:
            self._guard.scaler.load_state_dict(state["loss_scale"])

    def _claim_optimizer_state(self) -> None:
        if self.optimizer_state.waiting:
            self.optimizer_state.claim(self.optimizer, self._named_parameters())

    def _named_parameters(self) -> dict[str, Tensor]:
        parameters: dict[str, Tensor] = dict(self.model.named_parameters())
        for owner, plugin in self.saved_plugins.items():
            own = plugin.named_parameters() if isinstance(plugin, StatefulPlugin) else {}
            parameters |= {f"{owner}.{name}": value for name, value in own.items()}
        return parameters


def _loses_state(plugin: Any) -> bool:
    return (
        not hasattr(plugin, "state_dict")
        and not isinstance(plugin, EvaluationPlugin | PeriodicEval | Clock)
        and not all(map(inspect.isroutine, vars(plugin).values()))
    )
