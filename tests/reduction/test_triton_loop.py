"""The Triton loop's values and gradients, in the interpreter and on a card."""

from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")

from tests import reference
from tests.reduction.contract import DTYPES, FusedLoopContract
from tests.reduction.triton_without_a_gpu import compiling, interpreting
from torchkreg.core.kernels import KERNELS
from torchkreg.functional import kernel_average
from torchkreg.reduction import fused, triton_loop
from torchkreg.reduction.passes import Pass, Side, all_rows
from torchkreg.reduction.triton_loop import splits, variants


class TritonContract(FusedLoopContract):
    loop = "triton"

    @pytest.fixture
    def launches(self, monkeypatch):
        """A function that lists each launch's variant, and how many of its programs summed anything."""
        seen, allocate = [], splits.allocate

        def watched(variant, *args):
            seen.append((variant, allocate(variant, *args)))
            return seen[-1][1]

        monkeypatch.setattr(splits, "allocate", watched)
        return lambda: [(variant, int(part.results[:, :, 0].any(-1).sum())) for variant, part in seen]

    @DTYPES
    def test_few_queries_split_the_support(self, dtype, launches):
        points = torch.rand(700, 2, dtype=dtype).sort(0).values
        self.check(points[::250] + 0.01, points, torch.randn(700, 1, dtype=dtype), 0.2)
        assert launches()[0][1] == 3

    def test_a_few_distant_queries_get_the_programs_of_all(self, monkeypatch, launches):
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # The CPU would list only the distant rows.
        monkeypatch.setattr(splits, "WARPS", 1)
        query = torch.cat([torch.rand(200, 1), torch.tensor([[3.0]])])
        self.check(query, torch.rand(700, 1), torch.randn(700, 1), 0.1, gradients=False)
        assert [(variant.double, busy) for variant, busy in launches()] == [(False, 2), (True, 3)]

    def test_passes_with_nothing_to_do_change_nothing(self, monkeypatch, launches):
        monkeypatch.setattr(torch.Tensor, "is_cpu", False)  # The CPU would not launch them.
        self.check(torch.rand(40, 2), torch.rand(50, 2), torch.randn(50, 1), 0.3)
        assert {busy for variant, busy in launches() if variant.double} == {0}

    @pytest.mark.parametrize(
        ("width", "outputs", "kernel", "bandwidth"),
        [(12, 1, "gaussian", 0.33), (100, 6, "matern32", 0.55), (140, 12, "matern52", 0.42)],
    )
    def test_tensor_cores_keep_the_error_at_the_limit_of_the_expansion(
        self, width, outputs, kernel, bandwidth, launches
    ):
        # Near copies give the largest products, and queries off the sphere the largest norms.
        points = reference.sphere(66, width).repeat(2, 1) + 0.1 * torch.randn(132, width) / width**0.5
        points = torch.nn.functional.normalize(points - points.mean(0), dim=1)
        query = points[:66] * torch.linspace(1, 2, 66)[:, None]
        options = {"query_groups": torch.arange(66), "point_groups": torch.arange(132) % 100}
        options["weights"] = torch.rand(132) + 0.5
        self.check(query, points, torch.randn(132, outputs), bandwidth, kernel=kernel, **options)
        assert {variant.expanded for variant, busy in launches() if busy and not variant.double} == {True}

    def test_each_batch_takes_its_own_method(self, launches):
        query, points = reference.sphere(2, 64, 16), reference.sphere(2, 40, 16)
        self.check(query, points, torch.randn(2, 40, 1), torch.tensor([0.2, 0.6]))
        assert self.calls[0].expand.tolist() == [False, True]
        assert [(variant.expanded, busy) for variant, busy in launches()[:2]] == [(True, 1), (False, 1)]

    def test_queries_past_the_range_of_float16(self):
        query = reference.sphere(64, 16) * torch.logspace(0, 6, 64)[:, None]
        self.check(query, reference.sphere(40, 16), torch.randn(40, 1), 0.6, gradients=False)
        assert self.calls[0].expand.all()

    @DTYPES
    def test_many_outputs_on_narrow_inputs(self, dtype, launches):
        query, points, values = (torch.randn(shape, dtype=dtype) for shape in ((9, 2), (20, 2), (20, 66)))
        self.check(query, points, values, 0.5)
        assert launches()[0][0].chunks == 2

    @pytest.mark.usefixtures("planned")
    def test_the_plan_skips_in_the_backward_pass(self):
        points = torch.linspace(0, 1, 1024, device=self.device)[:, None].requires_grad_()
        query = points[::4].detach().requires_grad_()
        kernel_average(query, points, points, 0.004, loop=self.loop)[0].sum().backward()
        passes = [visit for visit in self.calls if visit.rows.features.numel() and visit.rows.count > 0]
        for visit in passes[:2]:
            visit.columns.features[visit.columns.points[..., 0] > 0.7 * visit.columns.points.max()] = (
                torch.nan
            )
            near = replace(visit, rows=replace(visit.rows, count=visit.rows.count // 8))
            assert triton_loop.backward(near, False)[0][:, : near.rows.count].isfinite().all()
        assert [visit.rows.points.shape[1] for visit in passes[:2]] == [256, 1024]


class TestInterpreted(TritonContract):
    plan_seeds = (0, 1, 4)

    @pytest.fixture(autouse=True)
    def _interpret(self, monkeypatch):
        choose = variants.choose

        def with_long_tiles(name, visit, *args):
            """The interpreter's time goes by instructions, not pairs. Small narrow jobs keep their tiles."""
            variant = choose(name, visit, *args)
            if variant.expanded or (
                variant.points.width <= 5 and variant.features.held and not variant.planned
            ):
                return variant
            rows = variant.tile.rows if visit.rows.points.shape[1] <= 64 else 128 if variant.planned else 256
            return replace(variant, tile=variant.tile._replace(rows=rows, columns=variant.tile.segment))

        monkeypatch.setattr(variants, "choose", with_long_tiles)
        with interpreting():
            yield


@pytest.mark.parametrize("width", [3, 40])
def test_nothing_is_read_back_from_the_device(width, monkeypatch):
    """Meta tensors have no values, so a wait for one raises."""
    monkeypatch.setitem(fused.PLAN_SIZE, "meta", fused.PLAN_SIZE["cuda"])
    inputs = [torch.empty(shape, device="meta") for shape in ((90, width), (70, width), (70, 2), ())]
    with compiling(only=()):
        mean, _ = kernel_average(*(t.requires_grad_() for t in inputs), loop="triton", validate=False)
        gradients = torch.autograd.grad(mean.sum(), inputs)
    assert [gradient.shape for gradient in gradients] == [tensor.shape for tensor in inputs]


@pytest.mark.gpu
class TestOnCard(TritonContract):
    device = "cuda"

    @pytest.mark.parametrize(
        ("m", "n", "width", "outputs", "bandwidth"),
        [
            (3, 2_000_000, 3, 1, 0.1),
            (200_000, 100, 3, 1, 0.3),
            (4001, 9001, 3, 130, 0.3),
            (3001, 5001, 32, 1, 0.3),
            (2001, 3001, 128, 1, 0.3),
            (1001, 2001, 128, 1, 0.2),
            (501, 1001, 1000, 20, 0.3),
        ],
    )
    def test_large_jobs(self, m, n, width, outputs, bandwidth):
        self.check(reference.sphere(m, width), reference.sphere(n, width), torch.randn(n, outputs), bandwidth)

    def test_more_batches_than_a_grid_has_rows(self):
        self.check(torch.randn(70_000, 3, 2), torch.randn(70_000, 5, 2), torch.randn(70_000, 5, 1), 0.8)

    @pytest.mark.parametrize(("width", "bandwidth", "planned"), [(3, 0.01, True), (64, 0.3, False)])
    def test_a_large_job_is_right_and_repeats_exactly(self, width, bandwidth, planned):
        points, values = reference.sphere(2**18, width).cuda(), torch.randn(2**18, 1).cuda()
        query = reference.sphere(2**17, width).cuda()

        def run():
            mean = kernel_average(query.requires_grad_(), points.requires_grad_(), values, bandwidth)[0]
            return mean, *torch.autograd.grad(mean.square().sum(), (query, points))

        first, some = run(), query[::8192].detach().requires_grad_()
        assert (self.calls[0].tree is not None) == planned
        assert all(map(torch.equal, first, run()))
        expected = reference.kernel_average(some, points.detach(), values, bandwidth)[0]
        (gradient,) = torch.autograd.grad(expected.square().sum(), some)
        assert (first[0][::8192] - expected).abs().max() <= 1e-5
        assert (first[1][::8192] - gradient).abs().max() <= 3e-4 * gradient.abs().max()

    def test_offsets_past_32_bits(self):
        if torch.cuda.mem_get_info()[0] < 20 * 2**30:
            pytest.skip("needs 20 GiB of free memory on the card")
        n = 2**24 + 100
        points = torch.ones(1, n, 128, device="cuda")
        points[0, -1] = 0
        values = (points[..., :1] == 0).float()

        def side(points, features):
            return Side(points, features, points.new_zeros(points.shape[:2]), None, all_rows(points))

        rows, columns = side(points[:, -1:], values[:, -1:, :0]), side(points, values)
        mean, _ = triton_loop.average(
            Pass(rows, columns, KERNELS["gaussian"], points.new_ones(1), None, None)
        )
        assert mean.item() == pytest.approx(1)

    def test_nothing_waits_for_the_card(self):
        inputs = [t.cuda().requires_grad_() for t in (*reference.sphere(3, 500, 32), torch.tensor(0.4))]
        expected = kernel_average(*inputs)[0]
        torch.cuda.set_sync_debug_mode("error")
        try:
            mean = kernel_average(*inputs, validate=False)[0]
            mean.sum().backward()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(mean, expected)
