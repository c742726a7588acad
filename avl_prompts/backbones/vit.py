"""A frozen timm ViT that takes prompt tokens and edits to its layers."""

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, get_args

import torch
import torch.nn.functional as F
from timm.layers import QuickGELU
from torch import Tensor, nn

from avl_prompts.backbones.blocks import (
    ALL,
    Taps,
    block_activations,
    run_block,
    run_compiled,
    run_in_parts,
    run_stack,
    site_shape,
)
from avl_prompts.backbones.edits import NO_EDIT, Edit, Site
from avl_prompts.backbones.frozen import Frozen, probe_image
from avl_prompts.backbones.loading import load_vit, use_activation, warn_if_slow
from avl_prompts.backbones.memo import FeatureStore
from avl_prompts.backbones.preprocess import preprocess_for
from avl_prompts.backbones.tokens import Rotary, of_layer, take_rows, take_rows_with_positions
from avl_prompts.checks import check_choice
from avl_prompts.config.training import DEFAULT_BACKBONE


class FrozenViT(Frozen):
    """A frozen copy of a timm `VisionTransformer` or `Eva`, which takes prompt tokens and edits.

    `embed` turns images into tokens, and calling the module on those gives pooled features. The
    tokens serve any number of calls, and features are fp32 whatever the weights' `dtype`.

    Args:
        backbone: A timm name, or a timm model, which is copied and left unchanged.
        image_size: The side that images are resized to. By default it is the model's own.
        dtype: The number format of the weights.
        test_crop: The central fraction of each side that unaugmented images keep.

    Attributes:
        width (int): The width of the tokens.
        depth (int): The number of layers.
        heads (int): The number of attention heads.
        head_dim (int): The width of each attention head.
    """

    vit: Any

    def __init__(
        self,
        backbone: str | nn.Module = DEFAULT_BACKBONE,
        *,
        image_size: int | None = None,
        dtype: torch.dtype = torch.float32,
        test_crop: float = 1.0,
    ) -> None:
        super().__init__()
        self.vit = load_vit(backbone, image_size)
        warn_if_slow(self.vit, image_size)
        rope = getattr(self.vit, "rope", None)
        self.rotary = None if rope is None else Rotary(self.vit)
        self.freeze()
        self.width: int = self.vit.embed_dim
        self.depth = len(self.vit.blocks)
        self.heads: int = self.vit.blocks[0].attn.num_heads
        self.head_dim = site_shape(self.vit.blocks[0], "q")[1] // self.heads
        self.preprocess = preprocess_for(self.vit, test_crop).eval()
        self.compiled_sizes: set[int] = set()  # The batch sizes that run compiled.
        self.compiles_graphs = True  # Whether those become CUDA graphs.
        self.store = FeatureStore()
        # Its output on a fixed image. timm's own activation gives the second, if we changed it.
        self.probes: dict[Any, Tensor] = {None: self._checked_output()}
        self.activation: Any = None
        if getattr(self.vit, "corrected_activation", False):
            self.probes[QuickGELU] = self.probes.pop(None)
            self.use_activation(nn.GELU)
            self.probes[nn.GELU] = self._checked_output()
            self.use_activation(QuickGELU)
        self.fingerprint: str | None = None  # Computed when a checkpoint first needs it.
        self.cast(dtype)

    def cast(self, dtype: torch.dtype) -> None:
        exact = copy.deepcopy(getattr(self.vit, "rope", None))
        self.vit.to(dtype)
        if exact is not None:  # Rounded frequencies would turn distant patches by wrong angles.
            self.vit.rope = exact

    @property
    def dtype(self) -> torch.dtype:
        return self.vit.patch_embed.proj.weight.dtype

    def use_activation(self, activation: Any) -> None:
        """Switch to an activation that is among the keys of `probes`."""
        if activation is not self.activation:
            use_activation(self.vit, activation)
            self.activation = activation

    def embed(self, images: Tensor) -> Tensor:
        """The images' class, register and patch tokens, with positions: (batch, tokens, width)."""
        return self._kept(images, self._all_tokens(images))

    def embed_and_query(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens of `embed`, and the query: the pooled feature of the unprompted backbone."""
        tokens = self._all_tokens(images)
        query = self.store.get("query", images, lambda _: self(tokens.detach()))
        return self._kept(images, tokens), query

    def setup(self) -> Hashable:
        """A value that changes if the backbone is moved, changed or set up differently."""
        weights = tuple((weight.data_ptr(), weight._version) for weight in self.buffers())
        preprocess = self.preprocess
        resizing = preprocess.size, preprocess.test_crop, preprocess.interpolation
        autocast = torch.is_autocast_enabled(preprocess.mean.device.type)
        return weights, resizing, autocast, self.activation

    def patches(self, tokens: Tensor) -> Tensor:
        """The patch tokens among those of `embed`, without the class and register tokens."""
        return tokens[:, self.vit.num_prefix_tokens :]

    def forward(
        self,
        tokens: Tensor,
        edits: Mapping[int, Edit] | None = None,
        prompts: Tensor | None = None,
        layers: Sequence[int] = (),
    ) -> Tensor:
        """The pooled features, as timm pools them: (batch, width).

        Args:
            tokens: The output of `embed`.
            edits: The changes to the layers, by index.
            prompts: Prompt tokens, as (length, width) or (batch, length, width).
            layers: For each of these, the result has further columns: the class token, if there is
                one, and the mean patch token that enter the layer. Each is layer-normalised.
        """
        x, inner = self._run(tokens, prompts, edits or {}, self._pooled_rows(prompts), layers)
        return _followed_by(self.vit.forward_head(x, pre_logits=True), inner)

    def pool_prompts(self, tokens: Tensor, prompts: Tensor, layers: Sequence[int] = ()) -> Tensor:
        """The mean of the prompt tokens' outputs, which is the feature that L2P uses."""
        x, inner = self._run(tokens, prompts, {}, slice(prompts.shape[-2]), layers)
        return _followed_by(self.vit.fc_norm(x.mean(dim=1)), inner)

    def taps(self, layers: Sequence[int], prompts: Tensor | None = None) -> Taps:
        """The layer and the rows of each inner feature that `forward` adds for `layers`."""
        self.check_layers(layers)
        start = 0 if prompts is None else prompts.shape[-2]
        parts = [slice(start, start + 1)] * (self.vit.cls_token is not None)
        parts.append(slice(start + self.vit.num_prefix_tokens, None))
        return tuple((layer, part) for layer in layers for part in parts)

    def activations(
        self, tokens: Tensor, edits: Mapping[int, Edit], prompts: Tensor | None = None
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the activations that each edit acts on, under names such as "layer2.keys"."""
        x, last = self._join(tokens, prompts), max(edits, default=-1)
        rope = self._rope(tokens, prompts)
        for layer, block in enumerate(self.vit.blocks[: last + 1]):
            own_rope = of_layer(rope, layer)
            if layer in edits:
                rows = self._pooled_rows(prompts) if layer == self.depth - 1 else ALL
                for name, met in block_activations(block, x, edits[layer], rows, own_rope):
                    yield f"layer{layer}.{name}", met
            if layer < last:
                x = run_block(block, x, edits.get(layer, NO_EDIT), ALL, own_rope)

    def check_layers(self, layers: Iterable[int]) -> None:
        if bad := [layer for layer in layers if layer not in range(self.depth)]:
            raise ValueError(
                f"Layer index {', '.join(map(repr, bad))} is beyond the backbone, "
                f"whose {self.depth} layers are numbered 0 to {self.depth - 1}"
            )

    def _all_tokens(self, images: Tensor) -> Tensor:
        return self.store.get("tokens", images, self._embed)

    def _kept(self, images: Tensor, tokens: Tensor) -> Tensor:
        if (rows := self.store.held(images, "rows")) is None:
            return tokens
        take = take_rows if self.rotary is None else take_rows_with_positions
        return self.store.get("kept", images, lambda _: take(tokens, rows))

    def _embed(self, images: Tensor) -> Tensor:
        patches = self.vit.patch_embed(self.preprocess.normalised(images).to(self.dtype))
        tokens = self.vit._pos_embed(patches)
        return tokens[0] if isinstance(tokens, tuple) else tokens  # Eva adds its rotary table.

    def _rope(self, tokens: Tensor, prompts: Tensor | None) -> Tensor | None:
        return None if self.rotary is None else self.rotary(tokens, prompts)

    def _join(self, tokens: Tensor, prompts: Tensor | None) -> Tensor:
        if prompts is not None:
            prompts = prompts.to(tokens.dtype).expand(tokens.shape[0], -1, -1)
            tokens = torch.cat([prompts, tokens], dim=1)
        return self.vit.norm_pre(tokens)

    def _pooled_rows(self, prompts: Tensor | None) -> slice:
        """The rows that timm's pooling reads, when the image's tokens follow `prompts`."""
        start = 0 if prompts is None else prompts.shape[-2]
        if self.vit.global_pool == "token":
            return slice(start, start + self.vit.num_prefix_tokens)
        return slice(start, None)

    def _run(
        self,
        tokens: Tensor,
        prompts: Tensor | None,
        edits: Mapping[int, Edit],
        rows: slice,
        layers: Sequence[int],
    ) -> tuple[Tensor, Tensor | None]:
        """The last layer's `rows`, and the inner features if there are any."""
        self.check_layers(edits)
        for edit in edits.values():
            for site in edit.low_rank:
                check_choice("a site", site, get_args(Site))
        x = self._join(tokens, prompts)
        if torch.compiler.is_exporting():  # The batch size is not known.
            run: Callable[..., Tensor] = run_stack
        elif len(x) in self.compiled_sizes:
            run = partial(run_compiled, as_graph=x.is_cuda and self.compiles_graphs)
        else:
            run = run_in_parts
        taps = self.taps(layers, prompts)
        x = run(self.vit, x, dict(edits), rows, self._rope(tokens, prompts), taps)
        return (x[:, : -len(taps)], x[:, -len(taps) :]) if taps else (x, None)

    @torch.no_grad()
    def _checked_output(self) -> Tensor:
        """Catch what type checks cannot: hooks, patched methods, a new option of timm's block."""
        image = probe_image(len(self.preprocess.mean), *self.preprocess.size)
        expected = self.vit.forward_head(self.vit.forward_features(image), pre_logits=True)
        if not expected.isfinite().all():
            raise ValueError("The backbone's own output is not finite: check its weights")
        if (self(self.embed(image)) - expected).norm() > 1e-2 * expected.norm():
            raise ValueError(
                "The backbone's own output differs from a plain ViT's on the same weights. "
                "It has hooks, patched methods or a timm option that is not supported."
            )
        return expected


def _followed_by(features: Tensor, inner: Tensor | None) -> Tensor:
    if inner is None:
        return features.float()
    return torch.cat([features.float(), F.layer_norm(inner.float(), inner.shape[2:]).flatten(1)], 1)
