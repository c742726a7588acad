"""Let several workers take turns, so that a shared machine's slow spells fall on all alike.

One after another, the same worker's speed differed by up to a quarter between runs.
"""

import json
import subprocess
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

_WAITING = "Waiting for my turn\n"


def wait_for_turn() -> None:
    print(_WAITING, end="", flush=True)
    input()


def in_turns(commands: Mapping[str, dict[str, Any]]) -> dict[str, dict[str, float]]:
    """The figures of each worker, which `Popen` starts with these keywords."""
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        workers = {
            name: stack.enter_context(subprocess.Popen(**command, **pipes))
            for name, command in commands.items()
        }
        figures = {name: _answer(name, worker) for name, worker in workers.items()}
        while waiting := [name for name in workers if not figures[name]]:
            for name in waiting:
                print(file=workers[name].stdin, flush=True)
                figures[name] = _answer(name, workers[name])
    return figures


def _answer(name: str, worker: Any) -> dict[str, float]:
    """Its figures once it has ended, and none if it waits."""
    for line in worker.stdout:
        if line == _WAITING:
            return {}
        if line.startswith("{") and not worker.wait():
            return json.loads(line)
    raise RuntimeError(f"The worker for {name} failed")
