import copy
import inspect

import pytest
import timm
import torch
from helpers import same_weights, tiny_vit, weights_of
from timm.layers import Attention, SwiGLU, SwiGLUPacked
from timm.models.deit import VisionTransformerDistilled
from timm.models.vision_transformer import ParallelScalingBlock, ResPostBlock
from torch import nn
from torch.testing import assert_close

from avl_prompts.backbones import blocks
from avl_prompts.backbones.blocks import run_block
from avl_prompts.backbones.edits import Edit, Prefix
from avl_prompts.backbones.vit import FrozenViT

VARIANTS = {
    "plain": {},
    "other width": {"embed_dim": 48, "num_heads": 4},
    "oblong images": {"img_size": (16, 24)},
    "one channel": {"in_chans": 1},
    "no qkv bias": {"qkv_bias": False},
    "qk norm": {"qk_norm": True},
    "inner norms": {"scale_attn_norm": True, "scale_mlp_norm": True},
    "layer scale": {"init_values": 0.5},
    "registers": {"reg_tokens": 2},
    "no class position": {"no_embed_class": True, "reg_tokens": 1},
    "no positions": {"pos_embed": "none"},
    "pre-norm": {"pre_norm": True},
    "fc norm": {"fc_norm": True},
    "rms norm": {"norm_layer": "rmsnorm"},
    "average pool": {"global_pool": "avg"},
    "average with prefix": {"global_pool": "avg", "pool_include_prefix": True},
    "max pool": {"global_pool": "max"},
    "no class token": {"global_pool": "avg", "class_token": False},
    "attention pool": {"global_pool": "map", "class_token": False},
    "dynamic size": {"dynamic_img_size": True},
    "swiglu": {"mlp_layer": SwiGLU},
    "packed swiglu": {"mlp_layer": SwiGLUPacked},
    "dropout": {"drop_path_rate": 0.5, "attn_drop_rate": 0.5, "patch_drop_rate": 0.5},
    "distilled": {"cls": VisionTransformerDistilled},
}


def timm_features(vit, x):
    return vit.eval().forward_head(vit.forward_features(x), pre_logits=True)


@pytest.mark.parametrize("variant", VARIANTS)
def test_equals_timm_without_prompts(variant):
    vit = tiny_vit(**VARIANTS[variant])
    frozen = FrozenViT(vit).train()
    x = torch.randn(3, vit.patch_embed.proj.in_channels, *vit.patch_embed.img_size)
    assert_close(frozen(frozen.embed(x)), timm_features(vit, x), atol=1e-5, rtol=1e-5)


@pytest.mark.skipif("gated" not in inspect.signature(Attention).parameters, reason="older timm")
def test_equals_timm_with_gated_attention():
    vit, x = tiny_vit(), torch.randn(3, 3, 16, 16)
    for block in vit.blocks:
        block.attn = Attention(32, num_heads=2, gated=True)
    frozen = FrozenViT(vit)
    assert_close(frozen(frozen.embed(x)), timm_features(vit, x), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("options", [{}, {"pre_norm": True}, {"global_pool": "avg"}])
def test_prompt_tokens_equal_timm_on_the_longer_sequence(options):
    vit = tiny_vit(**options).eval()
    frozen = FrozenViT(vit)
    x, prompts = torch.randn(3, 3, 16, 16), torch.randn(3, 4, 32)
    tokens = torch.cat([vit._pos_embed(vit.patch_embed(x)), prompts], dim=1)
    outputs = vit.norm(vit.blocks(vit.norm_pre(tokens)))
    pooled = vit.forward_head(outputs[:, :-4], pre_logits=True)
    assert_close(frozen(frozen.embed(x), prompts=prompts), pooled, atol=1e-5, rtol=1e-5)
    mean = vit.fc_norm(outputs[:, -4:].mean(dim=1))
    assert_close(frozen.pool_prompts(frozen.embed(x), prompts), mean, atol=1e-5, rtol=1e-5)


def test_a_prefix_acts_like_tokens_with_those_keys_and_values():
    block = tiny_vit().blocks[0]
    x, extra = torch.randn(3, 5, 32), torch.randn(3, 4, 32)
    _, keys, values = block.attn.qkv(block.norm1(extra)).view(3, 4, 3, 2, 16).permute(2, 0, 3, 1, 4)
    expected = block(torch.cat([x, extra], dim=1))[:, :5]
    assert_close(run_block(block, x, Edit(Prefix(keys, values)), slice(None)), expected)
    assert_close(run_block(block, x, Edit(Prefix(keys, values)), slice(1, 3)), expected[:, 1:3])


def test_the_last_block_computes_only_the_class_token():
    frozen, rows = FrozenViT(tiny_vit()), []
    for block in frozen.vit.blocks:
        block.mlp.register_forward_hook(lambda _, inputs, out: rows.append(out.shape[1]))
    frozen(frozen.embed(torch.randn(2, 3, 16, 16)))
    assert rows == [5, 5, 5, 5, 1]


def test_the_users_model_is_neither_changed_nor_shared():
    vit, x = tiny_vit().train(), torch.randn(2, 3, 32, 32)
    before = weights_of(vit)
    frozen = FrozenViT(vit, image_size=32, dtype=torch.bfloat16)
    assert same_weights(weights_of(vit), before)
    assert vit.training
    assert all(p.requires_grad and p.dtype == torch.float32 for p in vit.parameters())

    frozen = FrozenViT(vit)
    features = frozen(frozen.embed(x))
    for parameter in vit.parameters():
        parameter.data.zero_()
    assert torch.equal(frozen(frozen.embed(x)), features)


def test_copies_share_the_weights_but_move_on_their_own():
    frozen = FrozenViT(tiny_vit())
    clone = copy.deepcopy(frozen)
    assert [b.data_ptr() for b in clone.buffers()] == [b.data_ptr() for b in frozen.buffers()]
    assert (clone.double().dtype, frozen.dtype) == (torch.float64, torch.float32)
    assert not list(frozen.parameters())
    assert not frozen.state_dict()


def test_bf16_weights_give_fp32_features_close_to_timm():
    vit, x = tiny_vit(), torch.randn(4, 3, 16, 16)
    frozen = FrozenViT(vit, dtype=torch.bfloat16)
    assert {weight.dtype for weight in frozen.vit.buffers()} == {torch.bfloat16}
    assert_close(frozen(frozen.embed(x)), timm_features(vit, x), atol=0.1, rtol=0)


def test_a_batch_in_parts_has_the_whole_batchs_features_and_gradients(monkeypatch):
    frozen, x = FrozenViT(tiny_vit()), torch.randn(5, 3, 16, 16)
    shared, own = torch.randn(2, 2, 3, 16), torch.randn(2, 5, 2, 3, 16)
    leaves = [part.requires_grad_() for part in (torch.randn(5, 2, 32), shared, own)]
    tokens, sizes, outcomes = frozen.embed(x), [], []
    frozen.vit.norm.register_forward_hook(lambda _, __, output: sizes.append(len(output)))
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    for images in (5, 2):
        monkeypatch.setattr(blocks, "_NUMBERS_PER_THREAD", images * (tokens.shape[1] + 2) * 32)
        features = frozen(tokens, {0: Edit(Prefix(*shared)), 2: Edit(Prefix(*own))}, leaves[0])
        outcomes.append([features, *torch.autograd.grad(features[:, 0].sum(), leaves)])
    assert sizes == [5, 2, 2, 1]
    assert_close(*outcomes)


@pytest.mark.parametrize("rows", [slice(None), slice(1)])
def test_bf16_attention_and_its_gradient_agree_with_torchs_fused_kernel(rows):
    block, x, prefix = tiny_vit().blocks[0], torch.randn(4, 9, 32), 3 * torch.randn(2, 2, 5, 16)
    outcomes = []
    for dtype in (torch.float64, torch.bfloat16):
        own = prefix.clone().requires_grad_()
        change = (
            run_block(block.to(dtype), x.to(dtype), Edit(Prefix(*own)), rows).float() - x[:, rows]
        )
        outcomes.append([change, *torch.autograd.grad(change.square().sum(), own)[0]])
    for exact, rounded in zip(*outcomes, strict=True):
        assert (rounded - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"block_fn": ResPostBlock}, "ResPostBlock"),
        ({"block_fn": ParallelScalingBlock}, "ParallelScalingBlock"),
        ({"global_pool": ""}, "global_pool"),
    ],
)
def test_unsupported_parts_are_refused_by_name(options, name):
    with pytest.raises(ValueError, match=name):
        FrozenViT(tiny_vit(**options))


@pytest.mark.skipif(not hasattr(timm.layers, "DiffAttention"), reason="not in this timm")
def test_all_unsupported_parts_are_listed_at_once():
    vit = tiny_vit()
    vit.blocks[1].attn = timm.layers.DiffAttention(32, num_heads=2)
    vit.blocks[3] = nn.Identity()
    with pytest.raises(ValueError, match="attention DiffAttention, block Identity"):
        FrozenViT(vit)


def test_other_models_are_refused_by_name():
    with pytest.raises(ValueError, match="ResNet"):
        FrozenViT(timm.create_model("resnet10t"))


def test_a_hook_that_changes_a_block_is_refused():
    vit = tiny_vit()
    vit.blocks[2].attn.register_forward_hook(lambda _, inputs, out: 2 * out)
    with pytest.raises(ValueError, match="differs from a plain ViT"):
        FrozenViT(vit)


@pytest.mark.parametrize("name", ["vit_bass_patch16_224.augreg_in21k", "vit_base_patch16_224.in2k"])
def test_an_unknown_name_gets_suggestions(name):
    with pytest.raises(ValueError, match=r"Unknown backbone.*Close names: .*vit_base_patch16"):
        FrozenViT(name)


def test_an_image_size_that_would_drop_pixels_is_refused():
    with pytest.raises(ValueError, match="multiple of the patch size"):
        FrozenViT(tiny_vit(), image_size=20)


@pytest.mark.pretrained
def test_real_weights_equal_timm_at_another_image_size():
    name = "vit_tiny_patch16_224.augreg_in21k_ft_in1k"
    vit = timm.create_model(name, pretrained=True, img_size=128)
    frozen = FrozenViT(name, image_size=128)
    pixels = torch.randint(256, (2, 3, 128, 128), dtype=torch.uint8)
    expected = timm_features(vit, pixels / 127.5 - 1)
    assert_close(frozen(frozen.embed(pixels)), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("variant", ["plain", "registers", "no class token", "pre-norm"])
def test_inner_features_are_the_tokens_that_enter_timms_blocks(variant):
    vit, entering, expected = tiny_vit(**VARIANTS[variant]).eval(), [], []
    backbone, x, prompts = FrozenViT(vit), torch.randn(3, 3, 16, 16), torch.randn(2, 32)
    vit.norm_pre.register_forward_pre_hook(
        lambda _, t: torch.cat([prompts.expand(3, -1, -1), *t], 1)
    )
    for layer in (1, 4):
        vit.blocks[layer].register_forward_pre_hook(lambda _, tokens: entering.extend(tokens))
    vit.forward_features(x)
    for tokens in entering:
        expected += [tokens[:, 2]] * (variant != "no class token") + [tokens[:, -4:].mean(dim=1)]
    tokens, inner = backbone.embed(x), [nn.functional.layer_norm(t, [32]) for t in expected]
    for run in (
        lambda **k: backbone(tokens, {}, prompts, **k),
        lambda **k: backbone.pool_prompts(tokens, prompts, **k),
    ):
        assert_close(run(layers=(1, 4)), torch.cat([run(), *inner], dim=1), atol=1e-4, rtol=0)
