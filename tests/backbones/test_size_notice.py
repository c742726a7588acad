import pytest
from helpers import make, tiny_vit

from avl_prompts import FrozenViT, SinglePrompt, baselines, load_model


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
