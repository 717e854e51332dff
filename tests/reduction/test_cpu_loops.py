from tests.reduction.contract import FusedLoopContract, LoopContract


class TestTorchLoop(LoopContract):
    loop = "torch"


class TestNumbaLoop(FusedLoopContract):
    loop = "numba"
