"""Split points into compact patches, and find the neighbours of each among the patches before it."""

import torch
from torch import Tensor

from torchkreg.reduction.tree import leaves
from torchkreg.solvers.spectrum import tiles

SEARCHED = 32  # Neighbours come from this many patches, those with the nearest means.


def patches_with_neighbours(points: Tensor, size: int, neighbours: int) -> Tensor:
    """Rows (patches, `neighbours` + `size`) of `points` (n, D): near ones of earlier patches, then its own.

    Places that are left over hold n.
    """
    n, device = len(points), points.device
    order = torch.cat(list(leaves(points, torch.arange(n, device=device), size)))
    own = torch.nn.functional.pad(order, (0, -n % size), value=n).view(-1, size)
    where = points[own.where(own < n, order[-1])] - points[0]
    means, every = where.mean(1), torch.arange(len(own), device=device)
    near, searched = own.new_full((len(own), neighbours), n), min(SEARCHED, len(own))
    for some in tiles(every, max(len(own), searched * size * max(size, points.shape[1]))):
        apart = torch.cdist(means[some], means).masked_fill_(every >= some[:, None], torch.inf)
        others = apart.topk(searched, largest=False).indices
        gaps = torch.cdist(where[some], where[others].flatten(1, 2)).amin(1)
        rows = own[others].masked_fill_((others >= some[:, None])[..., None], n).flatten(1)
        nearest = gaps.masked_fill_(rows == n, torch.inf).topk(min(neighbours, rows.shape[1]), largest=False)
        near[some, : nearest.indices.shape[1]] = rows.gather(1, nearest.indices)
    return torch.cat([near, own], 1)
