from collections import Counter

import numpy as np
import pytest
from PIL import Image

from avl_prompts import domain_benchmark, load_images, split_benchmark
from avl_prompts.data.catalogue import shuffled
from avl_prompts.data.wrappers import as_selection
from avl_prompts.storage.earlier_results import CLASS_SIZES


def write(root, names):
    """Each image is of one grey, which is its place among `names`."""
    for shade, name in enumerate(names):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (4, 4), shade).save(root / name)


def files_of(experience, names):
    return [(names[int(x[0, 0, 0])], int(y)) for x, y, _ in experience.dataset]


@pytest.fixture(scope="module")
def digits():
    return load_images("digits")


def test_the_numpy_order_is_the_one_in_the_papers(digits):
    assert shuffled(range(100), None, "numpy")[:10] == [68, 56, 78, 8, 23, 84, 90, 65, 74, 76]
    np.random.seed(7)
    benchmark = split_benchmark(digits, 2, class_order="numpy", class_order_seed=7)
    assert benchmark.classes_order == np.random.permutation(10).tolist()


def test_a_large_first_task_keeps_its_images_and_later_ones_their_shots(digits):
    benchmark = split_benchmark(digits, 3, first_task_classes=5, shots=2, class_order_seed=1)
    order, whole = benchmark.classes_order, Counter(digits.train.targets)
    assert [Counter(e.dataset.targets) for e in benchmark.train_stream] == [
        {label: whole[label] for label in order[:5]},
        dict.fromkeys(order[5:8], 2),
        dict.fromkeys(order[8:], 2),
    ]
    assert sum(len(e.dataset) for e in benchmark.test_stream) == len(digits.test)


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        (3, {"first_task_classes": 9}, "leaves 1 of the 10, too few for 2"),
        (1, {"first_task_classes": 5}, "two or more tasks"),
        (1, {"shots": 5}, "only one task"),
        (2, {"shots": 140}, "'8' has 139 training image"),
        (2, {"class_order": "pilot"}, "class_order must be"),
    ],
)
def test_impossible_streams_are_refused(digits, tasks, options, message):
    with pytest.raises(ValueError, match=message):
        split_benchmark(digits, tasks, **options)


def test_earlier_results_are_completed_with_the_real_sizes_of_digits(digits):
    train, test = Counter(digits.train.targets), Counter(digits.test.targets)
    assert CLASS_SIZES["digits"] == [(train[label], test[label]) for label in range(10)]


def test_domains_in_both_layouts_share_their_labels(tmp_path):
    names = [f"art/{s}/{c}/{i}.png" for s in ("train", "test") for c in "abc" for i in range(3)]
    names += [f"photo/{c}/{i}.png" for c in "bc" for i in range(5)]
    write(tmp_path, names)
    options = {"train_per_class": 2, "split": "exact", "verbose": False}
    data = load_images(tmp_path, domains=["photo", "art"], **options)
    assert "photo lacks 1 class(es), such as a" in data.summary
    assert data.fingerprints() == load_images(tmp_path, domains=True, **options).fingerprints()
    benchmark = domain_benchmark(data, shots=1)
    assert benchmark.domain_names == ["photo", "art"]
    photo, art = (files_of(e, names) for e in benchmark.train_stream)
    photo_test, art_test = (files_of(e, names) for e in benchmark.test_stream)
    assert art == [(f"art/train/{c}/0.png", label) for label, c in enumerate("abc")]
    assert [name for name, _ in art_test] == names[9:18]
    expected = [("photo/b", 1), ("photo/c", 2)]
    assert [(name[:7], y) for name, y in photo] == sorted(2 * expected)
    assert [(name[:7], y) for name, y in photo_test] == expected
    assert not {*photo} & {*photo_test}
    assert as_selection(benchmark.train_stream[0].dataset)
    held_out = data.validation(1).test
    assert Counter(held_out.domains) == {"art": 3, "photo": 2}


@pytest.mark.parametrize(
    ("folders", "domains", "message"),
    [
        ("train/a train/b test/a test/b", True, "is a split"),
        ("a b", True, "has no class folders"),
        ("x/a x/b y/c y/d", True, "shares no class"),
        ("x/a x/b", True, "two or more domains"),
        ("x/a x/b y/a y/b", ["x", "z"], "no domain 'z'. It has x, y"),
        ("x/a x/b y/a y/b", ["x", "x"], "each named once"),
    ],
)
def test_a_folder_without_domains_is_refused(tmp_path, folders, domains, message):
    write(tmp_path, [f"{folder}/{i}.png" for folder in folders.split() for i in range(2)])
    with pytest.raises(ValueError, match=message):
        load_images(tmp_path, domains=domains)
