"""`--help` for `run` and `compare`, whose flags and defaults depend on the methods named."""

import argparse
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import field, fields, make_dataclass
from functools import cache, partial
from itertools import pairwise
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import docstring_parser
import tyro

from avl_prompts.config.options import as_typed, wide_defaults
from avl_prompts.config.registry import PLUGINS, Method, method_names
from avl_prompts.config.training import PromptOptions
from avl_prompts.experiments.flags import GENERAL, parsed, type_of, why_refused
from avl_prompts.experiments.parsing import is_entry, split_dotted
from avl_prompts.experiments.presets import with_presets
from avl_prompts.experiments.request import Entry, read_entry
from avl_prompts.experiments.settings import RunSettings
from avl_prompts.experiments.values import alternatives, as_words, is_list

_EXAMPLES = {
    "run": """\
  avl-prompts run best --data digits --preset small --out runs/first
  avl-prompts run l2p --data photos --prompts.top-k 1 --out runs/l2p
  avl-prompts run --resume --out runs/l2p
  avl-prompts run --config runs/l2p/run.json --seed 1 --out runs/again""",
    "compare": """\
  avl-prompts compare best "ewc --lr 3e-5" --seeds 0 1 --data photos --out runs/a
  avl-prompts compare best l2p --grid.lr 0.003 0.01 --data photos --out runs/b
  avl-prompts compare --config experiment.toml
  avl-prompts compare --resume --out runs/b""",
}
_GRID = (
    "Try each of these values of an option on validation images, and print the best settings of "
    "each method."
)
_SWITCH = "Add this plugin to the method. With True, --help also lists its options."
_FIRST = ("data", "out", "config", "seed", "seeds", "class_order_seeds")
_METHODS_OWN = {"backbone", *PromptOptions.flags()} - {"device", "precision", "compile"}
_Defaults = Mapping[Method, Mapping[str, Any]]


def help_of(command: type, words: Sequence[str]) -> str:
    """argparse only lays it out."""
    name, defaults = command.__name__.lower(), _named_methods(command, words)
    methods = "METHOD..." if name == "compare" else "METHOD"
    about = (
        f"METHOD is {', '.join(method_names())}, or your own as FILE.py:CLASS. Name one before "
        "--help to see its own options and defaults."
    )
    text = f"{command.__doc__} {'' if defaults else about}"
    parser = argparse.ArgumentParser(
        usage=f"avl-prompts {name} {methods} --data DATA --out DIR [OPTIONS]",
        description=textwrap.fill(" ".join(text.split()), 78, break_on_hyphens=False),
        epilog=f"examples:\n{_EXAMPLES[name]}",
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=27),
        add_help=False,
    )
    section = cache(parser.add_argument_group)
    for flag, kind, text, default in _rows(command, defaults):
        group, _, option = flag.rpartition(".")
        title = "plugins" if option == "enabled" else f"{group} options".strip()
        is_switch = kind is bool and not group
        form: Any = {"action": "store_true"} if is_switch else {"metavar": _metavar(kind)}
        text = f"{text} (default: {default})" if default and not is_switch else text
        section(title).add_argument(as_typed(flag), help=text.replace("%", "%%"), **form)
    if name == "compare":
        section("sweeps").add_argument("--grid.OPTION", metavar="VALUE...", help=_GRID)
    return parser.format_help().rstrip()


def without_none_defaults(command: type) -> type:
    """The same command, whose help by tyro says nothing of a default that is None."""
    types, silent = (
        get_type_hints(command, include_extras=True),
        tyro.conf.arg(help_behavior_hint=""),
    )
    unset = [
        (
            own.name,
            Annotated[types[own.name], tyro.conf.DisallowNone, silent],
            field(default=None, kw_only=own.kw_only),
        )
        for own in fields(command)
        if own.default is None
    ]
    namespace = {"__doc__": command.__doc__}
    return make_dataclass(
        command.__name__, unset, bases=(command,), namespace=namespace, frozen=True
    )


def _named_methods(command: type, words: Sequence[str]) -> _Defaults:
    valued = {as_typed(own.name) for own in fields(command) if own.type is not bool}
    parts = [part for w in words for part in (w.split("=", 1) if w.startswith("--") else [w])]
    pairs = list(pairwise(["", *parts]))
    context = {k[2:]: v for k, v in pairs if k in ("--data", "--preset", "--scenario")}
    entries = [read_entry(word) for last, word in pairs if last not in valued and is_entry(word)]
    return {e.method: _defaults(e, context, split_dotted(words)[1]) for e in entries}


def _rows(command: type, defaults: _Defaults) -> Iterator[tuple[str, Any, str, str]]:
    """Each flag that a named method takes, with its type, its description and its default."""
    declared = {own.name: own for own in fields(command) if not own.name.startswith("method")}
    grouped = [flag for own in defaults.values() for flag in own if "." in flag]
    for flag in dict.fromkeys([*(k for k in _FIRST if k in declared), *declared, *grouped]):
        takers = {method: own for method, own in defaults.items() if flag in own}
        if defaults and not takers and flag not in _FIRST:
            continue
        if flag in _METHODS_OWN or flag not in declared:
            default = _by_method(flag, takers, len(defaults)) if defaults else ""
        else:
            default = "" if flag in ("data", "out") else _shown(declared[flag].default)
        if flag in declared:
            yield flag, declared[flag].type, _descriptions(command)[flag], default
        else:
            method = next(iter(takers))
            yield flag, type_of(method, flag), _description(method, flag), default


def _defaults(entry: Entry, context: Mapping[str, Any], typed: Mapping[str, Any]) -> dict[str, Any]:
    """What each flag that the method takes would be, for that data, preset and scenario."""
    method = entry.method
    switches = {
        flag: parsed(method, flag, value)
        for flag, value in {**typed, **entry.flags}.items()
        if flag.endswith(".enabled") and not why_refused(method, flag)
    }
    given: Any = {"data": "", "out": "", **context}
    settings = with_presets(RunSettings(method=method, options=switches, **given))
    found = dict.fromkeys(GENERAL) | method.defaults()
    found |= method.options.of(settings.keywords()).by_flag()
    found |= {flag: value for flag, value in settings.flags().items() if flag not in switches}
    for flag, value in wide_defaults(method.specs()).items():
        if flag not in settings.flags() and settings.preset != "small":
            found[flag] = f"{value}, or {found[flag]} below ViT-B's width"
    if not settings.stream.has_tasks:
        found["batch_size"] = settings.batch_size or "by the stream's length"
    hidden = tuple(f"{plugin}." for plugin in PLUGINS.keys() - settings.plugins)
    return {
        flag: value
        for flag, value in found.items()
        if not why_refused(method, flag)
        and (flag.endswith(".enabled") or not flag.startswith(hidden))
    }


def _by_method(flag: str, takers: _Defaults, methods: int) -> str:
    users = defaultdict(list)
    for method, defaults in takers.items():
        users[_shown(defaults[flag])].append(method.name)
    if len(users) == 1 and len(takers) == methods:
        return next(iter(users))
    return "; ".join(f"{value} for {', '.join(names)}" for value, names in users.items() if value)


def _shown(value: Any) -> str:
    return "" if value is None else " ".join(as_words(value))


def _metavar(kind: Any) -> str:
    if len(kinds := alternatives(kind)) > 1:
        return "|".join(_metavar(one) for one in kinds if one is not NoneType)
    if get_origin(kind) is Literal:
        return "|".join(map(str, get_args(kind)))
    if is_list(kind):
        return f"{_metavar(get_args(kind)[0])}..."
    return "True|False" if kind is bool else getattr(kind, "__name__", "VALUE").upper()


def _description(method: Method, flag: str) -> str:
    group = flag.split(".")[0]
    options: Any = PLUGINS[group][0] if group in PLUGINS else method.options
    name = options.flags().get(flag)
    return _descriptions(options).get(name, "") if name else _SWITCH


@cache
def _descriptions(options: type) -> dict[str, str]:
    """The string below each field. A class that was made from a constructor has no source."""
    found: dict[str, str] = {}
    for base in reversed(options.__mro__[:-1]):
        with suppress(OSError, TypeError):
            documented = docstring_parser.parse_from_object(base).params
            found |= {p.arg_name: " ".join((p.description or "").split()) for p in documented}
    return found
