"""Stop runs that would otherwise go wrong in silence."""

import inspect
import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

_KEYWORDS = {
    "drop_last",
    "num_workers",
    "persistent_workers",
    "pin_memory",
    "reset_optimizer_state",
    "shuffle",
}


def check_keywords(keywords: Iterable[str], plugins: Sequence[Any]) -> None:
    """Refuse a keyword of `train` or `eval` that nothing names. Avalanche would ignore it."""
    unknown = set(keywords) - _KEYWORDS
    for plugin in plugins if unknown else ():
        for name in dir(plugin):
            if name.startswith(("before_", "after_")) and callable(hook := getattr(plugin, name)):
                unknown -= set(inspect.signature(hook).parameters)
    if unknown:
        raise TypeError(
            f"Unknown keywords {sorted(unknown)}. The strategy takes {sorted(_KEYWORDS)}, "
            "and any that a plugin's callbacks name."
        )


class FiniteGuard:
    """Keep non-finite losses out of the weights, without reading from the device in a step.

    From the first bad step on, gradients are zeroed on the device, so weights and optimizer
    state stay finite until `check` raises.
    """

    def __init__(self, device: torch.device) -> None:
        self._failed = torch.zeros((), dtype=torch.bool, device=device)

    def record(self, loss: Tensor) -> None:
        self._failed |= ~loss.isfinite().all()

    def clip_and_record(
        self, loss: Tensor, parameters: Sequence[Tensor], max_norm: float | None
    ) -> None:
        norm = nn.utils.clip_grad_norm_(parameters, max_norm or math.inf)
        self.record(loss.detach() + norm)
        for parameter in parameters:
            if parameter.grad is not None:
                parameter.grad.masked_fill_(self._failed, 0)

    def check(self, model: nn.Module) -> None:
        finite = torch.stack([parameter.isfinite().all() for parameter in model.parameters()])
        if self._failed | ~finite.all():
            self._failed.zero_()
            raise FloatingPointError(
                "Stopped on a non-finite loss, gradient or weight. Look for NaN or "
                "infinite values in the images, and try a lower learning rate or plugin weight."
            )
