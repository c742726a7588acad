"""CLIP with learned text and image prompts, as an Avalanche strategy."""

from collections.abc import Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any, Unpack, get_args

import torch

from avl_prompts.backbones.clip_loading import DEFAULT_CLIP, load_clip
from avl_prompts.backbones.clip_towers import image_tower
from avl_prompts.backbones.loading import check_nothing_to_train
from avl_prompts.checks import check_choice, check_counts, check_non_negative, check_positive
from avl_prompts.data.augment import CropAndFlip
from avl_prompts.data.names import check_names_follow
from avl_prompts.models.clip import CLIPModel, ImagePromptStart
from avl_prompts.models.text_head import ContextPer
from avl_prompts.models.wording import class_words
from avl_prompts.strategies.schedule import Schedule, TaskSchedule
from avl_prompts.strategies.template import PromptTemplate, TemplateOptions

_MOMENTUM_SGD = partial(torch.optim.SGD, momentum=0.9)


class CLIPPrompt(PromptTemplate):
    """CLIP with one image prompt for all tasks, and text context that each task learns once.

    `backbone` is an open_clip model, which is copied, or a name such as
    "ViT-B-32-quickgelu/openai". The optimizer is SGD with momentum 0.9, and crops keep at least
    half the image. `PAPER` holds the keywords that give the paper's settings, and
    `PromptTemplate` describes those not listed here.

    Args:
        class_names: The name of each label. `class_names_of` gives them for a benchmark.
        context: The phrase before the class name that the context starts from, or a number of
            random tokens.
        context_per: Whether each class has its own context, or each task's classes share one.
        image_prompt_length: 0 leaves the image tower unprompted.
        image_prompt_start: "blank" is grey patches, which hardly change an image's features.
            "uniform" is the paper's, in [-1, 1].
        image_lr_scale: The image prompt's learning rate, as a multiple of the context's. Patch
            tokens are much larger than word tokens, and at one rate the prompt hardly moves.
        first_task_lr: The first task's learning rate, if it differs from `lr`.
        schedule: "cosine" lowers the rate towards 0 within each task.
        weight_decay: By default the optimizer's own, which for SGD is 0.
        first_task_weight_decay: The first task's, if it differs from `weight_decay`.
    """

    default_epochs = 5
    takes_class_names = True
    PROJECTION_THRESHOLD = 0.9
    AUGMENT = CropAndFlip(min_area=0.5)
    PAPER: Mapping[str, Any] = MappingProxyType(
        {
            "context": 16,
            "image_prompt_start": "uniform",
            "lr": 0.01,
            "first_task_lr": 0.001,
            "image_lr_scale": 1.0,
            "augment": CropAndFlip(),
            "weight_decay": 2e-4,
            "first_task_weight_decay": 5e-4,
            "max_grad_norm": None,
        }
    )

    def __init__(
        self,
        *,
        class_names: Sequence[str],
        context: str | int = "a photo of a",
        context_per: ContextPer = "class",
        image_prompt_length: int = 5,
        image_prompt_start: ImagePromptStart = "blank",
        first_task_lr: float | None = None,
        schedule: Schedule = "cosine",
        lr: float = 0.005,
        image_lr_scale: float = 200.0,
        weight_decay: float | None = None,
        first_task_weight_decay: float | None = None,
        train_mb_size: int = 32,
        **options: Unpack[TemplateOptions],
    ) -> None:
        class_words(class_names)  # These fail before the weights load.
        check_choice("schedule", schedule, get_args(Schedule))
        check_counts(image_prompt_length=image_prompt_length or None)
        check_positive(lr=lr, first_task_lr=first_task_lr, image_lr_scale=image_lr_scale)
        self.weight_decay, self.first_task_weight_decay = weight_decay, first_task_weight_decay
        check_non_negative(**{name: value or 0 for name, value in self.training_settings.items()})
        check_nothing_to_train(options.get("backbone", DEFAULT_CLIP))
        clip = load_clip(options.get("backbone", DEFAULT_CLIP))
        options["backbone"] = image_tower(clip).requires_grad_(False)
        options.setdefault("optimizer", _MOMENTUM_SGD)
        options.setdefault("augment", self.AUGMENT)
        rates = TaskSchedule((first_task_lr or lr) / lr, cosine=schedule == "cosine")
        options["plugins"] = [*(options.get("plugins") or ()), rates]
        super().__init__(
            build_model=partial(
                CLIPModel,
                clip=clip,
                class_names=class_names,
                context=context,
                context_per=context_per,
                image_prompt_length=image_prompt_length,
                image_prompt_start=image_prompt_start,
            ),
            lr=lr,
            train_mb_size=train_mb_size,
            **options,
        )
        self.class_names = class_names
        self.classes.limit = f"class_names has {len(class_names)} names, which"
        if (prompt := self.model.image_prompt) is not None:
            group = self.optimizer.param_groups[0]
            group["params"] = [p for p in group["params"] if p is not prompt]
            self.optimizer.add_param_group({"params": [prompt], "lr": lr * image_lr_scale})
        self._own_groups = len(self.optimizer.param_groups)

    @property
    def training_settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("weight_decay", "first_task_weight_decay")}

    def inherit_defaults(self, saved: dict[str, Any]) -> None:
        """`PAPER` once had no weight decay, and left clipping on."""
        decays = self.training_settings
        if decays.items() <= self.PAPER.items() and all(saved.get(k, 0) is None for k in decays):
            self.weight_decay = self.first_task_weight_decay = None
            self.max_grad_norm = self.max_grad_norm or saved.get("max_grad_norm")

    def check_model_and_optimizer(
        self, reset_optimizer_state: bool | None = None, **kwargs: Any
    ) -> None:
        super().check_model_and_optimizer(reset_optimizer_state, **kwargs)
        decay, first = self.weight_decay, self.first_task_weight_decay
        if first is not None and not self.clock.train_exp_counter:
            decay = first
        elif first is not None and decay is None:
            decay = self.optimizer.defaults.get("weight_decay", 0)
        for group in self.optimizer.param_groups[: self._own_groups] if decay is not None else ():
            group["weight_decay"] = decay

    def check_experiences(self, experiences: Sequence[Any]) -> None:
        for experience in experiences:
            check_names_follow(experience, self.names.given)


class ZeroShotCLIP(CLIPPrompt):
    """CLIP as it was released, to compare with. `train` only notes which classes have arrived."""

    takes_steps = False

    def __init__(
        self,
        *,
        class_names: Sequence[str],
        context: str = "a photo of a",
        **options: Unpack[TemplateOptions],
    ) -> None:
        super().__init__(class_names=class_names, context=context, image_prompt_length=0, **options)

    def training_epoch(self, **kwargs: Any) -> None:
        pass
