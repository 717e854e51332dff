"""What leave-one-out can tell about classes that have very few rows."""

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.sampling import stratified
from torchkreg.estimators.embedded import Embedded
from torchkreg.reduction.neighbours import Neighbours
from torchkreg.tuning.bandwidths import spread

PROBE_ROWS = 2**8
# In many dimensions a new row is as far from its own class's row as that is from its rivals. The kernel must
# reach that far, and the penalty, as a share of a row's weight, damps the ripples of so wide an interpolant.
REACH, PENALTY = 1.5, 0.1


def predictable(classes: Tensor, groups: Tensor | None) -> Tensor:
    """The rows (n,) whose class is still there once their group is left out.

    The others are wrong whatever the model, and would favour the one that says least. If the rest are all of
    one class, a constant would suit them, so there are then none.
    """
    groups = torch.arange(len(classes), device=classes.device) if groups is None else groups
    if (groups == groups[0]).all():
        raise ValueError(checks.TWO_GROUPS)
    seen = groups.new_zeros(int(classes.max()) + 1).scatter_reduce_(
        0, classes, groups, "amin", include_self=False
    )
    repeated = torch.bincount(classes[groups != seen[classes]], minlength=len(seen)) > 0
    return repeated[classes] & (repeated.sum() > 1)


def without_evidence(embedded: Embedded) -> tuple[float, float]:
    """A bandwidth and a penalty that imitate the nearest neighbour, from the distances between classes."""
    points, values = embedded.support.points, embedded.support.values
    rows = stratified(len(points), PROBE_ROWS).to(points.device)
    lengths, neighbours = Neighbours(points).nearest(points[rows], min(len(points), PROBE_ROWS))
    rival = values.argmax(1) if values.shape[1] > 1 else values[:, 0] > 0
    lengths = lengths.masked_fill((rival[neighbours] == rival[rows, None]) | (lengths == 0), torch.inf).amin(
        1
    )
    found = lengths[lengths.isfinite()]
    return REACH * found.median().item() if len(found) else spread(
        points
    ), PENALTY * embedded.weights.mean().item()
