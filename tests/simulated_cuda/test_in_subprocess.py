"""Run the tests marked `cuda` on the simulated devices, which take a process of their own."""

from pathlib import Path

import pytest
from processes import pytest_without_gpus, run_processes

from simulated_cuda.installing import why_impossible
from simulated_cuda.plugin import NOT_SIMULATED

TESTS = Path(__file__).parents[1]
# Shorter tests take the same branches. `pytest --simulated-cuda -m cuda` runs these too.
TOO_LONG = [
    "test_each_learns_on_cuda",
    "test_cuda_learns_and_agrees_with_the_cpu",
    "test_a_cuda_step_never_synchronises and fp32",
    "test_a_cuda_run_resumes_and_loads_on_the_cpu and SinglePrompt",
]


def test_the_cuda_tests_pass_on_the_simulated_devices(tmp_path):
    if reason := why_impossible():
        pytest.skip(reason)
    files = [
        path
        for path in sorted(TESTS.rglob("test_*.py"))
        if "mark.cuda" in path.read_text(encoding="utf-8") and not path.samefile(__file__)
    ]
    chosen = " and ".join(f"not ({name})" for name in [*NOT_SIMULATED, *TOO_LONG])
    options = ["--simulated-cuda", "-m", "cuda", "-k", chosen, "-q", "-rfEs", "--tb=short"]
    options += ["-p", "no:cacheprovider", "--basetemp", tmp_path / "tests"]
    log = tmp_path / "log"
    (code,) = run_processes((pytest_without_gpus, [*files, *options], TESTS.parent, log))
    printed = log.read_text(encoding="utf-8")
    if code != 0 or "SKIPPED" in printed:  # No `cuda` test has a reason to be skipped here.
        pytest.fail(f"Exit code {code}:\n{printed}", pytrace=False)
