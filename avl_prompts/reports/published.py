"""Published figures, and which runs are comparable with them."""

import csv
import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from zlib import crc32

from avl_prompts.config.registry import METHODS
from avl_prompts.config.training import DEFAULT_CLIP
from avl_prompts.experiments.config import flags_that_shape
from avl_prompts.experiments.presets import BACKBONES
from avl_prompts.experiments.results import INCIDENTAL, Results
from avl_prompts.experiments.scenarios import SCENARIOS

# The presets' weights, and our default, which was pretrained on the same images.
_PRESETS = {name: preset for preset, name in BACKBONES.items()} | {
    "vit_base_patch16_224.augreg_in21k": "paper",
    "ViT-B-16-quickgelu/openai": "paper",
}
_RIVALS = {
    "coda": "CODA-Prompt paper",
    "ranpac": "RanPAC's main table (github.com/RanPAC/RanPAC)",
    "slca": "the table in SLCA's repository (github.com/GengDavid/SLCA)",
    "inflora": "mean of the five seeds in InfLoRA's log (github.com/liangyanshuo/InfLoRA)",
}
# Any other flag of the protocol makes a run one on a subset, or on another stream.
_FREE = ("scenario", "tasks", "class_order", "class_order_seed", *INCIDENTAL)
_CIFAR_NAMES = 0x394FB412  # The checksum of its sorted class names.
_SIZES = {"cifar100": 60_000, "imagenet-r": 30_000, "tiny-imagenet": 110_000, "cub200": 11_788}
_ABLATIONS = re.compile(r"--(prompts|contrast|projection)\.")


@dataclass(frozen=True)
class Published:
    """One cell of a paper's table. `preset` and `options` rerun it from the command line."""

    table: str
    method: str
    data: str
    scenario: str
    tasks: int
    preset: str
    options: str
    accuracy: float | None
    forgetting: float | None

    @property
    def source(self) -> str:
        if self.table in _RIVALS:
            return _RIVALS[self.table]
        paper, _, table = self.table.partition("-")
        return f"{'PGP' if paper == 'pgp' else 'contrastive prompt'} paper, table {table}"

    @property
    def backbone(self) -> str:
        is_clip = METHODS[self.method].options.BACKBONE == DEFAULT_CLIP
        return "CLIP ViT-B/16" if is_clip else self._option("--backbone") or BACKBONES[self.preset]

    @property
    def buffer(self) -> int | None:
        size = self._option("--baseline.mem-size")
        return int(size) if size else None

    @property
    def is_ablation(self) -> bool:
        return bool(_ABLATIONS.search(self.options))

    def shares_protocol(self, run: Results) -> bool:
        """The whole of the same dataset, in the same stream, on the same kind of backbone."""
        settings = run.settings
        return (
            settings["method"] == self.method
            and _whole_dataset(run) == self.data
            and settings["scenario"] == self.scenario
            and (settings["tasks"] == self.tasks or not SCENARIOS[self.scenario].has_tasks)
            and _kind(settings["backbone"]) == _kind(self._option("--backbone") or self.preset)
            and settings["image_size"] == 224
            and not any(settings.get(k) for k in flags_that_shape("protocol") if k not in _FREE)
        )

    def _option(self, flag: str) -> str | None:
        words = self.options.split()
        return words[words.index(flag) + 1] if flag in words else None


@cache
def published() -> Sequence[Published]:
    lines = files(__package__).joinpath("published.csv").read_text(encoding="utf-8").splitlines()
    return [
        Published(
            table, method, data, scenario, int(tasks), preset, options, *map(_number, figures)
        )
        for table, method, data, scenario, tasks, preset, options, *figures in csv.reader(lines[1:])
    ]


def _whole_dataset(run: Results) -> str | None:
    """A folder is CIFAR-100 if it has its class names and its numbers of images."""
    is_cifar = crc32(" ".join(run.classes).encode()) == _CIFAR_NAMES
    name, tested = "cifar100" if is_cifar else run.settings["data"], sum(run.task_test_images or ())
    if name == "cifar100" and name != run.settings["data"] and tested != 10_000:
        return None
    by_flags = not (is_cifar or run.settings.get("from_script") or run.settings.get("train_list"))
    is_whole = by_flags or not run.train_images or run.train_images + tested == _SIZES.get(name)
    return name if is_whole else None


def _kind(backbone: str) -> str:
    return _PRESETS.get(backbone, backbone)


def _number(text: str) -> float | None:
    return float(text) if text else None
