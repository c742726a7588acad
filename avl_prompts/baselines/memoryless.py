"""The baselines without a buffer of old images, and joint training."""

from typing import Any

from avalanche import training
from avalanche.benchmarks.utils import concat_datasets

from avl_prompts.baselines.base import Baseline
from avl_prompts.config import baselines as config
from avl_prompts.data.experiences import with_dataset


class Naive(Baseline, training.Naive):
    """Fine-tuning, with nothing against forgetting."""


class EWC(Baseline, training.EWC):
    """Elastic weight consolidation (Kirkpatrick et al., 2017)."""

    Options = config.EWCOptions


class LwF(Baseline, training.LwF):
    """Learning without forgetting (Li and Hoiem, 2017)."""

    Options = config.LwFOptions


class JointTraining(Baseline, training.JointTraining):
    """The upper bound. Call `train` once, with the whole training stream."""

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
