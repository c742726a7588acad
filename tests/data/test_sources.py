import pytest
import torch

from avl_prompts import load_images, split_benchmark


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
