import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from avl_prompts import load_images
from avl_prompts.data.decoding import read_file


def write(root, *names, size=(8, 8)):
    """Image i is filled with the grey level i."""
    for level, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", size, level).save(root / name)


def levels(images):
    return [(int(image[0, 0, 0]), label) for image, label in images]


def test_splits_are_matched_by_class_name_and_clutter_is_ignored(tmp_path):
    composed, decomposed = "été", unicodedata.normalize("NFD", "été")
    train = [f"Train/{composed}/1.png", "Train/a/2.PNG", "Train/a/1.bmp", "Train/.cache/1.png"]
    write(tmp_path, *train, f"VAL/{decomposed}/1.png", "VAL/a/1.png", "__MACOSX/a/1.png")
    for clutter in ("._1.png", "Thumbs.db", "notes.txt"):
        (tmp_path / "Train/a" / clutter).write_text("not an image")
    data = load_images(tmp_path)
    assert data.class_names == ["a", composed]
    assert levels(data.train) == [(2, 0), (1, 0), (0, 1)]
    assert levels(data.test) == [(5, 0), (4, 1)]
    assert levels(load_images(tmp_path, train_per_class=1).train) == [(2, 0), (0, 1)]


@pytest.mark.parametrize("parent", ["", "train/"])
def test_a_folder_without_test_images_is_split_by_seed(tmp_path, parent):
    write(tmp_path, *(f"{parent}{name}/{i}.png" for name in ("bus", "train") for i in range(10)))
    data, again, other = (load_images(tmp_path, seed=seed, split="exact") for seed in (0, 0, 1))
    assert data.class_names == ["bus", "train"]
    assert data.test.targets == [0, 0, 1, 1]
    assert sorted(levels(data.train) + levels(data.test)) == [(i, i // 10) for i in range(20)]
    assert levels(data.test) == levels(again.test) != levels(other.test)


def test_mixed_sizes_become_one_square(tmp_path):
    write(tmp_path, "a/1.png", "a/2.png", size=(5, 9))
    write(tmp_path, "b/1.png", "b/2.png", size=(30, 20))
    assert {x.shape for x, _ in load_images(tmp_path).train} == {(3, 20, 20)}
    assert {x.shape for x, _ in load_images(tmp_path, max_side=12).test} == {(3, 12, 12)}


GREY = np.arange(0, 256, 4, dtype=np.uint8).reshape(8, 8)


def save_rotated(path):
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    Image.fromarray(np.rot90(GREY)).save(path, "PNG", exif=exif)


def save_with_alpha(path):
    """Black ink of varying opacity, on nothing."""
    Image.fromarray(np.stack([0 * GREY, 255 - GREY], axis=-1)).convert("RGBA").save(path, "PNG")


@pytest.mark.parametrize(
    "save",
    [
        lambda path: Image.fromarray(GREY).save(path, "PNG"),
        lambda path: Image.fromarray(GREY).convert("P").save(path, "PNG"),
        lambda path: Image.fromarray(GREY).convert("CMYK").save(path, "TIFF"),
        lambda path: Image.fromarray(GREY.astype(np.uint16) * 257).save(path, "PNG"),
        save_with_alpha,
        save_rotated,
    ],
    ids=["grey", "palette", "cmyk", "16-bit", "transparent", "exif"],
)
def test_every_way_of_saving_gives_the_same_pixels(tmp_path, save):
    save(tmp_path / "image")
    assert torch.equal(read_file(tmp_path / "image", (8, 8)), torch.tensor(GREY).expand(3, 8, 8))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["1.png"], "two or more class folders"),
        (["a/1.png", "a/2.png", "b/1.png"], r"second image.*\['b'\]"),
        (["a/1.png", "b/.1.png"], r"no images: \['b'\]"),
        (["train/a/1.png", "train/b/1.png", "test/a/1.png", "test/c/1.png"], r"lacks: \['c'\]"),
        (
            [*(f"train/{c}/1.png" for c in "abc"), "test/a/1.png", "test/b/1.png"],
            r"classes: \['c'\]",
        ),
        ([f"{c}/{s}/1.png" for s in ("train", "test") for c in "ab"], "not one class"),
        ([f"{s}/{c}/1.png" for s in ("train", "extra") for c in "ab"], "Cannot tell whether"),
        ([f"{s}/{c}/1.png" for s in ("images", "test") for c in "ab"], "has no train folder"),
    ],
)
def test_a_bad_layout_is_explained(tmp_path, names, message):
    write(tmp_path, *names)
    with pytest.raises(ValueError, match=message):
        load_images(tmp_path)


@pytest.mark.parametrize("side", [9_000, 14_000])
@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
def test_a_huge_image_is_refused_from_its_header(tmp_path, side):
    write(tmp_path, "a/1.png", "a/2.png", "b/1.png")
    (tmp_path / "b/huge.pgm").write_bytes(f"P5 {side} {side} 255 ".encode())  # No pixels follow.
    with pytest.raises(ValueError, match=r"huge\.pgm has more than 80,000,000 pixels"):
        load_images(tmp_path)


def test_a_folder_is_held_as_paths_and_known_by_its_content(tmp_path):
    names = [f"train/{name}/{i}.png" for name in "ab" for i in range(3)]
    for copy in ("one", "two"):
        write(tmp_path / copy, *names)
    one, two = load_images(tmp_path / "one"), load_images(tmp_path / "two")
    assert sorted([*one.train.items, *one.test.items]) == [tmp_path / "one" / n for n in names]
    assert one.fingerprint() == two.fingerprint()
    write(tmp_path / "two", names[1])
    assert one.fingerprint() != two.fingerprint()


@pytest.mark.parametrize("kept", [0, 45])
def test_a_broken_image_is_named_at_once(tmp_path, kept):
    write(tmp_path, "a/1.png", "a/2.png", "b/1.png", "b/cut.png", size=(64, 64))
    cut = tmp_path / "b/cut.png"
    cut.write_bytes(cut.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"Cannot read the image .*cut\.png"):
        load_images(tmp_path)
