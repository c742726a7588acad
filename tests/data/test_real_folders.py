"""Folders as they come off a phone, a microscope, a network drive or Kaggle."""

import random
import shutil
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from helpers import make
from PIL import Image, ImageCms
from stored_cases import STORED

from avl_prompts import SinglePrompt, load_images, load_model, split_benchmark
from avl_prompts.cli import main
from avl_prompts.data.decoding import inspect_file, read_file
from avl_prompts.deploy.classifier import predict

RGB = np.random.RandomState(0).randint(0, 256, (8, 8, 3)).astype(np.uint8)


def write(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        noise = np.random.RandomState(zlib.crc32(name.encode())).randint(0, 256, (8, 8, 3))
        Image.fromarray(noise.astype(np.uint8)).save(root / name)


def pixels(path, **options):
    return read_file(path, (8, 8), **options).permute(1, 2, 0).numpy()


def sides(root, **options):
    data = load_images(root, **options)
    return {path: side for side in ("train", "test") for path in getattr(data, side).items}


@pytest.mark.parametrize("seed", range(3))
def test_an_image_keeps_its_side_when_other_files_come_and_go(tmp_path, seed):
    write(tmp_path, *(f"{name}/{i}.png" for name in "bcd" for i in range(40)))
    before = sides(tmp_path, seed=seed)
    assert 12 <= list(before.values()).count("test") <= 36
    assert before != sides(tmp_path, seed=seed + 1)
    write(tmp_path, *(f"{name}/new{i}.png" for name in "abe" for i in range(9)))
    for path in random.Random(seed).sample(sorted(before), 30):
        path.unlink()
        del before[path]
    assert sides(tmp_path, seed=seed).items() >= before.items()


def test_the_smallest_classes_have_both_sides(tmp_path):
    write(tmp_path, *(f"{name}/{i}.png" for name in range(30) for i in range(2)))
    data = load_images(tmp_path)
    assert data.train.targets == data.test.targets == list(range(30))


def save_deep_png(path, values):
    def chunk(kind, content):
        body = kind + content
        return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))

    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in values)
    header = chunk(
        b"IHDR", struct.pack(">IIBBBBB", 8, 8, 16, {3: 2, 4: 6}[values.shape[2]], 0, 0, 0)
    )
    content = header + chunk(b"IDAT", zlib.compress(rows)) + chunk(b"IEND", b"")
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + content)


def save_deep_tiff(path, values, compression):
    strip = values.astype("<u2").tobytes()
    strip = zlib.compress(strip) if compression == 8 else strip
    tags = {256: 8, 257: 8, 258: 16, 259: compression, 262: 2, 273: 8, 277: 3, 279: len(strip)}
    entries = b"".join(struct.pack("<HHIHH", tag, 3, 1, value, 0) for tag, value in tags.items())
    directory = struct.pack("<H", len(tags)) + entries + bytes(4)
    path.write_bytes(b"II*\0" + struct.pack("<I", 8 + len(strip)) + strip + directory)


DEEP = {
    "grey.png": lambda path, values: Image.fromarray(values[..., 0]).save(path),
    "grey.tif": lambda path, values: Image.fromarray(values[..., 0]).save(path),
    "colour.png": save_deep_png,
    "opaque.png": lambda path, v: save_deep_png(path, np.dstack([v, np.full((8, 8), 65535)])),
    "colour.tif": lambda path, values: save_deep_tiff(path, values, 1),
    "deflated.tif": lambda path, values: save_deep_tiff(path, values, 8),
}


@pytest.mark.parametrize("depth", [8, 10, 12, 16])
@pytest.mark.parametrize("name", DEEP)
def test_deep_files_are_scaled_by_the_datasets_real_depth(tmp_path, name, depth):
    for label, image in {"bright": RGB, "dim": RGB // 16}.items():
        for split in ("train", "test"):
            (tmp_path / split / label).mkdir(parents=True)
            DEEP[name](tmp_path / split / label / name, image.astype(np.uint16) << depth - 8)
    data = load_images(tmp_path)
    expected = torch.tensor(RGB[..., [0, 0, 0]] if "grey" in name else RGB).permute(2, 0, 1)
    assert torch.equal(data.train[0][0], expected)
    assert torch.equal(data.test[1][0], expected // 16)
    assert f"{depth}-bit values" in data.summary


def test_the_depth_travels_with_the_model(tmp_path, backbone_name):
    for label, image in {"bright": RGB, "dim": RGB // 16}.items():
        for i in range(2):
            (tmp_path / "data" / label).mkdir(parents=True, exist_ok=True)
            DEEP["grey.png"](tmp_path / "data" / label / f"{i}.png", image.astype(np.uint16) << 4)
    data, strategy = load_images(tmp_path / "data"), make(SinglePrompt, backbone=backbone_name)
    strategy.train(split_benchmark(data, 1).train_stream)
    strategy.save(tmp_path / "model")
    model = load_model(tmp_path / "model")
    with Image.open(data.test.items[1]) as dim:
        assert torch.equal(model(dim), model(data.test[1][0]))
    DEEP["grey.png"](tmp_path / "deeper.png", RGB.astype(np.uint16) << 8)
    ((_, error),) = predict(model, [tmp_path / "deeper.png"])
    assert "deeper.png has 16-bit values" in str(error)
    with pytest.raises(ValueError, match="bit_depth=12"):
        strategy.eval(split_benchmark(load_images(tmp_path / "data", bit_depth=16), 1).test_stream)
    with pytest.raises(ValueError, match=r"\.png has 12-bit values, but bit_depth is 10"):
        load_images(tmp_path / "data", bit_depth=10)


def test_an_icc_profile_is_applied(tmp_path):
    """sRGB's own profile with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = profile.replace(b"rXYZ", b"____").replace(b"bXYZ", b"rXYZ").replace(b"____", b"bXYZ")
    Image.fromarray(RGB).save(tmp_path / "swapped.png", icc_profile=swapped)
    assert np.abs(pixels(tmp_path / "swapped.png").astype(int) - RGB[..., ::-1]).max() <= 1
    Image.fromarray(RGB).save(tmp_path / "damaged.png", icc_profile=b"no profile")
    assert np.array_equal(pixels(tmp_path / "damaged.png"), RGB)


def test_a_heic_file_is_read():
    colours = pixels(STORED / "red-and-blue.heic").astype(int)
    assert np.abs(colours[4, [0, -1]] - [[255, 0, 0], [0, 0, 255]]).max() < 12


def test_a_200_megapixel_jpeg_is_read_at_a_reduced_size(tmp_path, recwarn):
    Image.new("L", (16320, 12240), 99).save(tmp_path / "phone.jpg")
    assert (pixels(tmp_path / "phone.jpg") == 99).all()
    assert inspect_file(tmp_path / "phone.jpg").shorter_side == 12240 // 4
    assert not recwarn


def test_every_format_is_found_and_the_rest_is_counted(tmp_path, capsys):
    formats = ["jpe", "jp2", "tga", "pcx", "webp", "PNG"]
    write(tmp_path, *(f"train/{c}/1.{kind}" for c in "ab" for kind in formats))
    write(tmp_path, "val/a/1.png", "val/b/1.png", "train/a/@eaDir/1.jpe/SYNOPHOTO_THUMB_M.jpg")
    Image.open(tmp_path / "train/b/1.tga").save(tmp_path / "val/b/copy.bmp")
    for name in ("train/a/notes.txt", "val/labels.csv"):
        (tmp_path / name).touch()
    data = load_images(tmp_path)
    said = capsys.readouterr().err
    assert (len(data.train), said) == (12, data.summary + "\n")
    assert "2 classes, 12 training and 3 test images" in said
    assert "Skipped 3 other file(s)" in said
    assert "1 test image(s) are copies of training images" in said


def each(pattern):
    return [pattern.format(c=c, i=i) for c in ("cat", "dog") for i in range(2)]


@pytest.mark.parametrize(
    ("names", "counts", "said"),
    [
        ([*each("Training/{c}/{i}.png"), *each("Testing/{c}/{i}.png")], (4, 4), ""),
        ([*each("seg_train/{c}/{i}.png"), *each("seg_test/{c}/{i}.png")], (4, 4), ""),
        (each("{c}/{c}-{i}/1.png"), (2, 2), ""),
        (each("{c}/view{i}/1.png"), (2, 2), "not the sub-folders"),
        (
            [*each("train/{c}/{i}/1.png"), *each("val/{c}/{i}.png"), "test/1.png"],
            (4, 4),
            "no labels",
        ),
        ([*each("train/{c}/{i}.png"), "test/images/1.png"], (2, 2), "no labels"),
        ([*each("{c}/{i}.png"), "test/1.png", "test/2.png"], (2, 2), "no labels"),
    ],
)
def test_layouts(tmp_path, names, counts, said):
    write(tmp_path, *names)
    data = load_images(tmp_path)
    assert (data.class_names, len(data.train), len(data.test)) == (["cat", "dog"], *counts)
    assert said in data.summary


def test_classes_that_sound_like_splits_stay_classes(tmp_path):
    write(tmp_path, *(f"{c}/{i}.png" for c in ("test tube", "train", "train tube") for i in "12"))
    assert load_images(tmp_path).class_names == ["test tube", "train", "train tube"]


@pytest.mark.parametrize(
    ("link", "target", "message"),
    [
        ("fox", "gone", "does not exist"),
        ("cat/3.png", "gone", "3.png"),
        ("cat/up", "..", "a folder that contains it"),
    ],
)
def test_a_bad_link_is_named(tmp_path, link, target, message):
    write(tmp_path, *each("{c}/{i}.png"))
    (tmp_path / link).symlink_to(target)
    with pytest.raises(ValueError, match=message):
        load_images(tmp_path)


def test_runs_and_reports_inside_the_folder_are_no_data(tmp_path, backbone_name):
    write(tmp_path, *each("{c}/{i}.png"))
    before, out = load_images(tmp_path).fingerprint(), str(tmp_path / "runs")
    options = ["--backbone", backbone_name, "--epochs", "1", "--seeds", "0", "1"]
    main(["compare", "single", "--data", str(tmp_path), "--out", out, *options])
    main(["report", out])
    main(["run", "single", "--data", str(tmp_path), "--out", str(tmp_path), *options[:4]])
    assert load_images(tmp_path).fingerprint() == before


@pytest.mark.parametrize(
    ("train", "test"),
    [("seg_train/seg_train", "seg_test/seg_test"), ("trainset", "testset"), ("train/x", "val/x")],
)
def test_splits_are_found_under_other_names_and_one_level_down(tmp_path, train, test):
    write(tmp_path, *(f"{train}/{c}/{i}.png" for c in ("cat", "dog") for i in "123"))
    write(tmp_path, f"{test}/cat/4.png", f"{test}/dog/4.png", "seg_pred/seg_pred/5.png")
    data = load_images(tmp_path)
    assert (data.class_names, len(data.train), len(data.test)) == (["cat", "dog"], 6, 2)


@pytest.mark.parametrize(
    "folders",
    [
        ("cars_train", "cars_test"),
        ("cars_train/cars_train", "cars_test/cars_test"),
        ("train images", "test images"),
        ("train2017", "val2017", "masks"),
        ("train", "test"),
    ],
)
def test_splits_without_classes_are_not_learned_as_classes(tmp_path, folders):
    write(tmp_path, *(f"{folder}/{i}.png" for folder in folders for i in "12"))
    with pytest.raises(ValueError, match="training images without class folders"):
        load_images(tmp_path)


def test_heic_without_its_package_is_refused_and_not_skipped(tmp_path, monkeypatch):
    write(tmp_path, *each("{c}/{i}.png"))
    shutil.copy(STORED / "red-and-blue.heic", tmp_path / "cat")
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    with pytest.raises(ValueError, match=r"red-and-blue\.heic.*pip install pillow-heif"):
        load_images(tmp_path)
