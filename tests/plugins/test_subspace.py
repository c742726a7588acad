import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

from avl_prompts.plugins.projection.basis import Subspace, gram_matrix, stacked, summed


def random_rows(rng, count, dim):
    """Uncentred rows whose spread differs widely between directions."""
    rotation = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    return (rng.normal(size=(count, dim)) + 0.5) * 10 ** rng.uniform(-2, 1, dim) @ rotation


def gram(rows):
    return gram_matrix(torch.as_tensor(rows)[None])


def learn(tasks, threshold):
    subspace = Subspace(1, tasks[0].shape[1])
    for rows in tasks:
        subspace.extend(gram(rows), threshold)
    return subspace.basis[0].numpy()


cases = given(
    seed=st.integers(0, 2**32),
    dim=st.integers(1, 12),
    counts=st.lists(st.integers(1, 30), min_size=1, max_size=4),
    threshold=st.floats(0.01, 0.999),
)


@cases
def test_the_basis_is_orthonormal_and_the_smallest_that_suffices(seed, dim, counts, threshold):
    rng, subspace = np.random.default_rng(seed), Subspace(1, dim)
    for count in counts:
        rows, old = random_rows(rng, count, dim), subspace.basis[0].numpy()
        reported = subspace.extend(gram(rows), threshold).item()
        new, total = subspace.basis[0].numpy(), (rows**2).sum()
        np.testing.assert_allclose(new.T @ new, np.eye(new.shape[1]), atol=1e-10)
        np.testing.assert_array_equal(new[:, : old.shape[1]], old)
        assert reported == pytest.approx(((rows @ new) ** 2).sum() / total)
        assert reported >= threshold - 1e-9
        if added := new.shape[1] - old.shape[1]:
            # No choice of one direction fewer beats the residual's leading singular vectors.
            singular = np.linalg.svd(rows - rows @ old @ old.T, compute_uv=False)
            best = ((rows @ old) ** 2).sum() + (singular[: added - 1] ** 2).sum()
            assert best / total < threshold


@cases
def test_the_basis_ignores_sample_order_and_count(seed, dim, counts, threshold):
    rng = np.random.default_rng(seed)
    tasks = [random_rows(rng, count, dim) for count in counts]
    basis = learn(tasks, threshold)
    other = learn([rng.permutation(np.tile(rows, (3, 1))) for rows in tasks], threshold)
    np.testing.assert_allclose(other @ other.T, basis @ basis.T, atol=1e-6)


def test_a_threshold_of_one_takes_the_span_and_no_noise():
    rows = (torch.randn(200, 3) @ torch.randn(3, 16)).numpy()
    assert learn([rows], 1.0).shape == (16, 3)
    assert learn([rows, rows[:50]], 1.0).shape == (16, 3)
    assert learn([rows, np.eye(16), rows], 1.0).shape == (16, 16)


def test_groups_keep_their_own_ranks():
    subspace = Subspace(3, 3)
    energies = torch.tensor([[8.0, 1, 1], [1, 5, 4], [0, 0, 0]], dtype=torch.float64)
    explained = subspace.extend(energies.diag_embed(), 0.8)
    assert subspace.ranks == [1, 2, 0]
    assert explained.tolist() == pytest.approx([0.8, 0.9, 0])
    parts = (subspace.basis @ subspace.basis.mT).sum(dim=1)
    assert_close(parts, torch.tensor([[1, 0, 0], [0, 1, 1], [0, 0, 0]], dtype=torch.float64))


def test_stacking_protects_each_source_and_summing_only_their_sum():
    grams = [gram(np.array([[100.0, 0, 0]] * 7)), gram(np.array([[0, -0.1, 0]]))]
    assert_close(stacked(grams)[0], torch.tensor([1.0, 1, 0]).diag().double())
    assert_close(summed(grams), gram(np.array([[1.0, 1, 0]])))


def test_summing_compresses_to_the_lower_rank():
    grams = [gram(np.array([[4.0, 0, 0], [0, 3, 0]])), gram(np.array([[0, 0, 2.0]]))]
    assert_close(summed(grams), gram(np.array([[0.8, 0, 1]])))


def test_a_random_basis_has_the_same_ranks_and_keeps_its_directions_as_they_grow():
    subspace = Subspace(2, 4)
    energies = torch.tensor([[9.0, 1, 1, 1], [1, 1, 1, 1]], dtype=torch.float64)
    subspace.extend(energies.diag_embed(), 0.5)
    first = subspace.random_basis(seed=0)
    assert torch.allclose(first.mT @ first, torch.tensor([[1.0, 0], [1, 1]]).diag_embed().double())
    assert first[0, :, 0].abs().max() < 0.99  # The real basis is the first axis.
    subspace.extend(energies.diag_embed(), 0.9)
    assert torch.equal(subspace.random_basis(seed=0)[..., 0], first[..., 0])
