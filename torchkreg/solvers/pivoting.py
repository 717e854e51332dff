"""Randomly pivoted Cholesky: K ≈ F′F from a few of its columns, with the error known on every row."""

import math
from typing import NamedTuple

import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

from torchkreg.reduction.tiling import row_slices
from torchkreg.solvers import memory
from torchkreg.solvers.operator import KernelOperator

CANDIDATES = 128  # Drawn in each round, so that the work is done in matrix products.
ROUNDING = 2e-14  # What is left of a diagonal entry under this is noise.
SPAN = 1e-2  # A round takes pivots down to this share of its largest. Smaller ones would amplify rounding.
INDEFINITE = "the kernel matrix holds NaN, or is not positive definite"


class Factor(NamedTuple):
    rows: Tensor  # F (r, n)
    pivots: Tensor  # (r,), in order, so that F[:, pivots] is upper triangular
    remainder: Tensor  # (n,) the diagonal of K − F′F
    error: float  # its weighted sum
    converged: bool  # whether that reached the goal, or the limit of float64


def require_room(rows: int, rank: int, device: torch.device) -> None:
    job = f"a factor of rank {rank:,} on {rows:,} rows"
    memory.require(rows * rank, device, job, "lower max_rank, or use 'nystrom'")


@torch.no_grad()
def pivoted_cholesky(
    operator: KernelOperator,
    weights: Tensor,
    goal: float,
    max_rank: int,
    patience: float = 1.0,
    begun: Factor | None = None,
) -> Factor:
    """Add pivots until the remainder's weighted trace is at most `goal`. Repeatable, and without a graph.

    Past the share `patience` of `max_rank`, it gives up once the error falls too slowly to reach the goal.
    It goes on from a factor that is `begun`.
    """
    points, n, device, peak = operator.points, len(weights), weights.device, operator.diagonal
    require_room(n, max_rank, device)
    factor, rank = memory.empty(max_rank, n, device), 0
    offers = [min(CANDIDATES, count) for count in operator.counts]
    remainder, pivots = weights.new_full((n,), peak), [torch.zeros(0, dtype=torch.int64, device=device)]
    error = start = operator.total(weights @ remainder).item()
    if begun is not None:
        rank, remainder, pivots, error = len(begun.rows), begun.remainder.clone(), [begun.pivots], begun.error
        factor[:rank] = begun.rows
    goal, generator = max(goal, ROUNDING * start), torch.Generator(device).manual_seed(rank)
    while error > goal and rank < max_rank:
        # The largest of these keys are a sample without replacement, in proportion to the error.
        keys = weights * remainder / torch.empty_like(remainder).exponential_(generator=generator)
        keys, drawn = keys.topk(min(CANDIDATES, n))
        offered = keys, drawn, points[drawn], factor[:rank, drawn].mT
        keys, drawn, where, known = (operator.ranks.gather(part, offers) for part in offered)
        best = keys.topk(min(CANDIDATES, len(keys))).indices
        drawn, where, known = drawn[best], where[best], known[best]
        block = (operator.block(where, where) - known @ known.mT).cpu().numpy()
        if (largest := block.diagonal().max()) <= ROUNDING / 2 * peak:
            goal = error
            break
        corner, order, count, _ = dpstrf(block, max(SPAN * largest, ROUNDING / 4 * peak), lower=True)
        if not (count := min(count, max_rank - rank)):
            raise torch.linalg.LinAlgError(INDEFINITE)
        taken = torch.from_numpy(order[:count] - 1).to(device, torch.int64)
        new, where = factor[rank : rank + count], where[taken]
        for rows in row_slices(n, 2 * max(where.shape), device):
            operator.fill(new[:, rows], where, points[rows])
        new.addmm_(known[taken], factor[:rank], alpha=-1)
        triangle = torch.from_numpy(corner[:count, :count]).to(device)
        torch.linalg.solve_triangular(triangle, new, upper=False, out=new)
        for part in new.split(16):  # One large temporary would cost more than the sums.
            remainder -= part.square().sum(0)
        remainder.clamp_min_(0)
        pivots.append(drawn[taken])
        rank, error = rank + count, operator.total(weights @ remainder).item()
        # The error's logarithm falls ever more slowly once the pivots have covered the points.
        if rank >= patience * max_rank and error > start * (goal / start) ** ((rank / max_rank) ** 1.5):
            break
    if math.isnan(error):
        raise torch.linalg.LinAlgError(INDEFINITE)
    return Factor(factor[:rank], torch.cat(pivots), remainder, error, error <= goal)
