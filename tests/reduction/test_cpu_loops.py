import torch

from tests.reduction.contract import DTYPES, FusedLoopContract, LoopContract
from torchkreg.reduction import numba_loop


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
