"""The source line that is answerable for an operation."""

import sys
from pathlib import Path

_PACKAGES = ("avl_prompts", "avalanche")


def frames():
    frame = sys._getframe(1)
    while frame:
        yield frame
        frame = frame.f_back


def source_line():
    """The innermost line of this library, of Avalanche or of a test, as "path:number"."""
    for frame in frames():
        module, file = frame.f_globals.get("__name__", ""), frame.f_code.co_filename
        if (package := module.partition(".")[0]) in _PACKAGES:
            return f"{file[file.rindex(package) :]}:{frame.f_lineno}"
        if module.rpartition(".")[2].startswith("test_"):
            return f"{Path(file).name}:{frame.f_lineno}"
    return "elsewhere"
