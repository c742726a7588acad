"""Look into a model without changing it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from avl_prompts.heads.base import as_head
from avl_prompts.heads.solved import SolvedHead
from avl_prompts.models.prompt_model import learning
from avl_prompts.models.versions import Version


@contextmanager
def evaluating(model: nn.Module) -> Iterator[None]:
    """Predict in evaluation mode and without gradients, then restore each submodule's mode."""
    training = {module for module in model.modules() if module.training}
    if training:
        model.eval()
    try:
        with torch.no_grad(), learning(None):
            yield
    finally:
        if training:
            model.train()  # A module's own `train` may do more than set the flags.
            for module in model.modules():
                module.training = module in training


def run_with(model: nn.Module, parameters: Mapping[str, Tensor], run: Callable[[], Any]) -> None:
    """Call `run` while `parameters` stand in for the model's own of the same names."""
    replacements = {f"model.{name}": value for name, value in parameters.items()}
    torch.func.functional_call(_Runner(model), replacements, (run,))


class _Runner(nn.Module):
    """Runs any function as its `forward`, which is all that `functional_call` can call."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, run: Callable[[], Any]) -> None:
        run()


class HeadInput:
    """Catches the last layer's features as the submodule `name` reads them, until `take`."""

    def __init__(self, model: nn.Module, name: str) -> None:
        self._name, self._head = name, as_head(find_head(model, name))
        self._calls: list[tuple[Any, ...]] = []
        self._hooks = _before_head(model, name, lambda _, inputs: self._calls.append(inputs))

    def close(self) -> None:
        self._hooks.close()

    def take(self) -> Tensor:
        self.close()
        calls, self._calls = self._calls, []
        shapes = [tuple(getattr(inputs[0], "shape", ())) if inputs else () for inputs in calls]
        if len(shapes) != 1 or len(shapes[0]) != 2:
            raise ValueError(
                f"The model's {self._name!r} must be called once per forward pass, on features "
                f"of shape (batch, width). Its first arguments had the shapes {shapes}."
            )
        return self._head.last_layer(calls[0][0])


def find_head(model: nn.Module, name: str) -> nn.Module:
    try:
        return model.get_submodule(name)
    except AttributeError:
        raise ValueError(
            f"{type(model).__name__} has no submodule {name!r}. Pass the name of the one that "
            f"reads the pooled features as head=, such as one of {list(model._modules)}."
        ) from None


def _before_head(model: nn.Module, name: str, hook: Callable[..., None]) -> ExitStack:
    """Hook the head, and the trained head inside a solved one, which a training step calls."""
    head, hooks = find_head(model, name), ExitStack()
    for module in (head, head.trained) if isinstance(head, SolvedHead) else (head,):
        hooks.enter_context(module.register_forward_pre_hook(hook))
    return hooks


class _HeadReached(Exception):
    pass


def head_inputs(
    model: nn.Module, name: str, *versions: Version
) -> Callable[[Tensor], list[Tensor]]:
    """Return a function from images to the inputs of the submodule `name`, one per version."""

    def features(x: Tensor) -> list[Tensor]:
        passes = (partial(run_with, model, version, partial(model, x)) for version in versions)
        return [stop_at_head(model, name, run).float() for run in passes]

    return features


def stop_at_head(model: nn.Module, name: str, run: Callable[[], Any]) -> Tensor:
    """Call `run` until it reaches the submodule `name`, and return that submodule's input."""

    def stop(head: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        raise _HeadReached(inputs[0])

    try:
        with _before_head(model, name, stop):
            run()
    except _HeadReached as reached:
        return reached.args[0]
    raise ValueError(f"The model's {name!r} is not called in evaluation mode")
