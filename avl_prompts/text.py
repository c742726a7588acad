"""Escape users' names, so that a terminal or a spreadsheet shows them as plain text."""

import os
import re
from pathlib import Path

from rich.console import Console

_FORMULA_START = r"^(?=\s*[=+\-@])"
_CONTROLS = r"[\x00-\x1f\x7f-\x9f\u2028\u2029]"


def terminal() -> Console:
    """It reads no markup into what it prints. Under torchrun, only rank 0 prints."""
    quiet = os.environ.get("RANK", "0") != "0"
    return Console(markup=False, emoji=False, highlight=False, quiet=quiet)


def as_csv_text(text: str) -> str:
    """A spreadsheet would take it for a formula if it began as one."""
    return re.sub(_FORMULA_START, "'", printable(text))


def as_csv_path(path: Path) -> str:
    """It stays a path to its file, and a spreadsheet does not take it for a formula."""
    return re.sub(_CONTROLS, _escaped, re.sub(_FORMULA_START, "./", str(path)))


def printable(text: str) -> str:
    """Without what would steer a terminal, or cannot be encoded. Every script stays as it is."""
    return re.sub(rf"{_CONTROLS}|[\ud800-\udfff]", _escaped, text)


def _escaped(character: re.Match[str]) -> str:
    return repr(character[0])[1:-1]
