"""The baselines that keep old images. `mem_size` is how many, over all tasks."""

import math
from collections.abc import Sequence
from typing import Any

from avalanche import training
from avalanche.training.plugins import AGEMPlugin, BiCPlugin, ReplayPlugin
from avalanche.training.templates import SupervisedTemplate

from avl_prompts.baselines.base import Baseline
from avl_prompts.baselines.buffers import PerTaskBuffer, Reservoir
from avl_prompts.config import baselines as config


class _Rehearsal(Baseline):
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
