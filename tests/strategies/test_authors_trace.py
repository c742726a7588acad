"""Against the logits of the PGP authors' own models, trained from the same start.

The trace comes from running github.com/JingyangQiao/prompt-gradient-projection on random weights
and images. Its batch size is 1, where their batch vote and their mixing of prefixes do nothing.
"""

import pytest
import torch
from avalanche.benchmarks import benchmark_from_datasets
from avalanche.benchmarks.utils import AvalancheDataset
from helpers import make
from safetensors.torch import load_file
from stored_cases import STORED
from timm.models.vision_transformer import VisionTransformer
from torch.testing import assert_close
from torch.utils.data import TensorDataset

from avl_prompts import L2P, DualPrompt

TRACE = load_file(STORED / "authors-trace/trace.safetensors")


def part(prefix):
    return {k.removeprefix(prefix): v for k, v in TRACE.items() if k.startswith(prefix)}


def set_prefixes(prefixes, stored):
    """`stored` is (layer, key or value, length, heads, head_dim)."""
    for key, value, pair in zip(prefixes.k, prefixes.v, stored.transpose(2, 3), strict=True):
        key.copy_(pair[0])
        value.copy_(pair[1])


@pytest.mark.parametrize("method", [L2P, DualPrompt])
def test_training_reaches_the_authors_logits(method):
    trace = part(f"{method.__name__.lower()}.")
    vit = VisionTransformer(32, 8, embed_dim=48, depth=6, num_heads=3, num_classes=4)
    vit.load_state_dict(part("vit."))
    paper = getattr(method, "PAPER", {})
    strategy = make(method, backbone=vit, num_classes=4, lr=0.01, train_mb_size=1, **paper)
    model = strategy.model
    model.head.load_state_dict({name: trace[f"head.{name}"] for name in ("weight", "bias")})
    with torch.no_grad():
        if method is L2P:
            model.pool.prompts.copy_(trace["prompts"])
            model.pool.keys.copy_(trace["keys"])
        else:
            set_prefixes(model.general, trace["general"])
            for number, expert in enumerate(model.experts):
                expert.key.copy_(trace["keys"][number])
                set_prefixes(expert.prompt, trace["experts"][:, :, number])
    tasks = zip(trace["train_x"].split(20), trace["train_y"].split(20), strict=True)
    datasets = [AvalancheDataset([TensorDataset(*task)]) for task in tasks]
    strategy.train(benchmark_from_datasets(train=datasets).train_stream, shuffle=False)
    logits = model.head(model.features(trace["test_x"], torch.arange(16) % 2))
    assert_close(logits, trace["logits"], atol=1e-6, rtol=1e-6)
