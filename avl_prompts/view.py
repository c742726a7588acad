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
    """Any of Avalanche's supervised strategies has these, and so has each of ours."""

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
