"""Small things in place of those that an example would download, or would take hours with."""

from functools import partial

import numpy as np
import open_clip
import timm
import torch
import yaml
from helpers import tiny_clip
from PIL import Image

from avl_prompts.data import datasets
from avl_prompts.data.datasets import Archive
from avl_prompts.data.images import ImageData, Images
from avl_prompts.heads.statistics import ClassStatistics
from avl_prompts.training.base import Strategy

DOMAINS = ("photo", "art_painting", "cartoon", "sketch")


def install(monkeypatch):
    """Tiny backbones under the real names, few images, one epoch and a small solved head."""
    monkeypatch.setattr(timm, "create_model", partial(_timm_model, timm.create_model))
    monkeypatch.setattr(open_clip, "create_model_from_pretrained", _clip_model)
    monkeypatch.setattr(Archive, "fetch", lambda archive, root: root)
    monkeypatch.setattr(datasets, "cifar100", _cifar100)
    monkeypatch.setattr(Strategy, "train_epochs", Strategy.train_epochs.getter(lambda self: 1))
    use_few_digits(monkeypatch)
    use_small_solved_heads(monkeypatch)


def use_few_digits(monkeypatch, train_per_class=12):
    digits = datasets._digits().first_per_class(train_per_class, 3)
    monkeypatch.setattr(datasets, "_digits", lambda: digits)


def use_small_solved_heads(monkeypatch):
    build = ClassStatistics.__init__

    def small_statistics(self, width, num_classes, size, *others):
        build(self, width, num_classes, min(size, 32), *others)

    monkeypatch.setattr(ClassStatistics, "__init__", small_statistics)


def write_files(folder):
    """The images that the manual takes a reader to have."""
    _write_classes(folder / "photos", ["beaver", "fox", "hare", "wolf"], 10)
    _write_classes(folder / "new-photos", ["otter"], 5, first=4)
    _write_classes(folder / "more-photos", ["."], 2)
    _image(4, 9).save(folder / "photo.jpg")
    _write_classes(folder / "data/imagenet-r", ["n00", "n01", "n02", "n03"], 4)
    (folder / "splits").mkdir()
    for split, count in (("train", 3), ("test", 1)):
        _write_classes(folder / "data/cifar100" / split, range(100), count)
        for domain in DOMAINS:
            _write_classes(folder / "data/pacs" / domain / split, range(7), count)
            images = sorted((folder / "data/pacs" / domain / split).glob("*/*.png"))
            lines = [f"{p.relative_to(folder / 'data/pacs')} {p.parent.name}\n" for p in images]
            (folder / f"splits/{domain}_{split}.txt").write_text("".join(lines))
        paths = [
            f"data/imagenet-r/n0{c}/{i}.png"
            for c in range(4)
            for i in range(4)
            if (i < 3) == (split == "train")
        ]
        lists = {"data": paths, "targets": [int(path.split("/")[2][1:]) for path in paths]}
        (folder / f"splits/imagenet-r_{split}.yaml").write_text(yaml.safe_dump(lists))


def _timm_model(create, name, pretrained=False, **options):
    if not name.startswith("vit_"):
        return create(name, pretrained, **options)
    assert timm.get_pretrained_cfg(name), f"timm has no weights named {name}"
    tiny = {"img_size": 32, "patch_size": 32, "embed_dim": 32, "depth": 5, "num_heads": 2}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return create(name, False, **tiny | options)


def _clip_model(architecture, tag, **options):
    return tiny_clip(image_size=32, patch_size=32)


def _cifar100(folder):
    def split(count):
        labels = [label for label in range(100) for _ in range(count)]
        pixels = [np.array(_image(label, i)).transpose(2, 0, 1) for i, label in enumerate(labels)]
        return Images(pixels, labels, torch.from_numpy)

    return ImageData(split(5), split(1), [f"class {label}" for label in range(100)])


def _write_classes(folder, names, count, first=0):
    for label, name in enumerate(names, first):
        (folder / str(name)).mkdir(parents=True, exist_ok=True)
        for index in range(count):
            _image(label, f"{folder.parent.name}/{folder.name}/{index}").save(
                folder / f"{name}/{index}.png"
            )


def _image(label, seed):
    """A class is a colour under noise."""
    colour = np.random.default_rng(label).integers(0, 236, 3)
    noise = np.random.default_rng([label, *str(seed).encode()]).integers(0, 20, (32, 32, 3))
    return Image.fromarray((colour + noise).astype(np.uint8))
