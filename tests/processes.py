"""Run functions in real processes, forked from one that has paid for the imports."""

import gc
import multiprocessing
import os
import signal
import socket
import sys

import pytest
import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from avl_prompts import PromptTemplate, api, cli

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload([api.__name__, PromptTemplate.__module__, "pytest", "tyro"])
_PATIENCE = 240


def run_processes(*calls):
    """Each call is (function, *arguments). Returns the exit codes, with None for a hang."""
    processes = [CONTEXT.Process(target=_call, args=call) for call in calls]
    for process in processes:
        process.start()
    codes = []
    for process in processes:
        process.join(_PATIENCE)
        codes.append(process.exitcode)
    for process in processes:
        process.kill()
    return codes


def _call(function, *arguments):
    gc.freeze()  # A collection would walk the imports, and so copy the pages that they share.
    function(*arguments)


def run_ranks(function, *arguments, ranks=2):
    """As torchrun would on one machine, but with nothing to end the others if one dies."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return run_processes(*((_as_rank, i, ranks, port, function, *arguments) for i in range(ranks)))


def _as_rank(rank, ranks, port, function, *arguments):
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "MASTER_PORT": port}
    os.environ.update({k: str(v) for k, v in place.items()}, MASTER_ADDR="127.0.0.1")
    torch.set_num_threads(1)
    function(*arguments)


def pytest_without_gpus(arguments, folder, log):
    """Run pytest in `folder`, with all its output in `log`."""
    os.environ.update(CUDA_VISIBLE_DEVICES="", PYTEST_ADDOPTS="")
    os.chdir(folder)
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.exit(int(pytest.main([*map(str, arguments)])))


def command_until(arguments, log, moment=None, count=0, how=signal.SIGKILL):
    """Run the command line, and signal this process at the `count`th step or act of saving."""
    remaining = [count]

    def tick(*_):
        remaining[0] -= 1
        if remaining[0] == 0:
            os.kill(os.getpid(), how)

    def audit(event, details):
        if event in ("open", "os.rename", "os.remove") and "checkpoint/" in str(details[0]):
            tick()

    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job ignores it.
    if moment == "step":
        register_optimizer_step_post_hook(tick)
    elif moment == "save":
        sys.addaudithook(audit)
    with log.open("w", buffering=1) as sys.stdout:
        sys.stderr = sys.stdout
        try:
            cli.main(arguments)
        finally:
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
