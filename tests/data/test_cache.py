import json
import os
import pickle
import time

import numpy as np
import pytest
import torch
import xxhash
from PIL import Image

from avl_prompts import load_images, split_benchmark
from avl_prompts.data import cache, decoding, loader
from avl_prompts.data.experiences import item_labels
from avl_prompts.data.loader import BatchLoader

PIXELS = np.random.RandomState(0).randint(0, 256, (12, 8, 8, 3)).astype(np.uint8)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """Its files count as old enough to be cached. All BMP files of a shape have one size."""
    for number, pixels in enumerate(PIXELS):
        (tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(pixels).save(tmp_path / "ab"[number % 2] / f"{number}.bmp")
    time.sleep(0.02)  # Longer than a tick of the file system's clock.
    monkeypatch.setattr(cache, "_SETTLED_NS", 0)
    return tmp_path


@pytest.fixture
def decoded(monkeypatch):
    """The files that this process decodes."""
    paths, decode = [], decoding._decode
    monkeypatch.setattr(decoding, "_decode", lambda path: paths.append(path) or decode(path))
    return paths


def written(paths):
    return torch.from_numpy(PIXELS[[int(path.stem) for path in paths]]).permute(0, 3, 1, 2)


def check_pixels(images, expected=None):
    expected = written(images.items) if expected is None else expected
    assert torch.equal(images.gather(range(len(images))), expected)
    assert torch.equal(torch.stack([image for image, _ in images]), expected)


@pytest.mark.parametrize(("max_side", "times"), [(8, 1), (256, 2)])
def test_the_check_at_the_start_fills_the_cache_where_the_side_is_known(
    folder, decoded, max_side, times
):
    before = sorted(folder.rglob("*"))
    data = load_images(folder, max_side=max_side)
    for images in (data.train, data.test) * 2:
        check_pixels(images)
    assert sorted(decoded) == sorted([*folder.rglob("*.bmp")] * times)
    assert sorted(folder.rglob("*")) == before


def test_cached_images_equal_decoded_ones_in_values_and_layout(folder):
    Image.fromarray(PIXELS.reshape(24, 32, 3)).save(folder / "a/wide.jpg")
    Image.fromarray(PIXELS[0, :3]).save(folder / "a/small.png")
    Image.fromarray(PIXELS[0, ..., 0].astype(np.uint16) << 4).save(folder / "b/deep.png")
    data = load_images(folder, max_side=6)
    for images in (data.train, data.test) * 2:
        for path, (image, _) in zip(images.items, images, strict=True):
            fresh = decoding.read_file(path, (6, 6), bit_depth=12)
            assert torch.equal(image, fresh)
            assert image.stride() == fresh.stride()
            image.zero_()  # As a transform may.


@pytest.mark.parametrize("how", ["edited", "replaced"])
def test_a_changed_file_is_read_again_even_with_its_old_size_and_time(folder, how):
    images = load_images(folder, max_side=8).train
    path, expected = images.items[1], written(images.items)
    old = path.stat()
    Image.new("RGB", (8, 8), (7, 7, 7)).save(path if how == "edited" else folder / "new.bmp")
    if how == "replaced":
        (folder / "new.bmp").replace(path)
    os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    expected[1] = 7
    assert path.stat().st_size == old.st_size
    check_pixels(images, expected)


def test_a_deleted_file_is_an_error(folder):
    images = load_images(folder, max_side=8).train
    images.items[1].unlink()
    for read in (lambda: images[1], lambda: images.gather([0, 1])):
        with pytest.raises(ValueError, match=f"Cannot read the image .*{images.items[1].name}"):
            read()


def test_a_file_is_cached_only_once_a_change_would_show_in_its_time(folder, decoded, monkeypatch):
    monkeypatch.setattr(cache, "_SETTLED_NS", 10**12)
    images = load_images(folder, max_side=8).train
    decoded.clear()
    for settled in (10**12, 0, 0):
        monkeypatch.setattr(cache, "_SETTLED_NS", settled)
        images[0]
    assert len(decoded) == 2


@pytest.mark.parametrize(("cache_mb", "kept"), [(0, 0), (1000 / 2**20, 5)])
def test_files_beyond_the_limit_are_decoded_at_every_use(folder, decoded, cache_mb, kept):
    images = load_images(folder, max_side=8, cache_mb=cache_mb).train
    decoded.clear()
    assert torch.equal(images.gather(range(len(images)), threads=2), written(images.items))
    assert sorted(decoded) == sorted(images.items[kept:])


def test_a_negative_limit_is_refused(folder):
    with pytest.raises(ValueError, match="cache_mb must be"):
        load_images(folder, cache_mb=-1)


def test_pickled_images_read_their_files(folder):
    check_pixels(pickle.loads(pickle.dumps(load_images(folder, max_side=8).train)))


def test_workers_fill_the_cache_and_then_stop_being_started(folder, decoded, monkeypatch):
    monkeypatch.setattr(loader, "_WORTH_WORKERS", 4)
    data = load_images(folder)
    decoded.clear()
    batches = BatchLoader(split_benchmark(data, 1).train_stream[0].dataset, 3, num_workers=2)
    for workers in (2, 0):
        assert torch.equal(torch.cat([x for x, *_ in batches]), written(data.train.items))
        assert (batches.num_workers, decoded) == (workers, [])


def test_labels_are_found_without_reading_images(folder, decoded):
    data = load_images(folder, cache_mb=0)
    dataset = split_benchmark(data, 2, task_labels=True).train_stream[1].dataset
    decoded.clear()
    assert item_labels(dataset, with_tasks=True) == [(1, 1)] * data.train.targets.count(1)
    assert item_labels(dataset, with_tasks=False) == [(1, 0)] * data.train.targets.count(1)
    assert not decoded


@pytest.mark.parametrize("validation", [False, True])
def test_fingerprints_hash_the_names_the_labels_and_the_files(folder, validation):
    def digest(*splits):
        content = b'["a", "b"]'
        for split in splits:
            content += json.dumps(split.targets).encode()
            content += b"".join(path.read_bytes() for path in split.items)
        return xxhash.xxh3_64_hexdigest(content)

    data = load_images(folder, split="exact")
    data = data.validation(2) if validation else data
    expected = digest(data.train, data.test), digest(data.pool)
    assert data.fingerprints() == expected
    assert data.fingerprint() == expected[0]
