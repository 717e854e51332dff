"""What every tile loop must do. A subclass names the loop and the device."""

from importlib import import_module

import pytest
import torch

from tests import reference
from torchkreg.core.kernels import KERNELS
from torchkreg.functional import kernel_average
from torchkreg.reduction import fused

TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-10}
DTYPES = pytest.mark.parametrize("dtype", list(TOLERANCE), ids=["float32", "float64"])


def clustered(n, width, dtype, bandwidth, offset=0.0):
    """Points a few bandwidths from one of eight centres, which lie about 1 apart."""
    centres = (
        torch.randn(8, width, generator=torch.Generator().manual_seed(1), dtype=torch.float64) / width**0.5
    )
    noise = 2 * bandwidth * torch.randn(n, width, dtype=torch.float64) / width**0.5
    return (centres[torch.randint(8, (n,))] + noise + offset).to(dtype)


class LoopContract:
    loop = None
    device = "cpu"

    @pytest.fixture(autouse=True)
    def _watch(self, monkeypatch):
        """Record the first argument of each call into the loop, so that tests can tell which path ran."""
        self.calls = []
        module = import_module(f"torchkreg.reduction.{self.loop}_loop")
        for name in ("average", "backward"):
            if function := getattr(module, name, None):
                monkeypatch.setattr(module, name, lambda *a, f=function: self.calls.append(a[0]) or f(*a))

    def check(self, query, points, values, bandwidth, gradients=True, kernel="gaussian", **options):
        tolerance = TOLERANCE[query.dtype]
        options = {name: tensor.to(self.device) for name, tensor in options.items()}
        bandwidth = torch.as_tensor(bandwidth, dtype=torch.float64)
        inputs = [t.to(self.device).clone().requires_grad_() for t in (query, points, values, bandwidth)]
        leaves = inputs + ([options["weights"].requires_grad_()] if "weights" in options else [])
        mean, log_mass = kernel_average(*inputs, kernel=kernel, loop=self.loop, **options)
        expected, expected_log_mass = reference.kernel_average(*inputs, kernel=kernel, **options)
        assert self.calls, f"the {self.loop} loop did not run"
        assert mean.dtype == log_mass.dtype == query.dtype
        assert (mean - expected).abs().max() <= tolerance * (values.max() - values.min())
        torch.testing.assert_close(log_mass.double(), expected_log_mass, rtol=tolerance, atol=2 * tolerance)
        if gradients:
            a, b = (
                torch.randn_like(expected),
                torch.randn_like(expected_log_mass) / (1 + log_mass.detach().abs()),
            )
            got = torch.autograd.grad((mean * a).sum() + (log_mass * b).sum(), leaves)
            wanted = torch.autograd.grad((expected * a).sum() + (expected_log_mass * b).sum(), leaves)
            for leaf, ours, theirs in zip(leaves, got, wanted, strict=True):
                assert ours.shape == leaf.shape
                assert (ours - theirs).abs().max() <= 30 * tolerance * theirs.abs().max()

    @DTYPES
    @pytest.mark.parametrize("kernel", KERNELS)
    def test_each_kernel_with_weights_and_groups(self, kernel, dtype):
        query, points = reference.sphere(37, 3, dtype=dtype), reference.sphere(150, 3, dtype=dtype)
        groups = {"query_groups": torch.randint(5, (37,)), "point_groups": torch.randint(5, (150,))}
        weights = torch.rand(150, dtype=dtype) + 0.1
        self.check(
            query, points, torch.randn(150, 2, dtype=dtype), 0.45, kernel=kernel, weights=weights, **groups
        )

    @pytest.mark.parametrize(
        ("m", "n", "width", "outputs"),
        [(1, 2, 1, 1), (1, 700, 2, 1), (65, 129, 5, 7), (67, 90, 17, 1), (70, 131, 131, 70)],
    )
    def test_odd_shapes(self, m, n, width, outputs):
        query, points = torch.randn(m, width) / width**0.5, torch.randn(n, width) / width**0.5
        self.check(query, points, torch.randn(n, outputs), 0.6)

    def test_batches_broadcast_and_have_their_own_bandwidths(self):
        bandwidth = torch.tensor([[0.03], [0.7]])
        self.check(torch.randn(2, 3, 9, 2), torch.randn(3, 21, 2), torch.randn(2, 1, 21, 2), bandwidth)

    @DTYPES
    @pytest.mark.parametrize("width", [2, 32, 200])
    @pytest.mark.parametrize(("bandwidth", "offset"), [(1e-1, 1e3), (1e-2, 0), (1e-4, 10)])
    def test_small_bandwidths_and_offsets(self, width, bandwidth, offset, dtype):
        query, points = (clustered(n, width, dtype, bandwidth, offset) for n in (70, 200))
        self.check(query, points, torch.randn(200, 1, dtype=dtype), bandwidth)

    @pytest.mark.parametrize("kernel", ["gaussian", "laplace", "tricube"])
    def test_distant_queries_between_two_points(self, kernel):
        """Their weights hang on the difference of two huge logits, which float32 cannot hold."""
        query = torch.stack([1e-6 * torch.randn(40), 1 + torch.rand(40)], 1)
        query[::3] = torch.tensor([0.9995, 0.0])
        points, values = torch.tensor([[-1.0, 0.0], [1.0, 0.0]]), torch.tensor([[0.0], [1.0]])
        self.check(query, points, values, 1e-3, gradients=False, kernel=kernel)

    @pytest.mark.parametrize("scale", [1e-25, 1e25])
    def test_extreme_scales(self, scale):
        self.check(torch.randn(20, 4) * scale, torch.randn(50, 4) * scale, torch.randn(50, 1), 0.7 * scale)

    def test_zero_and_wildly_unequal_weights(self):
        weights = 10 ** (30 * torch.rand(90) - 15)
        weights[::4] = 0
        query, points, values = torch.randn(30, 2), torch.randn(90, 2), torch.randn(90, 1)
        self.check(query, points, values, 0.1, gradients=False, weights=weights)

    def test_group_ids_of_any_size(self):
        ids, points = torch.tensor([-5, 2**40, 2**40 + 1, 2**24, 2**24 + 1]).repeat(6), torch.randn(30, 2)
        self.check(points, points, torch.randn(30, 1), 0.5, query_groups=ids, point_groups=ids)

    @pytest.mark.parametrize("kernel", ["laplace", "matern32"])
    def test_queries_on_support_points(self, kernel):
        points = torch.randn(25, 3)
        self.check(points, points, torch.randn(25, 1), 0.8, kernel=kernel)

    def test_a_query_with_no_support_is_an_error_or_nan(self):
        points, ids = (
            torch.randn(3, 2, device=self.device),
            torch.zeros(3, dtype=torch.long, device=self.device),
        )
        options = {
            "query_groups": ids + torch.arange(3, device=self.device),
            "point_groups": ids,
            "loop": self.loop,
        }
        with pytest.raises(ValueError, match="row 0 has no support"):
            kernel_average(points, points, points, 1.0, **options)
        mean, log_mass = kernel_average(
            points.requires_grad_(), points, points, 1.0, validate=False, **options
        )
        assert mean.isnan().any(1).tolist() == (log_mass == -torch.inf).tolist() == [True, False, False]
        assert torch.autograd.grad(mean[1:].sum(), points)[0].isfinite().all()


class FusedLoopContract(LoopContract):
    plan_seeds = range(12)

    @pytest.fixture
    def planned(self, monkeypatch):
        monkeypatch.setitem(fused.PLAN_SIZE, self.device, (0, 0))
        monkeypatch.setattr(fused.plan, "pays", lambda *_: True)

    def test_only_distant_queries_are_reduced_in_float64(self):
        points = torch.rand(200, 2)
        query = torch.cat([points[:30], torch.full((3, 2), 5.0)])
        self.check(query, points, torch.randn(200, 1), 0.1)
        passes = [(call.scale.dtype, int(call.rows.count)) for call in self.calls[:2]]
        assert passes == [(torch.float32, 33), (torch.float64, 3)]

    @pytest.mark.parametrize(("bandwidth", "expands"), [(0.4, True), (0.1, False)])
    def test_wide_inputs_use_the_expansion_only_while_it_is_safe(self, bandwidth, expands):
        self.check(
            reference.sphere(70, 48) + 100, reference.sphere(200, 48) + 100, torch.randn(200, 1), bandwidth
        )
        assert bool(self.calls[0].expand) == expands

    @pytest.mark.usefixtures("planned")
    def test_the_plan_changes_no_result(self):
        for seed in self.plan_seeds:
            torch.manual_seed(seed)
            dtype, width = [torch.float32, torch.float64][seed % 5 == 4], [3, 1, 2, 20][seed % 4]
            m, n, bandwidth = 100 + 37 * seed, 1030 + 211 * seed, 10 ** -(1 + 2 * torch.rand(()).item())
            query, points = (clustered(size, width, dtype, 5 * bandwidth) for size in (m, n))
            query[:7] += torch.randn(7, width)
            options = {"weights": 10 ** (8 * torch.rand(n, dtype=dtype))} if seed % 2 else {}
            if seed % 3 == 0:  # Whole neighbourhoods are left out.
                options |= {
                    "query_groups": (4 * query[:, 0]).long(),
                    "point_groups": (4 * points[:, 0]).long(),
                }
            self.calls.clear()
            kernel = ["gaussian", "gaussian", "gaussian", "matern32", "gaussian", "epanechnikov"][seed % 6]
            self.check(query, points, torch.randn(n, 2, dtype=dtype), bandwidth, kernel=kernel, **options)
            assert self.calls[0].tree is not None

    @pytest.mark.usefixtures("planned")
    def test_the_plan_really_skips(self):
        """A NaN planted in the far end of the ordered support must never be read."""
        points = torch.linspace(0, 1, 2048, device=self.device)[:, None]
        kernel_average(points[:40], points, points, 0.002, loop=self.loop)
        visit = self.calls[0]
        visit.columns.features[visit.columns.points > 0.6 * visit.columns.points.max()] = torch.nan
        assert import_module(f"torchkreg.reduction.{self.loop}_loop").average(visit)[0].isfinite().all()
