import pytest
from avalanche.benchmarks import class_incremental_benchmark, nc_benchmark
from avalanche.benchmarks.utils import as_classification_dataset
from helpers import COLOURS, colour_benchmark, colour_images, labelled, make
from timm.data import ImageNetInfo
from torch.utils.data import Subset

from avl_prompts import CLIPPrompt, class_names_of, load_images, split_benchmark
from avl_prompts.models.wording import class_words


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
