from functools import cache

import geoopt
import pytest
import torch

from tests.reduction.contract import DTYPES, FusedLoopContract, LoopContract
from torchkreg import frechet_mean
from torchkreg.manifolds.frechet import compiled_fields, loops
from torchkreg.reduction import numba_loop


@pytest.fixture
def read_only_folders(monkeypatch):
    """Numba tries each folder with a temporary file. Permissions would not stop a superuser."""

    def refuse(*_, **__):
        raise PermissionError("read-only file system")

    monkeypatch.setattr("tempfile.TemporaryFile", refuse)


class TestTorchLoop(LoopContract):
    loop = "torch"


class TestNumbaLoop(FusedLoopContract):
    loop = "numba"

    @DTYPES
    def test_few_queries_split_the_support(self, dtype, monkeypatch):
        monkeypatch.setattr(numba_loop, "PIECE_WORK", 1000)
        query, points = torch.randn(40, 2, dtype=dtype), torch.randn(700, 2, dtype=dtype)
        groups = {"query_groups": torch.arange(40) % 3, "point_groups": torch.arange(700) // 250}
        self.check(2 * query, points, torch.randn(700, 2, dtype=dtype), 0.2, **groups)
        assert numba_loop._pieces(self.calls[0]) == 9

    @pytest.mark.usefixtures("read_only_folders")
    def test_no_writable_cache(self, monkeypatch):
        monkeypatch.setattr(numba_loop, "compiled", cache(numba_loop.compiled.__wrapped__))
        self.check(torch.randn(9, 2), torch.randn(20, 2), torch.randn(20, 1), 0.8)
        assert [loop.stats.cache_path for loop in numba_loop.compiled("gaussian").values()] == [None, None]

    @pytest.mark.usefixtures("read_only_folders")
    def test_no_writable_cache_for_the_frechet_loops(self, monkeypatch):
        monkeypatch.setattr(loops, "compile_sum_moments", cache(loops.compile_sum_moments.__wrapped__))
        monkeypatch.setattr(compiled_fields, "LEAST_SPHERE_PAIRS", 0)
        torch.testing.assert_close(frechet_mean(geoopt.Sphere(), torch.eye(3)), torch.full((3,), 3**-0.5))
        loop = loops.compile_sum_moments(loops.SPHERE, 3)
        assert (len(loop.signatures), loop.stats.cache_path) == (1, None)
