"""What a checkpoint says of its model, and every change that teaching makes to it."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch.nn.functional as F

from avl_prompts.config.plugins import StatisticsOptions
from avl_prompts.heads.base import as_head
from avl_prompts.models.prompt_model import PromptModel
from avl_prompts.storage.checkpoint import read_trained, write_checkpoint


class SavedModel:
    """The checkpoint in a folder, or in a finished run's. Changes stay in memory until `write`."""

    def __init__(self, folder: str | Path) -> None:
        self.state = read_trained(folder)

    @property
    def class_names(self) -> list[str]:
        """The name of each label. A label that has none is named by its number."""
        names = enumerate(self.state["class_names"] or ())
        named = {label: name for label, name in names if name is not None}
        return [named.get(label, str(label)) for label in range(self.state["num_classes"])]

    @property
    def folder_names(self) -> dict[int, str]:
        """The names that the labels had in the training data."""
        return self.state["found_names"]

    @property
    def seen_labels(self) -> set[int]:
        return set(self.state["classes"]["seen"].nonzero()[:, 0].tolist())

    @property
    def tasks(self) -> dict[Any, tuple[int, set[int]]]:
        """For each task label, the latest experience that taught it, and its classes."""
        tasks: dict[Any, tuple[int, set[int]]] = {}
        if self.state["settings"]["options"]["scenario"] == "task":
            for experience, pairs in enumerate(self.state["classes"]["history"]):
                for label, task in pairs:
                    tasks[task] = experience, {label, *tasks.get(task, (0, ()))[1]}
        return tasks

    @property
    def has_learned(self) -> bool:
        return bool(self.state["classes"]["history"] or self.state["classes"]["batches"])

    @property
    def has_taken_steps(self) -> bool:
        return self.state["clock"]["train_iterations"] > 0

    @property
    def statistics_options(self) -> StatisticsOptions | None:
        """The options of the plugin that solves the head, if there is one."""
        known = StatisticsOptions.specs()
        for options in self.state["settings"]["plugins"].values():
            if known.keys() <= options.keys() and options["head"] == "head":
                return StatisticsOptions.of({name: options[name] for name in known})
        return None

    def add_classes(self, new: Mapping[int, str]) -> None:
        """Add the classes to the latest task, since each experience may own a part of the model."""
        state, classes, labels = self.state, self.state["classes"], list(new)
        count = max([state["num_classes"], *(label + 1 for label in labels)])
        padding = 0, count - state["num_classes"]
        names = list(state["class_names"] or ())
        names += [None] * (max(labels, default=-1) + 1 - len(names))
        for label, name in new.items():
            names[label] = name if names[label] is None else names[label]
        if state["found_names"]:
            state["found_names"].update(new)
        classes["seen"] = F.pad(classes["seen"], padding)
        classes["seen"][labels] = True
        if history := classes["history"]:
            history[-1] += [[label, history[-1][-1][1]] for label in labels]
        else:  # On an online stream, they count as met before its first minibatch.
            classes["last_batch"] = F.pad(classes["last_batch"], padding)
            classes["last_batch"][labels] = 0
        state |= {"num_classes": count, "class_names": names or None}

    def add_statistics_plugin(self, options: StatisticsOptions) -> None:
        """Make this the checkpoint of a strategy that has a `ClassStatisticsPlugin`."""

        def renamed(name: str) -> str:
            return re.sub(r"^head\.", "head.trained.", name)

        state = self.state
        state["plugins"]["ClassStatisticsPlugin"] = {}
        state["settings"]["plugins"]["ClassStatisticsPlugin"] = options.values()
        state["frozen"] = list(map(renamed, state["frozen"]))
        for group in state["optimizer"]:
            group["state"] = [[renamed(name), own] for name, own in group["state"]]

    def write(self, folder: Path, model: PromptModel) -> None:
        """Write the checkpoint with the weights of `model`. The caller holds `sole_writer`."""
        learned = {"weights": model.state_dict(), **as_head(model.head).solution()}
        write_checkpoint(folder, self.state | learned)
