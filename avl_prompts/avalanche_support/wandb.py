"""Avalanche's logger for Weights & Biases, with two names that wandb has since moved."""

from secrets import token_hex
from types import SimpleNamespace
from typing import Any

from avalanche import logging


class WandBLogger(logging.WandBLogger):
    """Avalanche's `WandBLogger`, with the same arguments, repaired for current releases of wandb.

    Each new logger finishes the previous one's run, and starts its own.
    """

    def import_wandb(self) -> None:
        super().import_wandb()
        self.wandb: Any = _WithFormerNames(self.wandb)

    def args_parse(self) -> None:
        super().args_parse()
        self.init_kwargs.setdefault("reinit", "finish_previous")


class _WithFormerNames:
    def __init__(self, wandb: Any) -> None:
        self._wandb = wandb
        self.util = SimpleNamespace(generate_id=lambda: token_hex(4))
        self.viz = SimpleNamespace(CustomChart=wandb.plot.CustomChart)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wandb, name)
