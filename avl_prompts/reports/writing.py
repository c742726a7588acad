"""Make a report's files, and write them without replacing files of the user's."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from avl_prompts.reports import formats
from avl_prompts.reports.pictures import curves, matrices, paper_style, picture_file
from avl_prompts.reports.protocol import Protocol
from avl_prompts.storage.files import write_atomically

_PICTURES = {"curves": curves, "matrices": matrices}
_KINDS = ("png", "pdf", "svg")
_PICTURE_NAME = rf"({'|'.join(_PICTURES)})(-\d+)?\.({'|'.join(_KINDS)})"
_DOMAINS = "domains.csv"


def report_files(
    protocols: Sequence[Protocol],
    width: float | None = None,
    titles: bool = True,
    side_by_side: bool = False,
) -> dict[str, bytes]:
    """Return each file's content by its name.

    `width` is the pictures' width in inches. By default it depends on how much they hold.
    """
    files: dict[str, bytes] = {}
    sections = []
    for number, protocol in enumerate(protocols, start=1):
        sections.append(formats.markdown(protocol))
        for subject, draw in _PICTURES.items():
            if draw is matrices and protocol.scenario.has_a_auc:  # It has one test experience.
                continue
            stem = f"{subject}-{number}" if len(protocols) > 1 else subject
            with paper_style(protocol):
                figure = draw(protocol, width, titles)
                for kind in _KINDS:
                    name = f"{stem}.{kind}"
                    files[name] = picture_file(figure, kind, _signature(name))
            sections.append(f"![]({stem}.png)\n")
    tables = list(map(formats.latex, protocols))
    if side_by_side:  # It is the table for the paper, so the LaTeX has no other.
        text, *tables = formats.joint_table(protocols)
        sections.insert(0, text)
    files |= {
        "report.md": "\n".join(sections).encode(),
        "report.csv": formats.comma_separated(protocols).encode(),
        "report.tex": "\n".join(tables).encode(),
    }
    if any(protocol.domains for protocol in protocols):
        files[_DOMAINS] = formats.domains_comma_separated(protocols).encode()
    return files


def write_report(files: Mapping[str, bytes], out: Path, overwrite: bool) -> list[str]:
    """Write the files, or raise before changing any. Only `overwrite` replaces one that differs.

    `overwrite` also removes the files of an earlier report that this one lacks, since they would
    pass for part of this one. Their names are returned.
    """
    for name, content in files.items():
        if (path := out / name).exists() and path.read_bytes() != content:
            # Tables have no signature, and a PNG file of an earlier report may lack one.
            if path.suffix in (".pdf", ".svg") and not _is_from_a_report(path):
                raise FileExistsError(
                    f"{path} was not written by avl-prompts report, and would be replaced. Choose "
                    "another --out, or move it."
                )
            if not overwrite:
                raise FileExistsError(
                    f"{path} exists and differs. Choose another --out, or pass --overwrite."
                )
    for name, content in files.items():
        write_atomically(out / name, content)
    others = sorted(path for path in out.iterdir() if overwrite and path.name not in files)
    stale = [path for path in others if _is_from_a_report(path)]
    for path in stale:
        path.unlink()
    return [path.name for path in stale]


def _signature(name: str) -> str:
    """The note in a picture's metadata. It names the file, so a renamed copy is left alone."""
    return f"avl-prompts report, {name}"


def _is_from_a_report(path: Path) -> bool:
    if path.name == _DOMAINS:
        signature = formats.domains_comma_separated([])  # The header.
    elif re.fullmatch(_PICTURE_NAME, path.name):
        signature = _signature(path.name)
    else:
        return False
    return path.is_file() and signature.encode() in path.read_bytes()
