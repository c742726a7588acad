"""Avalanche's own strategies, fine-tuning the backbone that the prompt methods keep frozen."""

import math
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import torch
from avalanche import training
from avalanche.benchmarks.utils import concat_datasets
from avalanche.training.plugins import AGEMPlugin, BiCPlugin, ReplayPlugin
from avalanche.training.storage_policy import ExperienceBalancedBuffer, ReservoirSamplingBuffer
from avalanche.training.supervised.joint_training import AlreadyTrainedError
from avalanche.training.templates import SupervisedTemplate
from torch import nn

from avl_prompts import distributed
from avl_prompts.config import baselines as config
from avl_prompts.data.experiences import with_dataset
from avl_prompts.models.tuned import TunedModel, TunedViT
from avl_prompts.training.base import Strategy, Task
from avl_prompts.training.keywords import avalanche_keywords
from avl_prompts.training.seen_classes import Labels, TaskLoss

__all__ = ["AGEM", "EWC", "BiC", "DERPlusPlus", "ICaRL", "JointTraining", "LwF", "Naive", "Replay"]


class Baseline(Strategy):
    """Fine-tunes the whole backbone, by the Avalanche strategy that follows it among the bases."""

    Options: ClassVar[type[config.BaselineOptions]] = config.BaselineOptions
    options: config.BaselineOptions
    _cut_short = False

    def build_model(self, backbone: str | nn.Module, classes: Any, dtype: torch.dtype) -> Any:
        distributed.shard_of(self)
        size, crop = self.options.image_size, self.options.test_crop
        vit = TunedViT(backbone, image_size=size, dtype=dtype, test_crop=crop)
        vit.preprocess.follow(self.options)
        return TunedModel(vit, classes).to(self.device)

    def template_keywords(self) -> dict[str, Any]:
        """The method's own options go to Avalanche's class under their names."""
        own = self.Options.specs().keys() - config.BaselineOptions.specs().keys()
        keywords = {k: getattr(self.options, k) for k in own & avalanche_keywords(type(self))}
        loss = TaskLoss(self.classes) if self.options.masked_loss else nn.CrossEntropyLoss()
        return keywords | {"model": self.network, "criterion": loss}

    def forward(self) -> torch.Tensor:
        if not self.is_training:
            return self._masked_logits(self.model(self.mb_x))
        with self.network.backbone.keeping_patches(self.options.keep_patches):
            return self.model(self.mb_x)

    def _recovery(self) -> AbstractContextManager[Any]:
        """No rollback: a copy of the backbone and its optimizer would double the memory."""
        if self._cut_short:
            raise RuntimeError(
                f"An earlier call of train stopped part-way through an experience, which "
                f"{type(self).__name__} cannot take back. Build a new strategy."
            )
        return nullcontext(iter)

    def begin_task(self, labels: Labels | None, **kwargs: Any) -> None:
        self._cut_short = True
        super().begin_task(labels, **kwargs)

    def end_task(self, **kwargs: Any) -> None:
        super().end_task(**kwargs)
        self._cut_short = False

    def training_epoch(self, **kwargs: Any) -> None:
        super().training_epoch(**kwargs)
        self._check_finite()

    def eval_epoch(self, **kwargs: Any) -> None:
        super().eval_epoch(**kwargs)
        self._check_finite()


class Naive(Baseline, training.Naive):
    """Fine-tunes the backbone on each task, with nothing against forgetting."""


class EWC(Baseline, training.EWC):
    """Elastic weight consolidation: penalises changes to weights that mattered for earlier tasks.

    Kirkpatrick et al., [Overcoming catastrophic forgetting in neural
    networks](https://arxiv.org/abs/1612.00796), PNAS 2017.
    """

    Options = config.EWCOptions


class LwF(Baseline, training.LwF):
    """Learning without forgetting: distils the previous model's outputs on the new task's images.

    Li and Hoiem, [Learning without Forgetting](https://arxiv.org/abs/1606.09282), TPAMI 2017.
    """

    Options = config.LwFOptions


class JointTraining(Baseline, training.JointTraining):
    """Trains on all tasks at once, as the upper bound. Call `train` once, with the whole stream."""

    Options = config.JointOptions
    _is_fitted: bool

    def _prepare_training(self, experiences: Any, eval_streams: Any) -> Iterable[Task]:
        if self._is_fitted:
            raise AlreadyTrainedError(
                "JointTraining can be trained only once. Call train once, with the whole stream."
            )
        self._tasks = list(super()._prepare_training(experiences, eval_streams))
        self._experiences = [experience for experience, _ in self._tasks]
        return self._tasks[:1]

    def begin_task(self, labels: Labels | None, **kwargs: Any) -> None:
        """The first experience stands for all, so that plugins see every task's images."""
        for experience, own_labels in self._tasks:
            assert own_labels is not None
            self.classes.add(own_labels, experience)
        whole = concat_datasets([experience.dataset for experience in self._experiences])
        self.experience = with_dataset(self.experience, whole)
        super().begin_task(None, **kwargs)

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        self.adapted_dataset = self.experience.dataset.train()

    def _after_training(self, **kwargs: Any) -> None:
        super()._after_training(**kwargs)
        self._is_fitted = True


def _update(self: Any, strategy: Any, **kwargs: Any) -> None:
    """A buffer's `update`, without the deprecation warning that Avalanche's plugins set off."""
    self.post_adapt(strategy, strategy.experience)


class PerTaskBuffer(ExperienceBalancedBuffer):
    update = _update


class Reservoir(ReservoirSamplingBuffer):
    update = _update


class _Rehearsal(Baseline):
    """A baseline that keeps old images. `mem_size` is how many, over all tasks."""

    Options = config.ReplayOptions
    options: config.ReplayOptions

    def _plugin(self, kind: type) -> Any:
        return [plugin for plugin in self.plugins if isinstance(plugin, kind)][-1]


class Replay(_Rehearsal, training.Replay):
    """Experience replay. On an online stream the buffer is a reservoir sample."""

    def _before_training(self, **kwargs: Any) -> None:
        replay = self._plugin(ReplayPlugin)
        if not self.clock.train_exp_counter:
            # An equal share per sub-experience would shrink to nothing.
            replay.storage_policy = (Reservoir if self.online else PerTaskBuffer)(replay.mem_size)
        super()._before_training(**kwargs)


class DERPlusPlus(_Rehearsal, training.DER):
    """DER++: replays stored images against both their labels and their stored logits.

    Buzzega et al., [Dark Experience for General Continual
    Learning](https://arxiv.org/abs/2004.07211), NeurIPS 2020.
    """

    Options = config.DEROptions

    def _before_training_exp(self, **kwargs: Any) -> None:
        # Avalanche replays nothing from a buffer that does not fill a minibatch.
        self.batch_size_mem = min(self.train_mb_size, len(self.storage_policy.buffer)) or 1
        super()._before_training_exp(**kwargs)
        if self.replay_loader is not None:  # Or raw pixels would join the prepared minibatch.
            batches: Any = self.replay_loader
            self.replay_loader: Any = ((self._prepared(x), *rest) for x, *rest in batches)


class BiC(_Rehearsal, SupervisedTemplate):
    """Bias correction: replay and distillation, with a correction of the bias towards new classes.

    The correction is fitted on held-out images, which add a tenth to `mem_size`.

    Wu et al., [Large Scale Incremental Learning](https://arxiv.org/abs/1905.13260), CVPR 2019.
    """

    Options = config.BiCOptions

    def with_own_plugins(self, plugins: list[Any]) -> list[Any]:
        size = self.options.mem_size
        return [*plugins, BiCPlugin(size, storage_policy=PerTaskBuffer(size))]

    def check_experiences(self, experiences: Sequence[Any]) -> None:
        if self._plugin(BiCPlugin).mem_size < 10 * self.classes.num_classes:
            raise ValueError(
                "BiC fits its correction on a tenth of mem_size, which must hold an image of "
                f"every class: that takes a mem_size of {10 * self.classes.num_classes}"
            )


class ICaRL(_Rehearsal, training.ICaRL):
    """iCaRL: replay and distillation, with classification by the nearest mean of stored images.

    Rebuffi et al., [iCaRL: Incremental Classifier and Representation
    Learning](https://arxiv.org/abs/1611.07725), CVPR 2017.
    """

    Options = config.ICaRLOptions

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.model.features = self.network.features
        classes, width = self.network.head.weight.shape
        self.model.eval_classifier.init_missing_classes(range(classes), width, self.device)

    def template_keywords(self) -> dict[str, Any]:
        return {
            "feature_extractor": self.network.backbone,
            "classifier": self.network.head,
            "memory_size": self.options.mem_size,
            "buffer_transform": None,
            "fixed_memory": True,
        }


class AGEM(_Rehearsal, training.AGEM):
    """A-GEM: projects any gradient that would raise the loss on the stored images.

    Tasks share `mem_size` in proportion to their classes.

    Chaudhry et al., [Efficient Lifelong Learning with A-GEM](https://arxiv.org/abs/1812.00420),
    ICLR 2019.
    """

    Options = config.AGEMOptions

    def template_keywords(self) -> dict[str, Any]:
        return super().template_keywords() | {"patterns_per_exp": self.options.mem_size}

    def _after_training_exp(self, **kwargs: Any) -> None:
        agem, tasks = self._plugin(AGEMPlugin), self.classes.history
        share = len(tasks[-1]) / self.classes.num_classes
        agem.patterns_per_experience = math.ceil(share * self.options.mem_size)
        agem.sample_size = max(self.train_mb_size, len(tasks))  # It is divided among the tasks.
        super()._after_training_exp(**kwargs)
