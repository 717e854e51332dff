"""Singular covariances are refused wherever they enter, and those in odd units are not."""

import pytest
import torch

import torchkreg as tk
from tests import shared_data
from torchkreg.embeddings import Cholesky, LogEuclidean
from torchkreg.manifolds import Euclidean, OutputSpace, ProductManifold, Scaled, SymmetricPositiveDefinite

SPD = SymmetricPositiveDefinite()
ENTRIES = {
    "target": lambda x: OutputSpace(SPD).check(x, "y"),
    "factor": lambda x: OutputSpace(ProductManifold((Euclidean(), 1), (Scaled(SPD, 2), x.shape[1:]))).check(
        torch.nn.functional.pad(x.flatten(1), (1, 0)), "y"
    ),
    "frechet": lambda x: tk.frechet_mean(SPD, x),
    "logarithm": LogEuclidean(),
    "flat": lambda x: LogEuclidean(x.shape[-1], flat=True)(x.flatten(1)),
    "cholesky": Cholesky(),
}
entries = pytest.mark.parametrize("enter", ENTRIES.values(), ids=ENTRIES)


def covariance(size, rank, dtype, samples=2000):
    summed = torch.promote_types(dtype, torch.float32)
    mixing = torch.linalg.qr(torch.randn(size, rank, dtype=summed)).Q.T
    return torch.cov((torch.randn(samples, rank, dtype=summed) @ mixing).T).to(dtype)


@entries
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [2, 3, 20])
def test_singular_covariances_are_refused(enter, dtype, size):
    regular = covariance(size, size, dtype)
    assert enter(regular[None]).isfinite().all()
    for singular in [0 * regular, *(covariance(size, size - 1, dtype) for _ in range(30))]:
        with pytest.raises(ValueError, match=r"row 1.* is singular"):
            enter(torch.stack([regular, singular]))


@entries
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("size", [3, 40])
def test_variables_may_have_very_different_units(enter, dtype, size):
    units = torch.logspace(-13, -4, size, dtype=torch.float64)[torch.randperm(size)]
    matrices = torch.stack([covariance(size, size, torch.float64) for _ in range(3)]) * units.outer(units)
    assert enter(matrices.to(dtype)).isfinite().all()


@pytest.mark.parametrize("size", [3, 40])
def test_small_units_keep_their_digits(size):
    units = torch.logspace(-13, -4, size, dtype=torch.float64)[torch.randperm(size)]
    unitless, output = covariance(size, size, torch.float64), OutputSpace(SPD)
    back = output.project(output.embed(unitless * units.outer(units)), unitless.shape)
    torch.testing.assert_close(back / units.outer(units), unitless, atol=1e-5, rtol=0)


@pytest.mark.parametrize("name", ["erp_covariances.npz", "connectomes.npz"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_real_covariances_pass(name, dtype):
    matrices = next(torch.from_numpy(array) for array in shared_data.load(name).values() if array.ndim == 3)
    for entry in "target", "logarithm", "cholesky":
        assert ENTRIES[entry](matrices.to(dtype)).isfinite().all()
