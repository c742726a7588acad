"""`--help` for `run` and `compare`, whose flags and defaults depend on the methods named."""

import argparse
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, make_dataclass
from functools import cache, partial
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

import docstring_parser
import tyro

from avl_prompts.config.method import PLUGINS, Method
from avl_prompts.config.options import as_typed, wide_defaults
from avl_prompts.config.registry import method_names
from avl_prompts.config.training import PromptOptions
from avl_prompts.config.values import alternatives, as_words, is_list
from avl_prompts.experiments.config import (
    GENERAL,
    SWITCHES,
    RunOptions,
    unchecked_config,
    why_refused,
)
from avl_prompts.experiments.request import UNGROUPED, CommandOptions, Entry, read_entry, read_words


@dataclass
class Run:
    """Train one method on a stream of tasks, and evaluate it after each."""


@dataclass
class Compare:
    """Run several methods and seeds on one stream, or tune their options over a grid.

    To give one method its own options, put them in quotes with its name, as in "ewc --lr 3e-5".
    Runs that have already finished in --out are not repeated.
    """


TRAINING_COMMANDS = {"run": Run, "compare": Compare}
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
_FIRST = {
    "run": ("data", "out", "config", "seed"),
    "compare": ("data", "out", "config", "seeds", "class_order_seeds", "jobs", "slurm", "wait"),
}
_Defaults = Mapping[Method, Mapping[str, Any]]


def help_of(name: str, words: Sequence[str]) -> str:
    """The help text of the command `name`. argparse only lays it out."""
    named, flags = read_words([word for word in words if word not in ("-h", "--help")])
    defaults = {entry.method: _defaults(entry, flags) for entry in map(read_entry, named)}
    methods = "METHOD..." if name == "compare" else "METHOD"
    about = (
        f"METHOD is {', '.join(method_names())}, or your own as FILE.py:CLASS. Name one before "
        "--help to see its own options and defaults."
    )
    text = f"{TRAINING_COMMANDS[name].__doc__} {'' if defaults else about}"
    parser = argparse.ArgumentParser(
        usage=f"avl-prompts {name} {methods} --data DATA --out DIR [OPTIONS]",
        description=textwrap.fill(" ".join(text.split()), 78, break_on_hyphens=False),
        epilog=f"examples:\n{_EXAMPLES[name]}",
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=27),
        add_help=False,
    )
    section = cache(parser.add_argument_group)
    for flag, kind, text, default in _rows(name, defaults):
        group, _, option = flag.rpartition(".")
        title = "plugins" if option == "enabled" else f"{group} options".strip()
        is_switch = flag in SWITCHES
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


def _rows(command: str, defaults: _Defaults) -> Iterator[tuple[str, Any, str, str]]:
    """Each flag that a named method takes, with its type, its description and its default."""
    first, grouped = _FIRST[command], [k for own in defaults.values() for k in own if "." in k]
    for flag in dict.fromkeys([*first, *(k for k in GENERAL if k != "seed"), *grouped]):
        takers = {method: own for method, own in defaults.items() if flag in own}
        if flag in first or (flag in GENERAL and not defaults):
            is_shown = flag not in ("data", "out", *PromptOptions.flags())
            default = _shown(UNGROUPED[flag].default) if is_shown else ""
        elif takers:
            default = _by_method(flag, takers, len(defaults))
        else:
            continue
        method = next(iter(takers), None)
        spec = UNGROUPED[flag] if method is None or flag in UNGROUPED else method.specs()[flag]
        yield flag, spec.type, _description(method, flag), default


def _defaults(entry: Entry, typed: Mapping[str, Any]) -> dict[str, Any]:
    """What each flag that the method takes would be, for that data, preset and scenario."""
    method = entry.method
    context = {
        flag: value
        for flag, value in {**typed, **entry.flags}.items()
        if flag in ("data", "preset", "scenario") or flag.endswith(".enabled")
        if not why_refused(method, flag)
    }
    config = unchecked_config(method, context)
    found = {flag: spec.default for flag, spec in GENERAL.items()} | method.defaults()
    found |= method.options.of(config.options).by_flag()
    found |= {flag: value for flag, value in config.flags.items() if flag not in context}
    for flag, value in wide_defaults(method.specs()).items():
        if flag not in config.flags and config.run.preset != "small":
            found[flag] = f"{value}, or {found[flag]} below ViT-B's width"
    if not (config.scenario.has_tasks or config.scenario.single_pass):
        found["batch_size"] = config.flags.get("batch_size", "by the stream's length")
    hidden = tuple(f"{plugin}." for plugin in PLUGINS.keys() - config.plugins)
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
        forms = [_metavar(one) for one in kinds if one is not NoneType]
        return "|".join(form for form in forms if f"{form}..." not in forms)
    if get_origin(kind) is Literal:
        return "|".join(map(str, get_args(kind)))
    if is_list(kind):
        return f"{_metavar(get_args(kind)[0])}..."
    return {bool: "True|False", Any: "STR"}.get(kind) or getattr(kind, "__name__", "str").upper()


def _description(method: Method | None, flag: str) -> str:
    for own in (RunOptions, CommandOptions):
        if flag in own.flags():
            return _descriptions(own)[flag]
    if method is None or flag in GENERAL:  # Only the first sentence holds outside Python too.
        text = _descriptions(PromptOptions)[PromptOptions.flags()[flag]]
        return text.split(". ")[0].rstrip(".") + "."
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
