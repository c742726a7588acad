"""The named datasets, as small trees in their real layouts, on disk and from a loopback server."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from PIL import Image

from avl_prompts import load_images, split_benchmark
from avl_prompts.data.datasets import ARCHIVES

WNIDS = ["n01443537", "n01484850"]


def write(root, levels, texts):
    """Each image is one grey level, by which a test knows it."""
    for name, level in levels.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (12, 8), level).save(root / name, "PNG")
    for name, text in texts.items():
        (root / name).write_text(text)


def imagenet_r(root):
    levels = {f"{w}/art_{i}.jpg": 100 * c + i for c, w in enumerate(WNIDS) for i in range(10)}
    readme = "ImageNet-R has renditions.\n\nn01443537 goldfish\nn01484850 great_white_shark\n"
    write(root / "imagenet-r", levels, {"README.txt": readme})


def tiny_imagenet(root):
    levels = {f"train/{w}/images/{w}_0.JPEG": 100 * c for c, w in enumerate(WNIDS)}
    levels |= {"val/images/val_0.JPEG": 101, "val/images/val_1.JPEG": 1, "test/images/t.JPEG": 7}
    texts = {
        f"train/{WNIDS[0]}/{WNIDS[0]}_boxes.txt": "n01443537_0.JPEG\t0\t0\t9\t9\n",
        "val/val_annotations.txt": f"val_0.JPEG\t{WNIDS[1]}\t0\t3\t9\t9\n"
        f"val_1.JPEG\t{WNIDS[0]}\t1\t2\t9\t9\n",
        "words.txt": "n00001740\tentity\nn01443537\tgoldfish, Carassius auratus\n"
        "n01484850\tgreat white shark, white shark\n",
    }
    write(root / "tiny-imagenet-200", levels, texts)


def cub200(root):
    names = ["001.Black_footed_Albatross/a.jpg", "001.Black_footed_Albatross/b.jpg"]
    names += ["002.Laysan_Albatross/a.jpg", "002.Laysan_Albatross/b.jpg"]
    texts = {
        "images.txt": "".join(f"{i} {name}\n" for i, name in enumerate(names, start=1)),
        "train_test_split.txt": "1 1\n2 0\n4 1\n3 0\n",
        "bounding_boxes.txt": "1 0 0 2 2\n",
    }
    levels = {f"images/{name}": level for name, level in zip(names, (0, 1, 100, 101), strict=True)}
    write(root / "CUB_200_2011", levels, texts)


LAYOUTS = {"imagenet-r": imagenet_r, "tiny-imagenet": tiny_imagenet, "cub200": cub200}


def levels(images):
    return [(int(image[0, 0, 0]), label) for image, label in images]


def snapshot(root):
    return {p: (p.stat().st_mtime_ns, p.is_file() and p.read_bytes()) for p in root.rglob("*")}


def archive_of(name, tmp_path):
    LAYOUTS[name](tmp_path / "tree")
    kind = {"imagenet-r": "tar", "tiny-imagenet": "zip", "cub200": "gztar"}[name]
    return Path(shutil.make_archive(tmp_path / "archive", kind, tmp_path / "tree")).read_bytes()


def test_tiny_imagenet_tests_on_its_labelled_validation_images(tmp_path):
    tiny_imagenet(tmp_path)
    data = load_images("tiny-imagenet", download_dir=tmp_path)
    assert data.class_names == ["goldfish", "great white shark"]
    assert (levels(data.train), levels(data.test)) == ([(0, 0), (100, 1)], [(1, 0), (101, 1)])
    assert data.train[0][0].shape == (3, 64, 64)


def test_cub_follows_its_split_file(tmp_path):
    cub200(tmp_path)
    data = load_images("cub200", download_dir=tmp_path)
    assert data.class_names == ["Black footed Albatross", "Laysan Albatross"]
    assert (levels(data.train), levels(data.test)) == ([(0, 0), (101, 1)], [(1, 0), (100, 1)])
    (tmp_path / "CUB_200_2011/images/002.Laysan_Albatross/b.jpg").unlink()
    with pytest.raises(ValueError, match=r"lacks 1 image\(s\), such as .*b\.jpg"):
        load_images("cub200", download_dir=tmp_path)


def test_imagenet_r_has_a_fixed_stratified_split(tmp_path):
    imagenet_r(tmp_path)
    data = load_images("imagenet-r", download_dir=tmp_path)
    assert data.class_names == ["goldfish", "great white shark"]
    # The two lowest of `printf n01443537/art_0.jpg | sha256sum` and so on, in each class.
    assert levels(data.test) == [(0, 0), (8, 0), (102, 1), (103, 1)]
    assert len({*levels(data.train), *levels(data.test)}) == 20
    (tmp_path / "imagenet-r/README.txt").unlink()
    again = load_images("imagenet-r", download_dir=tmp_path, seed=7)
    assert (again.class_names, levels(again.test)) == (data.class_names, levels(data.test))


def test_imagenet_r_takes_another_papers_list(tmp_path):
    imagenet_r(tmp_path)
    listed = tmp_path / "test.txt"
    text = "data\\imagenet-r\\n01484850\\art_3.jpg 1\r\n\r\nn01443537/art_9.jpg\r\n"
    listed.write_bytes(text.encode("utf-8-sig"))
    data = load_images("imagenet-r", download_dir=tmp_path, test_list=listed)
    assert (levels(data.test), len(data.train)) == ([(9, 0), (103, 1)], 18)
    for text, message in {"n01443537/x.jpg": "line 1", "n01443537/art_9.jpg": "no test"}.items():
        listed.write_text(text)
        with pytest.raises(ValueError, match=message):
            load_images("imagenet-r", download_dir=tmp_path, test_list=listed)


@pytest.mark.parametrize("name", LAYOUTS)
def test_an_existing_copy_is_used_and_left_as_it_is(name, tmp_path):
    LAYOUTS[name](tmp_path)
    before = snapshot(tmp_path)
    beside = load_images(name, download_dir=tmp_path)
    inside = load_images(name, download_dir=tmp_path / ARCHIVES[name].folder)
    assert levels(beside.train) == levels(inside.train)
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_download_survives_a_cut_connection_and_happens_once(name, tmp_path, serve):
    whole = archive_of(name, tmp_path)
    server = serve(name, whole)
    server.body, server.length = whole[:100], len(whole)
    with pytest.raises(OSError, match=f"Cannot get {ARCHIVES[name].title}"):
        load_images(name, download_dir=server.root)
    assert not list(server.root.glob("[!.]*"))
    server.body = whole
    data = load_images(name, download_dir=server.root)
    assert levels(data.test) == levels(load_images(name, download_dir=tmp_path / "tree").test)
    requests = server.requests
    shutil.rmtree(server.root / ARCHIVES[name].folder)
    (server.root / f".{ARCHIVES[name].folder}.partial/half").mkdir(parents=True)  # From a kill.
    assert levels(load_images(name, download_dir=server.root).test) == levels(data.test)
    assert server.requests == requests


def test_a_users_file_under_the_archives_name_is_not_replaced(tmp_path, serve):
    server = serve("cub200", archive_of("cub200", tmp_path))
    (tmp_path / "CUB_200_2011.tgz").write_text("mine")
    with pytest.raises(ValueError, match="is incomplete, or is not CUB-200"):
        load_images("cub200", download_dir=tmp_path)
    assert ((tmp_path / "CUB_200_2011.tgz").read_text(), server.requests) == ("mine", 0)


def test_imagenet_r_keeps_the_split_that_its_folders_have(tmp_path):
    names = [f"{split}/{wnid}/{split}.jpg" for wnid in WNIDS for split in ("train", "test")]
    write(tmp_path / "imagenet-r", dict(zip(names, (0, 1, 100, 101), strict=True)), {})
    data = load_images("imagenet-r", download_dir=tmp_path)
    assert data.class_names == ["goldfish", "great white shark"]
    assert (levels(data.train), levels(data.test)) == ([(0, 0), (100, 1)], [(1, 0), (101, 1)])


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_copy_that_lacks_classes_is_refused(name, tmp_path, monkeypatch):
    LAYOUTS[name](tmp_path)
    monkeypatch.setitem(ARCHIVES, name, replace(ARCHIVES[name], classes=200))
    with pytest.raises(ValueError, match=r"has 2 classes, and .* has 200"):
        load_images(name, download_dir=tmp_path)


def test_other_folders_do_not_pass_for_imagenet_r(tmp_path):
    write(tmp_path / "imagenet-r", {f"{c}/{i}.jpg": 0 for c in ("art", "toy") for i in "12"}, {})
    with pytest.raises(ValueError, match="art, which is no class of ImageNet-R"):
        load_images("imagenet-r", download_dir=tmp_path)


def test_a_list_in_another_encoding_is_named(tmp_path):
    imagenet_r(tmp_path)
    (tmp_path / "test.txt").write_text("n01443537/art_9.jpg", encoding="utf-16")
    with pytest.raises(ValueError, match=r"test\.txt is not UTF-8"):
        load_images("imagenet-r", download_dir=tmp_path, test_list=tmp_path / "test.txt")


def test_digits_have_a_fixed_split_that_loses_nothing():
    data, again = load_images("digits"), load_images("digits", seed=5)
    assert data.class_names == list("0123456789")
    assert len(data.train) + len(data.test) == 1797
    assert all(35 <= data.test.targets.count(digit) <= 37 for digit in range(10))
    train, test = ({image.tobytes() for image in part.items} for part in (data.train, data.test))
    assert not train & test
    assert test == {image.tobytes() for image in again.test.items}
    image, _ = data.train[0]
    assert (image.shape, image.dtype) == ((1, 8, 8), torch.uint8)
    assert max(image.max() for image in data.train.items) == 255


def test_cifar100_is_downloaded_once(cifar_download):
    load_images("cifar100", download_dir=cifar_download.root)
    requests = cifar_download.requests
    data = load_images("cifar100", download_dir=cifar_download.root, train_per_class=1)
    assert cifar_download.requests == requests > 0
    assert (len(data.train), len(data.test), data.class_names[42]) == (100, 100, "class42")
    image, label = data.train[42]
    assert (label, image.shape, image[:, 5, 9].tolist()) == (42, (3, 32, 32), [42, 100, 200])


def test_a_cut_download_is_reported_and_then_repeated(cifar_download):
    whole = cifar_download.body
    cifar_download.body = whole[:100]
    with pytest.raises(OSError, match="Cannot get CIFAR-100"):
        load_images("cifar100", download_dir=cifar_download.root)
    cifar_download.body = whole
    assert len(load_images("cifar100", download_dir=cifar_download.root).train) == 200


def classes_of(stream):
    return [sorted({label for _, label, _ in experience.dataset}) for experience in stream]


def test_an_uneven_split_loses_no_class():
    benchmark = split_benchmark(load_images("digits", train_per_class=2, test_per_class=1), 4)
    expected = [[0, 1, 2], [3, 4, 5], [6, 7], [8, 9]]
    assert classes_of(benchmark.train_stream) == classes_of(benchmark.test_stream) == expected


def test_a_shuffled_order_follows_its_seed_and_keeps_the_labels():
    data = load_images("digits", train_per_class=1, test_per_class=1)
    first, again, other = (split_benchmark(data, 5, class_order_seed=seed) for seed in (1, 1, 2))
    assert classes_of(first.train_stream) == classes_of(again.test_stream)
    assert classes_of(first.train_stream) != classes_of(other.train_stream)
    originals = {label: image for image, label in data.train}
    assert all(torch.equal(x, originals[y]) for x, y, _ in first.train_stream[0].dataset)


def test_validation_images_are_the_training_images_left_out():
    data = load_images("digits", train_per_class=5).first_classes(3)
    held = data.validation(3)
    assert (held.class_names, len(held.train), len(held.test)) == (["0", "1", "2"], 9, 6)
    train, rest, whole = (
        {x.tobytes() for x in s.items} for s in (held.train, held.test, data.train)
    )
    assert not train & rest
    assert train | rest == whole


def test_new_classes_are_labelled_after_the_known_ones():
    data = load_images("digits", train_per_class=1).first_classes(3).after(["cat", "1"])
    assert data.class_names == ["cat", "1", "0", "2"]
    assert data.train.targets == [2, 1, 3]
    assert classes_of(split_benchmark(data, 1).train_stream) == [[1, 2, 3]]
