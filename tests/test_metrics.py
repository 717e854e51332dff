import math

import geoopt
import pytest
import torch
from torchmetrics import R2Score

from tests.reference import sphere
from torchkreg import manifolds
from torchkreg.metrics import GeodesicError, GeodesicR2


@pytest.mark.parametrize(
    ("average", "expected"), [("rms", math.sqrt(0.38 / 3)), ("mean", 1 / 3), ("squared", 0.38 / 3)]
)
def test_error_is_over_all_rows_however_they_are_batched(average, expected):
    angles = torch.tensor([0.2, 0.3, 0.5], dtype=torch.float64)
    predictions, targets = torch.stack([angles.cos(), angles.sin()], 1), torch.eye(2)[[0, 0, 0]]
    error = GeodesicError(geoopt.Sphere(), average)
    for rows in (slice(0, 1), slice(1, 1), slice(1, 3)):
        error.update(predictions[rows], targets[rows])
    assert error.compute().item() == pytest.approx(expected, rel=1e-12)


def test_error_of_equal_float32_points_is_zero():
    points = sphere(2, 50, 3)
    assert GeodesicError(geoopt.Sphere())(points, points) == 0


def test_angles_may_be_scalars_and_wrap_around():
    error = GeodesicError(manifolds.Torus(degrees=True), "mean")
    assert error(torch.tensor([359.0, 10.0]), torch.tensor([1.0, 14.0])).item() == pytest.approx(3)


def test_r2_on_matrices_is_about_their_frechet_mean():
    logs = torch.tensor([[0.0, 0.0], [2.0, 0.0], [4.0, 3.0]], dtype=torch.float64)
    r2 = GeodesicR2(geoopt.SymmetricPositiveDefinite())
    r2.update(torch.diag_embed((logs[:1] + 0.5).exp()), torch.diag_embed(logs[:1].exp()))
    r2.update(torch.diag_embed((logs[1:] + 0.5).exp()), torch.diag_embed(logs[1:].exp()))
    assert r2.compute().item() == pytest.approx(1 - 1.5 / 14, rel=1e-9)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e4, 1), (0, 1e-6)])
def test_flat_r2_is_right_at_any_offset_and_scale(offset, scale):
    noisy = torch.randn(500, 2) + torch.tensor([0, 0.5])[:, None, None] * torch.randn(500, 2)
    targets, predictions = noisy * scale + offset
    reference = R2Score(multioutput="variance_weighted").set_dtype(torch.float64)
    expected = reference((predictions.double() - offset) / scale, (targets.double() - offset) / scale)
    assert GeodesicR2(geoopt.Euclidean())(predictions, targets).item() == pytest.approx(
        expected.item(), rel=1e-9
    )


def test_r2_of_constant_targets():
    targets = torch.ones(3, 1)
    assert GeodesicR2(geoopt.Euclidean())(targets, targets) == 1
    assert GeodesicR2(geoopt.Euclidean())(2 * targets, targets) == 0


def test_bad_input_is_named():
    error = GeodesicError(geoopt.Sphere())
    with pytest.raises(ValueError, match=r"predictions has shape \(4, 3\)"):
        error(sphere(4, 3), sphere(1, 3))
    with pytest.raises(ValueError, match=r"targets: row 0 .*is not on the Sphere"):
        error(sphere(4, 3), 2 * sphere(4, 3))
    with pytest.raises(ValueError, match="average must be"):
        GeodesicError(geoopt.Sphere(), "median")
