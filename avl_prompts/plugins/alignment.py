"""SLCA's classifier alignment (Zhang et al., 2023) as an Avalanche plugin."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from avl_prompts.backbones.hardware import as_float64
from avl_prompts.config.plugins import AlignmentOptions
from avl_prompts.data.experiences import is_online
from avl_prompts.heads.base import as_head
from avl_prompts.models.probing import find_head, head_inputs
from avl_prompts.models.versions import grown
from avl_prompts.passes import ImageSet
from avl_prompts.plugins.base import StatefulPlugin
from avl_prompts.view import StrategyView

_JITTER = 1e-4  # It is added to each covariance's diagonal.
_OLDEST_SCALE = 0.9  # Older classes' means are shrunk, by up to this factor.


class HeadAlignmentPlugin(StatefulPlugin):
    """After each task, trains the head on features drawn from a Gaussian for every class so far.

    Classes of different tasks have never competed in training, and this makes their scores
    comparable. The aligned weights predict, and the next task trains on from the unaligned ones. It
    needs task boundaries, and keeps a matrix of the features' width for each class.

    Its keywords are the fields of `AlignmentOptions`.

    Zhang et al., [SLCA: Slow Learner with Classifier Alignment for Continual Learning on a
    Pre-trained Model](https://arxiv.org/abs/2303.05118), ICCV 2023.

    Attributes:
        gaussians (dict): For each label, the index of its task, its mean, and the Cholesky factor
            of its covariance.
    """

    Options = AlignmentOptions
    options: AlignmentOptions
    replayable = fits_head = True

    def __init__(self, **keywords: Any) -> None:
        super().__init__(**keywords)
        self.gaussians: dict[int, Any] = {}
        self.unaligned: dict[str, Tensor] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"gaussians": self.gaussians, "unaligned": self.unaligned}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.gaussians, self.unaligned = state["gaussians"], state["unaligned"]

    @torch.no_grad()
    def before_train_dataset_adaptation(self, strategy: StrategyView, **kwargs: Any) -> None:
        head = find_head(strategy.model, self.options.head)
        if is_online(strategy.experience):
            raise ValueError("HeadAlignmentPlugin needs task boundaries, which a stream lacks")
        if as_head(head).learns_from == "features":
            raise ValueError(
                "HeadAlignmentPlugin trains the head, but this model predicts from class "
                "statistics or class means, so it would have no effect"
            )
        for name, value in self.unaligned.items():
            head.get_parameter(name).copy_(grown(value, head.get_parameter(name)))
        self.unaligned, self.unfinished = {}, True

    def after_training_exp(
        self, strategy: StrategyView, num_workers: int = 0, **kwargs: Any
    ) -> None:
        self.finish_task(strategy, num_workers)

    def finish_task(self, strategy: StrategyView, workers: int) -> None:
        self.unfinished, task = False, strategy.clock.train_exp_counter
        read = head_inputs(strategy.model, self.options.head, {})
        labels, features = ImageSet.of_task(strategy, workers).collect(read)
        for label in labels.unique().tolist():
            rows = as_float64(features[labels == label])
            covariance = rows.T.cov(correction=min(len(rows) - 1, 1))
            covariance.diagonal().add_(_JITTER)
            factor = torch.linalg.cholesky(covariance)
            self.gaussians[label] = task, rows.mean(dim=0).float().cpu(), factor.float().cpu()
        if task:
            self._align(find_head(strategy.model, self.options.head), task, strategy.device)

    def draw(self, task: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """One epoch's shuffled features, and for each the index of its class among the sorted."""
        count, features = self.options.samples, []
        for _, (own_task, mean, factor) in sorted(self.gaussians.items()):
            scale = _OLDEST_SCALE + (1 - _OLDEST_SCALE) * (own_task + 1) / (task + 1)
            noise = torch.randn(count, len(mean)).to(device)
            features.append(scale * mean.to(device) + noise @ factor.to(device).T)
        order = torch.randperm(count * len(features)).to(device)
        return torch.cat(features)[order], order // count

    @torch.enable_grad()
    def _align(self, head: nn.Module, task: int, device: torch.device) -> None:
        options, labels = self.options, sorted(self.gaussians)
        tasks = torch.tensor([self.gaussians[label][0] for label in labels])
        members = (tasks[:, None] == tasks.unique()).float().to(device)
        columns = torch.tensor(labels).to(device)
        trained = copy.deepcopy(head)
        if not any(p.requires_grad for p in head.parameters()):  # LFL freezes the head.
            trained.requires_grad_(True)
        weights = {name: p for name, p in trained.named_parameters() if p.requires_grad}
        optimizer = torch.optim.SGD(weights.values(), options.lr, momentum=0.9, weight_decay=5e-4)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, options.epochs)
        for _ in range(options.epochs):
            drawn = (part.split(options.samples) for part in self.draw(task, device))
            for features, truths in zip(*drawn, strict=True):
                logits = trained(features)[:, columns]
                norms = (logits.square() @ members).clamp(min=1e-30).sqrt().mean(1, keepdim=True)
                optimizer.zero_grad()
                F.cross_entropy(logits / (options.temperature * (norms + 1e-7)), truths).backward()
                optimizer.step()
            schedule.step()
        with torch.no_grad():
            for name, aligned in weights.items():
                if not aligned.isfinite().all():
                    raise FloatingPointError("The aligned head is not finite. Lower its rate.")
                self.unaligned[name] = head.get_parameter(name).clone()
                head.get_parameter(name).copy_(aligned)
