"""Passes over shared points by the Numba loops, with Newton steps: spheres, balls and 3 x 3 SPD."""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchkreg.manifolds.frechet import fields
from torchkreg.manifolds.frechet.fields import Field, Slope, is_affine_invariant, is_spherical
from torchkreg.manifolds.linalg import identity_like, pack_symmetric, unpack_symmetric
from torchkreg.manifolds.quaternions import Quaternions
from torchkreg.manifolds.space import Shape, Space
from torchkreg.manifolds.spd import coloured, whitened
from torchkreg.manifolds.stereographic import PoincareBall, Stereographic
from torchkreg.reduction.threads import share

# Fewer pairs than these take less time in torch than loading Numba does.
LEAST_SPHERE_PAIRS, LEAST_SPD_PAIRS = 2**18, 2**16
_WIDEST_SPHERE = 8
_NANOSECONDS_PER_PAIR = 5
# A flat or concave direction gets a long step, not an infinite or uphill one.
_LEAST_CURVATURE = 0.05


def _is_ball(space: Space) -> bool:
    return type(space) in (Stereographic, PoincareBall) and bool(space.k < 0)


def is_worth_compiling(space: Space, point_shape: Shape, pairs: int) -> bool:
    if is_spherical(space) or _is_ball(space):
        return point_shape[-1] <= _WIDEST_SPHERE and pairs >= LEAST_SPHERE_PAIRS
    return is_affine_invariant(space) and point_shape[-1] == 3 and pairs >= LEAST_SPD_PAIRS


def _solve(hessian: Tensor, descent: Tensor, curvature: Callable[[Tensor], Tensor]) -> Tensor:
    """curvature(hessian)⁻¹ descent, for matrices (b, d, d) and vectors (b, d)."""
    values, vectors = torch.linalg.eigh(hessian.nan_to_num(0.0, 0.0, 0.0))
    scaled = (descent[:, None] @ vectors) / curvature(values).clamp_min(_LEAST_CURVATURE)[:, None]
    return (scaled @ vectors.mT)[:, 0]


def _hyperbolic_curvature(squared_gap: Tensor) -> Tensor:
    """(δ/2) coth(δ/2) from δ², and its tangent line where negative weights make δ² negative."""
    half = squared_gap.clamp_min(1e-12).sqrt() / 2
    return torch.where(squared_gap > 0, half / half.tanh(), 1 + squared_gap / 12)


def compiled_field(space: Space, points: Tensor, weights: Tensor, sums: Tensor, cut: float) -> Field:
    """The field of shared points (1, n, ...) with weights (b, n), whose `sums` (b,) are known."""
    from torchkreg.manifolds.frechet import loops

    spherical, projective = is_spherical(space), isinstance(space, Quaternions)
    radius = (-space.k).rsqrt().item() if (ball := _is_ball(space)) else 1.0
    columns = (points[0] / radius if spherical or ball else pack_symmetric(points[0])).mT.contiguous().numpy()
    width, table = len(columns), weights.contiguous().numpy()
    geometry = (
        loops.PROJECTIVE if projective else loops.SPHERE if spherical else loops.BALL if ball else loops.SPD
    )
    sum_moments = loops.compile_sum_moments(geometry, width)

    def moments(frames: Tensor, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        out = frames.new_zeros(len(rows), width + 2, width)
        arrays = frames.contiguous().numpy(), rows.numpy(), out.flatten(1).numpy()

        def work(ranges: Iterator[tuple[int, int]]) -> None:
            for start, stop in ranges:
                part = (array[start:stop] for array in arrays)
                sum_moments(columns, table, sums.numpy(), cut, *part, fields.ANTIPODAL)

        share(work, len(rows), len(rows) * table.shape[1] * _NANOSECONDS_PER_PAIR)
        out /= sums[rows, None, None]
        return out[:, :width] + out[:, :width].tril(-1).mT, out[:, width], out[:, width + 1]

    def on_sphere(x: Tensor, rows: Tensor) -> Slope:
        second, descent, scalars = moments(x[:, None], rows)
        descent, energy = space.proju(x, descent), scalars[:, 0] * (2.0 if projective else 0.5)
        hessian = second + scalars[:, 1, None, None] * identity_like(x)
        slope = Slope(energy, descent, space.proju(x, _solve(hessian, descent, torch.abs)))
        for row in energy.isnan().nonzero():  # These met an antipode.
            shares = weights[rows[row]] / sums[rows[row], None]
            for whole, part in zip(slope, fields.slope_by_maps(space, x[row], points, shares), strict=True):
                whole[row] = part
        return slope

    def in_ball(x: Tensor, rows: Tensor) -> Slope:
        second, descent, scalars = moments(x[:, None] / radius, rows)
        step = _solve(second + scalars[:, 1, None, None] * identity_like(x), descent, torch.abs)
        unit = radius * (1 - (x / radius).square().sum(-1, keepdim=True)) / 2  # The frame's, in coordinates.
        return Slope(scalars[:, 0] * radius**2 / 2, unit * descent, unit * step)

    if spherical or ball:
        return on_sphere if spherical else in_ball
    basis = unpack_symmetric(torch.eye(6, dtype=torch.float64), 3)
    brackets = basis[:, None] @ basis - basis @ basis[:, None]
    bracket_products = torch.einsum("aeij,bfij->abef", brackets, brackets).reshape(36, 36)

    def on_spd(x: Tensor, rows: Tensor) -> Slope:
        factor = torch.linalg.cholesky(x)
        second, descent, _ = moments(pack_symmetric(whitened(factor[:, None], basis)).mT, rows)
        # The Hessian is the mean of (ad/2) coth(ad/2) over the logarithms; this takes the mean of ad² first.
        squared_brackets = (second.flatten(1) @ bracket_products).unflatten(1, (6, 6))
        step = _solve(squared_brackets, descent, _hyperbolic_curvature)
        energy = second.diagonal(dim1=1, dim2=2).sum(-1) / 2
        return Slope(energy, *(coloured(factor, unpack_symmetric(vector, 3)) for vector in (descent, step)))

    return on_spd
