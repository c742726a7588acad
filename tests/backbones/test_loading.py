"""Backbones from files, timm names that need care, and the warning of a slow image size."""

import argparse

import numpy as np
import open_clip
import pytest
import timm
import torch
from helpers import colour_benchmark, colour_images, make, tiny_clip, tiny_clip_config, tiny_vit
from safetensors.torch import save_file
from timm.layers import QuickGELU
from torch.testing import assert_close

from avl_prompts import FrozenViT, SinglePrompt, baselines, load_model
from avl_prompts.backbones.clip import load_clip
from avl_prompts.backbones.loading import load_vit
from avl_prompts.storage.checkpoint import read_checkpoint

X = colour_images(per_class=1)[0]
SIZE = {"img_size": 16, "patch_size": 8, "embed_dim": 24, "depth": 5, "num_heads": 2}
OPENAI = "vit_base_patch16_clip_224.openai"


@pytest.fixture
def hub(monkeypatch):
    """timm's real names and configs, on tiny models whose pretrained weights are seeded."""
    create = timm.create_model

    def tiny(name, pretrained=False, **options):
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(int(pretrained))
            model = create(name, **SIZE | options)
            for parameter in model.parameters():
                parameter.data += 0.3 * torch.randn_like(parameter)
        return model

    monkeypatch.setattr(timm, "create_model", tiny)


@pytest.mark.parametrize("suffix", ["pth", "safetensors"])
def test_a_file_of_weights_is_loaded_and_recorded(hub, tmp_path, suffix, monkeypatch):
    name, file = "vit_base_patch16_224.dino", tmp_path / f"mine.{suffix}"
    own = timm.create_model(name, num_classes=7)
    own.blocks[0].mlp.fc1.bias.data += 1
    (torch.save if suffix == "pth" else save_file)(own.state_dict(), file)
    monkeypatch.chdir(tmp_path)
    strategy = make(SinglePrompt, backbone=f"{name}@{file.name}")
    backbone, x = strategy.model.backbone, strategy.preprocess(X)
    assert_close(x[:, 0], (X[:, 0] / 255 - 0.485) / 0.229)
    assert_close(backbone(backbone.embed(x)), own.forward_features(x)[:, 0])
    strategy.save(tmp_path / "model")
    monkeypatch.chdir("/")
    assert_close(load_model(tmp_path / "model")(X), strategy.model(X))


def test_a_wrong_file_is_named(hub, tmp_path):
    weights = timm.create_model("vit_base_patch16_224.dino").state_dict()
    del weights["norm.bias"]
    torch.save(weights, tmp_path / "short.pth")
    (tmp_path / "text.pth").write_text("no weights")
    for name, message in {
        f"vit_base_patch16_224.dino@{tmp_path}/short.pth": r"(?s)short\.pth does not.*norm\.bias",
        f"vit_base_patch16_224.dino@{tmp_path}/text.pth": r"text\.pth does not hold",
        f"vit_base_patch16_224.dino@{tmp_path}/none.pth": r"none\.pth are not a file",
        f"vit_base_patch16_224@{tmp_path}/short.pth": "how they normalise pixels",
    }.items():
        with pytest.raises(ValueError, match=message):
            load_vit(name)


def test_a_clip_file(tmp_path, monkeypatch):
    config = tiny_clip_config() | {"quick_gelu": True}
    monkeypatch.setitem(open_clip.factory._MODEL_CONFIGS, "ViT-B-32-quickgelu", config)
    torch.save(tiny_clip().state_dict(), tmp_path / "clip.pt")
    clip, x = load_clip(f"ViT-B-32-quickgelu/openai@{tmp_path}/clip.pt"), X / 255
    assert_close(clip.encode_image(x), tiny_clip().encode_image(x))
    assert clip.visual.preprocess_cfg["mean"] == open_clip.OPENAI_DATASET_MEAN


def test_a_users_weights_are_not_recorded_as_the_stock_ones(hub, tmp_path):
    name = "vit_base_patch16_224.dino"
    for folder, pretrained in {"stock": True, "own": False}.items():
        vit = timm.create_model(name, pretrained=pretrained, num_classes=0)
        make(SinglePrompt, backbone=vit).save(tmp_path / folder)
        assert read_checkpoint(tmp_path / folder)["backbone"]["name"] is None
    load_model(tmp_path / "stock")
    with pytest.raises(ValueError, match=r"a model that was passed in.*Pass the same model"):
        load_model(tmp_path / "own")


def test_weights_that_were_trained_with_quick_gelu_get_it(hub):
    right = timm.create_model(OPENAI.replace("clip", "clip_quickgelu"), True, num_classes=0)
    assert_close(load_vit(OPENAI)(X / 255), right(X / 255))
    assert not isinstance(load_vit(f"{OPENAI}_ft_in1k").blocks[0].mlp.act, QuickGELU)


def test_a_checkpoint_from_gelu_goes_on_with_gelu(hub, tmp_path):
    earlier = make(SinglePrompt, backbone=timm.create_model(OPENAI, True, num_classes=0))
    earlier.train(colour_benchmark().train_stream)
    earlier.save(tmp_path)
    strategy = make(SinglePrompt, backbone=OPENAI)
    strategy.load(tmp_path)
    for model in (strategy.model, load_model(tmp_path)):
        assert_close(model(X), earlier.model(X))


def test_a_native_size_that_is_no_multiple_of_the_patch_loads_again(tmp_path):
    strategy = make(SinglePrompt, backbone=tiny_vit(img_size=20))
    strategy.save(tmp_path)
    assert_close(load_model(tmp_path, backbone=tiny_vit(img_size=20))(X), strategy.model(X))


def test_another_librarys_name_points_to_timms(monkeypatch):
    monkeypatch.setattr(timm, "create_model", lambda *_, **options: options["architecture"])
    with pytest.raises(ValueError, match=r"Close names: vit_small_patch14_dinov2\.lvd142m"):
        load_vit("hf-hub:facebook/dinov2-small")


def test_an_absurd_image_size_is_refused_at_once():
    with pytest.raises(ValueError, match="156,250,000 patches"):
        load_vit(tiny_vit(), 100_000)


def prefixed(prefix, weights):
    return {prefix + name: value for name, value in weights.items()}


def dino_checkpoint(own, other):
    return {
        "student": prefixed("module.backbone.", other),
        "teacher": prefixed("backbone.", own) | {"head.mlp.0.weight": torch.zeros(2, 2)},
        "optimizer": {"param_groups": [{"lr": np.float64(1e-6)}]},
        "args": argparse.Namespace(arch="vit_base"),
    }


def moco_checkpoint(own, other):
    weights = prefixed("module.base_encoder.", own | {"head.0.weight": torch.zeros(2, 2)})
    weights |= prefixed("module.momentum_encoder.", other)
    return {"epoch": 300, "state_dict": weights | {"module.predictor.0.weight": torch.zeros(2)}}


@pytest.mark.parametrize("published", [dino_checkpoint, moco_checkpoint])
def test_a_training_checkpoint_gives_the_copy_that_its_authors_evaluate(published, hub, tmp_path):
    name = "vit_base_patch16_224.dino"
    own, other = (timm.create_model(name, seed, num_classes=0).state_dict() for seed in (2, 3))
    torch.save(published(own, other), tmp_path / "full.pth")
    assert_close(load_vit(f"{name}@{tmp_path}/full.pth").state_dict(), own)


def test_mocos_small_vit_is_not_run_with_timms_heads(tmp_path):
    torch.save(moco_checkpoint({}, {}), tmp_path / "moco.pth")
    with pytest.raises(ValueError, match="num_heads=12"):
        load_vit(f"vit_small_patch16_224.dino@{tmp_path}/moco.pth")


def test_a_file_with_other_keys_gets_a_short_remedy(hub, tmp_path):
    name = "vit_base_patch16_224.dino"
    torch.save(prefixed("net.", timm.create_model(name).state_dict()), tmp_path / "other.pth")
    with pytest.raises(ValueError, match="under timm's keys") as refusal:
        load_vit(f"{name}@{tmp_path}/other.pth")
    assert len(str(refusal.value)) < 600


def large_vit(side):
    return tiny_vit(img_size=side, patch_size=56)


@pytest.mark.parametrize("method", [SinglePrompt, baselines.Naive])
def test_a_slow_size_is_named_once(method):
    # 65 tokens against 17, at width 32: 65 * (384 + 130) / (17 * (384 + 34)) = 4.7
    message = r"448 x 448 pixels.*4\.7 times.*224 x 224.*image_size=224 \(--image-size 224\)"
    with pytest.warns(UserWarning, match=message) as caught:
        make(method, backbone=large_vit(448))
    assert len(caught) == 1


@pytest.mark.filterwarnings("error:The backbone's own image size")
def test_a_chosen_a_saved_or_a_modest_size_gives_no_warning(tmp_path):
    make(SinglePrompt, backbone=large_vit(448), image_size=448).save(tmp_path)
    load_model(tmp_path, backbone=large_vit(448))
    FrozenViT(large_vit(280))


def test_a_saved_oblong_size_gives_no_warning(tmp_path, recwarn):
    with pytest.warns(UserWarning, match="448 x 560 pixels"):
        make(SinglePrompt, backbone=large_vit((448, 560))).save(tmp_path)
    load_model(tmp_path, backbone=large_vit((448, 560)))
    assert not [w for w in recwarn if "own image size" in str(w.message)]
