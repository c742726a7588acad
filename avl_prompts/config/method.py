"""What the commands know of a method, without importing its model or its strategy."""

import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from avl_prompts.config import plugins
from avl_prompts.config.options import Options, Spec
from avl_prompts.config.training import PromptOptions, TrainingOptions

FILE_MODULE = "method_"
"""The start of the name under which a user's file is imported."""
PLUGINS: dict[str, tuple[type[Options], str]] = {
    "projection": (plugins.ProjectionOptions, "avl_prompts:GradientProjectionPlugin"),
    "contrast": (plugins.ContrastOptions, "avl_prompts:PromptContrastPlugin"),
    "statistics": (plugins.StatisticsOptions, "avl_prompts:ClassStatisticsPlugin"),
    "alignment": (plugins.AlignmentOptions, "avl_prompts:HeadAlignmentPlugin"),
}


@dataclass(frozen=True)
class Method:
    """`strategy` and `model` are classes, or for our methods their import paths."""

    name: str
    options: type[TrainingOptions]
    strategy: Any
    model: Any = None
    plugins: tuple[str, ...] = ()
    """The plugins that the name adds to the strategy."""
    sha256: str | None = None
    """The digest of a user's code as it was imported. Later edits do not run."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Another process finds the method as a command would, and imports a user's file anew."""
        place, name = "", self.name
        if not self.is_ours:
            module, name = self.strategy.__module__, self.strategy.__qualname__
            if module == "__main__" or not name.isidentifier():
                raise ValueError(
                    f"Another process cannot import {name}. For --jobs and --slurm, define it at "
                    "the top level of a file other than your script."
                )
            place = f"{self.file if module.startswith(FILE_MODULE) else module}:"
        return imported("avl_prompts.config.registry:find_again"), (
            place + name,
            self.name,
            sys.path,
        )

    @property
    def is_ours(self) -> bool:
        return isinstance(self.strategy, str)

    @property
    def is_baseline(self) -> bool:
        return not issubclass(self.options, PromptOptions)

    @property
    def default_plugins(self) -> tuple[str, ...]:
        return (*self.plugins, *self.options.PLUGINS)

    @property
    def file(self) -> Path | None:
        """Where a user's method is defined, unless that was typed in."""
        return None if self.is_ours else file_of(self.strategy)

    @property
    def defined_in(self) -> str | None:
        """The name of the file or module of a user's method, which tells namesakes apart."""
        if self.is_ours:
            return None
        return self.file.stem if self.file else self.strategy.__module__

    def plugins_with(self, flags: Mapping[str, Any]) -> list[str]:
        """Any flag of a plugin adds it, unless its `enabled` is False."""
        wanted = {*self.default_plugins, *(flag.partition(".")[0] for flag in flags)}
        return [name for name in PLUGINS if flags.get(f"{name}.enabled", name in wanted)]

    def defaults(self) -> dict[str, Any]:
        """The defaults by flag, as `results.json` would hold them."""
        values = {flag: spec.default for flag, spec in self.specs().items()}
        return values | self.options().by_flag() | dict(self.options.PRESETS.get("always", {}))

    def absent(self) -> dict[str, Any]:
        """The value to assume for each flag that a record lacks, where that is not its default."""
        return {k: spec.absent for k, spec in self.specs().items() if spec.absent is not ...}

    def specs(self) -> dict[str, Spec]:
        """The specs of its own options and of the plugins that it can take, by flag."""
        useless = PLUGINS if self.is_baseline else self.options.USELESS_PLUGINS
        groups = [self.options, *(PLUGINS[name][0] for name in PLUGINS if name not in useless)]
        specs = {flag: g.specs()[name] for g in groups for flag, name in g.flags().items()}
        for group in groups[1:]:
            flag = f"{group.GROUP}.enabled"
            specs[flag] = Spec(bool, group.GROUP in self.default_plugins, flag)
        return specs


def imported(target: Any) -> Any:
    return resolve_name(target) if isinstance(target, str) else target


def built_in(
    name: str, options: Any, strategy: str, model: str, variants: Mapping[str, str] = {}
) -> list[Method]:
    """A method in the folder of its `options`, and `variants` of it that each add a plugin."""
    folder = options.__module__
    method = Method(name, options, f"avl_prompts:{strategy}", f"{folder}.model:{model}")
    return [method, *(replace(method, name=k, plugins=(plugin,)) for k, plugin in variants.items())]


def file_of(code: Any) -> Path | None:
    file = getattr(inspect.getmodule(code), "__file__", "")
    return Path(file) if file and Path(file).is_file() else None
