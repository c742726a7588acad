"""Eva models against timm's own, built tiny from the real architectures' options."""

import copy

import pytest
import timm
import torch
from helpers import colour_benchmark, colour_images, make, same_weights, weights_of
from safetensors.torch import save_file
from torch import nn
from torch.testing import assert_close

from avl_prompts import L2P, Edit, FrozenViT, LowRankChanges, Prefix, load_model
from avl_prompts.backbones import blocks
from avl_prompts.backbones.frozen import identify
from avl_prompts.backbones.loading import load_vit
from avl_prompts.backbones.tokens import draw_rows
from avl_prompts.backbones.tuned import TunedViT

EVA02, DINOV3 = "eva02_tiny_patch14_224", "vit_small_patch16_dinov3_qkvb"
UNFUSED, MIXED = "eva02_base_patch16_clip_224", "vit_small_patch16_rope_mixed_224"
GROUPED, PE = "vit_base_patch16_sapiens2", "vit_pe_core_tiny_patch16_384"
OTHERS = [
    "eva_giant_patch14_224",
    "vit_small_plus_patch16_dinov3",
    "vit_medium_patch16_rope_reg1_gap_256",
    "vit_pe_spatial_tiny_patch16_512",
    "vit_small_patch16_rope_ape_224",
]
KINDS = [EVA02, DINOV3, UNFUSED, MIXED, GROUPED, PE]
SIZE = {"img_size": 24, "patch_size": 8, "embed_dim": 32, "depth": 2, "num_heads": 4}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}
X = torch.randn(3, 3, 24, 24, generator=torch.Generator().manual_seed(0))


def tiny_eva(name, **options):
    if not timm.is_model(name):
        pytest.skip("not in this timm")
    grouped = {"num_kv_heads": (4, 2)} if name == GROUPED else {}
    torch.manual_seed(0)
    eva = timm.create_model(name, num_classes=0, **SIZE | grouped | options)
    for parameter in eva.parameters():
        parameter.data += 0.3 * torch.randn_like(parameter)
    return eva.eval()


def timm_pass(eva, x, prompts=None, patches=None):
    """The outputs of timm's blocks, with `prompts` as registers and only the `patches` given."""
    eva, others = copy.deepcopy(eva), eva.num_prefix_tokens
    x, rope = eva._pos_embed(eva.patch_embed(x))
    if patches is not None:
        x, rope = torch.cat([x[:, :others], x[:, others + patches]], 1), rope[..., patches, :]
    if prompts is not None:
        x = torch.cat([prompts, x], dim=1)
    x = eva.norm_pre(x)
    for layer, block in enumerate(eva.blocks):
        block.attn.num_prefix_tokens += 0 if prompts is None else prompts.shape[1]
        x = block(x, rope=rope[layer] if eva.rope_mixed else rope)
    return eva.norm(x)


def kept_patches(eva, x, kept):
    every = eva._pos_embed(eva.patch_embed(x))[0][:, eva.num_prefix_tokens :]
    return torch.cdist(kept[:, eva.num_prefix_tokens :], every).argmin(dim=2)


@pytest.mark.parametrize("name", KINDS + OTHERS)
def test_equals_timm_at_its_own_size_and_another(name):
    eva, larger = tiny_eva(name), torch.randn(2, 3, 32, 32)
    before, expected = weights_of(eva), eva(X)
    frozen = FrozenViT(eva.train()).train()
    assert_close(frozen(frozen.embed(X)), expected, **CLOSE)
    frozen, built = FrozenViT(eva, image_size=32), tiny_eva(name, img_size=32)
    built.load_state_dict(timm.models.eva.checkpoint_filter_fn(eva.state_dict(), built))
    assert_close(frozen(frozen.embed(larger)), built(larger), **CLOSE)
    assert same_weights(weights_of(eva), before)
    assert torch.equal(eva.eval()(X), expected)


def test_equals_timm_with_oblong_images_and_a_separate_bias():
    eva, x = tiny_eva(DINOV3, img_size=(16, 24), global_pool="token"), X[:, :, :16]
    eva.blocks[0].attn.qkv_bias_separate = True
    frozen = FrozenViT(eva)
    assert_close(frozen(frozen.embed(x)), eva(x), **CLOSE)


@pytest.mark.parametrize("name", KINDS)
def test_prompt_tokens_are_not_rotated_and_shift_no_patch(name):
    eva, prompts = tiny_eva(name), torch.randn(3, 2, 32)
    frozen, outputs = FrozenViT(eva), timm_pass(eva, X, prompts)
    tokens = frozen.embed(X)
    assert_close(frozen(tokens, prompts=prompts), eva.forward_head(outputs[:, 2:]), **CLOSE)
    assert_close(frozen.pool_prompts(tokens, prompts), eva.fc_norm(outputs[:, :2].mean(1)), **CLOSE)


@pytest.mark.parametrize("name", KINDS)
def test_a_prefix_joins_timms_rotated_keys_unrotated(name, monkeypatch):
    eva, prefixes, met = tiny_eva(name), torch.randn(2, 2, 3, 4, 2, 8), {}
    frozen, attend = FrozenViT(eva), torch.nn.functional.scaled_dot_product_attention
    edits = {layer: Edit(Prefix(*prefix)) for layer, prefix in enumerate(prefixes)}

    def with_prefix(q, k, v, **options):
        if (layer := len(met) // 2) < 2:  # Attention pooling comes after the blocks.
            k, v = torch.cat([prefixes[layer, 0], k], 2), torch.cat([prefixes[layer, 1], v], 2)
            pooled = layer == 1 and eva.global_pool == "token"
            rows = slice(eva.num_prefix_tokens if pooled else None)
            met[f"layer{layer}.keys"] = q[:, :, rows]
            met[f"layer{layer}.values"] = (q @ k.mT / 8**0.5).softmax(-1)[:, :, rows, :2]
        return attend(q, k, v, **options)

    with monkeypatch.context() as patch:
        patch.setattr(torch.nn.functional, "scaled_dot_product_attention", with_prefix)
        expected = eva(X)
    assert_close(frozen(frozen.embed(X), edits), expected, **CLOSE)
    assert_close(dict(frozen.activations(frozen.embed(X), edits)), met, **CLOSE)


@pytest.mark.parametrize("name", KINDS)
def test_low_rank_changes_and_an_adapter_equal_timm_with_them(name):
    eva, adapter, met = tiny_eva(name), nn.Linear(32, 32), {}
    frozen, first = FrozenViT(eva), eva.blocks[0]
    sites = ["q", "k", "v", "proj"] + (["fc1", "fc2"] if type(first.mlp) is timm.layers.Mlp else [])
    changes = LowRankChanges(frozen, [0, 1], 2, sites)
    for (layer, site), down, up in zip(changes.places, changes.down, changes.up, strict=True):
        block = eva.blocks[layer]
        if site not in "qkv":
            weight = getattr(block.attn if site == "proj" else block.mlp, site).weight.data
        elif block.attn.qkv is None:
            weight = getattr(block.attn, f"{site}_proj").weight.data
        else:
            weight = block.attn.qkv.weight.data.chunk(3)["qkv".index(site)]
        weight += (nn.init.normal_(up) @ down).detach()
    first.norm2.register_forward_pre_hook(lambda _, x: met.update({"layer0.adapter": x[0]}))
    first.attn.proj.register_forward_pre_hook(lambda _, x: met.update({"layer0.proj": x[0]}))
    first.register_forward_hook(lambda _, __, output: output + adapter(met["layer0.adapter"]))
    edits = changes() | {0: Edit(adapter=adapter)}
    assert_close(frozen(frozen.embed(X), edits), eva(X), **CLOSE)
    found = dict(frozen.activations(frozen.embed(X), edits))
    assert_close({key: found[key] for key in met}, met, **CLOSE)


def keeping(backbone, share):
    return backbone.store.holding(X, rows=draw_rows(backbone.vit, X, share))


@pytest.mark.parametrize("name", [EVA02, DINOV3, MIXED])
@pytest.mark.parametrize("images_per_part", [3, 2])
def test_kept_patches_keep_their_rotation(name, images_per_part, monkeypatch):
    eva, prompts = tiny_eva(name), torch.randn(3, 2, 32)
    frozen = FrozenViT(eva)
    with keeping(frozen, 0.5):
        kept, query = frozen.embed_and_query(X)
    monkeypatch.setattr(blocks, "_NUMBERS_PER_THREAD", images_per_part * (kept.shape[1] + 2) * 32)
    patches = kept_patches(eva, X, kept)
    assert patches.shape == (3, 4)
    outputs = torch.cat([timm_pass(eva, X[[i]], prompts[[i]], patches[i]) for i in range(3)])
    assert_close(frozen(kept, prompts=prompts), eva.forward_head(outputs[:, 2:]), **CLOSE)
    assert_close(query, eva(X), **CLOSE)


def test_tokens_whose_places_are_unknown_are_refused():
    eva = tiny_eva(DINOV3)
    frozen = FrozenViT(eva)
    with (
        keeping(frozen, 0.5),
        pytest.raises(ValueError, match="got 9 tokens where an image has 14"),
    ):
        frozen(frozen.embed(X).clone())
    with keeping(frozen, 0.99):
        assert_close(frozen(frozen.embed(X).clone()), eva(X), **CLOSE)


@pytest.mark.parametrize("name", [EVA02, DINOV3, MIXED])
def test_a_tuned_model_keeps_patches_with_their_rotation(name):
    eva, kept = tiny_eva(name), []
    tuned = TunedViT(eva, image_size=None, dtype=torch.float32, test_crop=1.0)
    tuned.vit.norm_pre.register_forward_hook(lambda _, __, output: kept.append(output))
    with keeping(tuned, 0.5):
        features = tuned(X)
    patches = kept_patches(eva, X, kept[0])
    assert patches.shape == (3, 4)
    outputs = torch.cat([timm_pass(eva, X[[i]], patches=patches[i]) for i in range(3)])
    assert_close(features, eva.forward_head(outputs), **CLOSE)
    assert_close(tuned(X), eva(X), **CLOSE)


def test_the_stack_compiles_as_one_graph(monkeypatch):
    eva, prompts = tiny_eva(DINOV3, depth=1), torch.randn(3, 2, 32)
    compiled = torch.compile(blocks.run_stack, backend="eager", dynamic=False, fullgraph=True)
    monkeypatch.setattr(blocks, "_compiled", lambda _: compiled)
    frozen = FrozenViT(eva)
    frozen.compiled_sizes.add(3)
    expected = eva.forward_head(timm_pass(eva, X, prompts)[:, 2:])
    assert_close(frozen(frozen.embed(X), prompts=prompts), expected, **CLOSE)


@pytest.mark.parametrize("name", [EVA02, DINOV3, MIXED])
@pytest.mark.parametrize(("dtype", "error"), [(torch.bfloat16, 0.03), (torch.float16, 0.004)])
def test_half_weights_keep_exact_rotations(name, dtype, error):
    eva = tiny_eva(name)
    exact, frozen = FrozenViT(eva), FrozenViT(eva, dtype=dtype)
    assert frozen.dtype == dtype
    assert_close(frozen.rotary.table, exact.rotary.table, atol=0, rtol=0)
    assert (frozen(frozen.embed(X)) - eva(X)).norm() < error * eva(X).norm()


def test_the_fingerprint_has_learned_frequencies_but_no_tables():
    def fingerprint(eva, **options):
        model = nn.ModuleDict({"backbone": FrozenViT(eva, **options)})
        return identify(model)["fingerprint"]

    eva = tiny_eva(MIXED)
    first = fingerprint(eva)
    assert fingerprint(eva, image_size=32, dtype=torch.bfloat16) == first
    eva.rope.freqs.data *= 2
    assert fingerprint(eva) != first


def test_a_trained_model_loads_again_but_not_on_other_rotations(tmp_path):
    eva, images = tiny_eva(EVA02), colour_images(per_class=1)[0]
    strategy = make(L2P, backbone=eva, image_size=16, keep_patches=0.5)
    strategy.train(colour_benchmark().train_stream[0])
    strategy.save(tmp_path)
    loaded = load_model(tmp_path, backbone=eva)
    assert_close(loaded(images)[:, :2], strategy.model.eval()(images)[:, :2])
    with pytest.raises(ValueError, match="trained on another backbone"):
        load_model(tmp_path, backbone=tiny_eva(EVA02, ref_feat_shape=(4, 4)))


def test_a_file_with_the_authors_names_for_the_weights(tmp_path, monkeypatch):
    eva, blank = tiny_eva(EVA02), timm.create_model(EVA02, num_classes=0, **SIZE)
    weights = {k.replace("mlp.fc2", "mlp.w3"): v for k, v in eva.state_dict().items()}
    save_file(weights, tmp_path / "eva.safetensors")
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: blank)
    assert_close(load_vit(f"{EVA02}.mim_in22k@{tmp_path}/eva.safetensors")(X), eva(X))


def test_unsupported_parts_are_refused_by_name():
    with pytest.raises(ValueError, match="block EvaBlockPostNorm"):
        FrozenViT(tiny_eva("eva02_enormous_patch14_clip_224"))
    eva = tiny_eva(EVA02)
    with pytest.raises(ValueError, match="not GluMlp"):
        LowRankChanges(FrozenViT(eva), [0], 2, ["fc1"])
    eva.rope = timm.layers.RotaryEmbedding(8)
    with pytest.raises(ValueError, match="rotary embedding RotaryEmbedding"):
        FrozenViT(eva)
