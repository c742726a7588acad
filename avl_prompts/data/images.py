"""Labelled images as uint8 tensors, ready for Avalanche's benchmark builders."""

import json
from collections import Counter, defaultdict, deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
import xxhash
from torch import Tensor
from torch.utils.data import Dataset

from avl_prompts.data.cache import PixelCache
from avl_prompts.data.decoding import read_file


def held_out_count(images: int) -> int:
    """How many of a class's images to set aside for testing: a fifth, and at least one."""
    return max(1, round(images / 5))


@dataclass(frozen=True, eq=False, repr=False)
class Images(Dataset):
    """A torch dataset of (image, label) pairs. An image is uint8 (channels, height, width)."""

    items: Sequence[Any]
    targets: list[int]
    """The label of each image."""
    read: Callable[[Any], Tensor]
    classes: Sequence[str] = ()
    """The class names, under the attribute that torchvision's datasets use."""
    bit_depth: int | None = None
    """The real depth of the 16-bit files, if there are any."""
    split_by_default: bool = False
    """Whether these are a folder's test images, drawn without an explicit `split`."""
    domains: Sequence[str] = ()
    """The name of each image's domain, if there are any. Counts per class then hold per domain."""

    @classmethod
    def from_files(cls, files: Mapping[str, list[Path]], names: Sequence[str]) -> Self:
        """Label each class's files by the index of its name. Set `read` before reading any."""
        paths = [path for name in names for path in files.get(name, ())]
        targets = [label for label, name in enumerate(names) for _ in files.get(name, ())]
        return cls(paths, targets, read_file)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.read(self.items[index]), self.targets[index]

    def gather(self, indices: Sequence[int], threads: int = 0) -> Tensor:
        """Read images into one tensor. `threads` threads decode the files that are not cached."""
        items = [self.items[index] for index in indices]
        if isinstance(self.read, PixelCache):
            return self.read.gather(items, threads)
        return torch.stack([self.read(item) for item in items])

    def count_undecoded(self, indices: Sequence[int]) -> int:
        """Count the images among `indices` that are neither in memory nor cached."""
        if isinstance(self.read, PixelCache):
            return self.read.count_missing([self.items[index] for index in indices])
        return 0 if self.read is torch.from_numpy else len(indices)

    def first_per_class(self, count: int | None) -> Self:
        if count is None:
            return self
        return self._subset([i for i, position in enumerate(self._positions()) if position < count])

    def first_classes(self, count: int) -> Self:
        return self._subset([i for i, label in enumerate(self.targets) if label < count])

    def of_domain(self, name: str) -> Self:
        return self._subset([i for i, domain in enumerate(self.domains) if domain == name])

    def shots(self, count: int, classes: Collection[int]) -> Self:
        """Keep only the first `count` images of each of `classes`. Other classes stay whole."""
        for (label, domain), size in Counter(self.groups()).items():
            if label in classes and size < count:
                raise ValueError(
                    f"{self.describe_class(label, domain)} has {size} training image(s), too few "
                    f"for {count} shots"
                )
        positions = enumerate(self._positions())
        return self._subset(
            [i for i, n in positions if n < count or self.targets[i] not in classes]
        )

    def groups(self) -> list[tuple[int, str]]:
        """Return each image's label and domain. Without domains, the domain is ""."""
        return list(zip(self.targets, self.domains or [""] * len(self), strict=True))

    def describe_class(self, label: int, domain: str) -> str:
        """Name a class, for the start of an error message."""
        return f"The class {self.classes[label]!r}" + (f" of {domain}" if domain else "")

    def split(self, seed: int) -> tuple[Self, Self]:
        """Split into training and test images, with a random fifth of each class as the test."""
        classes = self.shuffled_groups(seed).values()
        return self.partition(
            {i for indices in classes for i in indices[: held_out_count(len(indices))]}
        )

    def shuffled_groups(self, seed: int) -> dict[tuple[int, str], list[int]]:
        """Return the indices of the images of each label and domain, in a random order."""
        groups, indices = self.groups(), defaultdict(list)
        generator = torch.Generator().manual_seed(seed)
        for index in torch.randperm(len(self), generator=generator).tolist():
            indices[groups[index]].append(index)
        return indices

    def partition(self, test: Collection[int]) -> tuple[Self, Self]:
        """Split into training and test images, given the indices of the test images."""
        rest = [index for index in range(len(self)) if index not in test]
        return self._subset(rest), self._subset(sorted(test))

    def _positions(self) -> Iterator[int]:
        """Yield each image's position within its class and domain."""
        taken: Counter[tuple[int, str]] = Counter()
        for group in self.groups():
            yield taken[group]
            taken[group] += 1

    def _subset(self, indices: list[int]) -> Self:
        items, targets = [self.items[i] for i in indices], [self.targets[i] for i in indices]
        domains = [self.domains[i] for i in indices] if self.domains else ()
        return replace(self, items=items, targets=targets, domains=domains)


@dataclass(frozen=True)
class ImageData:
    """A training set and a test set with their class names, as `load_images` returns them."""

    train: Images
    """The training images."""
    test: Images
    """The test images."""
    class_names: list[str]
    """The name of each label."""
    summary: str = ""
    """What was found in a folder, and what was left out."""
    pool: Images | None = None
    """All the images before a seed split them into the two sets, or None if they came split."""
    domain_names: Sequence[str] = ()
    """The names of the domains, if the folder was read by domain."""
    source: str = ""
    """The dataset's name or folder, as it was given."""
    is_validation: bool = False
    """Whether the test images are held-out training images."""

    def __post_init__(self) -> None:
        for split in ("train", "test"):
            object.__setattr__(self, split, replace(getattr(self, split), classes=self.class_names))

    def first_per_class(self, train: int | None, test: int | None) -> Self:
        """A copy with only the first `train` training and `test` test images of each class."""
        return replace(
            self, train=self.train.first_per_class(train), test=self.test.first_per_class(test)
        )

    def first_classes(self, count: int | None) -> "ImageData":
        """A copy with only the classes whose labels are below `count`."""
        if count is None:
            return self
        if not 2 <= count <= len(self.class_names):
            raise ValueError(f"Cannot keep {count} of the {len(self.class_names)} classes")
        train, test = self.train.first_classes(count), self.test.first_classes(count)
        return replace(self, train=train, test=test, class_names=self.class_names[:count])

    def validation(self, train_per_class: int | None = None, *, strict: bool = True) -> Self:
        """A copy for tuning, in which held-out training images replace the test set.

        Args:
            train_per_class: Train on this many images of each class, and hold out the rest. Without
                it, a fixed random fifth of each class is held out, and at least one image.
            strict: Raise an error for a class with no more than `train_per_class` images. If it is
                False, a fifth of such a class is held out.
        """
        held: set[int] = set()
        groups = self.train.shuffled_groups(seed=0)
        for group, indices in sorted(groups.items()):
            if train_per_class and len(indices) > train_per_class:
                held.update(sorted(indices)[train_per_class:])
            elif train_per_class and strict:
                raise ValueError(
                    f"{self.train.describe_class(*group)} has no training image left for "
                    f"validation after its first {train_per_class}. Without that limit, a fifth is "
                    "held out."
                )
            elif len(indices) > 1:
                held.update(indices[: held_out_count(len(indices))])
        train, test = self.train.partition(held)
        labels, domains = set(test.targets), {"", *test.domains}
        for label, domain in sorted(groups):  # One image is enough if other domains have more.
            if label not in labels or domain not in domains:
                raise ValueError(
                    f"{train.describe_class(label, domain)} needs a second training image, to have "
                    "one for validation"
                )
        return replace(self, train=train, test=test, is_validation=True)

    def after(self, known: Sequence[str]) -> "ImageData":
        """A copy that is relabelled for a model which already knows some classes.

        Args:
            known: The model's class names, by label. They keep their labels, and new classes get
                the next ones.
        """
        names = [*known, *(name for name in self.class_names if name not in known)]
        labels = [names.index(name) for name in self.class_names]
        train, test = (
            replace(split, targets=[labels[label] for label in split.targets])
            for split in (self.train, self.test)
        )
        return replace(self, train=train, test=test, class_names=names)

    def fingerprint(self) -> str:
        """A hash of the class names and of both sets of images, which ignores where they are."""
        return replace(self, pool=None).fingerprints()[0]

    def fingerprints(self) -> tuple[str, str | None]:
        """Return `fingerprint`, and a hash of `pool` that is the same for every split seed."""
        divided, pooled = (xxhash.xxh3_64(json.dumps(self.class_names).encode()) for _ in range(2))
        divided.update(json.dumps(self.train.targets).encode())
        if self.domain_names:
            divided.update(json.dumps([self.train.domains, self.test.domains]).encode())
            pooled.update(json.dumps(self.pool.domains if self.pool else None).encode())
        unread = deque(self.train.items)
        if self.pool is not None:
            pooled.update(json.dumps(self.pool.targets).encode())
            for item in self.pool.items:  # The training images come in the pool's order.
                pooled.update(content := _content(item))
                if unread and unread[0] is item:
                    divided.update(content)
                    unread.popleft()
        for item in unread:
            divided.update(_content(item))
        divided.update(json.dumps(self.test.targets).encode())
        for item in self.test.items:
            divided.update(_content(item))
        return divided.hexdigest(), None if self.pool is None else pooled.hexdigest()


def _content(item: Any) -> bytes:
    return item.read_bytes() if isinstance(item, Path) else item.tobytes()
