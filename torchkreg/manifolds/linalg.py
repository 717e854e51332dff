"""Matrix functions whose gradients stay finite and right at repeated eigenvalues.

Differentiating through `eigh` or `svd` divides by the gaps of the spectrum, although these functions are
smooth there. Each one therefore carries its own derivative, written in divided differences.
"""

import math
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from torchkreg.core.tracing import is_concrete, without_autocast
from torchkreg.manifolds.scalar import negligible, safe_sqrt

# cuSOLVER's batched solver fails on some tens of thousands of matrices.
CUDA_EIGH_CHUNK = 16384
_GRADED = 1e-9  # Under this ratio of eigenvalues, a float64 `eigh` gives the least one less than 7 digits.


def eigh(matrix: Tensor, chunk: int | None = None) -> tuple[Tensor, Tensor]:
    """Ascending eigenvalues (..., n) and eigenvectors (..., n, n), `chunk` symmetric matrices at a time.

    By default only large CUDA batches are split.
    """
    if chunk is None and matrix.is_cuda:
        chunk = CUDA_EIGH_CHUNK
    if chunk is None or math.prod(matrix.shape[:-2]) <= chunk:
        return tuple(torch.linalg.eigh(matrix))
    parts = [torch.linalg.eigh(part) for part in matrix.flatten(0, -3).split(chunk)]
    values, vectors = (torch.cat(column) for column in zip(*parts, strict=True))
    return values.reshape(matrix.shape[:-1]), vectors.reshape(matrix.shape)


def symmetric_part(matrix: Tensor) -> Tensor:
    """(A + A') / 2 of matrices (..., n, n)."""
    return (matrix + matrix.mT) / 2


def skew_part(matrix: Tensor) -> Tensor:
    """(A - A') / 2 of matrices (..., n, n)."""
    return (matrix - matrix.mT) / 2


def identity_like(matrix: Tensor) -> Tensor:
    """The identity (n, n) for matrices (..., n)."""
    return torch.eye(matrix.shape[-1], dtype=matrix.dtype, device=matrix.device)


def pack_symmetric(matrix: Tensor) -> Tensor:
    """Symmetric matrices (..., n, n) as vectors (..., n(n+1)/2) of the same Euclidean norm."""
    size = matrix.shape[-1]
    row, column = torch.triu_indices(size, size, device=matrix.device)
    entries = matrix[..., row, column]
    return torch.where(row == column, entries, entries * math.sqrt(2))


def unpack_symmetric(flat: Tensor, size: int) -> Tensor:
    """The inverse of `pack_symmetric`: (..., n(n+1)/2) to (..., n, n)."""
    index = torch.arange(size, device=flat.device)
    row, column = torch.minimum(index[:, None], index), torch.maximum(index[:, None], index)
    entries = flat[..., row * (2 * size - row - 1) // 2 + column]
    return torch.where(row == column, entries, entries / math.sqrt(2))


class _Rule(Protocol):
    """A map that is computed from a factorisation, and whose derivative is self-adjoint."""

    def factor(self, matrix: Tensor) -> tuple[Tensor, ...]: ...
    def value(self, *factors: Tensor) -> Tensor: ...
    def derivative(self, direction: Tensor, *factors: Tensor) -> Tensor: ...


class _ByRule(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(rule: _Rule, matrix: Tensor, *factors: Tensor) -> Tensor:
        return rule.value(*factors)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.rule = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        matrix, *factors = ctx.saved_tensors
        if torch.is_grad_enabled():  # A second derivative must see the factors move.
            factors = ctx.rule.factor(matrix)
        return None, ctx.rule.derivative(gradient, *factors), *(None for _ in factors)

    @staticmethod
    def jvp(ctx: Any, _: None, direction: Tensor, *unused: Tensor) -> Tensor:
        return ctx.rule.derivative(direction, *ctx.rule.factor(ctx.saved_tensors[0]))


def _apply(rule: _Rule, matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The rule's value, and the detached spectrum."""
    with without_autocast(matrix.device):
        factors = rule.factor(matrix.detach())
        if torch.compiler.is_compiling():
            # Dynamo refuses a Function with a jvp. A compiled graph is differentiated once at most,
            # so adding a zero that has the right slope is exact.
            return rule.value(*factors) + rule.derivative(matrix - matrix.detach(), *factors), factors[0]
        return _ByRule.apply(rule, matrix, *factors), factors[0]


class _Spectral:
    """f applied to the eigenvalues; `slopes` gives the matrix of (f(a) - f(b)) / (a - b) from them."""

    def __init__(self, function: Callable[[Tensor], Tensor], slopes: Callable[[Tensor], Tensor]) -> None:
        self.function, self.slopes = function, slopes

    def factor(self, matrix: Tensor) -> tuple[Tensor, ...]:
        return eigh(symmetric_part(matrix))

    def value(self, *factors: Tensor) -> Tensor:
        values, vectors = factors
        return symmetric_part((vectors * self.function(values)[..., None, :]) @ vectors.mT)

    def derivative(self, direction: Tensor, *factors: Tensor) -> Tensor:
        values, vectors = factors
        rotated = vectors.mT @ symmetric_part(direction) @ vectors
        return vectors @ (self.slopes(values) * rotated) @ vectors.mT


def _pairs(values: Tensor) -> tuple[Tensor, Tensor]:
    """The smaller and the larger of each pair of values, both (..., n, n)."""
    first, second = values[..., :, None], values[..., None, :]
    return torch.minimum(first, second), torch.maximum(first, second)


def _over_argument(function: Callable[[Tensor], Tensor], argument: Tensor, half_curvature: float) -> Tensor:
    """function(t) / t, for a function that starts as t + half_curvature t²."""
    tiny = argument.abs() < 1e-8
    safe = torch.where(tiny, 1, argument)
    return torch.where(tiny, 1 + half_curvature * argument, function(safe) / safe)


def _log_slopes(values: Tensor) -> Tensor:
    low, high = _pairs(values)
    return _over_argument(torch.log1p, (high - low) / low, -0.5) / low


def _exp_slopes(values: Tensor) -> Tensor:
    low, high = _pairs(values)
    return _over_argument(torch.expm1, low - high, 0.5) * high.exp()


def _sqrt_slopes(values: Tensor) -> Tensor:
    low, high = _pairs(values.sqrt())
    return 1 / (low + high)


class _Logarithm(_Spectral):
    def factor(self, matrix: Tensor) -> tuple[Tensor, ...]:
        """`eigh` errs by eps times the largest eigenvalue, which swamps variables in much smaller units.

        Such matrices take the singular values of their Cholesky factor, largest variable first.
        """
        values, vectors = super().factor(matrix)
        if not is_concrete() or not (graded := values[..., 0] < _GRADED * values[..., -1]).any():
            return values, vectors
        some = symmetric_part(matrix[graded])
        order = identity_like(some)[some.diagonal(dim1=-2, dim2=-1).argsort(descending=True)]
        root, failed = torch.linalg.cholesky_ex(order @ some @ order.mT)
        left, singular, _ = torch.linalg.svd(root.nan_to_num(0.0, 0.0, 0.0))
        values, vectors = values.clone(), vectors.clone()
        values[graded] = singular.flip(-1).square().masked_fill(failed[:, None] != 0, torch.nan)
        vectors[graded] = order.mT @ left.flip(-1)
        return values, vectors


_LOG, _EXP = _Logarithm(torch.log, _log_slopes), _Spectral(torch.exp, _exp_slopes)


def matrix_log(matrix: Tensor) -> Tensor:
    """The logarithm of symmetric positive definite matrices (..., n, n)."""
    return _apply(_LOG, matrix)[0]


def matrix_exp(matrix: Tensor) -> Tensor:
    """The exponential of symmetric matrices (..., n, n)."""
    return _apply(_EXP, matrix)[0]


def matrix_sqrt(matrix: Tensor) -> Tensor:
    """The symmetric square root of positive definite matrices (..., n, n)."""
    return _apply(_Spectral(torch.sqrt, _sqrt_slopes), matrix)[0]


def matrix_log_derivative(matrix: Tensor, direction: Tensor) -> Tensor:
    """The derivative of `matrix_log` at `matrix` along `direction`, all (..., n, n)."""
    return _LOG.derivative(direction, *_LOG.factor(matrix))


def matrix_exp_derivative(matrix: Tensor, direction: Tensor) -> Tensor:
    """The derivative of `matrix_exp` at `matrix` along `direction`, all (..., n, n)."""
    return _EXP.derivative(direction, *eigh(matrix))


def matrix_function(function: Callable[[Tensor], Tensor], matrix: Tensor) -> Tensor:
    """A `function` that is smooth on the scale of 1, applied to symmetric matrices (..., n, n)."""

    def slopes(values: Tensor) -> Tensor:
        low, high = _pairs(values)
        # Close eigenvalues are pushed apart to the step that suits a central difference.
        middle = (low + high) / 2
        step = ((high - low) / 2).clamp_min(torch.finfo(values.dtype).eps ** (1 / 3))
        return (function(middle + step) - function(middle - step)) / (2 * step)

    return _apply(_Spectral(function, slopes), matrix)[0]


def _piecewise_linear(
    selected: Callable[[Tensor], Tensor], slope: float, otherwise: Tensor | float
) -> _Spectral:
    """Selected eigenvalues stay (`slope` 1) or become 1 (`slope` 0); the others become `otherwise`."""

    def function(values: Tensor) -> Tensor:
        return torch.where(selected(values), values if slope else torch.ones_like(values), otherwise)

    def slopes(values: Tensor) -> Tensor:
        keep, image = selected(values), function(values)
        gap = values[..., :, None] - values[..., None, :]
        noise = negligible(values) * values.abs().amax(-1)[..., None, None]
        across = (keep[..., :, None] != keep[..., None, :]) & (gap.abs() > noise)
        within = slope * (keep[..., :, None] & keep[..., None, :]).to(values.dtype)
        rise = image[..., :, None] - image[..., None, :]
        return torch.where(across, rise / torch.where(across, gap, 1), within)

    return _Spectral(function, slopes)


def clip_eigenvalues(matrix: Tensor, floor: Tensor) -> Tensor:
    """The nearest symmetric matrices (..., n, n) with no eigenvalue below the constant `floor` (..., 1)."""
    return _apply(_piecewise_linear(lambda values: values > floor, 1.0, floor), matrix)[0]


def leading_part(matrix: Tensor, rank: int, *, projector: bool) -> tuple[Tensor, Tensor]:
    """The part of symmetric matrices (..., n, n) on their `rank` largest eigenvalues, or its projector.

    Also returns where (...) a tie makes that part ambiguous. Eigenvalues are taken to be of order 1.
    """
    size = matrix.shape[-1]
    leading = torch.arange(size, device=matrix.device) >= size - rank

    def selected(values: Tensor) -> Tensor:
        return leading.expand(values.shape) if projector else leading & (values > 0)

    part, values = _apply(_piecewise_linear(selected, 0.0 if projector else 1.0, 0.0), matrix)
    if rank == size:
        return part, torch.zeros_like(values[..., 0], dtype=torch.bool)
    last, following = values[..., -rank], values[..., -rank - 1]
    tied = last - following <= negligible(matrix)
    return part, tied if projector else tied & (last > negligible(matrix))


def pivot(sizes: Tensor) -> Tensor:
    """The index (..., 1) of a nearly largest of `sizes` (..., n), which rounding cannot flip at ties."""
    preference = torch.linspace(1, 0.99, sizes.shape[-1], dtype=sizes.dtype, device=sizes.device)
    return (sizes.detach() * preference).argmax(-1, keepdim=True)


def pivoted_factor(gram: Tensor, rank: int) -> Tensor:
    """L (..., n, rank) with L L' = `gram`, which has that rank and entries of order 1.

    Unlike eigenvectors, L is a piecewise smooth function of `gram`. A projector gives orthonormal columns.
    """
    columns = []
    for _ in range(rank):
        index = pivot(gram.diagonal(dim1=-2, dim2=-1))
        column = gram.gather(-1, index[..., None].expand(*gram.shape[:-1], 1))[..., 0]
        corner = column.gather(-1, index)
        exhausted = corner <= negligible(gram)
        column = torch.where(exhausted, 0, column / safe_sqrt(torch.where(exhausted, 1, corner)))
        gram = gram - column[..., :, None] * column[..., None, :]
        columns.append(column)
    return torch.stack(columns, -1)


class _Polar:
    def __init__(self, special: bool) -> None:
        self.special = special

    def factor(self, matrix: Tensor) -> tuple[Tensor, ...]:
        left, values, right = torch.linalg.svd(matrix, full_matrices=False)
        if self.special:
            last = torch.arange(values.shape[-1], device=matrix.device) == values.shape[-1] - 1
            reflects = torch.linalg.det((left @ right).detach())[..., None] < 0
            sign = torch.where(last & reflects, -1, 1)
            left, values = left * sign[..., None, :], values * sign
        return values, left, right

    def value(self, *factors: Tensor) -> Tensor:
        return factors[1] @ factors[2]

    def derivative(self, direction: Tensor, *factors: Tensor) -> Tensor:
        values, left, right = factors
        noise = negligible(values) * values[..., :1, None]

        def divided(numerator: Tensor, denominator: Tensor) -> Tensor:
            regular = denominator > noise
            return torch.where(regular, numerator / torch.where(regular, denominator, 1), 0)

        turned = direction @ right.mT
        inside = left.mT @ turned
        change = left @ divided(inside - inside.mT, values[..., :, None] + values[..., None, :])
        if left.shape[-2] > left.shape[-1]:
            change = change + divided(turned - left @ inside, values[..., None, :])
        return change @ right


def polar_with_ties(matrix: Tensor, *, special: bool = False) -> tuple[Tensor, Tensor]:
    """`polar`, and where (...) it is not unique. Singular values are taken to be of order 1."""
    if matrix.shape[-2] < matrix.shape[-1]:
        raise ValueError(f"orthonormal columns need at least as many rows, got shape {tuple(matrix.shape)}")
    factor, values = _apply(_Polar(special), matrix)
    margin = values[..., -2:].sum(-1) if special else values[..., -1]
    return factor, margin <= negligible(matrix)


def polar(matrix: Tensor, *, special: bool = False) -> Tensor:
    """The nearest matrices (..., n, k), n ≥ k, with orthonormal columns; if `special`, rotations."""
    return polar_with_ties(matrix, special=special)[0]
