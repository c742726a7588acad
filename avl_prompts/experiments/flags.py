"""Check a method's flags, and build a run's settings from them. Imports no torch."""

from collections.abc import Mapping
from dataclasses import fields, make_dataclass
from typing import Annotated, Any

import tyro

from avl_prompts.config.options import as_typed, nearest
from avl_prompts.config.registry import METHODS, PLUGINS, Method
from avl_prompts.config.training import PromptOptions
from avl_prompts.experiments.presets import with_presets
from avl_prompts.experiments.settings import RunSettings, Settings
from avl_prompts.experiments.values import checked, flag_words

GENERAL: dict[str, Any] = {"seed": int} | {field.name: field.type for field in fields(Settings)}
"""The type of each flag that has no group."""
GROUPS = (*PLUGINS, "prompts", "clip", "baseline", "grid")
GRID = "grid."
"""Before a flag, it makes the flag's value a list of values to try."""
_DEFAULTS = {field.name: field.default for field in fields(Settings)}


class Words(tuple[str, ...]):
    """A flag's value as it was typed, left unparsed because its type depends on the method."""


def settings_for(method: Method, flags: Mapping[str, Any]) -> RunSettings:
    """`flags` are by dotted name, such as "lr" and "prompts.top_k"."""
    flags = without_defaults(flags)
    for flag in flags:
        if reason := why_refused(method, flag):
            raise ValueError(reason)
    for flag in ("data", "out"):
        if flag not in flags:
            raise ValueError(f"{as_typed(flag)} is required")
    values = {flag: parsed(method, flag, value) for flag, value in flags.items()}
    general = {flag: values.pop(flag) for flag in flags if "." not in flag}
    settings = RunSettings(method=method, options=values, **general)
    _check(settings, with_presets(settings))
    return settings


def without_defaults(flags: Mapping[str, Any]) -> dict[str, Any]:
    """A general flag at its default asks nothing of a method, even of one that lacks it."""
    return {k: v for k, v in flags.items() if v is not _DEFAULTS.get(k, ...)}


def why_refused(method: Method, flag: str) -> str | None:
    """Why the method does not take the flag, if it does not."""
    if _takes(method, flag):
        return None
    refusal = f"The method {method.name} does not take {as_typed(flag)}."
    if flag == "augment":
        return f"{refusal} To train on whole images, set min_crop_area to 1 and flip to False."
    if takers := [name for name, other in METHODS.items() if _takes(other, flag)]:
        return f"{refusal} It is for {', '.join(takers)}."
    return refusal + nearest(as_typed(flag), [*map(as_typed, [*GENERAL, *method.specs()])])


def _takes(method: Method, flag: str) -> bool:
    if flag in ("analyses", "consolidate_every"):
        return not method.is_baseline
    return flag in method.specs() or (flag in GENERAL and flag not in PromptOptions.flags())


def type_of(method: Method, flag: str) -> Any:
    return GENERAL[flag] if flag in GENERAL else method.specs()[flag].type


def parsed(method: Method, flag: str, value: Any) -> Any:
    """The value in the type that the method gives the flag."""
    if not isinstance(value, Words):
        return checked(flag, value, type_of(method, flag))
    kind = Annotated[type_of(method, flag), tyro.conf.arg(name=as_typed(flag)[2:])]  # type: ignore[valid-type]
    holder, config = make_dataclass("Flag", [("value", kind)]), [tyro.conf.FlagConversionOff]
    return tyro.cli(holder, prog=method.name, args=flag_words(flag, value), config=config).value


def _check(given: RunSettings, settings: RunSettings) -> None:
    """All that can be refused before anything is loaded. `settings` have had their presets."""
    method, stream, flags = settings.method, settings.stream, given.flags()
    stream.check(settings)
    plugins = {name: PLUGINS[name][0].of(settings.keywords(name)) for name in settings.plugins}
    if given.consolidate_every and not any(
        hasattr(p, "consolidate_every") for p in plugins.values()
    ):
        raise ValueError(
            f"The method {method.name} has nothing to consolidate: --consolidate-every is for the "
            "projection and contrast plugins. Leave it out, or add one of them."
        )
    for flag in flags if stream.has_boundaries else ():
        if flag.endswith(("consolidate_every", "recent_batches")):
            raise ValueError(
                f"{as_typed(flag)} is for online and task-free runs. Leave it out, or pass "
                "--scenario online or --scenario task-free."
            )
    if not method.is_ours:  # Its constructor may set more, so it is checked once it is built.
        return
    options = method.options.of(settings.keywords())
    if getattr(options, "image_prompt_length", 1) == 0 and plugins.keys() - {"statistics"}:
        raise ValueError(
            "Gradient projection and the contrastive loss act on the image prompt, but its "
            "length is 0. Raise --clip.image-prompt-length, or leave those plugins out."
        )
    if options.needs_boundaries and not (stream.has_boundaries or options.TAKES_WHOLE_STREAM):
        raise ValueError(
            f"{options.needs_boundaries} needs task boundaries, which --scenario "
            f"{settings.scenario} does not give. For a single pass, use --scenario class "
            "--epochs 1."
        )
