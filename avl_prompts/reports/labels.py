"""The name of a report's row: the method, and whatever sets its runs apart."""

from collections.abc import Mapping, Sequence
from typing import Any

from avl_prompts.config.method import PLUGINS
from avl_prompts.config.options import wide_defaults
from avl_prompts.config.registry import METHODS
from avl_prompts.experiments.results import recorded_defaults
from avl_prompts.experiments.scenarios import SCENARIOS

Flat = Mapping[str, Any]


def label_of(settings: Mapping[str, Any], own: Flat, everyone: Sequence[Flat], usual: Flat) -> str:
    """`own` is what tells the run's row from others, and `usual` is what the caption names.

    A setting is shown if it differs from the caption's or from that of a row of the same method.
    Some are shown whenever they are not at their default: those that make it another method, those
    of a plugin that was added, and all of a user's own method.
    """
    method, shown = own["method"], {}
    defaults = {**recorded_defaults(settings)[0], **SCENARIOS[settings["scenario"]].defaults}
    ours = None if settings.get("own_method") else METHODS.get(method)
    specs = ours.specs() if ours else {}
    defaults |= wide_defaults(specs, settings.get("width", 0))
    has = {plugin: bool(settings.get(plugin)) for plugin in PLUGINS}
    switched = [p for p in PLUGINS if has[p] != defaults.get(f"{p}.enabled", False)]
    for flag in {**own, **defaults}:
        group, value = flag.rpartition(".")[0], own.get(flag)
        if not has.get(group, True) or flag.endswith(".enabled"):
            continue
        namesakes = [other for other in everyone if other["method"] == method]
        if group in PLUGINS:
            namesakes = [other for other in namesakes if f"{group}.enabled" in other]
        others = [usual.get(flag, value), *(other.get(flag) for other in namesakes)]
        always = group in switched or (specs[flag].notable if flag in specs else group and not ours)
        if flag == "release" or (always and value != defaults.get(flag, value)):
            shown[flag] = "off" if value is None and ours else value
        elif value is not None and any(other != value for other in others):
            shown[flag] = value
    for plugin in switched:
        if not any(flag.startswith(f"{plugin}.") for flag in shown):
            shown[f"{plugin}.enabled"] = has[plugin]
    return f"{method} ({', '.join(f'{k}={v}' for k, v in shown.items())})" if shown else method
