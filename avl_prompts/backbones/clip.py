"""Load an open_clip model, and turn it into a timm ViT and a frozen text tower."""

import copy
import difflib
from functools import partial
from pickle import UnpicklingError
from typing import Any

import open_clip
import torch
import torch.nn.functional as F
from open_clip.transformer import QuickGELU, ResidualAttentionBlock
from safetensors import SafetensorError
from timm.models.vision_transformer import VisionTransformer, checkpoint_filter_fn
from torch import Tensor, nn

from avl_prompts.backbones.frozen import Frozen, probe_image
from avl_prompts.backbones.loading import shorten_error, split_file
from avl_prompts.config.training import DEFAULT_CLIP

_VOCABULARY = 49408
# A built model does not record where its weights came from, so OpenAI's ViT-B/32, B/16 and L/14
# are known by the start of their class token.
_OPENAI_CLASS_TOKENS = (
    (0.002059, 0.0007911, -0.007475, -0.007664, -0.006317, -0.002669),
    (0.01721, -0.5701, 0.1725, -0.001945, 1.003, 0.02355),
    (0.01384, 0.2357, -0.1285, -0.2083, 0.006292, 0.001128),
)


def load_clip(backbone: str | nn.Module) -> Any:
    """Return an fp32 `open_clip.CLIP` on the CPU that shares nothing with `backbone`."""
    model: Any = _create_clip(backbone) if isinstance(backbone, str) else backbone
    if problems := _unsupported_parts(model):
        raise ValueError(
            "The backbone must be an open_clip CLIP with a plain ViT and CLIP's own text tower. "
            f"Unsupported: {', '.join(problems)}"
        )
    if _has_openai_weights(model) and type(_activation(model.visual)) is not QuickGELU:
        raise ValueError(
            "These are OpenAI's weights, which were trained with QuickGELU, in a model with "
            f"{type(_activation(model.visual)).__name__}. Build the architecture whose name ends "
            "in -quickgelu."
        )
    return (model if isinstance(backbone, str) else copy.deepcopy(model)).cpu().float().eval()


def _activation(tower: Any) -> nn.Module:
    return tower.transformer.resblocks[0].mlp.gelu


def _create_clip(name: str) -> nn.Module:
    name, file = split_file(name)
    architecture, tag = (
        (name, None) if name.startswith(("hf-hub:", "local-dir:")) else _parse_name(name)
    )
    options = {}
    if file is not None:  # The tag says how the file's model normalises pixels.
        config = open_clip.get_pretrained_cfg(architecture, tag)
        options = {"image_mean": config["mean"], "image_std": config["std"]}
        name, tag = f"{name}@{file}", str(file)
    try:
        model = open_clip.create_model_from_pretrained(
            architecture, tag, return_transform=False, **options
        )
    except (RuntimeError, UnpicklingError, SafetensorError) as error:
        raise ValueError(
            f"open_clip cannot load the backbone {name!r} ({shorten_error(error)})"
        ) from None
    model.backbone_name = name
    return model


def _parse_name(name: str) -> tuple[str, str]:
    """Split ARCHITECTURE/TAG, and refuse a wrong activation, of which open_clip only warns."""
    architecture, _, tag = name.partition("/")
    if not (weights := open_clip.get_pretrained_cfg(architecture, tag)):
        names = [f"{a}/{t}" for a, t in open_clip.list_pretrained() if _activation_fits(a, t)]
        close = difflib.get_close_matches(name, names)
        raise ValueError(
            f"Unknown CLIP backbone {name!r}. Name an open_clip architecture and its weights, "
            f"such as {', '.join(close or [DEFAULT_CLIP])}."
        )
    if not _activation_fits(architecture, tag):
        trained, built = (
            ("QuickGELU", "GELU") if weights.get("quick_gelu") else ("GELU", "QuickGELU")
        )
        plain = architecture.removesuffix("-quickgelu")
        right = f"{plain}-quickgelu" if trained == "QuickGELU" else plain
        raise ValueError(
            f"The weights {tag!r} were trained with {trained}, but {architecture} has {built}. "
            f"Use {right}/{tag}."
        )
    return architecture, tag


def _activation_fits(architecture: str, tag: str) -> bool:
    built = (open_clip.get_model_config(architecture) or {}).get("quick_gelu", False)
    return built == open_clip.get_pretrained_cfg(architecture, tag).get("quick_gelu", False)


def _has_openai_weights(model: Any) -> bool:
    start = model.visual.class_embedding.detach()[:6].cpu().float()
    return any(torch.allclose(start, torch.tensor(t), rtol=0.01) for t in _OPENAI_CLASS_TOKENS)


def _unsupported_parts(model: Any) -> list[str]:
    visual = getattr(model, "visual", None)
    problems = [] if type(model) is open_clip.CLIP else [f"model {type(model).__name__}"]
    if visual is not None and type(visual) is not open_clip.transformer.VisionTransformer:
        problems.append(f"image tower {type(visual).__name__}")
    if problems or visual is None:
        return problems
    blocks = [*visual.transformer.resblocks, *model.transformer.resblocks]
    faults = {
        "attention pooling": visual.attn_pool is not None,
        f"image pooling {visual.pool_type!r}": visual.pool_type != "tok",
        "custom attention blocks": any(type(b) is not ResidualAttentionBlock for b in blocks),
        "layer scale": type(blocks[0].ls_1) is not nn.Identity,
        f"text pooling {model.text_pool_type!r}": model.text_pool_type != "argmax",
        "text attention that is not causal": model.attn_mask is None,
        f"a vocabulary of {model.vocab_size} tokens": model.vocab_size != _VOCABULARY,
        "a text projection with a bias, or none": type(model.text_projection) is not nn.Parameter,
    }
    return [name for name, found in faults.items() if found]


@torch.no_grad()
def image_tower(clip: Any) -> VisionTransformer:
    """Rebuild CLIP's image tower as a timm ViT on the same weights, without the projection."""
    visual, block = clip.visual, clip.visual.transformer.resblocks[0]
    width = len(visual.class_embedding)
    with torch.device("meta"):
        vit = VisionTransformer(
            img_size=visual.image_size,
            patch_size=visual.patch_size,
            num_classes=0,
            embed_dim=width,
            depth=len(visual.transformer.resblocks),
            num_heads=block.attn.num_heads,
            mlp_ratio=(block.mlp.c_fc.out_features + 0.5) / width,  # timm rounds down.
            pre_norm=True,
            norm_layer=partial(nn.LayerNorm, eps=block.ln_1.eps),
            act_layer=partial(copy.deepcopy, _activation(visual)),
            weight_init="skip",
        )
    if isinstance(visual.ln_pre, nn.Identity):
        vit.norm_pre = nn.Identity()
    weights = {name: weight for name, weight in clip.state_dict().items() if name != "visual.proj"}
    vit.load_state_dict(checkpoint_filter_fn(weights, vit), assign=True)
    pixels = getattr(visual, "preprocess_cfg", {})
    vit.pretrained_cfg = {  # type: ignore[assignment]
        "mean": pixels.get("mean", open_clip.OPENAI_DATASET_MEAN),
        "std": pixels.get("std", open_clip.OPENAI_DATASET_STD),
    }
    vit.backbone_name = getattr(clip, "backbone_name", None)  # type: ignore[assignment]
    image = probe_image(3, *visual.image_size)
    expected = clip.encode_image(image)
    if not (vit.eval()(image) @ visual.proj - expected).norm() <= 1e-2 * expected.norm():
        raise ValueError(
            "The image tower's own output differs from a plain ViT's on the same weights. "
            "It has hooks, patched methods or weights that are not finite."
        )
    return vit


class ImageProjection(Frozen):
    """Projects the ViT's features into the space that images and texts share, in fp32."""

    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.weight = clip.visual.proj
        self.freeze()

    def forward(self, pooled: Tensor) -> Tensor:
        return pooled @ self.weight


class TextTower(Frozen):
    """The text side of `clip`, which takes tokens that are already embedded."""

    scale: Tensor
    bias: Tensor

    def __init__(self, clip: Any, dtype: torch.dtype) -> None:
        super().__init__()
        self.transformer = clip.transformer
        self.positions = clip.positional_embedding
        self.norm = clip.ln_final
        self.projection = clip.text_projection
        bias = torch.zeros(()) if clip.logit_bias is None else clip.logit_bias.detach()
        self.register_buffer("scale", clip.logit_scale.detach().exp(), persistent=False)
        self.register_buffer("bias", bias, persistent=False)
        self.cast(dtype)
        self.freeze()

    def cast(self, dtype: torch.dtype) -> None:
        self.transformer.to(dtype)

    def forward(self, tokens: Tensor, ends: Tensor) -> Tensor:
        """Return unit fp32 features at `ends`. Attention is causal, so padding is optional."""
        length = tokens.shape[1]
        x = (tokens + self.positions[:length]).to(self.transformer.get_cast_dtype())
        # Float, because open_clip 4 inverted the meaning of boolean masks.
        x = self.transformer(x, attn_mask=x.new_full((length, length), -torch.inf).triu(1))
        x = x.gather(1, ends.view(-1, 1, 1).expand(-1, 1, x.shape[2])).squeeze(1)
        return F.normalize(self.norm(x.float()) @ self.projection)

    def logits(self, image_features: Tensor, text_features: Tensor) -> Tensor:
        return self.scale * F.normalize(image_features) @ text_features.T + self.bias
