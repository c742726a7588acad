"""Two gloo processes on loopback."""

import json
import signal
import subprocess
import sys
from itertools import combinations

import pytest
import rank_jobs
import torch
from helpers import colour_benchmark, images_of, make
from processes import run_ranks
from torch.testing import assert_close

from avl_prompts import SinglePrompt
from avl_prompts.cli import main


def test_two_ranks_agree_exactly_and_match_one_process(tmp_path):
    assert run_ranks(rank_jobs.learn_all, tmp_path) == [0, 0]
    for case in rank_jobs.CASES:
        first, second = (torch.load(tmp_path / f"{case}-{rank}.pt") for rank in (0, 1))
        assert_close(first, second, rtol=0, atol=0)
        _, alone = rank_jobs.learn(case)
        assert_close(first["metrics"], alone["metrics"], rtol=1e-4, atol=1e-5)
        assert first["tensors"].keys() == alone["tensors"].keys()
        for name, tensor in alone["tensors"].items():
            error = (first["tensors"][name].double() - tensor.double()).abs().max()
            assert error <= 1e-4 * tensor.double().abs().max() + 1e-6, (case, name)


def test_ranks_split_each_epoch_anew_and_refuse_what_would_diverge(tmp_path):
    assert run_ranks(rank_jobs.record_batches, tmp_path) == [0, 0]
    images = make(SinglePrompt).preprocess(images_of(colour_benchmark().train_stream[0]))
    shares = [
        torch.cdist(torch.load(tmp_path / f"plain-{rank}.pt").flatten(1), images.flatten(1))
        .argmin(dim=1)
        .view(2, 8)
        .tolist()
        for rank in (0, 1)
    ]
    for epoch in (0, 1):
        assert sorted(shares[0][epoch] + shares[1][epoch]) == list(range(16))
    assert set(shares[0][0]) != set(shares[0][1])
    steps = [step for r in (0, 1) for step in torch.load(tmp_path / f"cropped-{r}.pt").chunk(2)]
    assert not any(torch.equal(*pair) for pair in combinations(steps, 2))


def test_the_job_ends_if_a_rank_dies():
    assert run_ranks(rank_jobs.lose_a_rank) == [1, -signal.SIGKILL]


def test_the_command_line_under_torchrun(backbone_name, tmp_path):
    options = ["--data", "digits", "--train-per-class", "5", "--tasks", "2", "--epochs", "1"]
    options += ["--backbone", backbone_name, "--device", "cpu", "--precision", "fp32"]
    arguments = ["run", "dualprompt-pgp", *options, "--out", str(tmp_path)]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    torchrun += ["--rdzv-backend", "c10d", "--rdzv-endpoint", "127.0.0.1:0"]
    torchrun += ["--local-addr", "127.0.0.1"]
    printed = subprocess.check_output([*torchrun, "-m", "avl_prompts", *arguments], text=True)
    assert printed.count("After task 2/2") == 1
    assert len(list((tmp_path / "tensorboard").iterdir())) == 1
    results = json.loads((tmp_path / "results.json").read_text())
    assert results["hardware"].startswith("2 processes")
    # One process can take the checkpoint up, and finds the same accuracy in it.
    (tmp_path / "results.json").unlink()
    main([*arguments, "--resume"])
    again = json.loads((tmp_path / "results.json").read_text())
    assert again["accuracy_matrix"] == results["accuracy_matrix"]
    assert again["feature_drift"] == pytest.approx(results["feature_drift"], rel=1e-3)
