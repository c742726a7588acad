"""A protocol is the runs that share a table, and a variant those that share one of its rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePath
from typing import Any
from zlib import crc32

from avl_prompts.config.registry import METHODS
from avl_prompts.experiments.results import Results, file_has_changed
from avl_prompts.experiments.scenarios import SCENARIOS, ClassIncremental


@dataclass(frozen=True)
class Variant:
    """The runs of one method with one set of settings. They differ in seed or class order."""

    label: str
    """The method's name on the command line, with the settings that set the row apart."""
    runs: list[Results]
    name: str
    """What tables and legends call it."""

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def is_baseline(self) -> bool:
        ours = METHODS.get(self.settings["method"])
        return ours.is_baseline if ours else bool(self.settings.get("baseline"))

    @property
    def is_upper_bound(self) -> bool:
        ours = METHODS.get(self.settings["method"])
        return ours is not None and ours.options.TAKES_WHOLE_STREAM

    @property
    def orders(self) -> list[str]:
        return list(dict.fromkeys(map(order_of, self.runs)))

    @property
    def mixes_versions(self) -> bool:
        return any(file_has_changed(run.settings, self.settings) for run in self.runs)


@dataclass(frozen=True)
class Protocol:
    facts: Sequence[str]
    """The parts of its caption, beginning with the data's name."""
    variants: list[Variant]
    left_out: Sequence[Variant] = ()
    """The rows that the user did not choose. The caption and the gap to joint still count them."""
    baseline: Variant | None = None
    """The row that the others' paired differences are from."""
    metrics: Sequence[str] = ()
    """The columns that the user has chosen."""

    @property
    def caption(self) -> str:
        return ", ".join(self.facts)

    @property
    def everyone(self) -> list[Variant]:
        return [*self.variants, *self.left_out]

    @property
    def title(self) -> str:
        """The least of the caption that a picture needs."""
        run = self.variants[0].runs[0]
        held_out = ["validation"] if run.settings.get("validation") else []
        return ", ".join([data_name(run), self.scenario.title, stages_of(run), *held_out])

    @property
    def scenario(self) -> ClassIncremental:
        return SCENARIOS[self.variants[0].settings["scenario"]]

    @property
    def orders(self) -> list[str]:
        """The names of its runs' class orders."""
        return list(dict.fromkeys(order for variant in self.everyone for order in variant.orders))

    @property
    def domains(self) -> list[str]:
        """The domains in the order of learning, or by name if there are several orders."""
        names = self.variants[0].runs[0].domains or []
        return names if len(self.orders) == 1 else sorted(names)


def order_of(run: Results) -> str:
    """A name for the order of its classes or domains."""
    if run.domains:
        return " > ".join(run.domains)
    if isinstance(order := run.settings.get("class_order"), list | tuple):
        return f"order {', '.join(map(str, order[:3]))}, ... ({crc32(repr([*order]).encode()):08x})"
    if (seed := run.settings.get("class_order_seed")) is None:
        return "label order"
    return f"{run.settings.get('class_order') or 'seed'} {seed}"


def data_name(run: Results) -> str:
    return PurePath(run.settings["data"]).name or run.settings["data"]


def stages_of(run: Results) -> str:
    scenario = SCENARIOS[run.settings["scenario"]]
    return f"{run.settings['tasks']} {scenario.phase_name if scenario.has_tasks else 'evaluation'}s"
