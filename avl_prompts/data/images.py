"""Labelled images as uint8 tensors, ready for Avalanche's benchmark builders."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils.data import Dataset

TEST_SHARE = 0.2


@dataclass(frozen=True, eq=False, repr=False)
class Images(Dataset):
    """`read(items[i])` is image i as uint8 (channels, height, width), and has `targets[i]`."""

    items: Sequence[Any]
    targets: list[int]
    read: Callable[[Any], Tensor]
    classes: Sequence[str] = ()
    """The class names, under the attribute that torchvision's datasets use."""

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, int]:
        return self.read(self.items[index]), self.targets[index]

    def first_per_class(self, count: int | None) -> Self:
        if count is None:
            return self
        return self._subset([i for i, place in enumerate(self._places()) if place < count])

    def after_first_per_class(self, count: int) -> Self:
        """What `first_per_class` leaves out, such as for validation."""
        return self._subset([i for i, place in enumerate(self._places()) if place >= count])

    def split(self, seed: int) -> tuple[Self, Self]:
        """Training and test images, with a random fifth of each class, at least one, as test."""
        by_class = defaultdict(list)
        generator = torch.Generator().manual_seed(seed)
        for index in torch.randperm(len(self), generator=generator).tolist():
            by_class[self.targets[index]].append(index)
        test = {i for c in by_class.values() for i in c[: max(1, round(TEST_SHARE * len(c)))]}
        return self._subset(sorted(set(range(len(self))) - test)), self._subset(sorted(test))

    def _places(self) -> Iterator[int]:
        """Each image's position within its class."""
        taken: Counter[int] = Counter()
        for label in self.targets:
            yield taken[label]
            taken[label] += 1

    def _subset(self, indices: list[int]) -> Self:
        items, targets = [self.items[i] for i in indices], [self.targets[i] for i in indices]
        return replace(self, items=items, targets=targets)


@dataclass(frozen=True)
class ImageData:
    """A training and a test set. Label i is named `class_names[i]`."""

    train: Images
    test: Images
    class_names: list[str]

    def __post_init__(self) -> None:
        for split in ("train", "test"):
            object.__setattr__(self, split, replace(getattr(self, split), classes=self.class_names))

    def first_per_class(self, train: int | None, test: int | None) -> Self:
        return replace(
            self, train=self.train.first_per_class(train), test=self.test.first_per_class(test)
        )
