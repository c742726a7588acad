"""Find the image files below a folder, and note what is skipped."""

import unicodedata
from pathlib import Path

from avl_prompts.data.decoding import EXTENSIONS
from avl_prompts.storage.ownership import holds_our_output

# What file managers, network drives and archivers leave among a user's folders.
_CLUTTER = {
    *("__macosx", "__pycache__", "@eadir", "@recycle", "@recently-snapshot", "@__thumb"),
    *("#recycle", "#snapshot", "$recycle.bin", "system volume information", "lost+found"),
}


class FileFinder:
    """`skipped` gathers the files that are no images, and the folders that are no data."""

    def __init__(self) -> None:
        self.skipped: set[Path] = set()
        self._outputs: set[Path] = set()
        self._images: dict[Path, list[Path]] = {}
        self._subfolders: dict[Path, list[Path]] = {}

    def folders(self, parent: Path) -> list[Path]:
        """Its sub-folders by name, less those that hold nothing but this library's output."""
        if parent not in self._subfolders:
            self._subfolders[parent] = [path for path in self._entries(parent) if path.is_dir()]
        return [
            path
            for path in self._subfolders[parent]
            if self.images(path) or not any(path in output.parents for output in self._outputs)
        ]

    def images(self, folder: Path) -> list[Path]:
        """At any depth, sorted by name."""
        if folder not in self._images:
            if folder.is_symlink() and any(folder.samefile(above) for above in folder.parents):
                raise ValueError(
                    f"{folder} is a link to a folder that contains it. Remove the link."
                )
            self._images[folder] = files = []
            self._subfolders[folder] = subfolders = []
            for path in self._entries(folder):
                if path.is_dir():
                    subfolders.append(path)
                    files += self.images(path)
                elif path.suffix.lower() in EXTENSIONS:
                    files.append(path)
                else:
                    self.skipped.add(path)
        return self._images[folder]

    def classes(self, parent: Path, leaving: tuple[Path, ...] = ()) -> dict[str, list[Path]]:
        """The image files of each class folder, with both sorted by name."""
        paths = [path for path in self.folders(parent) if path not in leaving]
        classes = {plain_name(path.name): list(self.images(path)) for path in paths}
        if len(classes) < len(paths):
            raise ValueError(
                f"Two class folders in {parent} have names that differ only in how accents are "
                "stored. Merge them, or rename one."
            )
        if len(classes) < 2:
            raise ValueError(
                f"{parent} must hold two or more class folders, and has {len(classes)}"
            )
        if empty := [name for name, files in classes.items() if not files]:
            raise ValueError(f"These class folders in {parent} have no images: {empty}")
        return dict(sorted(classes.items()))

    def _entries(self, folder: Path) -> list[Path]:
        entries = []
        for path in sorted(folder.iterdir(), key=lambda path: path.name):
            if path.name.startswith(".") or path.name.lower() in _CLUTTER:
                self.skipped.add(path)
            elif not path.exists():
                raise ValueError(f"{path} is a link to {path.readlink()}, which does not exist")
            elif path.is_dir() and holds_our_output(path):
                self.skipped.add(path)
                self._outputs.add(path)
            else:
                entries.append(path)
        return entries


def plain_name(name: str) -> str:
    """macOS stores accented names decomposed, and other systems do not."""
    return unicodedata.normalize("NFC", name)
