"""The constructor that the prompt methods and the baselines share, so that they are comparable."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from avalanche.training.templates.base_sgd import PeriodicEval
from torch import nn
from torch.optim import Optimizer

from avl_prompts.adapters.support import adapt_parts
from avl_prompts.backbones.hardware import resolve_device, resolve_dtype
from avl_prompts.backbones.preprocess import Augment
from avl_prompts.config.training import TrainingOptions
from avl_prompts.data.reader import ImageReader
from avl_prompts.data.transforms import CropAndFlip
from avl_prompts.evaluation.evaluator import make_evaluator, silent_evaluator
from avl_prompts.optimizers import adam
from avl_prompts.plugins.base import StatefulPlugin
from avl_prompts.training.calls import CheckedCalls
from avl_prompts.training.class_names import ClassNames
from avl_prompts.training.keywords import adopt_keywords, avalanche_keywords
from avl_prompts.training.numerics import StepGuard
from avl_prompts.training.periodic import StreamPeriodicEval
from avl_prompts.training.seen_classes import SeenClasses

_DEFAULT: Any = object()


class Strategy(CheckedCalls):
    """The shared base of all strategies. It comes before an Avalanche template in a class's bases.

    Its keywords are those that `PromptTemplate` describes, the fields of `Options`, and those of
    the Avalanche template.
    """

    Options: ClassVar[type[TrainingOptions]] = TrainingOptions
    default_optimizer: Callable[..., Optimizer] = staticmethod(adam)
    given: Mapping[str, Any] = {}
    """The options that the user has set."""

    def __init_subclass__(cls) -> None:
        own = vars(cls).get("__init__")
        super().__init_subclass__()
        # Avalanche has wrapped it in a check that would refuse the options as unknown keywords.
        if own is not None:
            adopt_keywords(cls, own)
        elif "__init__" in vars(cls):
            del cls.__init__

    def __init__(
        self,
        *,
        backbone: str | nn.Module | None = None,
        augment: Augment | None = _DEFAULT,
        optimizer: Callable[..., Optimizer] | None = None,
        plugins: Sequence[Any] | None = None,
        evaluator: Any = make_evaluator,
        **keywords: Any,
    ) -> None:
        needed = "class_names" if self.Options.TAKES_CLASS_NAMES else "num_classes"
        if needed not in keywords:
            raise TypeError(f"{type(self).__name__} needs the keyword {needed}")
        classes = keywords.pop(needed)
        if not callable(optimizer := optimizer or self.default_optimizer):
            raise TypeError(
                "optimizer must build an optimizer, as torch.optim.AdamW or "
                "functools.partial(torch.optim.SGD, momentum=0.9) do"
            )
        for_template = (
            avalanche_keywords(type(self)) & keywords.keys() - self.Options.specs().keys()
        )
        template_keywords = {name: keywords.pop(name) for name in for_template}
        if (epochs := keywords.pop("train_epochs", None)) is not None:
            keywords["train_epochs"] = epochs
        self.given = {**self.given, **keywords}
        self.options = options = self.Options.of(self.given)
        self.device = device = resolve_device(options.device)
        backbone = options.BACKBONE if backbone is None else backbone
        self.network = self.build_model(backbone, classes, resolve_dtype(options.precision, device))
        options = self.options  # The backbone may have changed its defaults.
        self.classes = SeenClasses(self.network.head.out_features, options, device)
        super().__init__(
            **self.template_keywords() | template_keywords,
            optimizer=optimizer(self.network.parameters(), lr=options.lr),
            train_mb_size=options.train_mb_size,
            train_epochs=epochs,
            eval_mb_size=options.eval_mb_size,
            device=device,
            plugins=self.with_own_plugins(list(plugins or ())),
            evaluator=silent_evaluator if evaluator is None else evaluator,
        )
        self.lr, self.max_grad_norm = options.lr, options.max_grad_norm
        self.preprocess = self.network.backbone.preprocess
        self.reader = ImageReader(self.preprocess, options.float_images)
        self.names = ClassNames(options.check_class_names)
        if options.TAKES_CLASS_NAMES:
            self.class_names = classes
            self.classes.limit = f"class_names has {len(classes)} names, which"
        self.augment = augment
        if augment is _DEFAULT:
            self.augment = CropAndFlip(options.min_crop_area, options.flip)
            self._default_augment = (
                None if {"min_crop_area", "flip"} & {*keywords} else self.augment
            )
        self._guard = StepGuard(device, self.network.backbone.dtype)
        for index, plugin in enumerate(self.plugins):
            if type(plugin) is PeriodicEval:
                self.plugins[index] = StreamPeriodicEval(plugin.eval_every, plugin.peval_mode)
            if isinstance(plugin, StatefulPlugin):
                plugin.join(self)
        adapt_parts(self)

    def build_model(self, backbone: str | nn.Module, classes: Any, dtype: torch.dtype) -> Any:
        """A `FeatureModel` on `self.device`."""
        raise NotImplementedError

    def template_keywords(self) -> dict[str, Any]:
        """What the Avalanche template takes for the model, the loss and the method's options."""
        raise NotImplementedError

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        """The user's plugins, with those that are part of the method."""
        return plugins

    @property
    def class_names(self) -> Any:
        """The name of each label, or None if no dataset has had any."""
        return self.names.as_list()

    @class_names.setter
    def class_names(self, names: Sequence[str] | None) -> None:
        self.names.assign(names)

    @property
    def train_epochs(self) -> int:
        if self._train_epochs is None:
            return 1 if self.online else self.options.train_epochs
        return self._train_epochs

    @train_epochs.setter
    def train_epochs(self, epochs: int | None) -> None:
        self._train_epochs = epochs
