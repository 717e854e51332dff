"""Symmetric positive definite matrices."""

from typing import Any

import geoopt
import torch
from geoopt.manifolds.symmetric_positive_definite import SPDMetric
from torch import Tensor

from torchkreg.core.checks import precision
from torchkreg.manifolds.linalg import (
    clip_eigenvalues,
    eigh,
    identity_like,
    matrix_exp,
    matrix_exp_derivative,
    matrix_log,
    matrix_log_derivative,
    matrix_sqrt,
    pack_symmetric,
    symmetric_part,
    unpack_symmetric,
)
from torchkreg.manifolds.space import ROUNDING, Shape, Space

# A sum of T terms, added in order, errs by about eps · √T / 5. This allows for covariances of 25,000 samples.
_SUMMATION = 32


def whitened(factor: Tensor, y: Tensor) -> Tensor:
    """L⁻¹ y L⁻ᵀ for the lower triangular `factor` L, which is inverted once however many `y` it meets."""
    inverse = torch.linalg.solve_triangular(factor, identity_like(factor), upper=False)
    return symmetric_part(inverse @ y @ inverse.mT)


def coloured(factor: Tensor, y: Tensor) -> Tensor:
    """L y Lᵀ, the inverse of `whitened`."""
    return symmetric_part(factor @ y @ factor.mT)


def is_definite(x: Tensor, margin: float = 1, asymmetry: float = 2 * ROUNDING) -> Tensor:
    """Where (...) matrices are symmetric, with every eigenvalue above `margin` times their rounding error.

    Entries are rounded in proportion to their variables' units, so this is judged on the correlation matrix.
    """
    scales = x.detach().diagonal(dim1=-2, dim2=-1).double().abs().rsqrt().nan_to_num(1.0, 1.0)
    unitless = (x.detach() * scales[..., :, None]).mul_(scales[..., None, :])
    skew = unitless - unitless.mT
    # Errors of a relative size move an eigenvalue by at most that share of the Frobenius norm. The entries
    # were summed, in float32 at least, and then rounded to their dtype.
    error = _SUMMATION * torch.finfo(precision(x)).eps + torch.finfo(x.dtype).eps / 2
    noise = error * torch.linalg.matrix_norm(unitless).clamp_min(1)
    unitless.sub_(skew, alpha=0.5).diagonal(dim1=-2, dim2=-1).sub_(margin * noise[..., None])
    return (torch.linalg.cholesky_ex(unitless)[1] == 0) & (skew.amax((-2, -1)) <= asymmetry)


def _usable(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` with the identity for each matrix that float64 cannot factor, and where (...) those are."""
    x = symmetric_part(x)
    lost = (torch.linalg.cholesky_ex(x.detach())[1] != 0) | ~x.isfinite().flatten(-2).all(-1)
    return torch.where(lost[..., None, None], identity_like(x), x), lost


class SymmetricPositiveDefinite(Space, geoopt.SymmetricPositiveDefinite):
    """Positive definite matrices (..., n, n) of any scale, embedded by the matrix logarithm.

    `default_metric` is "AIM" (affine-invariant), "LEM" (log-Euclidean, with its own maps) or "SM", where
    `dist2` is Stein's divergence and the maps are the affine-invariant ones.
    """

    has_cut_locus = False
    requirement = "Matrices must be symmetric, and every eigenvalue positive."

    def __init__(self, default_metric: str | SPDMetric = "AIM") -> None:
        super().__init__()
        self.default_metric = SPDMetric(default_metric)
        self.metric: str = self.default_metric.value
        self.means_agree = self.metric == "LEM"

    def arguments(self) -> dict[str, Any]:
        return {"default_metric": self.metric}

    def embed(self, x: Tensor) -> Tensor:
        # The logarithm magnifies the error of the smallest eigenvalue by the condition number.
        return pack_symmetric(matrix_log(x.double())).to(x.dtype)

    def nearest(self, flat: Tensor, point_shape: Shape) -> tuple[Tensor, Tensor]:
        point = matrix_exp(unpack_symmetric(flat.double(), point_shape[-1]))
        return self.finish(point, flat.dtype), self.no_ties(flat)

    def finish(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        # Rounding the entries must not turn the smallest eigenvalue negative.
        margin = x.shape[-1] * torch.finfo(dtype).eps / 2
        return (x + margin * x * identity_like(x)).to(dtype)

    def snap(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return symmetric_part(x), ~is_definite(x)

    def fault(self, x: Tensor) -> str:
        if is_definite(x, margin=-1):
            return f"It is singular, to within the rounding of {x.dtype}. {self.requirement}"
        distance = self.magnitude(x.double() - self.projx(x.double()))
        return f"It lies at a distance of {distance:.3g} from it. {self.requirement}"

    def projx(self, x: Tensor) -> Tensor:
        largest = x.detach().abs().amax((-2, -1)).clamp_min(torch.finfo(x.dtype).tiny)
        return clip_eigenvalues(x, 4 * x.shape[-1] * torch.finfo(x.dtype).eps * largest[..., None])

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        dtype, x, y = torch.result_type(x, y), x.double(), y.double()
        # A distant extrapolation can overflow or come out singular. Its distance is then infinite.
        (x, lost_x), (y, lost_y) = _usable(x), _usable(y)
        if self.metric == "LEM":
            squared = self.total((matrix_log(x) - matrix_log(y)).square())
        else:
            # Whitening the difference keeps the distance of a point from itself exactly 0.
            logs = eigh(whitened(torch.linalg.cholesky(x), y - x).nan_to_num(1e300, 1e300, -1e300))[0].log1p()
            # log cosh(l / 2), without cancellation near 0.
            terms = torch.log1p(2 * torch.sinh(logs / 4).square()) if self.metric == "SM" else logs.square()
            squared = terms.sum(-1)
        squared = squared.masked_fill(lost_x | lost_y | squared.isnan(), torch.inf)
        return self.unsqueezed(squared, keepdim).to(dtype)

    def inner(self, x: Tensor, u: Tensor, v: Tensor | None = None, keepdim: bool = False) -> Tensor:
        if self.metric == "LEM":
            u, v = matrix_log_derivative(x, u), None if v is None else matrix_log_derivative(x, v)
        else:
            factor = torch.linalg.cholesky(x)
            u, v = whitened(factor, u), None if v is None else whitened(factor, v)
        return self.total(u * (u if v is None else v), keepdim)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        if self.metric == "LEM":
            log = matrix_log(x)
            return matrix_exp_derivative(log, matrix_exp_derivative(log, u))
        return coloured(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        if self.metric == "LEM":
            return matrix_exp(matrix_log(x) + matrix_log_derivative(x, u))
        factor = torch.linalg.cholesky(symmetric_part(x))
        return coloured(factor, matrix_exp(whitened(factor, u)))

    def advance(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.expmap(x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        if self.metric == "LEM":
            log = matrix_log(x)
            return matrix_exp_derivative(log, matrix_log(y) - log)
        factor = torch.linalg.cholesky(symmetric_part(x))
        return coloured(factor, matrix_log(whitened(factor, y)))

    def descent(self, x: Tensor, y: Tensor) -> Tensor:
        if self.metric != "SM":
            return self.logmap(x, y)
        return symmetric_part(2 * x @ torch.linalg.inv(x + y) @ (y - x))

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        if self.metric == "LEM":
            return matrix_exp_derivative(matrix_log(y), matrix_log_derivative(x, v))
        factor = torch.linalg.cholesky(symmetric_part(x))
        return coloured(factor @ matrix_sqrt(whitened(factor, y)), whitened(factor, v))

    def shape_fault(self, shape: Shape) -> str | None:
        return None if shape[-1] == shape[-2] else "a square matrix"

    def contains(self, x: Tensor, atol: float, rtol: float) -> Any:
        return is_definite(x, margin=0, asymmetry=atol + rtol).all()
