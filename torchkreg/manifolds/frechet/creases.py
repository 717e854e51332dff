"""Minima at which no gradient vanishes, by a proximal bundle method.

A negative weight folds the objective into a crease along its point's cut locus, and the minimum may lie in
it. Each place visited gives a tangent plane of the objective. A step goes to the minimum of their upper
envelope plus a quadratic, and so lands in the crease and runs along it. Where a mixture of planes that touch
at x is level, x is a minimum.
"""

import numpy as np
import torch
from torch import Tensor

from torchkreg.manifolds.frechet.fields import Field
from torchkreg.manifolds.space import Space

_BUNDLE = 16


def _best_mixture(gram: Tensor, costs: Tensor) -> Tensor:
    """Convex weights λ (b, k) that minimise λ' gram λ + (1 + costs · λ)²: the dual of the step."""
    from scipy.optimize import nnls

    values, vectors = torch.linalg.eigh(gram.cpu())
    factors, costs = (vectors * values.clamp_min(0).sqrt()[:, None]).mT, costs.cpu()[:, None]
    # With a last row of ones, the non-negative least squares solution is a multiple of the minimiser.
    systems, target = torch.cat([factors, 1 + costs, torch.ones_like(costs)], 1), np.eye(_BUNDLE + 2)[-1]
    shares = np.stack([nnls(system, target, maxiter=100 * _BUNDLE)[0] for system in systems.numpy()])
    return torch.as_tensor(shares / shares.sum(-1, keepdims=True), device=gram.device)


def follow_creases(
    space: Space, field: Field, x: Tensor, rows: Tensor, mass: Tensor, tolerance: float, passes: int
) -> tuple[Tensor, Tensor]:
    """Go on from `x` (b, *point_shape) for the field's `rows`. Returns points and residuals (b,)."""
    result, residuals = x.clone(), torch.zeros_like(mass)
    places, length = torch.arange(len(x), device=x.device), 0.1 / mass
    # The first slot of the bundle always belongs to x itself.
    sites, energies, descents = (
        value[:, None].repeat_interleave(_BUNDLE, 1) for value in (x, *field(x, rows)[:2])
    )
    for _ in range(passes):
        x, noise = sites[:, 0], 1e-14 * mass * (1 + energies[:, 0].abs())
        # How far each plane misses the objective at x. The objective is not convex, so distance counts too.
        way = space.logmap(sites, x[:, None])
        misses = (energies[:, :1] - energies + space.inner(sites, descents, way)).abs() - noise[:, None]
        misses = torch.maximum(misses, 0.1 * space.inner(sites, way)).nan_to_num(1e3)
        moved = space.transp(sites, x[:, None], descents).nan_to_num(0.0, 0.0, 0.0)
        gram = space.inner(x[:, None, None], moved[:, :, None], moved[:, None])
        shares = _best_mixture(gram / mass[:, None, None] ** 2, misses / (length * mass**2)[:, None])
        direction = space.proju(x, torch.einsum("bk,bk...->b...", shares, moved))
        squared_speed, miss = space.inner(x, direction), (shares * misses).sum(-1)
        result[places], residuals[places] = x, torch.maximum(squared_speed / mass**2, miss / mass).sqrt()
        going = (residuals[places] > tolerance).nonzero()[:, 0]
        if len(going) == 0:
            break
        promise = length * squared_speed + miss
        state = places, rows, mass, length, sites, energies, descents, shares, direction, promise, noise
        places, rows, mass, length, sites, energies, descents, shares, direction, promise, noise = (
            value[going] for value in state
        )
        trial = space.advance(sites[:, 0], space.unsqueezed(length) * direction)
        found = field(trial, rows)
        gain = energies[:, 0] - found.energy
        accepted = gain >= 0.1 * promise - noise

        # The slots move up by one, dropping the oldest that is unused; the trial enters first or second.
        age = torch.arange(_BUNDLE, device=x.device)
        dropped = (shares[:, 1:] - 1e-15 * age[1:]).argmin(-1, keepdim=True) + 1
        order = torch.where(age <= dropped, age - 1, age)
        order[:, 0], order[:, 1] = torch.where(accepted, _BUNDLE, 0), torch.where(accepted, 0, _BUNDLE)
        every = torch.arange(len(rows), device=x.device)[:, None]
        sites, energies, descents = (
            torch.cat([bundle, new[:, None]], 1)[every, order]
            for bundle, new in ((sites, trial), (energies, found.energy), (descents, found.descent))
        )
        change = torch.where(gain >= 0.5 * promise, 2, torch.where(accepted, 1, 0.85))
        length = (length * change).clamp(1e-3 / mass, 100 / mass)
    return result, residuals
