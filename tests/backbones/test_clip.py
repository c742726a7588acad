import copy
from pathlib import Path

import open_clip
import pytest
import torch
from helpers import (
    COLOURS,
    colour_images,
    make,
    same_weights,
    tiny_clip,
    tiny_clip_config,
    tiny_vit,
)
from torch import nn
from torch.testing import assert_close

from avl_prompts import CLIPPrompt, ZeroShotCLIP
from avl_prompts.backbones.clip import load_clip


def open_clips_logits(clip, images, names):
    texts = [f"a photo of a {name.replace('_', ' ')}." for name in names]
    with torch.no_grad():
        return clip.get_logits(images, open_clip.tokenize(texts, clip.context_length))[0]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"quick_gelu": False},
        {"no_ln_pre": True, "final_ln_after_pool": True, "mlp_ratio": 4.37},
    ],
)
def test_without_prompts_the_logits_are_open_clips(options):
    clip, x = tiny_clip(**options), torch.randn(5, 3, 16, 16)
    clip.logit_bias = nn.Parameter(torch.tensor(-2.0))
    model = make(ZeroShotCLIP, backbone=clip, num_classes=8).model
    assert_close(model(x), open_clips_logits(clip, x, COLOURS), atol=1e-4, rtol=0)
    assert_close(model.features(x), clip.encode_image(x), atol=1e-5, rtol=0)


@pytest.mark.pretrained
def test_the_logits_are_open_clips_on_openais_weights():
    clip = open_clip.create_model("ViT-B-32-quickgelu", "openai").eval()
    names = ["aquarium_fish", "lawn_mower", "St. Bernard", "crème brûlée", "yellow lady's slipper"]
    pixels = torch.nn.functional.interpolate(colour_images(4, 1)[0], 224)
    mean = torch.tensor(open_clip.OPENAI_DATASET_MEAN).view(3, 1, 1)
    std = torch.tensor(open_clip.OPENAI_DATASET_STD).view(3, 1, 1)
    expected = open_clips_logits(clip, (pixels / 255 - mean) / std, names)
    options = {"backbone": "ViT-B-32-quickgelu/openai", "class_names": names}
    assert_close(
        make(CLIPPrompt, image_prompt_length=0, **options).model(pixels),
        expected,
        atol=1e-4,
        rtol=0,
    )

    options["backbone"] = clip
    blank, uniform = (
        make(CLIPPrompt, image_prompt_start=start, **options).model.features(pixels)
        for start in ("blank", "uniform")
    )
    plain = clip.encode_image((pixels / 255 - mean) / std)
    assert (
        torch.cosine_similarity(blank, plain).min()
        > 0.95
        > torch.cosine_similarity(uniform, plain).min()
    )

    for block in clip.visual.transformer.resblocks:  # As create_model("ViT-B-32", "openai") has.
        block.mlp.gelu = nn.GELU()
    for dtype in (torch.float32, torch.bfloat16):
        with pytest.raises(ValueError, match="trained with QuickGELU, in a model with GELU"):
            load_clip(clip.to(dtype))


def test_the_image_prompt_joins_after_the_positions_and_before_the_first_norm():
    clip, x = tiny_clip(), torch.randn(3, 3, 16, 16)
    model = make(CLIPPrompt, backbone=clip, image_prompt_start="uniform").model
    prompt = model.image_prompt.expand(3, -1, -1)
    clip.visual.ln_pre.register_forward_pre_hook(lambda _, t: torch.cat([t[0], prompt], dim=1))
    assert_close(model.features(x), clip.encode_image(x), atol=1e-5, rtol=0)


def test_a_users_model_is_left_alone_and_keeps_its_pixel_statistics():
    clip = tiny_clip(patch_dropout=0.5).train()
    clip.visual.preprocess_cfg = {"mean": (0.1, 0.2, 0.3), "std": (0.5, 0.5, 0.25)}
    before, pixels = copy.deepcopy(clip.state_dict()), colour_images()[0]
    model = make(CLIPPrompt, backbone=clip, precision="bf16").model
    assert same_weights(before, clip.state_dict())
    assert clip.training
    assert all(p.requires_grad and p.dtype == torch.float32 for p in clip.parameters())
    assert_close(model.backbone.preprocess(pixels)[:, 2], (pixels[:, 2] / 255 - 0.3) / 0.25)
    assert all("context" in name or "prompt" in name for name, _ in model.named_parameters())
    assert copy.deepcopy(model).head.tower.projection is model.head.tower.projection


def with_text(**text):
    config = tiny_clip_config()
    return open_clip.CLIP(**config | {"text_cfg": config["text_cfg"] | text})


def hooked():
    clip = tiny_clip()
    clip.visual.ln_post.register_forward_hook(lambda _, x, y: -y)
    return clip


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: tiny_clip(layers=[1, 1, 1, 1], image_size=32), "image tower ModifiedResNet"),
        (lambda: tiny_clip(timm_model_name="test_convnext"), "image tower TimmModel"),
        (lambda: tiny_clip(attentional_pool=True), "attention pooling"),
        (lambda: tiny_clip(pool_type="avg"), "image pooling 'avg'"),
        (lambda: tiny_clip(qk_norm=True), "custom attention blocks"),
        (lambda: tiny_clip(ls_init_value=0.1), "layer scale"),
        (lambda: with_text(no_causal_mask=True, pool_type="last"), "text pooling 'last'.*causal"),
        (lambda: with_text(vocab_size=100), "vocabulary of 100 tokens"),
        (tiny_vit, "model VisionTransformer"),
        (hooked, "differs from a plain ViT's"),
        (lambda: "ViT-B-32/openai", "trained with QuickGELU.*Use ViT-B-32-quickgelu/openai"),
        (lambda: "ViT-B-32-quickgelu", "Unknown CLIP backbone.*ViT-B-32-quickgelu/openai"),
        (lambda: "ViT-B-32-quickgelu/laion2b_e16", "Unknown CLIP backbone"),
        (lambda: "vit_base_patch16_224.dino", "Unknown CLIP backbone"),
    ],
)
def test_a_backbone_that_would_go_wrong_is_refused(build, message):
    with pytest.raises(ValueError, match=message):
        make(CLIPPrompt, backbone=build())


def test_a_folder_without_weights_is_refused(clip_name, tmp_path):
    config = Path(clip_name.removeprefix("local-dir:")) / "open_clip_config.json"
    (tmp_path / config.name).write_bytes(config.read_bytes())
    with pytest.raises(ValueError, match="cannot load the backbone"):
        load_clip(f"local-dir:{tmp_path}")
