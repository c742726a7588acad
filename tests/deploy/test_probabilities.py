import csv
import json

import pytest
import torch
from helpers import colour_benchmark, colour_images, make, tiny_vit
from sklearn.datasets import load_digits
from sklearn.linear_model import Ridge
from sklearn.model_selection import cross_val_predict
from torch.testing import assert_close
from torchvision.transforms.functional import to_pil_image

from avl_prompts import BestPrompt, ClassStatisticsPlugin, SimpleCIL, SinglePrompt, load_model
from avl_prompts.cli import main
from avl_prompts.heads.cosine import ClassMeans
from avl_prompts.heads.solved import SolvedHead
from avl_prompts.heads.statistics import ClassStatistics
from avl_prompts.storage.checkpoint import read_checkpoint, write_checkpoint


def solved_head():
    return SolvedHead(torch.nn.Linear(64, 10), ClassStatistics([64], 10, 300))


def confidence_and_accuracy(head, images, noise=0.0, shuffled=False):
    x, y = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(y))
    x, y = x[order].float() + noise * torch.randn(x.shape), y if shuffled else y[order]
    head.update(x[:images], y[:images])
    seen = torch.ones(10, dtype=torch.bool)
    confidence, labels = head.calibration(seen)(head(x[images:]), seen).max(dim=1)
    return confidence.mean().item(), (labels == y[images:]).float().mean().item()


@pytest.mark.parametrize(("noise", "shuffled"), [(0, False), (6, False), (12, False), (0, True)])
def test_the_solved_heads_confidence_follows_its_accuracy(noise, shuffled):
    confidence, accuracy = confidence_and_accuracy(solved_head(), 600, noise, shuffled)
    assert confidence == pytest.approx(accuracy, abs=0.05)


@pytest.mark.parametrize("random_only", [True, False])
def test_the_held_out_moments_are_near_those_of_refitting_without_each_image(random_only):
    labels = torch.arange(150) % 3
    features, statistics = (
        torch.randn(150, 20) + torch.eye(3, 20)[labels],
        ClassStatistics([20], 4, 80, random_only=random_only),
    )
    statistics.add(features, labels)
    means, covariance = (moment.double() for moment in statistics.held_out_moments())
    ridge, rows = (
        Ridge(statistics.penalty, fit_intercept=not random_only),
        statistics.expand(features),
    )
    if not random_only:
        rows = torch.cat([b / b.var(dim=0).sum().sqrt() for b in rows.split([80, 20], dim=1)], 1)
    scores = torch.tensor(
        cross_val_predict(ridge, rows.numpy(), torch.eye(3)[labels].numpy(), cv=150)
    )
    expected = scores.double().view(50, 3, 3).mean(dim=0)
    assert_close(means, expected, atol=0.02, rtol=0)
    assert_close(covariance, (scores - expected[labels]).T.cov(correction=0), atol=0.005, rtol=0)


def test_cosines_to_class_means_are_not_taken_for_log_odds():
    confidence, accuracy = confidence_and_accuracy(ClassMeans(64, 10), 600)
    assert confidence == pytest.approx(accuracy, abs=0.1)


@pytest.mark.parametrize("head", [solved_head(), ClassMeans(64, 10)])
def test_a_lone_class_and_scores_of_zero_give_probabilities(head):
    head.update(torch.ones(2, 64), torch.tensor([0, 1]))
    for count in (1, 2):
        seen = torch.arange(10) < count
        assert_close(head.calibration(seen)(torch.zeros(1, 10), seen)[0], seen / count)


@pytest.mark.parametrize("method", [BestPrompt, SimpleCIL, SinglePrompt])
def test_probabilities_keep_the_order_and_leave_out_unseen_classes(method, tmp_path):
    strategy = make(method, plugins=[ClassStatisticsPlugin(32)] * (method is BestPrompt))
    strategy.train(colour_benchmark().train_stream[:2])
    strategy.save(tmp_path)
    model, (x, _) = load_model(tmp_path, backbone=tiny_vit()), colour_images(per_class=2, seed=3)
    logits, probabilities = strategy.model(x)[:, :4], model.probabilities(x)
    assert_close(probabilities[:, :4].sum(dim=1), torch.ones(12))
    assert (probabilities[:, :4] > 0).all()
    assert torch.equal(probabilities[:, :4].argsort(), logits.argsort())
    if method is SinglePrompt:
        assert_close(probabilities[:, :4], logits.softmax(dim=1))
    for guesses, row in zip(model.top_k(x, 5), probabilities, strict=True):
        assert guesses == [
            (str(i), row[i].item()) for i in row.argsort(descending=True)[:4].tolist()
        ]


def test_a_checkpoint_gives_the_same_probabilities_whatever_it_keeps_of_the_solution(tmp_path):
    strategy, (x, _) = make(BestPrompt, plugins=[ClassStatisticsPlugin(4)]), colour_images(seed=3)
    strategy.train(colour_benchmark().train_stream)
    strategy.save(tmp_path / "unsolved")
    strategy.model(x)
    strategy.save(tmp_path / "solved")
    state = read_checkpoint(tmp_path / "solved")
    assert 0 < state["leverage"] < 1
    (tmp_path / "earlier").mkdir()
    write_checkpoint(tmp_path / "earlier", state | {"leverage": None})
    first, *others = (load_model(path, backbone=tiny_vit()) for path in tmp_path.iterdir())
    for model in others:
        assert_close(model.probabilities(x), first.probabilities(x))


def test_predict_prints_a_row_for_each_of_the_top_classes(backbone_name, tmp_path, capsys):
    strategy = make(SimpleCIL, backbone=backbone_name)
    strategy.train(colour_benchmark().train_stream)
    strategy.save(tmp_path)
    image = colour_images(per_class=1)[0][2]
    to_pil_image(image).save(file := tmp_path / "yellow.png")
    main(["predict", str(tmp_path), str(file), "--top-k", "3"])
    header, *rows = csv.reader(capsys.readouterr().out.splitlines())
    chances, labels = load_model(tmp_path).probabilities(image)[0].topk(3)
    assert (header, rows[0][:2]) == (["image", "class", "probability"], [str(file), "2"])
    assert [int(row[1]) for row in rows] == labels.tolist()
    assert [float(row[2]) for row in rows] == pytest.approx(chances.tolist(), abs=1e-4)
    with pytest.raises(SystemExit):
        main(["predict", str(tmp_path), str(file), "--top-k", "0"])


def test_a_comparisons_folder_names_its_runs(tmp_path):
    for run in ("best/seed0", "best/seed1", "naive/seed0"):
        (tmp_path / run).mkdir(parents=True)
        (tmp_path / run / "run.json").write_text(json.dumps({"data": "d", "out": run}, indent=2))
        if run.startswith("best"):
            make(SinglePrompt).save(tmp_path / run / "checkpoint")
    for command in (["export", "m.pt2"], ["teach", "--data", "d", "--out", f"{tmp_path}/new"]):
        with pytest.raises(SystemExit) as error:
            main([command[0], str(tmp_path), *command[1:]])
        assert str(error.value).split("\n  ")[1:] == [f"{tmp_path}/best/seed{i}" for i in (0, 1)]
        assert "when its first task ends" not in str(error.value)
    for folder, cause in (
        ("naive", "when its first task ends"),
        ("naive/seed0", "when its first task ends"),
        ("x", "not exist"),
    ):
        with pytest.raises(FileNotFoundError, match=cause):
            load_model(tmp_path / folder)
