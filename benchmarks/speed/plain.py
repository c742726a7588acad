"""Plain fp32 PyTorch versions of the methods that Avalanche lacks, to measure against.

Each runs under Avalanche's `Naive` with its default metrics and Adam, on images that the loader
resized. They call timm's and open_clip's modules with frozen weights, use fused attention, and
compute every token of every layer. Only their speed is meant to be right.
"""

from typing import Any

import open_clip
import timm
import torch
import torch.nn.functional as F
from avalanche.training import Naive
from harness import Setup, quiet_default_evaluator, throughput
from torch import Tensor, nn


class Prefixed(nn.Module):
    def __init__(self, setup: Setup, method: str) -> None:
        super().__init__()
        self.method = method
        self.vit: Any = timm.create_model(setup.architecture, img_size=setup.image_size)
        self.vit.requires_grad_(False)
        width = self.vit.embed_dim
        lengths = {"dualprompt": [5] * 5, "best": [10] * len(self.vit.blocks)}
        self.prefixes = nn.ParameterList(
            torch.rand(2, length, width) for length in lengths.get(method, [5, 5, 20, 20, 20])
        )
        self.key = nn.Parameter(torch.rand(width))
        self.head = nn.Linear(width, 100)

    def forward(self, x: Tensor) -> Tensor:
        features = self.features(x)
        if self.method == "dualprompt":
            other = F.cosine_similarity(self.vit.forward_features(x)[:, 0], self.key[None])
        elif self.method == "contrastive" and self.training:
            with torch.no_grad():
                previous = self.features(x)
            other = F.cosine_similarity(features, previous)
        else:
            return self.head(features)
        return self.head(features) + other[:, None]

    def features(self, x: Tensor) -> Tensor:
        x = self.vit._pos_embed(self.vit.patch_embed(x))
        for block, prefix in zip(self.vit.blocks, self.prefixes, strict=False):
            q, k, v = block.attn.qkv(block.norm1(x)).chunk(3, dim=-1)
            k = torch.cat([prefix[0].expand(len(x), -1, -1), k], dim=1)
            v = torch.cat([prefix[1].expand(len(x), -1, -1), v], dim=1)
            heads = (t.unflatten(-1, (block.attn.num_heads, -1)).transpose(1, 2) for t in (q, k, v))
            mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
            x = x + block.attn.proj(mixed)
            x = x + block.mlp(block.norm2(x))
        return self.vit.norm(self.vit.blocks[len(self.prefixes) :](x))[:, 0]


class PromptedCLIP(nn.Module):
    """Encodes the task's ten texts at all 77 positions in every pass."""

    def __init__(self) -> None:
        super().__init__()
        self.clip: Any = open_clip.create_model("ViT-B-16").requires_grad_(False)
        self.image_prompt = nn.Parameter(torch.rand(5, 768))
        self.context = nn.Parameter(torch.zeros(10, 77, 512))
        self.register_buffer("texts", open_clip.tokenize([f"class {i}." for i in range(10)]))
        self.clip.token_embedding.register_forward_hook(lambda _, __, out: out + self.context)
        self.clip.visual.ln_pre.register_forward_pre_hook(
            lambda _, x: torch.cat([x[0], self.image_prompt.expand(len(x[0]), -1, -1)], dim=1)
        )

    def forward(self, x: Tensor) -> Tensor:
        return 100 * self.clip.encode_image(x, True) @ self.clip.encode_text(self.texts, True).T


def measure(setup: Setup, method: str) -> dict[str, float]:
    model = PromptedCLIP() if method == "clip" else Prefixed(setup, method)
    strategy = Naive(
        model=model,
        optimizer=torch.optim.Adam(model.parameters()),
        train_mb_size=setup.batch_size,
        eval_mb_size=setup.eval_batch_size,
        device=setup.device,
        evaluator=quiet_default_evaluator(),
    )
    return throughput(strategy, setup, resize=True)
