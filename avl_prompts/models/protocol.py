"""What plugins need of a model: its prompt parameters, and the activations that each acts on."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal, Protocol, get_args, runtime_checkable

from torch import Tensor

from avl_prompts.checks import check_choice

PromptKind = Literal[
    "tokens", "token_weights", "pool_keys", "prefix_keys", "prefix_values", "input_factor"
]


@dataclass(frozen=True)
class Prompt:
    """Describes one prompt parameter to the plugins. A model's `prompt_parameters` yields these.

    | `kind` | Shape of the parameter | Shape of the activations |
    |---|---|---|
    | "tokens", "pool_keys" | (..., width) | (..., width) |
    | "token_weights" | (..., length, width) | (..., length) |
    | "input_factor" | (..., rank, inputs) | (..., inputs) |
    | "prefix_keys" | (..., heads, length, head_dim) | (batch, heads, tokens, head_dim) |
    | "prefix_values" | (..., heads, length, head_dim) | (batch, heads, tokens, length) |

    Attributes:
        space: The name of the activations that the parameter acts on, as `prompt_activations`
            yields it. Several parameters may share a space.
        parameter: A whole `nn.Parameter` of the model. Tokens may be listed a second time, as
            "token_weights".
        kind: What the parameter is, which fixes the shapes in the table.
    """

    space: str
    parameter: Tensor
    kind: PromptKind = "tokens"

    def __post_init__(self) -> None:
        check_choice("kind", self.kind, get_args(PromptKind))

    @property
    def is_prefix(self) -> bool:
        return self.kind in ("prefix_keys", "prefix_values")

    @property
    def is_weighted(self) -> bool:
        """Whether its activations are attention weights, so its space runs along its length."""
        return self.kind in ("prefix_values", "token_weights")


@runtime_checkable
class Prompted(Protocol):
    """The two methods that let any `nn.Module` use this library's plugins."""

    def prompt_parameters(self) -> Iterable[Prompt]:
        """List the prompt parameters."""

    def prompt_activations(self, x: Tensor) -> Iterable[tuple[str, Tensor]]:
        """Yield (space, activations) for a batch of inputs.

        A space that is yielded twice has two sources, such as patch tokens and the prompts in
        use, which count equally. Yield them in the same order for every batch.
        """
