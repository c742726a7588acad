"""Datasets that list files define."""

import json
import random
from pathlib import Path

import pytest
from PIL import Image

from avl_prompts import cli, domain_benchmark, load_images, split_benchmark

CLASSES = ["wolf", "bear", "hare"]  # The lists' labels, which are not in the folders' order.


def rows(numbers, domain="day", classes=CLASSES):
    return [(f"{domain}/{c}/é {n}.png", CLASSES.index(c)) for c in classes for n in numbers]


@pytest.fixture(autouse=True)
def _images(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for shade, (path, _) in enumerate(rows(range(4)) + rows(range(4), "night")):
        (tmp_path / "data" / path).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), shade).save(tmp_path / "data" / path)


def write(name, listed, line="{} {}\n", start=""):
    Path(name).write_bytes((start + "".join(line.format(*row) for row in listed)).encode())
    return name


def load(train, test=None, **options):
    return load_images("data", train_list=train, test_list=test, verbose=False, **options)


def listed(images):
    pairs = zip(images.items, images.targets, strict=True)
    return [(path.relative_to("data").as_posix(), label) for path, label in pairs]


@pytest.mark.parametrize(
    ("name", "line", "start"),
    [
        ("a.txt", "{} {}\n", ""),
        ("a.txt", "./{}\t{}\r\n\r\n", "\ufeff# path label\n"),
        ("a.txt", "/home/them/sets/{} {}\n", ""),
        ("a.csv", "{},{}\n", ""),
        ("a.csv", '"{}";"{},0";\r\n', "\ufeffsep=;\r\nOur animals;;\r\n;;\r\nfile;kind;\r\n"),
        ("a.csv", "7,{1},{0}\n", ",kind,file\n"),
        ("a.csv", "{},12,{}\n", "file,size,Label\n"),
        ("a.tsv", "{}\t{}\n", "file\tlabel\n"),
    ],
)
def test_every_form_gives_the_listed_images_and_labels(name, line, start):
    data = load(write(name, rows([2, 0]), line, start), write("b.txt", rows([3])))
    assert (listed(data.train), listed(data.test)) == (rows([2, 0]), rows([3]))
    assert data.class_names == CLASSES
    assert "15 image(s) in data are in no list" in data.summary


def test_kaggles_ids_and_names_and_labels_from_one():
    ids = [(path.removesuffix(".png"), CLASSES[label].upper()) for path, label in rows(range(4))]
    data = load(write("train.csv", ids, "{},{}\n", "id,breed\n"))
    assert data.class_names == ["BEAR", "HARE", "WOLF"]
    assert len(data.train) + len(data.test) == 12 > len(data.train) > len(data.test)
    data = load(write("a.txt", [(path, 9 + label) for path, label in rows(range(4))]))
    assert data.class_names == CLASSES
    assert "9 to 11 are renumbered" in data.summary


def test_coda_prompts_yaml_and_order_give_its_tasks():
    for name, numbers in (("train", [0, 1]), ("test", [2])):
        paths, labels = zip(*rows(numbers), strict=True)
        lines = ["data:", *(f"- data/imagenet-r/{path}" for path in paths), "targets:"]
        write(f"{name}.yaml", [[line] for line in (*lines, *(f"- {n}" for n in labels))], "{}\n")
    random.Random(5).shuffle(order := [0, 1, 2])  # As its trainer does.
    data = load("train.yaml", "test.yaml")
    for options in ({"class_order": order}, {"class_order_seed": 5}):
        stream = split_benchmark(data, 3, **options).train_stream
        assert [task.classes_in_this_experience for task in stream] == [[n] for n in order]
    for wrong, message in (([0, 1], "has 2 0 time"), ([0, 1, 2, 1], "has 1 2 time")):
        with pytest.raises(ValueError, match=message):
            split_benchmark(data, 3, class_order=wrong)


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (rows([0, 3]), r"wolf/é 3.png is both a training and a test image, in line 2 of a.txt"),
        (rows([0, 7]), r"no image 'day/wolf/é 7.png', which line 2 of a.txt names"),
        ([*rows([0]), ("day/wolf/é 0.png", 1)], r"é 0.png has two labels: '0' in line 1 .* line 4"),
        ([*rows([0]), ("day/wolf/é 1.png", "")], "has no label in line 4"),
        (rows([0], classes=CLASSES[:2]), "No training image has the label '2' of line 3 of b.txt"),
        ([("path", "label")], "Expected an image file and its label in line 1"),
        ([], "a.txt lists no image"),
    ],
)
def test_a_wrong_list_names_the_image(train, message):
    with pytest.raises(ValueError, match=message):
        load(write("a.txt", train), write("b.txt", rows([3])))


def test_an_unclear_table_or_yaml_is_refused():
    with pytest.raises(ValueError, match="which column"):
        load(write("a.csv", rows([0]), "{},3,{}\n", "file,site,kind\n"))
    with pytest.raises(ValueError, match="of equal length"):
        load(write("a.yaml", [], start="data: [a.png]\ntargets: []"))


def test_each_list_is_a_domain_which_may_lack_a_class(backbone_name):
    train = [
        write("night_train.txt", rows([0, 1], "night", CLASSES[1:])),
        write("day_train.txt", rows([0, 1])),
    ]
    test = [write("n.txt", rows([2], "night", CLASSES[1:])), write("d.txt", rows([2]))]
    benchmark = domain_benchmark(load(train, test[1], domains=True))
    assert [len(task.dataset) for task in benchmark.test_stream] == [3, 3]
    options = ["--backbone", backbone_name, "--scenario", "domain", "--out", "out"]
    lists = ["--train-list", *train, "--test-list", *test]
    cli.main(["run", "--data", "data", *options, *lists, "simplecil"])
    results = json.loads(Path("out/results.json").read_bytes())
    assert (results["domains"], results["task_test_images"]) == (["night", "day"], [2, 3])
    cli.main(["run", "--config", "out/run.json", "--out", "again"])


def test_a_folder_says_that_its_lists_are_unused():
    write("data/day/split.txt", rows([0]))
    assert "split.txt looks like a list" in load_images("data/day", verbose=False).summary
    write("data/day/wolf/train.csv", rows([0]))
    with pytest.raises(ValueError, match=r"(?s)class folders.*train.csv looks like a list"):
        load_images("data/day/wolf")
