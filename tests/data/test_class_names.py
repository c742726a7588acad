from dataclasses import replace

import pytest
from avalanche.benchmarks import (
    benchmark_with_validation_stream,
    class_incremental_benchmark,
    nc_benchmark,
    split_online_stream,
)
from avalanche.benchmarks.utils import as_classification_dataset
from helpers import COLOURS, colour_benchmark, colour_images, labelled, make
from timm.data import ImageNetInfo
from torch.utils.data import Subset

from avl_prompts import (
    BestPrompt,
    ClassStatisticsPlugin,
    CLIPPrompt,
    SinglePrompt,
    baselines,
    class_names_of,
    gaussian_benchmark,
    load_images,
    split_benchmark,
)
from avl_prompts.data.images import ImageData
from avl_prompts.heads.text import class_words


def named_colours():
    dataset = labelled(*colour_images())
    dataset.classes = COLOURS[:6]
    return dataset


def renumbered(dataset, **options):
    options = {"class_ids_from_zero_from_first_exp": True} | options
    return nc_benchmark(dataset, dataset, 2, False, fixed_class_order=[4, 2, 0, 5], **options)


@pytest.mark.parametrize(
    "build",
    [
        renumbered,
        lambda d: renumbered(Subset(d, list(range(0, 48, 2)))),
        lambda d: renumbered(d, class_ids_from_zero_from_first_exp=False),
        lambda d: class_incremental_benchmark(
            {"train": as_classification_dataset(d)}, num_experiences=2, seed=1
        ),
    ],
)
def test_each_image_keeps_its_name(build):
    dataset = named_colours()
    truth = {image.numpy().tobytes(): COLOURS[label] for image, label in dataset}
    benchmark = build(dataset)
    names = class_names_of(benchmark)
    pairs = [
        (truth[x.numpy().tobytes()], names[y])
        for e in benchmark.train_stream
        for x, y, *_ in e.dataset
    ]
    assert len(pairs) >= 16
    assert all(true == given for true, given in pairs)


def test_our_own_datasets_carry_their_names():
    digits = load_images("digits")
    assert class_names_of(split_benchmark(digits, 5, class_order_seed=3)) == list("0123456789")
    assert class_names_of(renumbered(digits.train)) == list("4205")


def test_a_dataset_without_names_needs_them_given():
    benchmark = renumbered(labelled(*colour_images()))
    with pytest.raises(ValueError, match="Pass the names"):
        class_names_of(benchmark)
    with pytest.raises(ValueError, match=r"labels \[5\] have no name"):
        class_names_of(benchmark, "abcde")
    assert class_names_of(benchmark, list("abcdef")) == list("ecaf")


def test_names_that_did_not_follow_a_renumbering_are_refused():
    dataset = named_colours()
    benchmark = renumbered(dataset)
    strategy = make(CLIPPrompt, class_names=dataset.classes)
    for call, stream in ((strategy.train, "train"), (strategy.eval, "test")):
        with pytest.raises(ValueError, match=r"class_names_of\(benchmark\)"):
            call(benchmark.streams[stream])
    make(CLIPPrompt, class_names=class_names_of(benchmark)).train(benchmark.train_stream)
    with pytest.raises(ValueError, match="a label stands for several classes"):
        strategy.train(colour_benchmark(class_ids_from_zero_in_each_exp=True).train_stream[0])


def test_names_become_words():
    words = {
        "aquarium_fish": "aquarium fish",
        "001.Black_footed_Albatross": "Black footed Albatross",
        "n01443537": "goldfish",
        "n02012849": "crane bird",
        "n02084071": "dog",
        "7": "7",
        "2.5 inch  drive ": "2.5 inch drive",
        "3d_printer": "3d printer",
    }
    assert class_words(list(words)) == list(words.values())


def test_all_of_imagenet_gets_distinct_words():
    assert len(set(map(str.lower, class_words(ImageNetInfo().label_names())))) == 1000


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["cat", "dog " * 18], "'dog dog.*takes 19 tokens.*room for 18"),
        (["Oak_tree", "cat", "oak tree"], r"duplicate.*\['Oak_tree', 'oak tree'\]"),
        (["n01443537", "n01443537"], "duplicate"),
        (["cat", " _", None], "labels have none: {1: ' _', 2: None}"),
        (["cat", "n99999999"], "n99999999.*not ImageNet's"),
        ([], "one name per label"),
        ("cat", "one name per label"),
        ({"cat": 0, "dog": 1}, "one name per label"),
    ],
)
def test_bad_names_are_explained(names, message):
    with pytest.raises(ValueError, match=message):
        make(CLIPPrompt, class_names=names)


def test_a_label_without_a_name_is_explained():
    with pytest.raises(ValueError, match=r"labels \[4, 5\], but class_names has 4"):
        make(CLIPPrompt, class_names=COLOURS[:4]).train(colour_benchmark().train_stream)


def renamed(names):
    dataset = named_colours()
    dataset.classes = names
    return dataset


def incremental(dataset):
    data = {name: as_classification_dataset(dataset) for name in ("train", "test")}
    return class_incremental_benchmark(data, num_experiences=2, seed=1)


def plain(dataset):
    return nc_benchmark(dataset, dataset, 2, False, shuffle=False)


STREAMS = {
    "tasks": lambda d: plain(d).train_stream,
    "renumbered": lambda d: renumbered(d).train_stream,
    "online": lambda d: split_online_stream(renumbered(d).train_stream, 8),
    "task-free": lambda d: gaussian_benchmark(d, d, batch_size=4).train_stream,
    "class_incremental_benchmark": lambda d: incremental(d).train_stream,
    "validation": lambda d: benchmark_with_validation_stream(renumbered(d), 0.2, True).train_stream,
}


@pytest.mark.parametrize("method", [SinglePrompt, baselines.Naive])
@pytest.mark.parametrize("kind", STREAMS)
def test_names_travel_with_every_kind_of_stream_and_are_checked(kind, method):
    names, dataset = ["1", "10", "2", "20", "3", "30"], named_colours()
    truth = {image.numpy().tobytes(): names[label] for image, label in dataset}
    strategy = make(method)
    strategy.train(STREAMS[kind](renamed(names)))
    for experience in STREAMS[kind](dataset):
        for x, y, *_ in experience.dataset:
            assert strategy.class_names[y] == truth[x.numpy().tobytes()]
    steps = strategy.clock.train_iterations
    for call in (strategy.train, strategy.eval):
        with pytest.raises(ValueError, match=r"was '\d+' until now, but is '\d+'"):
            call(STREAMS[kind](renamed([*names[1:], "4"])))
    assert strategy.clock.train_iterations == steps


def test_a_test_set_that_lacks_a_class_is_refused_until_it_is_relabelled():
    digits = load_images("digits", train_per_class=20, test_per_class=5).first_classes(3)
    strategy = make(BestPrompt, num_classes=3, plugins=[ClassStatisticsPlugin(64)])
    strategy.train(split_benchmark(digits, 1).train_stream)
    items, labels = digits.test.items, digits.test.targets
    kept = [(item, label - 1) for item, label in zip(items, labels, strict=True) if label]
    lacking = replace(digits.test, items=[k[0] for k in kept], targets=[k[1] for k in kept])
    lacking = ImageData(lacking, lacking, ["1", "2"])
    with pytest.raises(ValueError, match=r"images\.after\(strategy\.class_names\)"):
        strategy.eval(split_benchmark(lacking, 1).test_stream)
    found = strategy.eval(split_benchmark(lacking.after(strategy.class_names), 1).test_stream)
    assert found["Top1_Acc_Stream/eval_phase/test_stream/Task000"] > 0.7


def test_a_users_own_wording_is_kept_and_a_shift_is_still_noticed():
    strategy, stream = make(SinglePrompt), plain(named_colours()).test_stream
    strategy.train(stream)
    strategy.class_names = list("abcdef")
    strategy.eval(stream)
    assert strategy.class_names == list("abcdef")
    with pytest.raises(ValueError, match="'green' was label 1 until now, but is label 0"):
        make(CLIPPrompt).eval(plain(renamed(COLOURS[1:7])).test_stream)


def test_the_check_can_be_turned_off():
    strategy = make(SinglePrompt, check_class_names=False)
    for names in (COLOURS[:6], list("abcdef")):
        strategy.train(plain(renamed(names)).train_stream)
    assert strategy.class_names == COLOURS[:6]
