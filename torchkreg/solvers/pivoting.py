"""Randomly pivoted Cholesky: K ≈ F′F from a few of its columns, with the error known on every row."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from torchkreg.solvers import memory
from torchkreg.solvers.operator import KernelOperator, matrix

CANDIDATES = 128  # Drawn in each round, so that the work is done in matrix products.
ROUNDING = 2e-14  # What is left of a diagonal entry under this is noise.
SPAN = 1e-2  # A round takes pivots down to this share of its largest. Smaller ones would amplify rounding.


class Factor(NamedTuple):
    rows: Tensor  # F (r, n)
    pivots: Tensor  # (r,), in order, so that F[:, pivots] is upper triangular
    remainder: Tensor  # (n,) the diagonal of K − F′F
    error: float  # its weighted sum
    converged: bool  # whether that reached the goal, or the limit of float64


def pivoted_cholesky(
    operator: KernelOperator,
    weights: Tensor,
    goal: float,
    max_rank: int,
    give_up: Callable[[int, float], bool] | None = None,
) -> Factor:
    """Add pivots until the weighted trace of the remainder is at most `goal`. Repeatable, and without a graph.

    `give_up(rank, share)` is asked after each round, with the share of the goal's logarithm reached.
    """
    points, weights, device = operator.points.detach(), weights.detach(), weights.device
    n, bandwidth, kernel = len(points), operator.bandwidth.detach(), operator.kernel
    memory.require(
        n * max_rank,
        device,
        f"a factor of rank {max_rank:,} on {n:,} rows",
        "lower max_rank, or use 'nystrom'",
    )
    factor, rank = memory.empty(max_rank, n, device), 0
    peak = kernel.log_profile(weights.new_zeros(())).exp()
    remainder, pivots = peak.repeat(n), [torch.zeros(0, dtype=torch.int64, device=device)]
    error = start = operator.total(weights @ remainder).item()
    goal, generator = max(goal, ROUNDING * start), torch.Generator(device).manual_seed(0)
    while error > goal and rank < max_rank:
        # The largest of these keys are a sample without replacement, in proportion to the error.
        keys = weights * remainder / torch.empty_like(remainder).exponential_(generator=generator)
        keys, drawn = keys.topk(min(CANDIDATES, n))
        keys, drawn, where, known = map(
            operator.gather, (keys, drawn, points[drawn], factor[:rank, drawn].mT)
        )
        best = keys.topk(min(CANDIDATES, len(keys))).indices
        drawn, where, known = drawn[best], where[best], known[best]
        block = (matrix(where, where, bandwidth, kernel) - known @ known.mT).cpu().numpy()
        if (largest := block.diagonal().max()) <= ROUNDING / 2 * peak:
            goal = error
            break
        corner, order, count, _ = dpstrf(block, max(SPAN * largest, ROUNDING / 4 * peak.item()), lower=True)
        count = min(count, max_rank - rank)
        taken = torch.from_numpy(order[:count] - 1).to(device, torch.int64)
        new = operator.columns(where[taken], factor[rank : rank + count])
        new.addmm_(known[taken], factor[:rank], alpha=-1)
        triangle = torch.from_numpy(corner[:count, :count]).to(device)
        torch.linalg.solve_triangular(triangle, new, upper=False, out=new)
        remainder = remainder.sub_(torch.einsum("kn,kn->n", new, new)).clamp_min_(0)
        pivots.append(drawn[taken])
        rank, error = rank + count, operator.total(weights @ remainder).item()
        if (
            error > goal
            and give_up is not None
            and give_up(rank, math.log(error / start) / math.log(goal / start))
        ):
            break
    return Factor(factor[:rank], torch.cat(pivots), remainder, error, error <= goal)
