"""Each loss against its formula, written out number by number without torch."""

import doctest
import math
from statistics import correlation, covariance, fmean, variance

import pytest
import torch

from avl_prompts import losses
from avl_prompts.plugins.contrast import LOSSES

A = [[1.0, 0.2, -2.0], [0.5, 0.1, 3.0], [-1.5, -0.4, 0.5], [2.0, 0.6, 1.0]]
B = [[0.7, 1.0, -1.0], [0.1, -2.0, 2.5], [-1.0, 0.3, 0.0], [0.4, 1.5, -0.5]]
PAIRS = list(zip(A, B, strict=True))
COLUMNS_A, COLUMNS_B = list(zip(*A, strict=True)), list(zip(*B, strict=True))
OFF_DIAGONAL = [(i, j) for i in range(3) for j in range(3) if i != j]


def value(loss):
    return loss(torch.tensor(A), torch.tensor(B)).item()


def unit(row):
    return [x / math.hypot(*row) for x in row]


def cosine(a, b):
    return sum(x * y for x, y in zip(unit(a), unit(b), strict=True))


def test_simsiam():
    assert value(losses.SimSiamLoss()) == pytest.approx(-fmean(cosine(*pair) for pair in PAIRS))


def test_infonce():
    def own_share(a, b):
        return math.exp(cosine(a, b) / 0.1) / sum(math.exp(cosine(a, other) / 0.1) for other in B)

    expected = -fmean(math.log(own_share(*pair)) for pair in PAIRS)
    assert value(losses.InfoNCELoss()) == pytest.approx(expected, rel=1e-5)


def test_barlow_twins():
    c = [[correlation(a, b) for b in COLUMNS_B] for a in COLUMNS_A]
    on = sum((1 - c[i][i]) ** 2 for i in range(3))
    off = sum(c[i][j] ** 2 for i, j in OFF_DIAGONAL)
    assert value(losses.BarlowTwinsLoss()) == pytest.approx(on + 0.005 * off, rel=2e-4)
    assert value(losses.BarlowTwinsLoss(1.0)) == pytest.approx(on + off, rel=2e-4)


def test_vicreg():
    error = fmean((x - y) ** 2 for a, b in PAIRS for x, y in zip(a, b, strict=True))
    sides = (COLUMNS_A, COLUMNS_B)
    hinge = sum(fmean(max(0, 1 - math.sqrt(variance(c) + 1e-4)) for c in side) for side in sides)
    off = sum(covariance(side[i], side[j]) ** 2 / 3 for side in sides for i, j in OFF_DIAGONAL)
    assert hinge > 0
    assert value(losses.VICRegLoss()) == pytest.approx(25 * error + 25 * hinge + off)
    assert value(losses.VICRegLoss(2, 3, 5)) == pytest.approx(2 * error + 3 * hinge + 5 * off)


def test_podnet():
    expected = fmean(math.dist(unit(a), unit(b)) ** 2 for a, b in PAIRS)
    assert value(losses.PODNetLoss()) == pytest.approx(expected)


def test_vid_is_a_gaussian_likelihood():
    def density(x, mean):
        return math.exp(-((x - mean) ** 2) / (2 * 5)) / math.sqrt(2 * math.pi * 5)

    loss = losses.VIDLoss(3)
    with torch.no_grad():
        loss.weight *= 2
        loss.bias += 1
    logs = [math.log(density(y, 2 * x + 1)) for a, b in PAIRS for x, y in zip(a, b, strict=True)]
    assert value(loss) == pytest.approx(-fmean(logs) - math.log(2 * math.pi) / 2, rel=1e-5)


def test_afc_weighs_channels_by_the_gradients_before_the_last_consolidation():
    loss = losses.AFCLoss(3)

    def observe(images, slopes):
        features = torch.ones(images, 3, requires_grad=True)
        loss.observe(features, (features @ torch.tensor(slopes)).mean())

    def expected(weights):
        return fmean(
            sum(w * (x - y) ** 2 for w, x, y in zip(weights, unit(a), unit(b), strict=True))
            for a, b in PAIRS
        )

    observe(2, [1.0, 2.0, 0.0])
    observe(1, [0.0, 0.0, 1.0])
    assert value(loss) == pytest.approx(expected([1, 1, 1]))
    loss.consolidate()
    observe(5, [9.0, 0.0, 0.0])
    assert value(loss) == pytest.approx(expected([3 * 2 / 11, 3 * 8 / 11, 3 * 1 / 11]))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("batch", [torch.ones(1, 3), torch.ones(4, 3), torch.zeros(2, 3)])
def test_degenerate_batches_have_finite_losses_and_gradients(name, batch):
    prediction = batch.clone().requires_grad_()
    loss = LOSSES[name](3)(prediction, batch)
    loss.backward()
    assert loss.shape == ()
    assert loss.isfinite()
    assert prediction.grad.isfinite().all()


def test_the_docstrings_examples():
    failed, attempted = doctest.testmod(losses)
    assert (failed, attempted >= 6) == (0, True)
