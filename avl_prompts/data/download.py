"""Get a dataset's folder from its archive, without touching what the user already has."""

import shutil
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path

from torchvision.datasets.utils import check_md5, download_url, extract_archive

from avl_prompts.storage.files import sole_writer


@dataclass(frozen=True)
class Archive:
    """The file at `url` unpacks to the single folder `folder`, which has so many `classes`."""

    title: str
    url: str
    md5: str
    folder: str
    classes: int = 200

    def fetch(self, root: Path) -> Path:
        """The unpacked folder in `root`. An existing one, or else an existing archive, is used.

        Work goes on in a hidden folder, and only what is complete is renamed into place.
        """
        target = root if root.name == self.folder and _has_files(root) else root / self.folder
        if not target.is_dir():
            with sole_writer(root, self.folder, wait=True):
                if not target.is_dir():
                    self._unpack(root, target)
        return target

    def _unpack(self, root: Path, target: Path) -> None:
        archive, scratch = root / self.url.rpartition("/")[2], root / f".{self.folder}.partial"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            if not archive.exists():
                self._download(scratch, archive)
            elif not check_md5(archive, self.md5):
                raise ValueError(
                    f"{archive} is incomplete, or is not {self.title}: its MD5 should be "
                    f"{self.md5}. Move it away, and it will be downloaded again."
                )
            extract_archive(archive, scratch)
            (scratch / self.folder).rename(target)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _download(self, scratch: Path, archive: Path) -> None:
        try:
            download_url(self.url, scratch, archive.name, self.md5)
        except (OSError, RuntimeError, HTTPException) as error:
            raise OSError(
                f"Cannot get {self.title} ({error}). Try again, or download {self.url} into "
                f"{archive.parent}."
            ) from error
        (scratch / archive.name).rename(archive)


def _has_files(folder: Path) -> bool:
    """Whether it is the unpacked folder itself, rather than a place of that name to put it in."""
    inside = [path.name for path in folder.glob("[!.]*")]
    return bool(inside) and not any(name.startswith(folder.name) for name in inside)
