import subprocess
import sys

import pytest

from avl_prompts import __version__
from avl_prompts.cli import main
from avl_prompts.config.registry import METHODS


@pytest.fixture
def shown(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def shown(command):
        with pytest.raises(SystemExit) as stop:
            main(command.split())
        assert not stop.value.code
        return capsys.readouterr().out

    return shown


def default_of(flag, text):
    return " ".join(text.split()).split(f" {flag} ")[1].split("(default: ")[1].split(")")[0]


@pytest.mark.parametrize(
    ("command", "flag", "default"),
    [
        ("run l2p", "--lr", "0.001875"),
        ("run l2p --data imagenet-r", "--prompts.prompt-length", "30"),
        ("run best", "--flip", "False"),
        ("run best", "--lr", "0.005, or 0.02 below ViT-B's width"),
        ("run best --preset small", "--statistics.size", "2000"),
        ("run single --scenario=task-free", "--epochs", "2.56"),
        ("run clip-pgp", "--projection.threshold", "0.9"),
        ("run l2p --contrast.enabled True", "--contrast.weight", "0.5"),
        ("compare l2p dualprompt simplecil", "--epochs", "5 for l2p; 20 for dualprompt"),
    ],
)
def test_help_has_the_defaults_that_would_act(shown, command, flag, default):
    assert default_of(flag, shown(f"{command} --help")) == default


def test_help_hides_what_a_method_does_not_take(shown):
    untrained, baseline = shown("run zero-shot -h"), shown("run ewc -h")
    assert [flag in untrained for flag in ("--lr", "--epochs", "--clip.context")] == [0, 0, 1]
    assert [flag in baseline for flag in ("--analyses", "--projection", "--lr")] == [0, 0, 1]


def test_help_is_short_and_shows_no_default_of_none(shown):
    assert len(shown("run --help").splitlines()) < 100
    for command in ("run", "report", "predict", f"compare {' '.join(METHODS)}"):
        assert "(default: None" not in " ".join(shown(f"{command} -h").replace("│", "").split())


def test_the_version(shown):
    assert shown("--version") == f"avl-prompts {__version__}\n"


def test_no_warning_about_solvers_follows_the_import():
    # Avalanche imports qpsolvers, which warns where it finds no solver.
    code = "import sys; sys.modules['quadprog'] = None; import {}qpsolvers"
    warned = [
        "no QP solver" in subprocess.getoutput(f'"{sys.executable}" -c "{code.format(first)}"')
        for first in ("", "avl_prompts, ")
    ]
    assert warned == [True, False]
