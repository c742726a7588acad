"""The files of a report."""

from collections.abc import Sequence
from pathlib import Path

from avl_prompts.reports import formats, plots
from avl_prompts.reports.grouping import Protocol
from avl_prompts.storage.files import write_atomically


def write_report(protocols: Sequence[Protocol], out: Path, overwrite: bool) -> list[str]:
    """Returns the files' names. Unless `overwrite`, no file that differs is replaced."""
    files: dict[str, bytes] = {}
    sections = []
    for number, protocol in enumerate(protocols, start=1):
        suffix = f"-{number}" if len(protocols) > 1 else ""
        pictures = {
            f"curves{suffix}.png": plots.curves(protocol),
            f"matrices{suffix}.png": plots.matrices(protocol),
        }
        files |= pictures
        sections += [formats.markdown(protocol), *(f"![]({name})\n" for name in pictures)]
    files |= {
        "report.md": "\n".join(sections).encode(),
        "report.csv": formats.comma_separated(protocols).encode(),
        "report.tex": "\n".join(map(formats.latex, protocols)).encode(),
    }
    if any(protocol.domains for protocol in protocols):
        files["domains.csv"] = formats.domains_comma_separated(protocols).encode()
    for name, content in files.items():
        if not overwrite and (out / name).exists() and (out / name).read_bytes() != content:
            raise FileExistsError(
                f"{out / name} exists and differs. Choose another --out, or pass --overwrite."
            )
    out.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        write_atomically(out / name, content)
    return list(files)
