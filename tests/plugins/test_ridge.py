import pytest
import torch
from torch.testing import assert_close

from avl_prompts.heads.ridge import PENALTIES, Triangle, fit_ridge


def test_a_triangle_holds_half_of_the_sum_of_outer_products():
    rows, triangle = torch.randn(30, 1100), Triangle(1100)
    for part in rows.split(8):
        triangle.add(part)
    assert_close(triangle.square(), rows.T @ rows, atol=1e-4, rtol=0)
    assert len(triangle.values) < 0.62 * 1100**2


@pytest.mark.parametrize("noise", [0.5, 3])
@pytest.mark.parametrize("images", [12, 60, 200, 2000])
def test_it_is_as_good_as_a_search_of_the_whole_spectrum_in_fp64(images, noise):
    labels = torch.arange(images) % 6
    features = torch.randn(6, 40)[labels] + noise * torch.randn(images, 40)
    x, y = (features @ torch.randn(40, 700)).relu(), torch.eye(6)[labels]
    ridge = fit_ridge(x.T @ x, x.T @ y, images, images, images)
    u, s, vt = torch.linalg.svd(x.double(), full_matrices=False)

    def exact(penalty):
        weight = vt.T @ ((s / (s**2 + penalty))[:, None] * (u.T @ y.double()))
        freedom = (s**2 / (s**2 + penalty)).sum().item()
        error = (y - x.double() @ weight).square().sum().item() / (images - freedom) ** 2
        return error, freedom, weight

    error, freedom, weight = exact(ridge.penalty)
    assert error < 1.02 * min(exact(share * s.square().sum() / 700)[0] for share in PENALTIES)
    assert ridge.freedom == pytest.approx(freedom, rel=0.03)
    assert (ridge.weight - weight).norm() < 1e-3 * weight.norm()
