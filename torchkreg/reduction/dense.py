"""Distances and log K for all pairs at once, in float64 torch. Every dense route takes them from here."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel, gaussian
from torchkreg.core.tracing import in_forward_mode, is_concrete, is_traced, needs_graph
from torchkreg.reduction.tiling import map_rows

NARROW = 4  # Torch is slow along a last dimension this short.
WIDE = 16  # Past this width, the differences of every coordinate take far more memory than the result.
CLOSE = 2**-8  # Of a squared norm. A squared distance over this loses under three digits to the expansion.
CDIST_ELEMENTS = 2**15  # Up to here one call for exact distances beats setting up the expansion.

# The largest slope · (radius / bandwidth)² at which ‖q‖² + ‖x‖² − 2 q·x, taken in float64,
# stays ten times inside the stated error for data of each precision.
EXPANSION_LIMIT = {torch.float32: 1e9, torch.float64: 2e4}


def distances(query: Tensor, points: Tensor) -> Tensor:
    """(..., m, n) from differences of coordinates, so exact at any offset. It has only a first derivative."""
    return torch.cdist(query.double(), points.double(), compute_mode="donot_use_mm_for_euclid_dist")


def squared_distances(query: Tensor, points: Tensor) -> Tensor:
    """`distances` squared, without a graph, for float64 rows about the origin with the same leading sizes.

    ‖q‖² + ‖x‖² − 2 q·x is one matrix product. Only the close pairs, where it cancels, take differences.
    """
    norms = _squared_norms(query)
    squares = _expand(query, points, norms if query is points else _squared_norms(points), 1.0, False)
    *batch, rows, columns = close = (squares < CLOSE * norms.unsqueeze(-1)).nonzero(as_tuple=True)
    if len(rows) * points.shape[-1] > 4 * squares.numel():
        return distances(query, points).square_()
    differences = query[(*batch, rows)] - points[(*batch, columns)]
    return squares.index_put_(close, torch.linalg.vecdot(differences, differences))


class _Centred(NamedTuple):
    centre: Tensor | None  # (..., 1, D), or None for the origin
    points: Tensor  # (..., n, D), around it
    norms: Tensor  # (..., n), squared
    factor: Tensor | float  # 1 / bandwidth²


class LogKernel:
    """log K between any queries (..., m, D) and fixed points (..., n, D), as (..., m, n) in float64.

    Args:
        bandwidth: It has the shape of the leading dimensions, or none.
        precision: The dtype whose stated error the result must meet.
        relative: Whether each row may be off by a constant, as in weights that will be normalised.
        wait: Whether a GPU may be waited for, to learn if the expansion is accurate.
        trust: Whether to take the expansion for accurate where that cannot be learned.
    """

    def __init__(
        self,
        points: Tensor,
        bandwidth: Tensor,
        kernel: Kernel,
        precision: torch.dtype = torch.float64,
        *,
        relative: bool = False,
        wait: bool = True,
        trust: bool = False,
    ) -> None:
        self.points, self.kernel, self.precision = points, kernel, precision
        self.bandwidth = bandwidth[..., None, None] if bandwidth.ndim else bandwidth
        self.linear = kernel.log_profile is gaussian  # in s, so that its slope joins the bandwidth's factor
        self.relative = relative and self.linear
        may_wait = points.is_cpu or (points.is_cuda and points.shape[-1] > WIDE and wait)
        self.checks = may_wait and is_concrete()
        self._pending = kernel.max_slope < math.inf and (self.checks or trust)
        self._expansion: _Centred | None = None
        self._about_mean: tuple[Tensor, Tensor] | None = None

    @property
    def expansion(self) -> _Centred | None:
        """What ‖q‖² + ‖x‖² − 2 q·x needs of the points, if that is accurate."""
        if self._pending:
            self._expansion, self._pending = self._centre(), False
        return self._expansion

    def _centre(self) -> _Centred | None:
        bandwidth = self.bandwidth
        if self.checks and not in_forward_mode() and not bandwidth.ndim and (number := bandwidth.item()):
            factor: Any = 1 / number / number
        else:
            factor = bandwidth**-2
        # Relative weights need no more than the stated error, which often spares them a centre.
        for centred in (False, True) if self.relative else (True,):
            centre = self.points.detach()[..., :1, :].double() if centred else None
            points = _around(self.points, centre)
            plain = isinstance(factor, float)
            norms = _squared_norms(points.detach() if plain and points.requires_grad else points)
            if self.checks:
                reach = norms.max().item() * factor if plain else (norms[..., None] * factor).max().item()
                if not 0 < reach * self.kernel.max_slope <= EXPANSION_LIMIT[self.precision]:
                    continue
            return _Centred(centre, points, norms, factor)
        return None

    @property
    def elements_per_query(self) -> int:
        width = self.points.shape[-1]
        return self.points.numel() // (1 if self.expansion is None and width > NARROW else width)

    def __call__(self, query: Tensor, unit: float = 1.0) -> Tensor:
        """log K times `unit`, in a tensor that the caller may overwrite."""
        if self.linear:
            return self._scaled(query, gaussian(unit))
        # A square root has no derivative at 0, so coincident points take the profile's tangent there.
        s, kernel = self._scaled(query, 1.0), self.kernel
        zero = s.new_zeros(())
        tangent = kernel.log_profile(zero) + (kernel.slope(zero) * s if kernel.slope else 0)
        apart = ~(s <= 0)  # NaN must reach the result
        logs = torch.where(apart, kernel.log_profile(torch.where(apart, s, 1.0)), tangent)
        return logs if unit == 1 else logs.mul_(unit)

    def in_tiles(self, query: Tensor, unit: float = 1.0) -> Tensor:
        """The same matrix, without temporaries much larger than itself or a tile."""
        if self.linear and (self._is_tiny(query) or self.expansion is not None):
            return self._scaled(query, gaussian(unit))
        return map_rows(
            lambda rows: (self(query[..., rows, :], unit),),
            query.shape[-2],
            self.elements_per_query,
            query.device,
            dim=-2,
        )[0]

    def _is_tiny(self, query: Tensor) -> bool:
        return not self.relative and is_concrete() and query.shape[-2] * self.points.numel() <= CDIST_ELEMENTS

    def _scaled(self, query: Tensor, slope: float) -> Tensor:
        """`slope` · (distance / bandwidth)²."""
        if self._is_tiny(query) and self._may_use_cdist(query):
            return distances(query, self.points).square_() * (slope * self.bandwidth**-2)
        if (expansion := self.expansion) is not None:
            centre, points, norms, factor = expansion
            query = points if query is self.points else _around(query, centre)
            if isinstance(factor, float) and needs_graph(query, points, self.bandwidth):
                return _Expansion.apply(query, points, self.bandwidth, norms, slope * factor, self.relative)
            return _expand(query, points, norms, slope * factor, self.relative)
        points, inverse = self.points.double(), 1 / self.bandwidth
        if points.shape[-1] <= NARROW:
            columns = points.mT.contiguous().split(1, -2)
            s = None
            for rows, column in zip(query.split(1, -1), columns, strict=True):
                difference = (rows - column) * inverse
                s = difference * difference if s is None else torch.addcmul(s, difference, difference)
            assert s is not None
        elif self._may_use_cdist(query):
            if query.ndim == points.ndim == 2 and len(points):
                self._about_mean = self._about_mean or (centre := points.mean(0), points - centre)
                squares = squared_distances(query - self._about_mean[0], self._about_mean[1])
            else:
                squares = distances(query, points).square_()
            return squares * (slope * self.bandwidth**-2)
        else:
            s = ((query.unsqueeze(-2) - points.unsqueeze(-3)) * inverse[..., None]).square().sum(-1)
        return s if slope == 1 else s.mul_(slope)

    def _may_use_cdist(self, query: Tensor) -> bool:
        """It is slow on a GPU, and squares before the bandwidth can rescale."""
        if not query.is_cpu or is_traced() or needs_graph(query, self.points):
            return False
        return self.bandwidth.numel() == 1 and 1e-100 < self.bandwidth.item() < 1e100


def _around(rows: Tensor, centre: Tensor | None) -> Tensor:
    if centre is None:
        return rows.double()
    # In place, torch is quicker than with mixed dtypes.
    in_place = rows.dtype != torch.float64 and rows.shape[:-2] == centre.shape[:-2] and is_concrete()
    return rows.double().sub_(centre) if in_place else rows - centre


def _squared_norms(rows: Tensor) -> Tensor:
    if rows.shape[-1] > WIDE and not needs_graph(rows) and not is_traced():  # No temporary, but a cusp at 0.
        return torch.linalg.vector_norm(rows, dim=-1).square_()
    return torch.linalg.vecdot(rows, rows)


def _expand(query: Tensor, points: Tensor, norms: Tensor, factor: Any, relative: bool) -> Tensor:
    """`factor` · (‖q‖² + ‖x‖² − 2 q·x), without the first term if `relative`."""
    if isinstance(factor, Tensor):
        s = torch.add(norms.unsqueeze(-2), query @ points.mT, alpha=-2)
        return (s if relative else s + _squared_norms(query).unsqueeze(-1)) * factor
    if query.ndim == points.ndim == 2:
        s = torch.addmm(norms, query, points.T, beta=factor, alpha=-2 * factor)
    else:
        s = (query @ points.mT).mul_(-2 * factor).add_(norms.unsqueeze(-2), alpha=factor)
    if relative:
        return s
    return s.add_((norms if query is points else _squared_norms(query)).unsqueeze(-1), alpha=factor)


class _Expansion(torch.autograd.Function):
    """`_expand`, whose backward pass is one matrix product for each side, and few passes over coordinates."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        points: Tensor,
        bandwidth: Tensor,
        norms: Tensor,
        factor: float,
        relative: bool,
    ) -> Tensor:
        ctx.save_for_backward(query, points, bandwidth)
        ctx.factor, ctx.relative, ctx.symmetric = factor, relative, query is points
        return _expand(query, points, norms, factor, relative)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, points, bandwidth = ctx.saved_tensors
        to_query, to_points, to_bandwidth = ctx.needs_input_grad[:3]
        slope: Any = -2 * ctx.factor
        if torch.is_grad_enabled():
            gradient, slope = gradient * (slope * (bandwidth.detach() / bandwidth).square()), None
        elif gradient.numel() < query.numel() + points.numel():  # The smaller of the two takes the factor.
            gradient, slope = gradient * slope, None

        def to_side(weights: Tensor, own: Tensor, other: Tensor, sums: Tensor | None) -> Tensor:
            """`slope` · Σ weights · (other − own)."""
            total = weights @ other
            total = total if sums is None else total.addcmul_(sums.unsqueeze(-1), own, value=-1)
            return total if slope is None else total.mul_(slope)

        rows, columns = None if ctx.relative else gradient.sum(-1), gradient.sum(-2)
        grad_query = grad_points = grad_bandwidth = None
        if ctx.symmetric:
            grad_points = to_side(
                gradient + gradient.mT, points, points, columns if rows is None else columns + rows
            )
        else:
            grad_query = to_side(gradient, query, points, rows) if to_query or to_bandwidth else None
            grad_points = to_side(gradient.mT, points, query, columns) if to_points or to_bandwidth else None
        if to_bandwidth:  # Scaling the coordinates and the bandwidth alike changes nothing.
            sides = (grad_query, query), (grad_points, points)
            dots = [
                grad.reshape(-1) @ side.expand_as(grad).reshape(-1)
                for grad, side in sides
                if grad is not None
            ]
            grad_bandwidth = sum(dots[1:], dots[0]) / -bandwidth
        return grad_query, grad_points, grad_bandwidth, None, None, None
