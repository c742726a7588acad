"""Read a `Prompted` model's parameters and activations as rows of their spaces."""

from collections import Counter
from collections.abc import Mapping

from torch import Tensor, nn

from avl_prompts.distributed import Shard
from avl_prompts.models.probing import evaluating
from avl_prompts.models.protocol import Prompt, Prompted, PromptKind
from avl_prompts.plugins.projection.basis import gram_matrix


def list_prompts(model: nn.Module) -> list[Prompt]:
    """The model's prompts, after checking that they follow the protocol."""
    if not isinstance(model, Prompted):
        raise TypeError(
            f"{type(model).__name__} does not list its prompts. Give it the methods "
            "prompt_parameters() and prompt_activations(x) of avl_prompts.models.protocol.Prompted."
        )
    prompts = list(model.prompt_parameters())
    if not prompts:
        raise ValueError(f"{type(model).__name__}.prompt_parameters() lists no prompt")
    owned = {(id(p), second) for p in model.parameters() for second in (False, True)}
    layouts: dict[str, tuple[PromptKind, int, int]] = {}
    for prompt in prompts:
        if (key := (id(prompt.parameter), prompt.kind == "token_weights")) not in owned:
            raise ValueError(
                f"The prompt in space {prompt.space!r} must be a whole nn.Parameter of the model, "
                "listed once: not a slice, a copy or a buffer"
            )
        owned.remove(key)
        groups, _, dim = parameter_rows(prompt.parameter, prompt.kind).shape
        layout = (prompt.kind, groups, dim)
        if layouts.setdefault(prompt.space, layout) != layout:
            raise ValueError(f"The prompts in space {prompt.space!r} differ in kind or width")
    return prompts


def parameter_rows(tensor: Tensor, kind: PromptKind) -> Tensor:
    """A parameter, its gradient or its step, as (groups, n, dim)."""
    if kind not in ("prefix_keys", "prefix_values"):
        tensor = tensor.mT if kind == "token_weights" else tensor
        return tensor.reshape(1, -1, tensor.shape[-1])
    if tensor.ndim < 3:
        raise ValueError(
            f"{kind} must be (..., heads, length, head_dim), got {tuple(tensor.shape)}"
        )
    return (tensor.mT if kind == "prefix_values" else tensor).movedim(-3, 0).flatten(1, -2)


class GramSums:
    """For each space, the Gram matrix of each of its sources, summed over batches."""

    def __init__(self, spaces: Mapping[str, Prompt]) -> None:
        self.spaces = spaces
        self.grams: dict[str, dict[int, Tensor]] = {space: {} for space in spaces}

    def add(self, model: nn.Module, x: Tensor, shard: Shard) -> None:
        """Reads nothing from the device."""
        assert isinstance(model, Prompted)
        sources: Counter[str] = Counter()
        with evaluating(model):
            for space, activations in model.prompt_activations(x):
                if space in self.spaces:
                    gram = gram_matrix(_activation_rows(activations, self.spaces[space]))
                    grams = self.grams[space]
                    grams[sources[space]] = shard.sum(gram) + grams.get(sources[space], 0)
                    sources[space] += 1
        if missing := [space for space in self.spaces if space not in sources]:
            raise ValueError(f"prompt_activations() yields nothing for the space {missing[0]!r}")

    def result(self) -> dict[str, list[Tensor]]:
        for space, found in self.grams.items():
            if not all(gram.isfinite().all() for gram in found.values()):
                raise FloatingPointError(f"The activations of space {space!r} are not finite")
        return {space: list(found.values()) for space, found in self.grams.items() if found}


def _activation_rows(activations: Tensor, prompt: Prompt) -> Tensor:
    groups, _, dim = parameter_rows(prompt.parameter, prompt.kind).shape
    if not prompt.is_prefix:
        if activations.shape[-1] == dim:
            return activations.reshape(1, -1, dim)
        expected = f"(..., {dim})"
    else:
        if activations.ndim == 4 and activations.shape[1::2] == (groups, dim):
            return activations.transpose(0, 1).flatten(1, 2)
        expected = f"(batch, {groups}, tokens, {dim})"
    raise ValueError(
        f"The activations of space {prompt.space!r} must be {expected}, "
        f"got {tuple(activations.shape)}"
    )
