"""The exact, global Fréchet mean on the circle.

The antipodes of the sorted angles cut the circle into arcs. On the k-th arc the nearest copy of the first k
angles lies one period up, so the objective is a parabola there, and running sums give every arc's minimum.
"""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchkreg.manifolds.frechet.batch import Batch

_BLOCK_PAIRS = 2**17


def circle_mean(angles: Tensor, weights: Tensor, period: float) -> tuple[Tensor, Tensor]:
    """Means (...) of `angles` (..., n) within half a `period` of 0, and where (...) they are not unique."""
    noise = max(torch.finfo(angles.dtype).eps, 1e-14) * period**2
    batch = Batch(torch.stack(angles.double().sort(-1), -1), weights, point_ndim=1)
    means, ties = [angles.new_empty(0, dtype=torch.float64)], [angles.new_empty(0, dtype=torch.bool)]
    for _, listed, block in batch.blocks(_BLOCK_PAIRS):
        ordered, order = listed.unbind(-1)
        shares = block.gather(-1, order.long().expand(block.shape)).double()
        mean, tied = _best_arc(ordered, shares / shares.sum(-1, keepdim=True), period, noise)
        means.append(mean)
        ties.append(tied)
    return torch.cat(means).reshape(batch.shape), torch.cat(ties).reshape(batch.shape)


def _best_arc(ordered: Tensor, shares: Tensor, period: float, noise: float) -> tuple[Tensor, Tensor]:
    cuts = torch.cat([ordered[:, -1:] - period, ordered], -1) + period / 2
    vertices = (shares * ordered).sum(-1, keepdim=True) + period * pad(shares[:, :-1].cumsum(-1), (1, 0))
    # Negative weights can put an arc's minimum at its end.
    minima = vertices.clamp(cuts[:, :-1], cuts[:, 1:])
    with torch.no_grad():
        lifted = pad((shares * (period * (2 * ordered + period)))[:, :-1].cumsum(-1), (1, 0))
        energies = lifted + minima * (minima - 2 * vertices)
        least, best = energies.min(-1, keepdim=True)
    mean = minima.gather(-1, best)
    apart = (minima.detach() - mean.detach()).abs_().sub_(period / 2).abs_() < period / 2 - 4 * math.sqrt(
        noise
    )
    return mean[:, 0], (apart & (energies <= least + noise)).any(-1)
