"""The recommended recipe, as an Avalanche strategy."""

from collections.abc import Sequence
from typing import Any, Unpack

from avl_prompts.data.augment import CropAndFlip
from avl_prompts.plugins.class_statistics import ClassStatisticsPlugin
from avl_prompts.plugins.drift_limit import DriftLimit
from avl_prompts.strategies.schedule import Schedule
from avl_prompts.strategies.single import SinglePrompt
from avl_prompts.strategies.template import TemplateOptions


class BestPrompt(SinglePrompt):
    """One prefix in every layer, and a head that is solved from drift-corrected class statistics.

    It keeps no images and takes one pass per image. `SinglePrompt` describes the other keywords.

    Args:
        class_statistics: Add a default `ClassStatisticsPlugin`, unless `plugins` holds one.
        drift_limit: How far each task after the first may move the features, as their mean squared
            move over their variance. None is no limit, and an online stream has none.
    """

    default_epochs = 5
    AUGMENT = CropAndFlip(min_area=0.6, flip=False)

    def __init__(
        self,
        *,
        num_classes: int,
        layers: Sequence[int] | None = None,
        lengths: int | Sequence[int] = 10,
        temperature: float = 2.0,
        schedule: Schedule = "constant",
        first_task_only: bool = False,
        class_statistics: bool = True,
        drift_limit: float | None = 0.05,
        lr: float = 0.02,
        train_mb_size: int = 24,
        **options: Unpack[TemplateOptions],
    ) -> None:
        self._augment_unset = "augment" not in options
        options.setdefault("augment", self.AUGMENT)
        plugins = options["plugins"] = list(options.get("plugins") or ())
        if class_statistics and not any(isinstance(p, ClassStatisticsPlugin) for p in plugins):
            plugins.append(ClassStatisticsPlugin())
        if drift_limit is not None:
            plugins.insert(0, DriftLimit(drift_limit))
        super().__init__(
            num_classes=num_classes,
            layers=layers,
            lengths=lengths,
            temperature=temperature,
            schedule=schedule,
            first_task_only=first_task_only,
            lr=lr,
            train_mb_size=train_mb_size,
            **options,
        )

    def inherit_defaults(self, saved: dict[str, Any]) -> None:
        if self._augment_unset:
            flips = CropAndFlip(min_area=0.6, flip=True)
            self.augment = flips if saved.get("augment") == repr(flips) else self.AUGMENT
