"""Every method that can be named: ours, those of installed packages, and those in users' files."""

import hashlib
import importlib.util
import inspect
import sys
from dataclasses import replace
from functools import cache
from importlib.metadata import entry_points
from pathlib import Path
from typing import Any

from avl_prompts.config import baselines
from avl_prompts.config.method import FILE_MODULE, Method, file_of, imported
from avl_prompts.config.options import nearest
from avl_prompts.config.training import TrainingOptions

ENTRY_POINTS = "avl_prompts.methods"
_FOLDERS = (
    "l2p",
    "dualprompt",
    "single",
    "clip",
    "coda",
    "simplecil",
    "ranpac",
    "inflora",
    "nsp2",
    "ease",
    "slca",
    "sdlora",
)


def _baseline(name: str, options: Any, strategy: str) -> Method:
    return Method(name, options, f"avl_prompts.baselines:{strategy}", "avl_prompts:TunedModel")


_METHODS = (
    *(method for name in _FOLDERS for method in imported(f"avl_prompts.methods.{name}:METHODS")),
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
METHODS = {m.name: m for m in sorted(_METHODS, key=lambda method: method.name != "best")}
"""Ours, in the order of a report's rows, which begin with the one that we recommend."""


TITLES = {
    **{"best": "BestPrompt", "l2p": "L2P", "l2p-pgp": "L2P-PGP", "dualprompt": "DualPrompt"},
    **{"dualprompt-pgp": "DualPrompt-PGP", "single": "Single prompt"},
    **{"single-pgp": "Single prompt-PGP", "contrastive": "Contrastive prompt", "clip": "CLIP"},
    **{"clip-pgp": "CLIP-PGP", "zero-shot": "Zero-shot CLIP", "coda": "CODA-Prompt"},
    **{"simplecil": "SimpleCIL", "ranpac": "RanPAC", "inflora": "InfLoRA", "nsp2": "VPT-NSP²"},
    **{"ease": "EASE", "slca": "SLCA", "sd-lora": "SD-LoRA", "naive": "Fine-tuning", "ewc": "EWC"},
    **{"lwf": "LwF", "replay": "Replay", "derpp": "DER++", "bic": "BiC", "icarl": "iCaRL"},
    **{"agem": "A-GEM", "joint": "Joint training"},
}
"""The names that papers give them, for tables and legends."""


def method_names() -> list[str]:
    """Ours and those of installed packages, none of which is imported for this."""
    return list(dict.fromkeys([*METHODS, *sorted(entry_points(group=ENTRY_POINTS).names)]))


def names_a_method(word: str) -> bool:
    place, _, name = word.rpartition(":")
    is_place = place.endswith(".py") or all(map(str.isidentifier, place.split(".")))
    return (is_place and name.isidentifier()) or (word[:1].isalpha() and word in method_names())


def find_method(method: str | type | Method) -> Method:
    """Find a method by its name, as `FILE.py:CLASS` or `MODULE:CLASS`, or by its class."""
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


def find_again(method: str, name: str, search_path: list[str]) -> Method:
    """Unpickle a `Method`."""
    for folder in search_path if ":" in method else ():
        _search_too(Path(folder))
    return replace(find_method(method), name=name)


def method_of_model(model: str, package: str) -> Method | None:
    """Find a checkpoint's method. It can only be one that is installed."""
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


@cache
def _digest_of(strategy: type) -> str | None:
    """Hash the strategy's file, and the files that it imports from its package or its folder."""
    if (first := file_of(strategy)) is None:
        return None
    files, package = {inspect.getmodule(strategy): first}, strategy.__module__.partition(".")[0]
    pending = [*files]
    libraries = {Path(sys.prefix), Path(sys.base_prefix), Path(__file__).parents[1]}
    while pending:
        for value in [*vars(pending.pop()).values()]:
            module = inspect.getmodule(value)
            if module is None or module in files or (file := file_of(module)) is None:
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
    """Import it under a unique name, so that a file such as clip.py hides no package."""
    path = path.expanduser().resolve()
    if not path.is_file():
        raise ValueError(f"The method's file {path} does not exist")
    source = path.read_bytes()
    name = FILE_MODULE + hashlib.sha256(bytes(path) + source).hexdigest()[:12]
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
