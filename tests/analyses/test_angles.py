import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from avl_prompts.analyses import (
    angles_by_task_gap,
    corresponding_angles,
    eigenspace,
    eigenspace_alignment,
    weighted_projection_angles,
)

# Their second moment is diag(9, 4, 1), so the eigenvectors are the axes.
AXES = math.sqrt(3) * torch.tensor([3.0, 2.0, 1.0], dtype=torch.float64).diag()


def turned(angle):
    """The features, rotated in the plane of their first two eigenvectors."""
    c, s = math.cos(angle), math.sin(angle)
    return AXES @ torch.tensor([[c, s, 0], [-s, c, 0], [0, 0, 1]], dtype=torch.float64)


def test_the_space_is_that_of_the_uncentred_second_moment():
    features = 2 + torch.randn(40, 6, dtype=torch.float64)
    moment = features.numpy().T @ features.numpy() / 40
    values, vectors = (part.numpy() for part in eigenspace(features))
    assert values == pytest.approx(np.linalg.eigvalsh(moment)[::-1])
    assert moment @ vectors == pytest.approx(vectors * values)


@settings(max_examples=20)
@given(st.integers(1, 30), st.integers(1, 12), st.integers(0, 100))
def test_identical_spaces_score_1_whatever_the_signs_order_and_scale(images, width, seed):
    generator = torch.Generator().manual_seed(seed)
    features = torch.randn(images, width, generator=generator, dtype=torch.float64)
    same = -3 * features.flip(0)
    for measure in (corresponding_angles, weighted_projection_angles, eigenspace_alignment):
        assert measure(features, same).tolist() == pytest.approx([1] * min(images, width))


@pytest.mark.parametrize("angle", [0.3, 1.2, 2.5])
@pytest.mark.parametrize("flips", [False, True])
def test_a_known_rotation_whatever_signs_the_solver_picks(angle, flips, monkeypatch):
    svd, signs = torch.linalg.svd, iter([[1, -1, 1], [-1, -1, -1], [-1, 1, 1], [1, 1, -1]])

    def flipping(*args, **kwargs):
        u, singular, rows = svd(*args, **kwargs)
        return u, singular, rows * torch.tensor(next(signs))[:, None]

    if flips:
        monkeypatch.setattr(torch.linalg, "svd", flipping)
    c, s = math.cos(angle), math.sin(angle)
    assert corresponding_angles(AXES, turned(angle)).tolist() == pytest.approx([abs(c), abs(c), 1])
    weighted = [(9 * x * x + 4 * y * y) / math.hypot(9 * x, 4 * y) for x, y in ((c, s), (s, c))]
    assert weighted_projection_angles(AXES, turned(angle)).tolist() == pytest.approx([*weighted, 1])


def test_gaps_average_every_pair_that_far_apart():
    gaps = angles_by_task_gap([turned(angle) for angle in (0, 0.1, 0.4, 1.0)])
    steps = {1: (0.1, 0.3, 0.6), 2: (0.4, 0.9), 3: (1.0,)}
    assert list(gaps) == [1, 2, 3]
    for gap, angles in steps.items():
        mean = sum(map(math.cos, angles)) / len(angles)
        assert gaps[gap].tolist() == pytest.approx([mean, mean, 1])
    assert angles_by_task_gap([AXES]) == {}


def test_alignment_tests_the_projectors_eigenvectors_against_the_predictors_space():
    predicted = turned(0.5)[:1]  # Of rank one, so that it maps every vector onto its direction.
    assert eigenspace_alignment(AXES, predicted).tolist() == pytest.approx([math.cos(0.5)])
    assert_close(eigenspace_alignment(AXES, AXES * torch.tensor([1, 5, 2])), torch.ones(3).double())


def test_a_direction_that_the_reference_lacks_scores_0():
    assert weighted_projection_angles(AXES[:1], AXES[1:]).tolist() == [0]


@pytest.mark.parametrize(
    ("features", "message"),
    [
        (torch.ones(3), "must be \\(images, width\\)"),
        (torch.zeros(2, 3), "not all zero"),
        (torch.full((2, 3), torch.nan), "must be finite"),
        (torch.ones(2, 4), r"widths \[3, 4\]"),
    ],
)
def test_bad_features(features, message):
    with pytest.raises(ValueError, match=message):
        corresponding_angles(AXES, features)
