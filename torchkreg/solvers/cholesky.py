"""Solve with K + diag(noise) by a Cholesky factor that is built in place, a panel of K at a time."""

import torch
from torch import Tensor

from torchkreg.core.cache import Cache
from torchkreg.solvers import memory
from torchkreg.solvers.operator import KernelOperator

PANEL = 192
ROUGH_ROWS, ROUGH_COLUMNS = 2**11, 8  # Where halving the factor's cost repays a few more substitutions.
ROUGH_CONDITION = 2e5  # Refinement gains two digits a step or more, up to this bound on the condition.
SETTLED = 1e-13  # The relative error at which refinement ends.


def require_definite(failed: Tensor) -> None:
    if failed.any():
        raise torch.linalg.LinAlgError(
            "the kernel matrix plus the penalty is not positive definite in float64: the penalty is too "
            "small for points this close together, or the kernel is not positive definite. Raise the penalty"
        )


def substitute(factor: Tensor, right_hand_side: Tensor) -> Tensor:
    """Unlike `cholesky_solve`, this neither copies the factor nor waits for a GPU."""
    half = torch.linalg.solve_triangular(factor, right_hand_side, upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True)


def _upper_factor(
    operator: KernelOperator, noise: Tensor, narrow: bool, panels: list[Tensor] | None = None
) -> Tensor:
    """U with U′U = K + diag(noise), in float32 if `narrow`. `panels` then collects the float64 matrix."""
    n, device = len(noise), noise.device
    points, upper = operator.points.detach(), memory.empty(n, n, device, narrow)
    for start in range(0, n, PANEL):
        rows = slice(start, start + PANEL)
        panel, done = upper[rows, start:], upper[:start, start:]
        wide = memory.empty(len(panel), n - start, device) if narrow else panel
        operator.fill(wide, points[rows], points[start:])
        wide.diagonal().add_(noise[rows])
        if narrow:
            panel.copy_(wide).clamp_min_(1e-12)  # Products of smaller entries would be denormal.
        panel.addmm_(done[:, : len(panel)].mT, done, alpha=-1)
        corner, failed = torch.linalg.cholesky_ex(panel[:, : len(panel)])
        if panels is None:
            require_definite(failed)
        else:
            panels.append(wide)
        panel[:, : len(panel)] = corner.mT
        rest = panel[:, len(panel) :]
        torch.linalg.solve_triangular(corner, rest, upper=False, out=rest)
    return upper


def inverse_root(operator: KernelOperator, noise: Tensor, narrow: bool) -> Tensor:
    """The triangular Z with Z Z′ = (K + diag(noise))⁻¹, in float32 if `narrow`."""
    return _inverted(_upper_factor(operator, noise, narrow))


def _inverted(upper: Tensor) -> Tensor:
    root = upper.triu_()
    # Torch has no triangular inverse, and solving for the identity takes three times the work.
    for start in range(0, len(root), PANEL):
        stop = start + PANEL
        corner, rest = root[start:stop, start:stop], root[start:stop, stop:]
        identity = torch.eye(len(corner), dtype=root.dtype, device=root.device)
        inverse = torch.linalg.solve_triangular(corner, identity, upper=True)
        corner.copy_(inverse)
        root[:start, start:stop] = root[:start, start:stop] @ inverse
        row = rest.clone()
        rest.zero_()
        root[:stop, stop:].addmm_(root[:stop, start:stop], row, alpha=-1)
    return root


class Cholesky:
    """Applies (K + diag(`noise`))⁻¹ to float64 accuracy, without a graph.

    A well-conditioned system is factored in float32 and refined against the float64 matrix, as in
    LAPACK's `dsposv`. If that does not settle, it is factored again in float64.
    """

    def __init__(self, operator: KernelOperator, noise: Tensor) -> None:
        self.operator, self.noise = operator, noise
        rough = noise.is_cpu and len(noise) >= ROUGH_ROWS
        self.rough = rough and bool((1 / noise).sum() <= ROUGH_CONDITION and noise.max() < 1e20)
        self.factors, self.factored = Cache(), False

    def __call__(self, right_hand_side: Tensor) -> Tensor:
        if self.rough and right_hand_side.shape[1] <= ROUGH_COLUMNS:
            solution = _refined(*self.factor(True), right_hand_side)
            if solution is not None:
                return solution
        self.rough, self.factored = False, True
        return substitute(self.factor(False)[0], right_hand_side)

    def inverse_root(self) -> Tensor:
        """In float64, from a copy of the factor if a solve has made that."""
        if not self.factored:
            return inverse_root(self.operator, self.noise, False)
        upper = self.factor(False)[0].mT
        return _inverted(memory.empty(len(upper), len(upper), upper.device).copy_(upper))

    def factor(self, rough: bool) -> tuple[Tensor, list[Tensor]]:
        """The factor, whose upper triangle is never written, and if it is `rough` the float64 panels."""
        panels: list[Tensor] = []

        def make() -> tuple[Tensor, list[Tensor]]:
            return _upper_factor(self.operator, self.noise, rough, panels if rough else None).mT, panels

        return self.factors.get("factor", make, rough)


def _refined(factor: Tensor, panels: list[Tensor], right_hand_side: Tensor) -> Tensor | None:
    solution, residual, previous = torch.zeros_like(right_hand_side), right_hand_side, 1.0
    for turn in range(12):
        size = residual.norm(dim=0).clamp_min(1e-300)
        step = substitute(factor, (residual / size).float()) * size
        solution += step
        change = (step.norm(dim=0) / solution.norm(dim=0).clamp_min(1e-300)).max().item()
        # Errors shrink by a constant factor, which foretells the next step.
        if change**2 <= SETTLED * previous:
            return solution
        if turn and not change < previous / 4:
            break
        residual, previous = right_hand_side - _product(panels, solution), change
    return None


def _product(panels: list[Tensor], vectors: Tensor) -> Tensor:
    rows = vectors.mT.contiguous()
    result = torch.zeros_like(rows)
    for start, panel in zip(range(0, len(vectors), PANEL), panels, strict=True):
        stop = start + len(panel)
        result[:, start:stop].addmm_(rows[:, start:], panel.mT)
        result[:, stop:].addmm_(rows[:, start:stop], panel[:, len(panel) :])
    return result.mT
