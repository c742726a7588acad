"""The keywords of a strategy's constructor, and those of `train` and `eval`."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import field, make_dataclass
from functools import partial, wraps
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from avl_prompts.config.options import is_plain

_NOT_OPTIONS = {"num_classes", "class_names", "backbone", "augment", "optimizer", "plugins"}
_NOT_OPTIONS |= {"evaluator", "eval_every", "peval_mode"}
LOADER_KEYWORDS = {"num_workers", "persistent_workers", "pin_memory"}
_CALL_KEYWORDS = {*LOADER_KEYWORDS, "drop_last", "reset_optimizer_state", "shuffle"}


def check_call_keywords(keywords: Iterable[str], plugins: Sequence[Any]) -> None:
    """Refuse a keyword of `train` or `eval` that nothing names. Avalanche would ignore it."""
    unknown = set(keywords) - _CALL_KEYWORDS
    for plugin in plugins if unknown else ():
        for name in dir(plugin):
            if name.startswith(("before_", "after_")) and callable(hook := getattr(plugin, name)):
                unknown -= set(inspect.signature(hook).parameters)
    if unknown:
        raise TypeError(
            f"Unknown keywords {sorted(unknown)}. The strategy takes {sorted(_CALL_KEYWORDS)}, "
            "and any that a plugin's callbacks name."
        )


def avalanche_keywords(strategy: type) -> frozenset[str]:
    """The keywords of the strategy's Avalanche bases, except the model and the loss."""
    bases: list[Any] = [
        base for base in strategy.__mro__ if base.__module__.startswith("avalanche")
    ]
    names = {name for base in bases for name in inspect.signature(base.__init__).parameters}
    return frozenset(names - {"model", "criterion", "self", "kwargs"})


def adopt_keywords(strategy: Any, init: Callable[..., None]) -> None:
    """Make an option of each keyword of `init` that holds a plain value and has a default."""
    signature, fields = inspect.signature(init), []
    for name, parameter in signature.parameters.items():
        kind, default = _type_of(parameter, init), parameter.default
        if name not in {*_NOT_OPTIONS, *strategy.Options.specs()} and _is_plain_type(kind):
            fields.append((name, kind, field(default_factory=partial(lambda x: x, default))))
    strategy.__init__ = init
    if not fields:
        return
    strategy.Options = make_dataclass(
        f"{strategy.__name__}Options", fields, bases=(strategy.Options,), frozen=True, kw_only=True
    )

    @wraps(init)
    def recording(self: Any, *values: Any, **keywords: Any) -> None:
        given = signature.bind(self, *values, **keywords).arguments
        self.given = {**self.given, **{name: given[name] for name, *_ in fields if name in given}}
        init(self, *values, **keywords)

    strategy.__init__ = recording


def _type_of(parameter: inspect.Parameter, init: Any) -> Any:
    """Its annotation, or else its default's type. None if that is no plain value."""
    kind, default = parameter.annotation, parameter.default
    if not is_plain(default):
        return None
    if isinstance(kind, str):
        try:
            return eval(kind, init.__globals__)
        except NameError:  # It names a class that is imported only for type checking.
            return None
    if kind is not parameter.empty:
        return kind
    if isinstance(default, list | tuple):
        return tuple[type(default[0]) if default else int, ...]  # type: ignore[misc]
    return None if default is None else type(default)


def _is_plain_type(kind: Any) -> bool:
    if get_origin(kind) in (Union, UnionType, tuple, list, Sequence):
        return all(part is ... or _is_plain_type(part) for part in get_args(kind))
    return get_origin(kind) is Literal or kind in (bool, int, float, str, NoneType)
