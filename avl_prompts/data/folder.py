"""A user's folder of class folders."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

import xxhash

from avl_prompts.data.cache import PixelCache
from avl_prompts.data.decoding import Facts, read_file
from avl_prompts.data.files import FileFinder, plain_name
from avl_prompts.data.images import ImageData, Images
from avl_prompts.data.layout import Layout, find_layout

Split = Literal["stable", "exact"]
_DECODERS = 8  # How many images are in memory at once while they are checked.
_CHUNK = 64
_TEST_SHARE = 0.2


def load_folder(
    root: Path,
    train_per_class: int | None,
    test_per_class: int | None,
    *,
    max_side: int,
    seed: int,
    split: Split | None,
    bit_depth: int | None,
    cache_mb: float,
) -> ImageData:
    """Index `root`, and check that every image in use can be read.

    All images become squares of one size: the longest shorter side among them, up to `max_side`.
    """
    finder = FileFinder()
    layout = find_layout(root, finder)
    names, pool = list(layout.train), None
    if layout.test is not None:
        train, test = _images(layout.train, names), _images(layout.test, names)
    else:
        if lone := [name for name in names if len(layout.train[name]) < 2]:
            raise ValueError(f"These classes need a second image, to have one for testing: {lone}")
        pool = _images(layout.train, names)
        train, test = pool.split(seed) if split == "exact" else _stable_split(pool, layout, seed)
        test = replace(test, split_by_default=split is None)
    skipped = finder.skipped | _strays(root, layout)
    train, test = train.first_per_class(train_per_class), test.first_per_class(test_per_class)
    paths = [*train.items, *test.items]
    cache = PixelCache(paths, max_side, cache_mb)
    facts = _inspect(paths, cache)
    side = min(max(found.shorter_side for found in facts.values()), max_side)
    if side < max_side:  # No image filled that square, so the cache is still empty.
        cache = PixelCache(paths, side, cache_mb)
    cache.bit_depth = depth = _bit_depth(facts, bit_depth)
    train, test = (replace(images, read=cache, bit_depth=depth) for images in (train, test))
    summary = [_counts(root, len(names), train, test), *layout.notes]
    summary += [_skips(skipped), _copies(train, test, facts)]
    if depth is not None:
        summary.append(f"16-bit images are read as holding {depth}-bit values.")
    return ImageData(train, test, names, summary="\n".join(summary), pool=pool)


def _images(files: dict[str, list[Path]], names: list[str]) -> Images:
    paths = [path for name in names for path in files[name]]
    targets = [label for label, name in enumerate(names) for _ in files[name]]
    return Images(paths, targets, read_file)  # type: ignore[arg-type]


def _stable_split(images: Images, layout: Layout, seed: int) -> tuple[Images, Images]:
    """Each image's side follows from its own name, unless its class would lack a side."""

    def draw(path: Path) -> float:
        name = plain_name(path.relative_to(layout.root).as_posix())
        return xxhash.xxh3_64_intdigest(os.fsencode(f"{seed}/{name}")) / 2**64

    tested = set()
    for paths in layout.train.values():
        lowest, *others, _highest = sorted(paths, key=draw)
        tested |= {lowest, *(path for path in others if draw(path) < _TEST_SHARE)}
    return images.partition({i for i, path in enumerate(images.items) if path in tested})


def _strays(root: Path, layout: Layout) -> set[Path]:
    """The files beside the class folders, which have no class."""
    parents = {root, layout.root}
    for paths in (layout.test or {}).values():
        parents.add(root / paths[0].relative_to(root).parts[0])
    return {path for parent in parents for path in parent.iterdir() if path.is_file()}


def _inspect(paths: list[Path], cache: PixelCache) -> dict[Path, Facts]:
    chunks = (paths[start : start + _CHUNK] for start in range(0, len(paths), _CHUNK))
    with ThreadPoolExecutor(_DECODERS) as pool:
        found = pool.map(lambda chunk: {path: cache.inspect(path) for path in chunk}, chunks)
        return {path: facts for chunk in found for path, facts in chunk.items()}


def _bit_depth(facts: dict[Path, Facts], given: int | None) -> int | None:
    depths = {path: found.bit_depth for path, found in facts.items() if found.bit_depth}
    if not depths:
        return None
    deepest = max(depths, key=depths.__getitem__)
    if given is not None and depths[deepest] > given:
        raise ValueError(f"{deepest} has {depths[deepest]}-bit values, but bit_depth is {given}")
    return given or depths[deepest]


def _counts(root: Path, classes: int, train: Images, test: Images) -> str:
    return f"{root}: {classes} classes, {len(train)} training and {len(test)} test images."


def _skips(skipped: set[Path]) -> str:
    visible_first = min(skipped, key=lambda path: (path.name.startswith("."), path), default=None)
    example = f", such as {visible_first}" if skipped else ""
    return f"Skipped {len(skipped)} other file(s) or folder(s){example}."


def _copies(train: Images, test: Images, facts: dict[Path, Facts]) -> str:
    originals = {facts[path].digest: path for path in train.items}
    copies = [path for path in test.items if facts[path].digest in originals]
    example = f", such as {copies[0]} of {originals[facts[copies[0]].digest]}" if copies else ""
    return f"{len(copies)} test image(s) are copies of training images{example}."
