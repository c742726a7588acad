"""Edits against timm's own model, with the same changes made to its weights."""

import copy

import pytest
import torch
from helpers import tiny_vit
from timm.layers import SwiGLU
from torch import nn
from torch.testing import assert_close

from avl_prompts import Edit, Edits, FrozenViT, LowRank, LowRankChanges, Prefix, Prefixes
from avl_prompts.backbones import blocks

SITES = ["q", "k", "v", "proj", "fc1", "fc2"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def features(vit, x):
    return vit.forward_head(vit.forward_features(x), pre_logits=True)


def linear_of(block, site):
    """The layer, and the rows of its weight that are the site's."""
    if site in "qkv":
        return block.attn.qkv, slice(32 * "qkv".index(site), 32 * ("qkv".index(site) + 1))
    return getattr(block.attn if site == "proj" else block.mlp, site), slice(None)


def random_changes(frozen, layers, sites):
    changes = LowRankChanges(frozen, layers, 3, sites)
    for up in changes.up:
        nn.init.normal_(up)
    return changes


def merged(vit, edits):
    vit = copy.deepcopy(vit)
    for layer, edit in edits.items():
        for site, (down, up) in edit.low_rank.items():
            linear, rows = linear_of(vit.blocks[layer], site)
            linear.weight.data[rows] += up @ down
    return vit


@pytest.mark.parametrize("sites", [*([site] for site in SITES), SITES], ids="+".join)
def test_a_low_rank_change_is_that_of_the_weight_and_meets_its_input(sites):
    vit, x = tiny_vit(qk_norm=True, scale_mlp_norm=True), torch.randn(3, 3, 16, 16)
    frozen = FrozenViT(vit)
    edits = random_changes(frozen, [1, 4], sites)()
    changed, inputs = merged(vit, edits), {}
    for site in sites:
        linear, _ = linear_of(changed.blocks[1], site)
        linear.register_forward_pre_hook(lambda _, x, site=site: inputs.update({site: x[0]}))
    expected = features(changed, x)
    assert (expected - features(vit, x)).abs().max() > 1e-2
    assert_close(frozen(frozen.embed(x), edits), expected, **CLOSE)
    met = dict(frozen.activations(frozen.embed(x), edits))
    assert set(met) == {f"layer{layer}.{site}" for layer in (1, 4) for site in sites}
    assert_close({site: met[f"layer1.{site}"] for site in sites}, inputs, **CLOSE)


def test_each_image_may_have_its_own_change_also_in_parts(monkeypatch):
    vit, x = tiny_vit(), torch.randn(3, 3, 16, 16)
    frozen, down, up = FrozenViT(vit), torch.randn(3, 2, 32) / 5, torch.randn(32, 2)
    alone = [
        features(merged(vit, {2: Edit(low_rank={"v": LowRank(own, up)})}), image[None])
        for image, own in zip(x, down, strict=True)
    ]
    monkeypatch.setattr(blocks, "_NUMBERS_PER_THREAD", 2 * 5 * 32)
    together = frozen(frozen.embed(x), {2: Edit(low_rank={"v": LowRank(down, up)})})
    assert_close(together, torch.cat(alone), **CLOSE)


def test_an_adapter_runs_beside_the_mlp():
    vit, x, adapter = tiny_vit(), torch.randn(3, 3, 16, 16), nn.Linear(32, 32)
    frozen, inputs = FrozenViT(vit), []
    vit.blocks[2].norm2.register_forward_pre_hook(lambda _, x: inputs.append(x[0]))
    vit.blocks[2].register_forward_hook(lambda _, __, output: output + adapter(inputs[0]))
    edits = {2: Edit(adapter=adapter)}
    assert_close(frozen(frozen.embed(x), edits), features(vit, x), **CLOSE)
    assert_close(dict(frozen.activations(frozen.embed(x), edits)), {"layer2.adapter": inputs[0]})


def test_joined_edits_keep_both_changes_to_a_layer():
    vit, x = tiny_vit(), torch.randn(3, 3, 16, 16)
    frozen = FrozenViT(vit)
    prefixes, changes = Prefixes(frozen, {1: 2})(), random_changes(frozen, [1], ["k"])()
    other = FrozenViT(merged(vit, changes))
    expected = other(other.embed(x), prefixes)
    assert_close(frozen(frozen.embed(x), prefixes | changes), expected, **CLOSE)
    with pytest.raises(ValueError, match="same part of layer 1"):
        prefixes | Edits({1: Edit(Prefix(*torch.zeros(2, 2, 1, 16)))})


def test_an_edit_that_would_have_no_effect_is_refused():
    frozen = FrozenViT(tiny_vit())
    tokens, change = frozen.embed(torch.randn(1, 3, 16, 16)), LowRank(*torch.ones(2, 32, 32))
    with pytest.raises(ValueError, match="Layer index 5"):
        frozen(tokens, {5: Edit(low_rank={"k": change})})
    with pytest.raises(ValueError, match="got 'key'"):
        frozen(tokens, {0: Edit(low_rank={"key": change})})
    with pytest.raises(ValueError, match="not SwiGLU"):
        LowRankChanges(FrozenViT(tiny_vit(mlp_layer=SwiGLU)), [0], 2, ["fc1"])
