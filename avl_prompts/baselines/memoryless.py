"""The baselines without a buffer of old images, and joint training."""

from typing import Any

from avalanche import training
from avalanche.benchmarks.utils import concat_datasets

from avl_prompts.baselines.base import Baseline
from avl_prompts.checks import check_non_negative, check_positive
from avl_prompts.data.experiences import with_dataset


class Naive(Baseline, training.Naive):
    """Fine-tuning, with nothing against forgetting."""


class EWC(Baseline, training.EWC):
    """Elastic weight consolidation (Kirkpatrick et al., 2017)."""

    needs_boundaries = "EWC"

    def __init__(self, *, ewc_lambda: float = 100.0, **options: Any) -> None:
        check_non_negative(ewc_lambda=ewc_lambda)
        super().__init__(ewc_lambda=ewc_lambda, **options)


class LwF(Baseline, training.LwF):
    """Learning without forgetting (Li and Hoiem, 2017)."""

    needs_boundaries = "LwF"

    def __init__(self, *, alpha: float = 1.0, temperature: float = 2.0, **options: Any) -> None:
        check_non_negative(alpha=alpha)
        check_positive(temperature=temperature)
        super().__init__(alpha=alpha, temperature=temperature, **options)


class JointTraining(Baseline, training.JointTraining):
    """The upper bound. Call `train` once, with the whole training stream."""

    needs_boundaries = "JointTraining"
    replays = True

    def _before_training_exp(self, **kwargs: Any) -> None:
        for experience in self._experiences[:-1]:
            self.classes.add(self._labels.pop(0), experience)
        # Plugins read the experience, and Avalanche would show them only the first.
        whole = concat_datasets([experience.dataset for experience in self._experiences])
        self.experience = with_dataset(self.experience, whole)
        super()._before_training_exp(**kwargs)

    def train_dataset_adaptation(self, **kwargs: Any) -> None:
        self.adapted_dataset = self.experience.dataset.train()
