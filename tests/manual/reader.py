"""Follow a page from top to bottom, as a reader would in one folder and one Python session."""

import gc
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import pytest
from processes import run_ranks

from avl_prompts import cli
from manual import stand_ins
from manual.pages import ROOT, blocks_of

LANGUAGES = ("python", "sh", "toml", "text")
# Arguments that make a timing script quick. test_scripts.py runs the parts of benchmarks/speed.
_SMALLER = {
    "benchmarks/speed": "--parts",
    "benchmarks/commands.py": "--classes 4 --factor 1",
    "benchmarks/loading.py": "--images 100 --factor 1 --seconds 0 --workers 0",
    "benchmarks/analyses.py": "--tasks 3 --image-size 32",
}


def follow(page):
    """Returns the names that its Python has defined. A block of `text` is output, or a formula."""
    names = {"__name__": "__main__"}
    for language, code, line in blocks_of(page):
        assert language in LANGUAGES, f"{page}:{line} needs a fence with one of {LANGUAGES}"
        if file := re.match(r"# (\S+\.(?:py|toml))\n", code):
            Path(file[1]).write_text(code, encoding="utf-8")
        if language == "python":
            exec(compile("\n" * line + code, ROOT / page, "exec"), names)
        elif language == "toml":
            assert file, f"{page}:{line} needs its file's name as a comment on its first line"
            tomllib.loads(code)
        elif language == "sh":
            for command in code.replace("\\\n", " ").splitlines():
                _run(shlex.split(command, comments=True))
    return names


def _run(words):
    while words and re.match(r"export$|[A-Z_]+=", words[0]):
        words = words[1:]
    words, target = (words[:-2], words[-1]) if words[-2:-1] == [">"] else (words, None)
    with (
        Path(target).open("w", encoding="utf-8") if target else nullcontext(sys.stdout) as output,
        redirect_stdout(output),
    ):
        try:
            _dispatch(words)
        except SystemExit as stop:
            assert not stop.code, f"{shlex.join(words)}\n{stop.code}"  # noqa: PT017


def _dispatch(words):
    match words:
        case []:
            pass
        case ["avl-prompts", *arguments] | ["python", "-m", "avl_prompts", *arguments]:
            cli.main(arguments)
        case ["python", script, *arguments]:
            _run_script(script, *arguments, *_SMALLER.get(script, "").split())
        case ["torchrun", "--nproc-per-node", _, *command]:
            assert run_ranks(_as_rank, Path.cwd(), command) == [0, 0]
        case ["tensorboard", "--logdir", folder]:
            assert any(Path(folder).rglob("events.out.tfevents.*")), f"{folder} has no events"
        case ["make", *targets]:  # They install, or run these very tests.
            subprocess.run(["make", "-n", "-C", ROOT, *targets], check=True, capture_output=True)
        case ["pip", "install", target]:
            project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
            assert target in (".", *(f".[{extra}]" for extra in project["optional-dependencies"]))
        case ["source", ".venv/bin/activate"]:
            pass
        case _:
            pytest.fail(f"The tests cannot run {shlex.join(words)}")


def _run_script(script, *arguments):
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(sys, "argv", [script, *arguments])
        runpy.run_path(script, run_name="__main__")
    gc.collect()  # As at the end of a process, this closes the loggers.


def _as_rank(folder, command):
    monkeypatch = pytest.MonkeyPatch()
    monkeypatch.chdir(folder)
    stand_ins.install(monkeypatch)
    _dispatch(["python", *command])
