import pytest
import torch
from torch.testing import assert_close
from torchvision.transforms.v2 import functional as TF

from avl_prompts.backbones.preprocess import Preprocess

MEAN, STD = (0.4, 0.5, 0.6), (0.1, 0.2, 0.3)


def pixels(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


@pytest.mark.parametrize("side", [8, 14, 50])
def test_pixels_are_resized_and_normalised_as_by_torchvision(side):
    x = pixels(2, 3, side, side)
    expected = TF.normalize(TF.resize(x / 255, [14, 14]), MEAN, STD)
    assert_close(Preprocess((14, 14), MEAN, STD)(x), expected, atol=1e-4, rtol=0)


def test_the_papers_test_crop():
    x = pixels(2, 3, 32, 32)
    expected = TF.normalize(TF.center_crop(TF.resize(x / 255, [256]), [224]), MEAN, STD)
    assert_close(Preprocess((224, 224), MEAN, STD, 0.875)(x), expected, atol=1e-4, rtol=0)


def test_floats_are_only_resized():
    preprocess, x = Preprocess((14, 14), MEAN, STD, 0.5), torch.randn(2, 3, 14, 14)
    assert torch.equal(preprocess(x, augment=lambda x, size: 0 * x), x)
    assert_close(preprocess(x[..., :7, :7]), TF.resize(x[..., :7, :7], [14, 14]))


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32])
def test_one_channel_is_grey(dtype):
    preprocess, x = Preprocess((14, 14), MEAN, STD), pixels(2, 1, 8, 8).to(dtype)
    assert_close(preprocess(x), preprocess(x.repeat(1, 3, 1, 1)))


@pytest.mark.parametrize(
    ("x", "message"),
    [
        (pixels(2, 8, 8, 3), "1 or 3 channels"),
        (pixels(3, 8, 8), "batch, channels"),
        (pixels(2, 3, 8, 8).long(), "uint8"),
    ],
)
def test_other_batches_are_refused(x, message):
    with pytest.raises(ValueError, match=message):
        Preprocess((14, 14), MEAN, STD)(x)
