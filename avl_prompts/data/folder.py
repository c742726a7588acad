"""Load a user's folder of images: split it, check every file, and summarise what was found."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

import xxhash

from avl_prompts.data.cache import PixelCache
from avl_prompts.data.decoding import ImageFacts
from avl_prompts.data.images import ImageData, Images
from avl_prompts.data.layout import FileFinder, Layout, find_domains, find_layout, normalise_name
from avl_prompts.data.lists import listed_layouts, unused_lists

Split = Literal["stable", "exact"]
_DECODERS = 8  # How many images are in memory at once while they are checked.
_CHUNK = 64  # How many files a decoding thread takes at a time.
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
    domains: bool | Sequence[str] = False,
    lists: tuple[Sequence[Path], Sequence[Path]] = ((), ()),
) -> ImageData:
    """Index `root`, and check that every image in use can be read.

    All images become squares of one size: the longest shorter side among them, up to `max_side`.
    """
    finder = FileFinder()
    chosen = [] if isinstance(domains, bool) else [normalise_name(name) for name in domains]
    if lists[0]:
        layouts, names = listed_layouts(root, finder, *lists, by_domain=bool(domains))
        if unknown := [name for name in chosen if name not in layouts]:
            raise ValueError(f"No list is of the domain {unknown[0]!r}. They have {[*layouts]}.")
        layouts = {name: layouts[name] for name in layouts if name in (chosen or layouts)}
    else:
        layouts = _found_layouts(root, finder, chosen if domains else None)
        names = sorted({name for layout in layouts.values() for name in layout.train})
    splits = [_split_layout(layout, names, seed, split) for layout in layouts.values()]
    train, test, whole = (
        _join_domains(list(layouts), parts) for parts in zip(*splits, strict=True)
    )
    pool = whole if any(layout.test is None for layout in layouts.values()) else None
    test = replace(test, split_by_default=pool is not None and split is None)
    strays = (_stray_files(root, layout) for layout in layouts.values() if not lists[0])
    skipped = finder.skipped.union(*strays) - {*lists[0], *lists[1]}
    train, test = train.first_per_class(train_per_class), test.first_per_class(test_per_class)
    paths = list(dict.fromkeys([*train.items, *test.items]))
    cache = PixelCache(paths, max_side, cache_mb)
    facts = _inspect(paths, cache)
    side = min(max(found.shorter_side for found in facts.values()), max_side)
    if side < max_side:  # No image filled that square, so the cache is still empty.
        cache = PixelCache(paths, side, cache_mb)
    cache.bit_depth = depth = _bit_depth(facts, bit_depth)
    train, test = (replace(images, read=cache, bit_depth=depth) for images in (train, test))
    domain_names = chosen or [name for name in layouts if name]
    summary = [_describe_counts(root, len(names), train, test)]
    summary += [_describe_domain(name, train, test) for name in domain_names]
    summary += [note for layout in layouts.values() for note in layout.notes]
    summary.append(_describe_skipped(skipped))
    if test:
        summary.append(_describe_copies(train, test, facts))
    if depth is not None:
        summary.append(f"16-bit images are read as holding {depth}-bit values.")
    return ImageData(train, test, names, "\n".join(summary), pool, domain_names)


def _found_layouts(root: Path, finder: FileFinder, domains: list[str] | None) -> dict[str, Layout]:
    try:
        found = (
            {"": find_layout(root, finder)}
            if domains is None
            else find_domains(root, finder, domains)
        )
    except ValueError as error:
        raise ValueError(f"{error}\n{unused_lists(root, finder)}".strip()) from None
    if note := unused_lists(root, finder):
        next(iter(found.values())).notes.insert(0, note)
    return found


def _split_layout(
    layout: Layout, names: list[str], seed: int, split: Split | None
) -> tuple[Images, Images, Images]:
    """Return the training images, the test images, and both together."""
    images = Images.from_files(layout.train, names)
    if layout.test is not None:
        test = Images.from_files(layout.test, names)
        items, targets = [*images.items, *test.items], images.targets + test.targets
        return images, test, replace(images, items=items, targets=targets)
    if lone := [name for name, paths in layout.train.items() if len(paths) < 2]:
        raise ValueError(
            f"These classes need a second image, to have one for testing: {lone} in {layout.root}"
        )
    train, test = images.split(seed) if split == "exact" else _stable_split(images, layout, seed)
    return train, test, images


def _join_domains(names: list[str], parts: Sequence[Images]) -> Images:
    """Concatenate the domains' images. A folder without domains has one, with an empty name."""
    items = [item for images in parts for item in images.items]
    targets = [label for images in parts for label in images.targets]
    domains = [name for name, part in zip(names, parts, strict=True) if name for _ in part.items]
    return replace(parts[0], items=items, targets=targets, domains=domains)


def _stable_split(images: Images, layout: Layout, seed: int) -> tuple[Images, Images]:
    """Split by a hash of each file's name, but give every class an image in both sets."""

    def draw(path: Path) -> float:
        name = normalise_name(path.relative_to(layout.root).as_posix())
        return xxhash.xxh3_64_intdigest(os.fsencode(f"{seed}/{name}")) / 2**64

    tested = set()
    for paths in layout.train.values():
        lowest, *others, _highest = sorted(paths, key=draw)
        tested |= {lowest, *(path for path in others if draw(path) < _TEST_SHARE)}
    return images.partition({i for i, path in enumerate(images.items) if path in tested})


def _stray_files(root: Path, layout: Layout) -> set[Path]:
    """Find the files that lie beside the class folders, and so have no class."""
    parents = {root, layout.root}
    if layout.test_root is not None:
        parents |= {layout.test_root, layout.test_root.parent}
    return {path for parent in parents for path in parent.iterdir() if path.is_file()}


def _inspect(paths: list[Path], cache: PixelCache) -> dict[Path, ImageFacts]:
    chunks = (paths[start : start + _CHUNK] for start in range(0, len(paths), _CHUNK))
    with ThreadPoolExecutor(_DECODERS) as pool:
        found = pool.map(lambda chunk: {path: cache.inspect(path) for path in chunk}, chunks)
        return {path: facts for chunk in found for path, facts in chunk.items()}


def _bit_depth(facts: dict[Path, ImageFacts], given: int | None) -> int | None:
    depths = {path: found.bit_depth for path, found in facts.items() if found.bit_depth}
    if not depths:
        return None
    deepest = max(depths, key=depths.__getitem__)
    if given is not None and depths[deepest] > given:
        raise ValueError(f"{deepest} has {depths[deepest]}-bit values, but bit_depth is {given}")
    return given or depths[deepest]


def _describe_counts(root: Path, classes: int, train: Images, test: Images) -> str:
    tested = f" and {len(test)} test images." if test else " images. The test images are left out."
    return f"{root}: {classes} classes, {len(train)} training{tested}"


def _describe_domain(name: str, train: Images, test: Images) -> str:
    tested = f" and {test.domains.count(name)} test" if test else ""
    return f"{name}: {train.domains.count(name)} training{tested}."


def _describe_skipped(skipped: set[Path]) -> str:
    visible_first = min(skipped, key=lambda path: (path.name.startswith("."), path), default=None)
    example = f", such as {visible_first}" if skipped else ""
    return f"Skipped {len(skipped)} other file(s) or folder(s){example}."


def _describe_copies(train: Images, test: Images, facts: dict[Path, ImageFacts]) -> str:
    originals = {facts[path].digest: path for path in train.items}
    copies = [path for path in test.items if facts[path].digest in originals]
    example = f", such as {copies[0]} of {originals[facts[copies[0]].digest]}" if copies else ""
    return f"{len(copies)} test image(s) are copies of training images{example}."
