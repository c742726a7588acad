"""Clip gradients, scale the loss in fp16, and keep non-finite numbers out of the weights."""

import math

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

_FIRST_SCALE = 2.0**10  # torch's 2**16 would skip the first steps, and a task may have few.


class StepGuard:
    """Guards each step against non-finite numbers, without waiting for the device.

    From the first bad step on, no gradient reaches the weights or the optimizer's state, which so
    stay finite until `check` raises. In fp16 a gradient that overflows is no fault: its step is
    skipped, and the loss's scale is halved.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self._health = torch.zeros((), device=device)  # 0, and NaN once a step has failed.
        self.scaler = torch.amp.GradScaler(
            device.type, _FIRST_SCALE, enabled=dtype == torch.float16
        )

    def record(self, value: Tensor) -> None:
        self._health += 0 * (value.detach().sum() if value.ndim else value.detach())

    def backward(self, loss: Tensor, optimizer: Optimizer, retain_graph: bool) -> None:
        """`unscale` must follow."""
        if (
            self.scaler.is_enabled()
        ):  # A plugin may have begun the gradients with a loss of its own.
            for parameter in optimized(optimizer):
                parameter.grad = (
                    None if parameter.grad is None else self.scaler.scale(parameter.grad)
                )
        self.scaler.scale(loss).backward(retain_graph=retain_graph)

    def unscale(self, optimizer: Optimizer) -> None:
        """At once, so that plugins see the true gradients."""
        self.scaler.unscale_(optimizer)

    def step(self, loss: Tensor, optimizer: Optimizer, max_norm: float | None) -> None:
        parameters = optimized(optimizer)
        norm = nn.utils.clip_grad_norm_(parameters, max_norm or math.inf)
        if self.scaler.is_enabled():
            self.record(loss)
            self.scaler.step(optimizer)
            self.scaler.update()
            return
        self.record(loss.detach() + norm)
        failed = self._health.isnan()
        if getattr(optimizer, "_step_supports_amp_scaling", False):  # A fused one can skip a step.
            optimizer.found_inf = failed.float()  # type: ignore[attr-defined]
        else:
            for gradient in (p.grad for p in parameters if p.grad is not None):
                gradient.masked_fill_(failed, 0)
        optimizer.step()
        vars(optimizer).pop("found_inf", None)

    def check(self, model: nn.Module) -> None:
        finite = torch.stack([parameter.isfinite().all() for parameter in model.parameters()])
        if self._health.isnan() | ~finite.all() or self.scaler.get_scale() < 1:
            self._health.zero_()
            in_fp16 = " fp16 overflows more easily than bf16 and fp32." * self.scaler.is_enabled()
            raise FloatingPointError(
                "Stopped on a non-finite loss, gradient or weight. Look for NaN or infinite "
                f"values in the images, and try a lower learning rate or plugin weight.{in_fp16}"
            )


def optimized(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
