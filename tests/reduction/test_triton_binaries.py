"""What the Triton loop compiles to for an H100, which needs no card."""

import re

import pytest
import torch

pytest.importorskip("triton")

from tests.reduction.triton_without_a_gpu import compiling
from torchkreg.core.kernels import KERNELS
from torchkreg.reduction import plan, triton_loop
from torchkreg.reduction.passes import Pass, Side, all_rows
from torchkreg.reduction.triton_loop import variants

SHARED_MEMORY = 99 * 1024  # The least that a card from Ampere on gives a program.
LOOPS = ("average", "backward")


def make_pass(width, outputs, kernel="gaussian", dtype=torch.float32, flags=(), shape=(1, 256, 1024)):
    def side(count):
        points = torch.randn(shape[0], count, width, dtype=dtype)
        groups = torch.zeros(points.shape[:2], dtype=torch.long) if "grouped" in flags else None
        features = points.new_zeros(shape[0], count, outputs)
        return Side(points, features, points.new_zeros(points.shape[:2]), groups, all_rows(points))

    rows, columns = side(shape[1]), side(shape[2])
    expand = torch.ones(shape[0], dtype=torch.bool) if "expanded" in flags else None
    tree = plan.build_tree(columns.points[0]) if "planned" in flags else None
    levels = (tree.radii, rows.offsets) if tree else ()
    return Pass(rows, columns, KERNELS[kernel], torch.ones(shape[0], dtype=dtype), expand, tree, *levels)


@pytest.fixture(autouse=True)
def _only_the_first_method(monkeypatch):
    """Where the expansion may run, spare the compiler its stand-by."""
    methods = triton_loop._by_method
    monkeypatch.setattr(triton_loop, "_by_method", lambda visit: [next(methods(visit))])


def binaries(width, outputs, *args, capability=90, only=LOOPS, **options):
    """The forward pass, and the backward pass to the support, which has all that the one to the query has."""
    with compiling(capability, only) as compiled:
        triton_loop.average(make_pass(width, outputs, *args, **options))
        triton_loop.backward(make_pass(width, outputs + 1, *args, **options), True)
    assert all(binary.shared <= SHARED_MEMORY for binary in compiled)
    return compiled


def instructions_per_pair(binary):
    """In the Gaussian kernel, each pair takes one exponential."""
    loop = binary.hot_loop()
    return len(loop) / loop.count("MUFU.EX2")


@pytest.mark.parametrize(
    ("flags", "most_forward", "most_backward"), [((), 12, 25), (("planned",), 12, 25), (("grouped",), 15, 28)]
)
def test_the_narrow_loops_are_short(flags, most_forward, most_backward):
    """An H100 issues 3e13 instructions a second, so 2e12 pairs leave 15 for each."""
    average, backward = binaries(3, 1, flags=flags)
    assert instructions_per_pair(average) <= most_forward
    assert instructions_per_pair(backward) <= most_backward
    assert average.registers <= 128  # which lets 16 warps share a multiprocessor
    for binary in (average, backward):
        assert binary.stack == 0
        # Threads must not exchange anything, and must load four columns at a time.
        traffic = {code for code in binary.hot_loop() if code.startswith(("LD", "ST", "SHFL", "BAR"))}
        assert traffic == {"LDG.E.128"}


@pytest.mark.parametrize("width", [32, 64, 128, 300])
def test_wide_inputs_use_the_tensor_cores(width):
    average, backward = binaries(width, 1, flags=["expanded"])
    for binary in (average, backward):
        assert "HGMMA" in binary.sass
        assert "TF32" not in binary.sass
        assert not {"LDL", "STL"} & {code[:3] for code in binary.hot_loop()}
    assert average.stack == 0
    assert backward.stack <= (
        8 if width == 128 else 0
    )  # Triton 3.6 spills one address, outside the hot loop.
    if width <= 128:
        assert instructions_per_pair(average) <= 17


@pytest.mark.parametrize("kernel", [name for name in KERNELS if name != "gaussian"])
def test_each_kernel_compiles_in_both_precisions(kernel):
    for dtype in (torch.float32, torch.float64):
        average, _ = binaries(2, 1, kernel, dtype, ["planned", "grouped"])
        assert average.stack == 0
        assert ("fma.rn.f64" in average.ptx) == (dtype == torch.float64)


@pytest.mark.parametrize(
    ("width", "outputs", "dtype", "flags", "products"),
    [
        (16, 1, torch.float32, [], set()),
        (40, 1, torch.float32, ["planned"], set()),
        (40, 1, torch.float64, [], set()),
        (3, 10, torch.float32, ["planned"], {"HMMA"}),
        (3, 130, torch.float32, [], {"HGMMA"}),
        (3, 130, torch.float64, [], {"DMMA"}),
        (100, 20, torch.float32, ["expanded"], {"HGMMA"}),
        (128, 130, torch.float32, ["expanded", "grouped"], {"HGMMA"}),
    ],
)
def test_other_shapes_compile(width, outputs, dtype, flags, products):
    average, _ = binaries(width, outputs, dtype=dtype, flags=flags)
    assert set(re.findall(r"\b(?:H|HG|D)MMA\b", average.sass)) == products


def test_the_widest_tiles_fit_a_small_card():
    assert all("mma.sync" in binary.ptx for binary in binaries(128, 1, flags=["expanded"], capability=86))


@pytest.mark.parametrize(
    ("dtype", "flags"), [(torch.float32, []), (torch.float32, ["expanded", "grouped"]), (torch.float64, [])]
)
def test_other_sizes_need_no_new_binary(dtype, flags):
    first, second = (
        binaries(32, 1, dtype=dtype, flags=flags, shape=shape, only=None)
        for shape in ((1, 64, 16), (16, 2048, 77))
    )
    assert {binary.name for binary in first} == {"_pack", "_merge_average", "_merge_backward", *LOOPS}
    assert [binary.key for binary in first] == [binary.key for binary in second]


def test_variants_never_share_an_entry_of_tritons_cache():
    """They share their source, and Triton must tell them apart by the constants bound to it."""
    chosen = {
        variants.choose(name, make_pass(width, outputs, kernel, flags=flags, shape=(1, m, 64)), *method)
        for name, *method in (("average", False, True), ("backward", False, False), ("backward", True, True))
        for width, outputs, kernel, flags, m in [
            (20, 1, "gaussian", [], 64),
            (40, 1, "gaussian", [], 64),
            (20, 2, "gaussian", [], 64),
            (20, 70, "gaussian", [], 64),
            (20, 130, "gaussian", [], 64),
            (20, 1, "matern32", [], 64),
            (20, 1, "matern52", [], 64),
            (20, 1, "gaussian", ["grouped"], 64),
            (20, 1, "gaussian", [], 1),
        ]
    }
    assert len({triton_loop.binding.compiled(variant).cache_key for variant in chosen}) == len(chosen) > 20
