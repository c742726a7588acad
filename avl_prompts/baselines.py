"""Avalanche's own strategies, fine-tuning the backbone that the prompt methods keep frozen."""

import copy
import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any, ClassVar

import torch
from avalanche import training
from avalanche.benchmarks.utils import concat_datasets
from avalanche.benchmarks.utils.data_loader import GroupBalancedInfiniteDataLoader
from avalanche.models.bic_model import BiasLayer
from avalanche.training.losses import ICaRLLossPlugin
from avalanche.training.plugins import AGEMPlugin, BiCPlugin, EWCPlugin, LwFPlugin, ReplayPlugin
from avalanche.training.supervised.icarl import _ICaRLPlugin
from avalanche.training.supervised.joint_training import AlreadyTrainedError
from avalanche.training.templates import SupervisedTemplate
from avalanche.training.utils import ParamData
from torch import nn

from avl_prompts import distributed
from avl_prompts.avalanche_support.buffers import (
    PerTaskBuffer,
    Reservoir,
    SortedSet,
    restored,
    stored,
)
from avl_prompts.config import baselines as config
from avl_prompts.data.experiences import with_dataset
from avl_prompts.models.tuned import TunedModel
from avl_prompts.models.versions import grown
from avl_prompts.training.base import Strategy, Task
from avl_prompts.training.keywords import avalanche_keywords
from avl_prompts.training.seen_classes import Labels, TaskLoss

__all__ = ["AGEM", "EWC", "BiC", "DERPlusPlus", "ICaRL", "JointTraining", "LwF", "Naive", "Replay"]


class Baseline(Strategy):
    """Fine-tunes the whole backbone, by the Avalanche strategy that follows it among the bases."""

    Model = TunedModel
    Options: ClassVar[type[config.BaselineOptions]] = config.BaselineOptions
    options: config.BaselineOptions
    _PLUGINS: ClassVar[tuple[type, ...]] = ()  # Those whose state `_memory` covers.

    def build_model(self, backbone: str | nn.Module, classes: Any, dtype: torch.dtype) -> Any:
        distributed.shard_of(self)
        return super().build_model(backbone, classes, dtype)

    def template_keywords(self) -> dict[str, Any]:
        """The method's own options go to Avalanche's class under their names."""
        own = self.Options.specs().keys() - config.BaselineOptions.specs().keys()
        keywords = {k: getattr(self.options, k) for k in own & avalanche_keywords(type(self))}
        loss = TaskLoss(self.classes) if self.options.masked_loss else nn.CrossEntropyLoss()
        return keywords | {"model": self.network, "criterion": loss}

    def forward(self) -> torch.Tensor:
        if not self.is_training:
            return self._masked_logits(self.model(self.mb_x))
        with self._holding_minibatch():
            return self.model(self.mb_x)

    @property
    def _kind(self) -> str:
        """The name of the baseline that it is, or derives from."""
        return next(base for base in type(self).__mro__ if base.__module__ == __name__).__name__

    def own_state(self) -> dict[str, Any]:
        return {"baseline": self._kind, "memory": self._memory()}

    def load_own_state(self, state: dict[str, Any]) -> None:
        if (saved := state.get("baseline")) != self._kind:
            raise ValueError(f"The checkpoint is {saved}'s, and this is {self._kind}")
        self._remember(state["memory"])

    def unsaved_parts(self) -> list[str]:
        own = {type(plugin).__name__ for plugin in self._own_plugins()}
        return list((Counter(super().unsaved_parts()) - Counter(own)).elements())

    def _memory(self) -> Any:
        """What Avalanche's strategy and its plugins keep between tasks."""

    def _remember(self, memory: Any) -> None:
        """Restore that."""

    def _own_plugins(self) -> list[Any]:
        return [self._plugin(kind) for kind in self._PLUGINS]

    def _plugin(self, kind: type) -> Any:
        return [plugin for plugin in self.plugins if isinstance(plugin, kind)][-1]

    def _teacher(self) -> nn.Module | None:
        """Between tasks, the previous model is a copy of the current one."""
        return copy.deepcopy(self.model).train() if self.classes.history else None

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
    _PLUGINS = (EWCPlugin,)

    def _memory(self) -> Any:
        ewc = self._plugin(EWCPlugin)
        return [
            {
                task: {name: weight.data for name, weight in own.items()}
                for task, own in part.items()
            }
            for part in (ewc.saved_params, ewc.importances)
        ]

    def _remember(self, memory: Any) -> None:
        ewc, device = self._plugin(EWCPlugin), self.device
        for part, saved in zip((ewc.saved_params, ewc.importances), memory, strict=True):
            part.clear()
            for task, own in saved.items():
                part[task] = {
                    k: ParamData(k, init_tensor=v.to(device), device=device) for k, v in own.items()
                }


class LwF(Baseline, training.LwF):
    """Learning without forgetting: distils the previous model's outputs on the new task's images.

    Li and Hoiem, [Learning without Forgetting](https://arxiv.org/abs/1606.09282), TPAMI 2017.
    """

    Options = config.LwFOptions
    _PLUGINS = (LwFPlugin,)

    def _memory(self) -> Any:
        return self._plugin(LwFPlugin).lwf.prev_classes_by_task

    def _remember(self, memory: Any) -> None:
        lwf = self._plugin(LwFPlugin).lwf
        lwf.prev_classes_by_task, lwf.prev_model = defaultdict(set, memory), self._teacher()
        lwf.expcount = len(self.classes.history)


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

    def _remember(self, memory: Any) -> None:
        self._is_fitted = bool(self.classes.history)


class _Rehearsal(Baseline):
    """A baseline that keeps old images. `mem_size` is how many, over all tasks."""

    Options = config.ReplayOptions
    options: config.ReplayOptions
    _has_random_transforms = False

    def begin_task(self, labels: Labels | None, **kwargs: Any) -> None:
        self._has_random_transforms |= self.experience.is_augmented
        super().begin_task(labels, **kwargs)

    def unsaved_parts(self) -> list[str]:
        """A checkpoint holds the stored images, but not the code that augments them."""
        return super().unsaved_parts() + ["transforms"] * self._has_random_transforms

    def _stored(self, value: Any) -> Any:
        return stored(value, augmented=self._has_random_transforms)


class Replay(_Rehearsal, training.Replay):
    """Experience replay. On an online stream the buffer is a reservoir sample."""

    _PLUGINS = (ReplayPlugin,)

    def _memory(self) -> Any:
        policy = self._plugin(ReplayPlugin).storage_policy
        return self._stored(policy) if self.clock.train_exp_counter else None

    def _remember(self, memory: Any) -> None:
        if memory is not None:
            self._plugin(ReplayPlugin).storage_policy = restored(memory)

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

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.storage_policy.seen_classes = SortedSet()

    def _memory(self) -> Any:
        return self._stored(self.storage_policy.buffer_groups)

    def _remember(self, memory: Any) -> None:
        policy = self.storage_policy
        policy.buffer_groups, policy.seen_classes = restored(memory), SortedSet(memory)
        if memory and len(policy.buffer[0][-1]) != self.classes.num_classes:
            raise ValueError("DER++ stores logits, so it needs the checkpoint's number of classes")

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
    _PLUGINS = (BiCPlugin,)

    def _with_option_plugins(self, plugins: list[Any]) -> list[Any]:
        return plugins if self._bic in plugins else [*plugins, self._bic]

    @cached_property
    def _bic(self) -> Any:
        plugin = BiCPlugin(
            self.options.mem_size, storage_policy=PerTaskBuffer(self.options.mem_size)
        )
        plugin.seen_classes = SortedSet()
        return plugin

    def own_state(self) -> dict[str, Any]:
        """The correction is linear, so a model for inference has it in its head."""
        layer, head = self._bic.bias_layer or nn.Identity(), self.network.head
        offset = layer(torch.zeros_like(head.bias)[None])
        weight, bias = (layer(head.weight.T) - offset).T, layer(head.bias[None])[0]
        return super().own_state() | {"predicting_head": {"weight": weight, "bias": bias}}

    def _memory(self) -> Any:
        bic = self._bic
        layer = bic.bias_layer and bic.bias_layer.state_dict()
        return [*self._stored([bic.storage_policy, bic.val_buffer]), bic.class_to_tasks, layer]

    def _remember(self, memory: Any) -> None:
        bic, (*buffers, tasks, layer) = self._bic, memory
        bic.storage_policy, bic.val_buffer = restored(buffers)
        bic.class_to_tasks, bic.seen_classes = tasks, SortedSet(tasks)
        bic.bias_layer = layer and BiasLayer(layer["clss"]).to(self.device).requires_grad_(False)
        if layer:
            bic.bias_layer.load_state_dict(layer)
        teacher = self._teacher()
        bic.model_old, bic.is_first_experience = teacher and teacher.eval(), not tasks

    def check_experiences(self, experiences: Sequence[Any]) -> None:
        if self._bic.mem_size < 10 * self.classes.num_classes:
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
    _PLUGINS = (_ICaRLPlugin, ICaRLLossPlugin)
    _EXEMPLARS = ("x_memory", "y_memory", "order", "observed_classes")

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

    def own_state(self) -> dict[str, Any]:
        means = self.model.eval_classifier.class_means
        return super().own_state() | {"predicting_head": {"means": means}}

    def load_own_state(self, state: dict[str, Any]) -> None:
        super().load_own_state(state)
        classifier, means = self.model.eval_classifier, state["predicting_head"]["means"]
        classifier.replace_class_means_dict(dict(enumerate(grown(means, classifier.class_means))))
        self._plugin(ICaRLLossPlugin).old_model = self._teacher()

    def unsaved_parts(self) -> list[str]:
        """Its exemplars are unaugmented."""
        return Baseline.unsaved_parts(self)

    def _memory(self) -> Any:
        return [getattr(self._plugin(_ICaRLPlugin), name) for name in self._EXEMPLARS]

    def _remember(self, memory: Any) -> None:
        icarl = self._plugin(_ICaRLPlugin)
        vars(icarl).update(zip(self._EXEMPLARS, memory, strict=True))
        icarl.x_memory = [images.to(self.device) for images in icarl.x_memory]
        self._plugin(ICaRLLossPlugin).old_classes = list(icarl.observed_classes)


class AGEM(_Rehearsal, training.AGEM):
    """A-GEM: projects any gradient that would raise the loss on the stored images.

    Tasks share `mem_size` in proportion to their classes.

    Chaudhry et al., [Efficient Lifelong Learning with A-GEM](https://arxiv.org/abs/1812.00420),
    ICLR 2019.
    """

    Options = config.AGEMOptions
    _PLUGINS = (AGEMPlugin,)

    def _memory(self) -> Any:
        """It picks the images with Python's generator."""
        return [self._stored(self._plugin(AGEMPlugin).buffers), random.getstate()[1]]

    def _remember(self, memory: Any) -> None:
        agem = self._plugin(AGEMPlugin)
        agem.buffers = buffers = restored(memory[0])
        if buffers:
            size = max(self.train_mb_size // len(buffers), 1)
            agem.buffer_dataloader = GroupBalancedInfiniteDataLoader(buffers, batch_size=size)
        random.setstate((random.Random.VERSION, tuple(memory[1]), None))

    def template_keywords(self) -> dict[str, Any]:
        return super().template_keywords() | {"patterns_per_exp": self.options.mem_size}

    def _after_training_exp(self, **kwargs: Any) -> None:
        agem, tasks = self._plugin(AGEMPlugin), self.classes.history
        share = len(tasks[-1]) / self.classes.num_classes
        agem.patterns_per_experience = math.ceil(share * self.options.mem_size)
        agem.sample_size = max(self.train_mb_size, len(tasks))  # It is divided among the tasks.
        super()._after_training_exp(**kwargs)
