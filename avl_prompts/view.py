"""What plugins, metrics and analyses know of a strategy."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from avalanche.benchmarks import CLExperience
from avalanche.training.plugins import EvaluationPlugin
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader


class Clock(Protocol):
    train_iterations: int
    train_exp_counter: int
    train_exp_epochs: int
    train_exp_iterations: int


class StrategyView(Protocol):
    """The type of the `strategy` that a plugin's or a metric's callbacks receive.

    It lists the attributes that all of Avalanche's supervised strategies have, and ours too.
    """

    model: nn.Module
    optimizer: Optimizer
    device: torch.device
    clock: Clock
    plugins: list[Any]
    evaluator: EvaluationPlugin
    experience: CLExperience
    current_eval_stream: Sequence[CLExperience]
    dataloader: DataLoader
    train_mb_size: int
    eval_mb_size: int
    train_epochs: int
    mb_x: Tensor
    mb_y: Tensor
    mb_output: Tensor
    loss: Tensor

    def forward(self) -> Tensor: ...
