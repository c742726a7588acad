"""Read the list files that define a dataset: lines of `path label`, CSV or YAML."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import dropwhile
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import yaml

from avl_prompts.data.decoding import EXTENSIONS
from avl_prompts.data.layout import FileFinder, Layout, normalise_name
from avl_prompts.text import read_text

_EXTENSION = f"(?i:{'|'.join(map(re.escape, sorted(EXTENSIONS)))})"
_LINE = re.compile(rf'"?(.+?{_EXTENSION})"?(?:[\s,;]+(.*))?')
_LABEL_COLUMNS = ("label", "class", "target", "category")
_SUFFIXES = (".txt", ".csv", ".tsv", ".yaml", ".yml")


class Entry(NamedTuple):
    path: str
    label: str
    place: str
    """Where it stands in its list, for error messages."""


def read_list(file: Path) -> list[Entry]:
    """The suffix says which format the file has."""
    readers = {".csv": _from_csv, ".tsv": _from_csv, ".yaml": _from_yaml, ".yml": _from_yaml}
    entries = list(readers.get(file.suffix.lower(), _from_lines)(read_text(file), file))
    if not entries:
        raise ValueError(f"{file} lists no image")
    return entries


def listed_layouts(
    root: Path, finder: FileFinder, train: Sequence[Path], test: Sequence[Path], by_domain: bool
) -> tuple[dict[str, Layout], list[str]]:
    """Each domain's images in the lists' order, and the class names in the order of the labels.

    Without domains there is one, with an empty name. One test list may serve all domains.
    """
    if by_domain and (len(train) < 2 or len(test) not in (0, 1, len(train))):
        raise ValueError(
            "Each training list is a domain, so there must be two or more. Give a test list for "
            "each in the same order, or one for all."
        )
    index = _index(root, finder)
    found = {file: dict(_located(read_list(file), root, index)) for file in (*train, *test)}
    labels = _checked_labels(found, train, test)
    names = _class_names(labels)
    unused = len(finder.images(root)) - len(labels)
    notes = [f"{unused} image(s) in {root} are in no list."]
    if all(map(str.isdecimal, names)) and [*names] != list(map(str, range(len(names)))):
        notes.append(
            f"The labels {min(map(int, names))} to {max(map(int, names))} are renumbered from 0."
        )

    def by_class(files: Iterable[Path]) -> dict[str, list[Path]]:
        classes = defaultdict(list)
        for path in dict.fromkeys(path for file in files for path in found[file].values()):
            classes[names[labels[path].label]].append(path)
        return dict(classes)

    parts = {"": (train, test)}
    if by_domain:
        tests = [[own] for own in test] if len(test) > 1 else [test] * len(train)
        parts = {
            n: ([own], t) for n, own, t in zip(_domain_names(train), train, tests, strict=True)
        }
    layouts = {
        name: Layout(root, by_class(own), by_class(tested) or None, [])
        for name, (own, tested) in parts.items()
    }
    next(iter(layouts.values())).notes.extend(notes)
    return layouts, list(names.values())


def unused_lists(root: Path, finder: FileFinder) -> str:
    """A note if the folder seems to hold list files, which nobody has named."""
    near = {*root.iterdir(), *(path for path in finder.skipped if path.parent.parent == root)}
    for path in sorted(path for path in near if path.suffix.lower() in _SUFFIXES)[:50]:
        if path.is_file() and not path.name.startswith("."):
            with path.open(encoding="utf-8", errors="replace") as file:
                mentions = len(re.findall(rf"{_EXTENSION}\b", file.read(4096)))
            if mentions > 1 or re.search("train|test", path.name.lower()):
                return (
                    f"{path} looks like a list of images, and is not used. To take the split and "
                    "the labels from lists, pass them as --train-list and --test-list."
                )
    return ""


def _from_lines(text: str, file: Path) -> Iterator[Entry]:
    for number, line in enumerate(map(str.strip, text.splitlines()), start=1):
        place = f"line {number} of {file}"
        if found := _LINE.fullmatch(line):
            yield Entry(found[1], found[2] or "", place)
        elif line and not line.startswith("#"):
            raise ValueError(f"Expected an image file and its label in {place}, got {line!r}")


def _from_yaml(text: str, file: Path) -> Iterator[Entry]:
    try:  # The base loader leaves every value as text.
        content = yaml.load(text, yaml.CBaseLoader)
        pairs = list(zip(content["data"][:], content["targets"][:], strict=True))
        for number, (path, label) in enumerate(pairs, start=1):
            yield Entry(path.strip(), label.strip(), f"entry {number} of {file}")
    except (yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError) as error:
        raise ValueError(
            f"{file} must hold the two lists data and targets, of equal length ({error})"
        ) from None


def _from_csv(text: str, file: Path) -> Iterator[Entry]:
    """Titles and a header may stand above the first row that names an image file."""
    text = re.sub(r"(?i)\Asep=.", "", text)  # Excel's note of its separator.
    first_lines = text.splitlines()[:50]
    separator = max(",;\t", key=lambda own: sum(own in line for line in first_lines))
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise ValueError(f"Cannot read line {reader.line_num} of {file}: {error}") from None
    rows = list(dropwhile(lambda row: sum(map(bool, row[1])) < 2, (r for r in rows if any(r[1]))))
    named = (
        (i, j) for i, (_, row) in enumerate(rows[:50]) for j, c in enumerate(row) if _is_file(c)
    )
    start, paths = next(named, (1, 0))  # Otherwise a header, and then names without extensions.
    if rows[start:]:
        header = rows[start - 1][1] if start else []
        labels = _label_column(header, [row for _, row in rows[start:]], paths, file)
        for number, row in rows[start:]:
            path, label = (row[i] if i < len(row) else "" for i in (paths, labels))
            yield Entry(path, label, f"line {number} of {file}")


def _is_file(cell: str) -> bool:
    return cell.lower().endswith(tuple(EXTENSIONS))


def _label_column(header: list[str], rows: list[list[str]], paths: int, file: Path) -> int:
    others = sorted({i for row in rows for i, cell in enumerate(row) if cell} - {paths})
    titles = dict(enumerate(title.lower() for title in header))
    if len(others) > 1:  # pandas writes its index under an empty title.
        others = [i for i in others if titles.get(i) in _LABEL_COLUMNS] or [
            i for i in others if titles.get(i, "?")
        ]
    if len(others) != 1:
        raise ValueError(
            f"Cannot tell which column of {file} has the labels. Give that one, and no other, the "
            'title "label" in a header row.'
        )
    return others[0]


def _index(root: Path, finder: FileFinder) -> dict[str, Path]:
    """The folder's images by their relative paths, and without extensions where that is clear."""
    files = {normalise_name(p.relative_to(root).as_posix()): p for p in finder.images(root)}
    stems = defaultdict(list)
    for name, path in files.items():
        stems[name.rpartition(".")[0]].append(path)
    return {stem: paths[0] for stem, paths in stems.items() if len(paths) == 1} | files


def _located(
    entries: list[Entry], root: Path, index: dict[str, Path]
) -> Iterator[tuple[Entry, Path]]:
    """A list may have been written elsewhere. Its first path tells how many folders to drop."""
    paths = [PurePosixPath(normalise_name(e.path).replace("\\", "/")).parts for e in entries]
    extra = next((n for n in range(len(paths[0])) if "/".join(paths[0][n:]) in index), 0)
    for entry, parts in zip(entries, paths, strict=True):
        if (
            parts[:extra] != paths[0][:extra]
            or (path := index.get("/".join(parts[extra:]))) is None
        ):
            raise ValueError(f"{root} has no image {entry.path!r}, which {entry.place} names")
        if not entry.label:
            raise ValueError(f"{entry.path!r} has no label in {entry.place}")
        number = re.fullmatch(r"0*(\d+?)([.,]0+)?", entry.label, re.ASCII)
        yield entry._replace(label=number[1] if number else normalise_name(entry.label)), path


def _checked_labels(
    found: dict[Path, dict[Entry, Path]], train: Sequence[Path], test: Sequence[Path]
) -> dict[Path, Entry]:
    """Each image's first entry."""
    sides: list[dict[Path, Entry]] = [{}, {}]
    for side, files in zip(sides, (train, test), strict=True):
        for entry, path in (pair for file in files for pair in found[file].items()):
            if (first := side.setdefault(path, entry)).label != entry.label:
                raise ValueError(
                    f"{path} has two labels: {first.label!r} in {first.place}, and "
                    f"{entry.label!r} in {entry.place}"
                )
    trained, tested = sides
    known = {entry.label for entry in trained.values()}
    for path, entry in tested.items():
        if path in trained:
            raise ValueError(
                f"{path} is both a training and a test image, in {trained[path].place} and "
                f"{entry.place}"
            )
        if entry.label not in known:
            raise ValueError(f"No training image has the label {entry.label!r} of {entry.place}")
    if len(known) < 2:
        raise ValueError(f"The lists must have two or more classes, and have only {known.pop()!r}")
    return trained | tested


def _class_names(labels: dict[Path, Entry]) -> dict[str, str]:
    """Numbers keep their order, and take the names of their folders if each has one of its own."""
    folders = defaultdict(set)
    for path, entry in labels.items():
        folders[entry.label].add(normalise_name(path.parent.name))
    if not all(map(str.isdecimal, folders)):
        return {label: label for label in sorted(folders)}
    are_named = (
        len(set().union(*folders.values())) == len(folders) == sum(map(len, folders.values()))
    )
    return {n: min(folders[n]) if are_named else n for n in sorted(folders, key=int)}


def _domain_names(files: Sequence[Path]) -> list[str]:
    stems = [re.sub(r"(?i)[_ .-]*train(ing)?[_ .-]*", "_", file.stem).strip("_") for file in files]
    for names in (stems, [file.resolve().parent.name for file in files]):
        if all(names) and len(set(names)) == len(names):
            return list(map(normalise_name, names))
    raise ValueError("Each domain's training list needs a name or a folder of its own")
