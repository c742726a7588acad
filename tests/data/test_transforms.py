import pytest
import torch
from torch.testing import assert_close
from torchvision.ops import roi_align
from torchvision.transforms import RandomResizedCrop

from avl_prompts import CropAndFlip


def coordinates(count, height, width):
    """Images whose two channels hold each pixel centre's x and y."""
    y, x = torch.meshgrid(torch.arange(height) + 0.5, torch.arange(width) + 0.5, indexing="ij")
    return torch.stack([x, y]).repeat(count, 1, 1, 1)


def boxes_of(augment, x):
    """One row of (image index, left, top, right, bottom) per image."""
    starts, lengths = augment.boxes(x)
    return torch.cat([torch.arange(len(x))[None], starts, starts + lengths]).T


@pytest.mark.parametrize("min_area", [0.05, 0.3])
def test_crops_are_distributed_like_torchvisions(min_area):
    boxes = boxes_of(CropAndFlip(min_area), torch.empty(1, 1, 300, 400).expand(4000, -1, -1, -1))
    _, left, top, right, bottom = boxes.T
    assert boxes.min() >= 0
    assert right.max() <= 400.001
    assert bottom.max() <= 300.001
    image = torch.empty(1, 300, 400)
    draws = [RandomResizedCrop.get_params(image, (min_area, 1), (3 / 4, 4 / 3)) for _ in boxes]
    ours, levels = (
        torch.stack([top, left, bottom - top, right - left], 1),
        torch.tensor([0.1, 0.5, 0.9]),
    )
    theirs = torch.tensor(draws).float()
    assert_close(ours.quantile(levels, dim=0), theirs.quantile(levels, dim=0), atol=10, rtol=0)


def test_each_image_shows_its_own_box():
    augment, x = CropAndFlip(flip=False), coordinates(6, 40, 60)
    torch.manual_seed(1)
    boxes = boxes_of(augment, x)
    torch.manual_seed(1)
    crops = augment(x + 100 * torch.arange(6).view(6, 1, 1, 1), (8, 8))
    centres = (boxes[:, 1:3] + boxes[:, 3:]) / 2 + 100 * torch.arange(6)[:, None]
    assert_close(crops.mean(dim=(2, 3)), centres, atol=0.05, rtol=0)
    assert len(boxes[:, 1].unique()) == 6


@pytest.mark.parametrize(("flip", "share"), [(True, 0.5), (False, 0)])
def test_share_of_flipped_images(flip, share):
    crops = CropAndFlip(flip=flip)(coordinates(1000, 8, 8), (4, 4))
    flipped = crops[:, 0, 0, 0] > crops[:, 0, 0, -1]
    assert flipped.float().mean().item() == pytest.approx(share, abs=0.05)


def test_an_area_of_one_keeps_whole_images_and_draws_nothing():
    x, state = coordinates(3, 6, 8), torch.get_rng_state()
    assert_close(CropAndFlip(1, flip=False)(x, (6, 8)), x)
    assert torch.equal(torch.get_rng_state(), state)


def test_shrinking_averages_fine_detail():
    stripes = (torch.arange(256.0) % 2).expand(4, 1, 256, 256)
    assert (CropAndFlip(0.5)(stripes, (8, 8)) - 0.5).abs().max() < 0.1


@pytest.mark.parametrize("shape", [(8, 8), (32, 32), (50, 90), (100, 33)])
@pytest.mark.parametrize("min_area", [0.05, 1.0])
@pytest.mark.parametrize("size", [(32, 24), (24, 24)])
def test_crops_are_resampled_as_by_roi_align(shape, min_area, size):
    augment, x = CropAndFlip(min_area, flip=False), 255 * torch.rand(16, 3, *shape)
    with torch.random.fork_rng(devices=[]):
        expected = roi_align(x, boxes_of(augment, x), size, aligned=True)
    torch.testing.assert_close(augment(x, size), expected, atol=0.01, rtol=0)


@pytest.mark.cuda
def test_deterministic_mode_takes_no_more_memory(monkeypatch):
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    x = torch.rand(24, 3, 256, 256, device="cuda")
    torch.cuda.reset_peak_memory_stats()
    start = torch.cuda.memory_allocated()
    torch.use_deterministic_algorithms(True)
    try:
        CropAndFlip()(x, (224, 224))
    finally:
        torch.use_deterministic_algorithms(False)
    assert torch.cuda.max_memory_allocated() - start < 10 * x.nbytes
