"""Minima at which no gradient vanishes.

A negative weight folds the objective into a crease along its point's cut locus, and the minimum may lie in
it. The pulls seen near x are then kept in a bundle. Their shortest mixture runs along the crease, and where
it vanishes within a vanishing radius, x is a minimum.
"""

import numpy as np
import torch
from torch import Tensor

from ..space import Space
from .slope import Field

_BUNDLE = 16


def _shortest_mixture(gram: Tensor, usable: Tensor) -> Tensor:
    """Convex weights (b, k), zero where not `usable`, that minimise the quadratic forms `gram` (b, k, k)."""
    from scipy.optimize import nnls

    values, vectors = torch.linalg.eigh(gram.cpu())
    factors = (vectors * values.clamp_min(0).sqrt()[:, None]).mT
    # Least squares with a row of ones and non-negative unknowns has the minimiser as a multiple.
    systems = torch.cat([factors, torch.ones_like(factors[:, :1])], 1) * usable.cpu()[:, None]
    target = np.eye(_BUNDLE + 1)[-1]
    shares = np.stack([nnls(system, target, maxiter=100 * _BUNDLE)[0] for system in systems.numpy()])
    return torch.as_tensor(shares / shares.sum(-1, keepdims=True), device=gram.device)


def follow_creases(
    space: Space, field: Field, x: Tensor, rows: Tensor, mass: Tensor, tolerance: float, passes: int
) -> tuple[Tensor, Tensor]:
    """Go on from `x` (b, *point_shape) for the field's `rows`. Returns the points and their residuals (b,)."""
    result, residuals = x.clone(), torch.zeros_like(mass)
    places = torch.arange(len(x), device=x.device)
    energy, pull, _ = field(x, rows)
    sites, pulls = (value[:, None].repeat_interleave(_BUNDLE, 1) for value in (x, pull))
    radius = torch.full_like(mass, 1e-2)
    for _ in range(passes):
        # The first slot always belongs to x itself.
        near = space.dist(x[:, None], sites) <= 2 * radius[:, None]
        near[:, 0] = True
        moved = space.transp(sites, x[:, None], pulls)
        gram = space.inner(x[:, None, None], moved[:, :, None], moved[:, None]) / mass[:, None, None] ** 2
        shares = _shortest_mixture(gram.nan_to_num(0.0, 0.0, 0.0), near)
        direction = space.proju(x, torch.einsum("bk,bk...->b...", shares, moved))
        speed = space.inner(x, direction).clamp_min(1e-300).sqrt()
        result[places], residuals[places] = x, torch.maximum(speed / mass, radius)
        going = (residuals[places] > tolerance).nonzero()[:, 0]
        if len(going) == 0:
            break
        places, rows, x, energy, sites, pulls, radius, mass, shares, direction, speed = (
            value[going]
            for value in (places, rows, x, energy, sites, pulls, radius, mass, shares, direction, speed)
        )
        trial = space.advance(x, space.kept(radius / speed, True) * direction)
        found = field(trial, rows)
        gain = energy - found.energy
        downhill = space.inner(trial, found.pull, space.transp(x, trial, direction)) >= 0.1 * speed**2
        noise = 1e-14 * mass * (1 + energy.abs())
        accepted = (gain >= 0.1 * radius * speed + noise) | (downhill & (gain >= -noise))

        # The least used slot takes whichever of x and the trial does not become the new x.
        every, spare = torch.arange(len(x), device=x.device), shares[:, 1:].argmin(-1) + 1
        take = space.kept(accepted, True)
        for bundle, new in ((sites, trial), (pulls, found.pull)):
            old = bundle[:, 0].clone()
            bundle[every, spare], bundle[:, 0] = torch.where(take, old, new), torch.where(take, new, old)
        x, energy = sites[:, 0].clone(), torch.where(accepted, found.energy, energy)
        too_wide = (speed <= radius * mass) | (downhill & ~accepted)
        radius = (radius * torch.where(too_wide, 0.2, torch.where(accepted, 1.5, 1))).clamp(tolerance, 1)
    return result, residuals
