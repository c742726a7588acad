"""Read users' text, and write it so that a terminal, a shell or a spreadsheet leaves it as text."""

import io
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

_ON_WINDOWS = os.name == "nt"
_FORMULA_START = r"^(?=\s*[=+\-@])"
_CONTROLS = r"[\x00-\x1f\x7f-\x9f\u2028\u2029]"


def terminal() -> Console:
    """It reads no markup into what it prints. Under torchrun, only rank 0 prints."""
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.errors == "strict":
        sys.stdout.reconfigure(errors="backslashreplace")  # On Windows a log file is not UTF-8.
    quiet = os.environ.get("RANK", "0") != "0"
    return Console(markup=False, emoji=False, highlight=False, quiet=quiet)


def read_text(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text. Save it with that encoding.") from None


def as_command(words: Sequence[str]) -> str:
    """Quoted for this system's shell."""
    return subprocess.list2cmdline(words) if _ON_WINDOWS else shlex.join(words)


def split_words(text: str) -> list[str]:
    """As a POSIX shell would, except that on Windows a backslash is part of a path."""
    lexer = shlex.shlex(text, posix=True)
    lexer.whitespace_split, lexer.commenters, lexer.escape = True, "", "" if _ON_WINDOWS else "\\"
    return list(lexer)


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
