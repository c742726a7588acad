import json
import runpy
from pathlib import Path

import pytest
import torch

from avl_prompts import cli

SCRIPT = runpy.run_path(Path(__file__).parents[1] / "benchmarks/batch_vote.py")


def test_each_batch_gets_its_most_frequent_picks():
    picks = torch.tensor([[1, 1, 0], [1, 0, 1], [1, 1, 0], [0, 1, 1]], dtype=torch.bool)
    assert SCRIPT["voted"](picks, 3).int().tolist() == [[1, 1, 0]] * 3 + [[0, 1, 1]]


@pytest.mark.parametrize("method", ["l2p", "dualprompt"])
def test_a_batch_of_one_votes_for_the_runs_own_accuracy(method, backbone_name, tmp_path, capsys):
    options = ["--data", "digits", "--tasks", "2", "--train-per-class", "2", "--epochs", "1"]
    options += ["--batch-size", "1", "--backbone", backbone_name, "--precision", "fp32"]
    cli.main(["run", method, *options, "--out", str(tmp_path)])
    capsys.readouterr()
    SCRIPT["main"](tmp_path)
    accuracy = json.loads((tmp_path / "results.json").read_bytes())["final_accuracy"]
    expected = {"by_image": accuracy, "by_vote": accuracy, "overruled": 0}
    assert json.loads(capsys.readouterr().out) == pytest.approx(expected)
