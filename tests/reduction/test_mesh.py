import pytest
import torch

from tests import reference
from tests.reduction.contract import DTYPES, TOLERANCE
from torchkreg.functional import kernel_average
from torchkreg.reduction import mesh


@pytest.fixture
def meshes(monkeypatch):
    """Make a mesh worthwhile for small jobs, and list those that are used."""
    used, average = [], mesh.average
    monkeypatch.setitem(mesh.LEAST_PAIRS, "cpu", 0)
    monkeypatch.setattr(mesh, "GAIN", 0.001)
    monkeypatch.setattr(mesh, "average", lambda *arguments: used.append(arguments[0]) or average(*arguments))
    return used


@DTYPES
@pytest.mark.parametrize("seed", range(15))
def test_the_mesh_changes_no_value_or_gradient(meshes, seed, dtype):
    torch.manual_seed(seed)
    width, offset = 1 + seed % 3, [0, 300][seed % 2]
    bandwidth = torch.tensor([0.02, 0.1, 1.5][width - 1] * (1 + seed / 9), dtype=torch.float64)
    points = (torch.rand(600, width) ** 3 + offset).to(dtype)
    query = torch.cat([points[:150], offset + (bandwidth * 6 * torch.randn(50, width)).to(dtype)])
    values = torch.randn(600, 2, dtype=dtype) + seed
    options = {"weights": 10 ** (4 * torch.rand(600, dtype=dtype))} if seed % 4 == 1 else {}
    if seed >= 3:
        options |= {"query_groups": torch.arange(200) - 20 * (seed > 5), "point_groups": torch.arange(600)}
    if (
        seed >= 9
    ):  # Unsorted groups of many sizes, one too large to subtract, and some that only queries have.
        groups = (7 * torch.randint(-60, 60, (650,))).masked_fill(torch.rand(650) < 0.15, 1)
        groups[640:] = torch.tensor([-1000, 1000]).repeat(5)
        options |= {"query_groups": torch.cat([groups[:150], groups[600:]]), "point_groups": groups[:600]}
    leaves = [
        t.requires_grad_()
        for t in (query, points, values, bandwidth, *list(options.values())[: seed % 4 == 1])
    ]
    ours, theirs = (f(*leaves[:4], **options) for f in (kernel_average, reference.kernel_average))
    assert len(meshes) == 1
    tolerance = TOLERANCE[dtype]
    assert (ours[0] - theirs[0]).abs().max() <= tolerance * (values.max() - values.min())
    torch.testing.assert_close(ours[1].double(), theirs[1], rtol=tolerance, atol=2 * tolerance)
    a, b = torch.randn_like(theirs[0]), torch.randn_like(theirs[1])
    got, wanted = (
        torch.autograd.grad((m * a).sum() + (mass * b).sum(), leaves) for m, mass in (ours, theirs)
    )
    for first, second in zip(got, wanted, strict=True):
        assert (first - second).abs().max() <= 30 * tolerance * second.abs().max()


def test_what_a_mesh_cannot_serve_is_reduced_directly(meshes):
    points, groups = torch.rand(300, 1), torch.arange(300) // 100
    kernel_average(points, points, points, 0.1, query_groups=groups, point_groups=groups)
    kernel_average(points, points, points, 0.1, kernel="laplace")
    kernel_average(points + 1e6, points + 1e6, points, 0.1)  # Its nodes would not be float32 numbers.
    assert not meshes


def test_a_large_job_in_one_dimension_takes_the_mesh_by_default(monkeypatch):
    sizes, average = [], mesh.average
    monkeypatch.setattr(mesh, "average", lambda *a: sizes.append(len(a[0].nodes)) or average(*a))
    points, values = torch.rand(20_000, 1), torch.randn(20_000, 1)
    mean = kernel_average(points, points, values, 0.01).mean
    assert 100 < sizes[0] < 300
    assert (mean[:50] - reference.kernel_average(points[:50], points, values, 0.01)[0]).abs().max() < 1e-6
