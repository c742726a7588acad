"""The flags of methods and plugins, for `--help`."""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import field, fields, make_dataclass
from functools import cache
from itertools import pairwise
from typing import Annotated, Any

import docstring_parser
import tyro

from avl_prompts.config.options import Spec
from avl_prompts.config.registry import METHODS, PLUGINS, Method, find_method, method_names
from avl_prompts.experiments.flags import as_typed
from avl_prompts.experiments.parsing import is_entry, split_entry

_SWITCH = "Add this plugin to the method, or leave it out. In run, any flag below adds it too."


def with_method_flags(command: type, words: Sequence[str]) -> type:
    """`command` with the flags of the methods among `words`, or if there are none, of all ours."""
    valued = {as_typed(own.name) for own in fields(command) if own.type is not bool}
    named = [word for last, word in pairwise(words) if last not in valued and is_entry(word)]
    methods = [find_method(split_entry(word)[0]) for word in named] or list(METHODS.values())
    takers: dict[str, list[tuple[Method, Spec]]] = defaultdict(list)
    for method in methods:
        for flag, spec in method.specs().items():
            if "." in flag:
                takers[flag].append((method, spec))
    groups = defaultdict(list)
    for flag, found in takers.items():
        group, name = flag.split(".")
        groups[group].append((name, _annotated(flag, found, len(methods) > 1), None))
    order = sorted(groups, key=lambda group: group in PLUGINS)
    holders = {
        name: make_dataclass(name, groups[name], namespace={"__doc__": " "}) for name in order
    }
    return make_dataclass(
        command.__name__,
        [(name, holder, field(default_factory=holder)) for name, holder in holders.items()],
        bases=(command,),
        namespace={"__doc__": f"{command.__doc__}\n\nMethods: {', '.join(method_names())}."},
        frozen=True,
        kw_only=True,
    )


def _annotated(flag: str, found: list[tuple[Method, Spec]], names_methods: bool) -> Any:
    (method, spec), group = found[0], flag.split(".")[0]
    options: Any = PLUGINS[group][0] if group in PLUGINS else method.options
    text = (
        _descriptions(options).get(options.flags()[flag], "")
        if flag in options.flags()
        else _SWITCH
    )
    users: dict[str, list[str]] = defaultdict(list)
    for method, _ in found:
        default = method.options.PRESETS.get("always", {}).get(flag, method.defaults()[flag])
        shown = " ".join(map(str, default)) if isinstance(default, list) else str(default)
        users[shown].append(method.name)
    for_all = len(users) == 1 and (group in PLUGINS or not names_methods)
    hints = [
        value if for_all else f"{value} for {', '.join(names)}" for value, names in users.items()
    ]
    arg = tyro.conf.arg(help=text, help_behavior_hint=f"(default: {'; '.join(hints)})")
    return Annotated[spec.type | None, tyro.conf.DisallowNone, tyro.conf.FlagConversionOff, arg]


@cache
def _descriptions(options: type) -> dict[str, str]:
    """The string below each field. A class that was made from a constructor has no source."""
    found: dict[str, str] = {}
    for base in reversed(options.__mro__[:-1]):
        with suppress(OSError, TypeError):
            documented = docstring_parser.parse_from_object(base).params
            found |= {p.arg_name: " ".join((p.description or "").split()) for p in documented}
    return found
