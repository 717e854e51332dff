"""The conformal quantile of weighted, grouped scores."""

import math

import torch
from torch import Tensor

from torchkreg.core.statistics import mean_and_error

SLACK = 1e-9  # Rounding must not move a level that falls exactly on a row to the next one.


class RankedScores:
    """Scores (n, C) with positive weights (n,) and integer groups (n,), sorted once for any coverage."""

    def __init__(self, scores: Tensor, weights: Tensor, groups: Tensor, tuned: bool) -> None:
        # One spare row stands for the query, as in all conformal prediction. A second pays for having `tuned`
        # on the very errors that calibrate, which costs nearly 1/n of coverage.
        self.spare = 2 if tuned else 1
        self.scores, (self.sorted, order) = scores, scores.T.contiguous().sort(1)
        self.shares = weights / weights.sum()
        self.cumulative = self.shares[order].cumsum(1)
        shares = torch.bincount(groups.unique(return_inverse=True)[1], self.shares)
        self.groups = groups if len(shares) < len(groups) else None
        # As many equal, independent units would give a mean of the same variance (Kish's effective size).
        self.units = 1 / shares.square().sum().item()

    def limit(self, coverage: float) -> Tensor:
        """The score (C,) that a new row stays within, with probability `coverage`.

        With equal weights and no groups, it is the ⌈(n + spare) · coverage⌉-th smallest. Otherwise the number
        of independent rows that the scores are worth takes the place of n in that correction.
        """
        if not 0 < coverage < 1:
            raise ValueError(f"coverage must lie between 0 and 1, such as 0.9; got {coverage!r}")
        if (needed := self.spare * coverage / (1 - coverage) * (1 - SLACK)) > self.units:
            kind = "distinct rows" if self.groups is None else "groups"
            raise ValueError(
                f"a coverage of {coverage} needs at least {math.ceil(needed)} {kind} of equal weight to "
                f"calibrate on, but there are {self.units:.4g} in effect; ask for a coverage of at most "
                f"{math.floor(1000 * self.units / (self.units + self.spare)) / 1000}, or give more data"
            )
        rows = (1 / self.shares.square().sum()).expand(len(self.sorted))
        if self.groups is not None:
            rows = rows.minimum(self._worth(self._quantile(torch.full_like(rows, coverage))))
        return self._quantile(coverage * (1 + self.spare / rows))

    def _quantile(self, level: Tensor) -> Tensor:
        rank = torch.searchsorted(self.cumulative, level[:, None] - SLACK).clamp_max(len(self.shares) - 1)
        return self.sorted.gather(1, rank)[:, 0]

    def _worth(self, limits: Tensor) -> Tensor:
        """How many independent rows (C,) would tell the share of scores within `limits` (C,) as precisely."""
        shares = [mean_and_error(c.double(), self.shares, self.groups) for c in (self.scores <= limits).T]
        worth = [p * (1 - p) / error**2 if error > SLACK else math.inf for p, error in shares]
        return limits.new_tensor(worth).clamp_min(self.units)
