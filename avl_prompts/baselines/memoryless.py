"""The baselines without a buffer of old images, and joint training."""

from typing import Any

from avalanche import training
from avalanche.benchmarks.utils import concat_datasets

from avl_prompts.baselines.base import Baseline
from avl_prompts.config import baselines as config
from avl_prompts.data.experiences import with_dataset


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

    def _before_training_exp(self, **kwargs: Any) -> None:
        for experience in self._experiences[:-1]:
            self.classes.add(self._labels.pop(0), experience)
        # Plugins read the experience, and Avalanche would show them only the first.
        whole = concat_datasets([experience.dataset for experience in self._experiences])
        self.experience = with_dataset(self.experience, whole)
        super()._before_training_exp(**kwargs)

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        self.adapted_dataset = self.experience.dataset.train()
