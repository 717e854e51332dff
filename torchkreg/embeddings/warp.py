"""A learnable monotone map of each column."""

import torch
from torch import Tensor, nn

from torchkreg.embeddings.base import Embedding

PIECES = 8
PIECE_UNIT, BLEND_UNIT = 0.3, 0.3  # What a parameter of 1 does to a piece's log height, and to the blend.


class Warp(Embedding):
    """Piecewise linear between quantiles, to about mean 0 and variance 1, and logarithmic beyond the data.

    It starts halfway between a column's values and their ranks, so that skew and outliers squeeze nothing.

    Attributes:
        knots: Rising values (columns, pieces + 1). A column of few values repeats some.
        ranks: The share of the rows under each knot, in which those at it count half.
        log_heights: How far each piece (columns, pieces) departs from the blend.
        blend: From values towards ranks: one for each column, and one for all.
    """

    knots: Tensor
    ranks: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.log_heights, self.blend = nn.Parameter(torch.empty(0)), nn.Parameter(torch.empty(0))
        for name in ("knots", "ranks"):
            self.register_buffer(name, torch.empty(0, dtype=torch.float64))

    def resize(self, columns: int) -> None:
        """Start afresh. The parameters stay the ones that an optimiser may hold."""
        for parameter, shape in (self.log_heights, (columns, PIECES)), (self.blend, (columns + 1,)):
            parameter.data, parameter.grad = parameter.new_zeros(shape), None
        self.knots, self.ranks = (self.knots.new_zeros(columns, PIECES + 1) for _ in range(2))

    def measure(self, numbers: Tensor, shares: Tensor) -> None:
        """Place the knots among `numbers` (n, columns), whose rows' `shares` (n,) sum to 1."""
        for column, knots, ranks in zip(numbers.T, self.knots, self.ranks, strict=True):
            values, members = column.unique(return_inverse=True)
            masses = torch.zeros_like(values).index_add_(0, members, shares)
            # Quantiles of the distinct values, or a column of mostly zeros would have one piece for the rest.
            places = (
                (torch.arange(PIECES + 1, device=values.device) * (len(values) - 1) / PIECES).round().long()
            )
            knots.copy_(values[places])
            ranks.copy_((masses.cumsum(0) - masses / 2)[places])

    def forward(self, numbers: Tensor) -> Tensor:
        """(..., columns), in the dtype of the `numbers`."""
        if not len(self.knots):
            return numbers
        x, knots = numbers.reshape(-1, len(self.knots)).T.double().contiguous(), self.knots.double()
        levels, inside = self._levels(), x.clamp(knots[:, :1], knots[:, -1:])
        # Repeated knots make pieces of no width, which neither side may choose.
        first, last = (
            (knots == knots[:, :1]).sum(1, keepdim=True),
            (knots < knots[:, -1:]).sum(1, keepdim=True),
        )
        upper = torch.searchsorted(knots, inside.detach()).clamp(first, last)
        low, high = knots.gather(1, upper - 1), knots.gather(1, upper)
        along = (inside - low) / (high - low) + ((x - inside) / (high - low)).asinh()
        warped = torch.lerp(levels.gather(1, upper - 1), levels.gather(1, upper), along)
        return warped.T.reshape(numbers.shape).to(numbers.dtype)

    def _levels(self) -> Tensor:
        """What the knots map to."""
        widths, masses = self.knots.double().diff(), self.ranks.double().diff()
        real = widths > 0
        widths, masses = ((part / part.sum(1, keepdim=True)).clamp_min(1e-300) for part in (widths, masses))
        blend = 0.5 + BLEND_UNIT * (self.blend[:-1, None] + self.blend[-1]).double()
        logs = torch.lerp(widths.log(), masses.log(), blend) + PIECE_UNIT * self.log_heights
        levels = nn.functional.pad(logs.masked_fill(~real, -torch.inf).softmax(1).cumsum(1), (1, 0))
        # Each piece's rows lie evenly along it, and the rest on the two outer knots.
        shares = torch.cat([self.ranks[:, :1], self.ranks.diff(), 1 - self.ranks[:, -1:]], 1).double()
        low, high = (torch.cat(ends, 1) for ends in ((levels[:, :1], levels), (levels, levels[:, -1:])))
        mean = (shares * (low + high) / 2).sum(1, keepdim=True)
        variance = (shares * (((low + high) / 2 - mean).square() + (high - low).square() / 12)).sum(
            1, keepdim=True
        )
        return (levels - mean) * variance.rsqrt()
