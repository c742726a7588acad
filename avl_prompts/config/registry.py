"""Every method that can be named: ours, those of installed packages, and those in users' files."""

import hashlib
import importlib.util
import inspect
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from avl_prompts.config import baselines, methods, plugins, rivals
from avl_prompts.config.options import Options, Spec, nearest
from avl_prompts.config.training import PromptOptions, TrainingOptions

ENTRY_POINTS = "avl_prompts.methods"
PLUGINS: dict[str, tuple[type[Options], str]] = {
    "projection": (plugins.ProjectionOptions, "avl_prompts:GradientProjectionPlugin"),
    "contrast": (plugins.ContrastOptions, "avl_prompts:PromptContrastPlugin"),
    "statistics": (plugins.StatisticsOptions, "avl_prompts:ClassStatisticsPlugin"),
}


@dataclass(frozen=True)
class Method:
    """`strategy` and `model` are classes, or for our methods their import paths."""

    name: str
    options: type[TrainingOptions]
    strategy: Any
    model: Any = None
    plugins: tuple[str, ...] = ()
    """Those that the name adds to the strategy."""
    sha256: str | None = None
    """Of a user's code when its class was first met, since later edits are not what runs."""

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
        return None if self.is_ours else _file_of(self.strategy)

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
        """By flag, as `results.json` would hold them."""
        values = {flag: spec.default for flag, spec in self.specs().items()}
        return values | self.options().by_flag()

    def absent(self) -> dict[str, Any]:
        """By flag, what a record that lacks it meant, where that is not its default."""
        return {k: spec.absent for k, spec in self.specs().items() if spec.absent is not ...}

    def specs(self) -> dict[str, Spec]:
        """By flag: its own options, and those of the plugins that it can take."""
        useless = PLUGINS if self.is_baseline else self.options.USELESS_PLUGINS
        groups = [self.options, *(PLUGINS[name][0] for name in PLUGINS if name not in useless)]
        specs = {flag: g.specs()[name] for g in groups for flag, name in g.flags().items()}
        for group in groups[1:]:
            flag = f"{group.GROUP}.enabled"
            specs[flag] = Spec(bool, group.GROUP in self.default_plugins, flag)
        return specs


def imported(target: Any) -> Any:
    return resolve_name(target) if isinstance(target, str) else target


def _prompt(name: str, options: Any, strategy: str, model: str) -> Method:
    return Method(name, options, f"avl_prompts:{strategy}", f"avl_prompts.methods.{model}")


def _baseline(name: str, options: Any, strategy: str) -> Method:
    return Method(name, options, f"avl_prompts.baselines:{strategy}")


def _and_projected(method: Method) -> tuple[Method, Method]:
    return method, replace(method, name=f"{method.name}-pgp", plugins=("projection",))


_SINGLE = _prompt("single", methods.SinglePromptOptions, "SinglePrompt", "single:SinglePromptModel")
_METHODS = (
    _prompt("best", methods.BestPromptOptions, "BestPrompt", "single:SinglePromptModel"),
    *_and_projected(_prompt("l2p", methods.L2POptions, "L2P", "l2p:L2PModel")),
    *_and_projected(
        _prompt("dualprompt", methods.DualPromptOptions, "DualPrompt", "dualprompt:DualPromptModel")
    ),
    *_and_projected(_SINGLE),
    replace(_SINGLE, name="contrastive", plugins=("contrast",)),
    *_and_projected(_prompt("clip", methods.CLIPOptions, "CLIPPrompt", "clip:CLIPModel")),
    _prompt("zero-shot", methods.ZeroShotOptions, "ZeroShotCLIP", "clip:CLIPModel"),
    _prompt("coda", rivals.CODAOptions, "CODAPrompt", "coda:CODAModel"),
    _prompt("simplecil", rivals.SimpleCILOptions, "SimpleCIL", "simplecil:SimpleCILModel"),
    _prompt("ranpac", rivals.RanPACOptions, "RanPAC", "ranpac:RanPACModel"),
    _prompt("inflora", rivals.InfLoRAOptions, "InfLoRA", "inflora:InfLoRAModel"),
    _baseline("naive", baselines.BaselineOptions, "Naive"),
    _baseline("ewc", baselines.EWCOptions, "EWC"),
    _baseline("lwf", baselines.LwFOptions, "LwF"),
    _baseline("replay", baselines.ReplayOptions, "Replay"),
    _baseline("derpp", baselines.DEROptions, "DERPlusPlus"),
    _baseline("bic", baselines.BiCOptions, "BiC"),
    _baseline("icarl", baselines.ICaRLOptions, "ICaRL"),
    _baseline("agem", baselines.AGEMOptions, "AGEM"),
    _baseline("joint", baselines.JointOptions, "JointTraining"),
)
METHODS = {method.name: method for method in _METHODS}
"""Ours, in the order of a report's rows."""


def method_names() -> list[str]:
    """Ours and those of installed packages, none of which is imported for this."""
    return list(dict.fromkeys([*METHODS, *sorted(entry_points(group=ENTRY_POINTS).names)]))


def names_a_method(word: str) -> bool:
    place, _, name = word.rpartition(":")
    is_place = place.endswith(".py") or all(map(str.isidentifier, place.split(".")))
    return (is_place and name.isidentifier()) or (word[:1].isalpha() and word in method_names())


def find_method(method: str | type | Method) -> Method:
    """From a registered name, `FILE.py:CLASS`, `MODULE:CLASS` or a strategy's class."""
    if isinstance(method, Method):
        return method
    if not isinstance(method, str):
        return _of_class(method)
    if method in METHODS:
        return METHODS[method]
    for entry in entry_points(group=ENTRY_POINTS, name=method):
        return replace(_of_class(entry.load()), name=method)
    if not names_a_method(method):
        raise ValueError(
            f"Unknown method {method!r}.{nearest(method, method_names())} Name one of "
            f"{', '.join(method_names())}, or your own as FILE.py:CLASS or MODULE:CLASS."
        )
    place, _, name = method.rpartition(":")
    module = _import_file(Path(place)) if place.endswith(".py") else _import_module(place)
    if not hasattr(module, name):
        raise ValueError(f"{place} has no class {name}.{nearest(name, dir(module))}")
    return _of_class(getattr(module, name))


def method_of_model(model: str, package: str) -> Method | None:
    """For a checkpoint, which can only choose among the methods that are installed."""
    if package == "avl_prompts":
        return next((m for m in _METHODS if str(m.model).endswith(f":{model}")), None)
    for entry in entry_points(group=ENTRY_POINTS):
        if entry.module.partition(".")[0] == package:
            method = find_method(entry.name)
            if getattr(method.model, "__name__", None) == model:
                return method
    return None


def _of_class(strategy: Any) -> Method:
    options = getattr(strategy, "Options", None) if isinstance(strategy, type) else None
    if not (isinstance(options, type) and issubclass(options, TrainingOptions)):
        raise ValueError(
            f"{getattr(strategy, '__name__', strategy)} is not a method. Name a class that derives "
            "from avl_prompts.PromptTemplate, or from one of this library's strategies."
        )
    if strategy.__module__.startswith("avl_prompts."):
        for method in _METHODS:
            if method.strategy.endswith(f":{strategy.__name__}"):
                return method
    try:
        options.specs()
    except TypeError as error:  # A mistake in its options is the user's, not a crash of ours.
        raise ValueError(error) from None
    model = getattr(strategy, "Model", None)
    return Method(strategy.__name__, options, strategy, model, sha256=_digest_of(strategy))


def _file_of(code: Any) -> Path | None:
    file = getattr(inspect.getmodule(code), "__file__", "")
    return Path(file) if file and Path(file).is_file() else None


@cache
def _digest_of(strategy: type) -> str | None:
    """Of its file, and of those in its package or its folder from which that imports code."""
    if (first := _file_of(strategy)) is None:
        return None
    files, package = {inspect.getmodule(strategy): first}, strategy.__module__.partition(".")[0]
    pending = [*files]
    libraries = {Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[1]}
    while pending:
        for value in [*vars(pending.pop()).values()]:
            module = inspect.getmodule(value)
            if module is None or module in files or (file := _file_of(module)) is None:
                continue
            is_beside = first.parent in file.parents and not libraries & {*file.parents}
            if is_beside or module.__name__.partition(".")[0] == package:
                files[module] = file
                pending.append(module)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files.values())).hexdigest()


def _import_module(name: str) -> Any:
    _search_too(Path.cwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise ValueError(f"There is no module {name}. A file's name must end in .py.") from None


def _import_file(path: Path) -> Any:
    """Under a name of its own, so that a file such as clip.py hides no package."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"The method's file {path} does not exist")
    source = path.read_bytes()
    name = f"method_{hashlib.sha256(bytes(path) + source).hexdigest()[:12]}"
    if name not in sys.modules:
        _search_too(path.parent)
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:  # Cached bytecode would miss an edit within the same second.
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def _search_too(folder: Path) -> None:
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
