"""The mean alone, in one tile, for problems so small that the number of operations is the whole cost."""

import torch
from torch import Tensor

from torchkreg.core import checks
from torchkreg.core.kernels import Kernel, gaussian
from torchkreg.reduction.torch_loop import EXPANSION_LIMIT, LOG2_E, LogKernel


def small_mean(
    query: Tensor,
    points: Tensor,
    values: Tensor,
    bandwidth: Tensor,
    log_weights: Tensor | None,
    kernel: Kernel,
    left_out: Tensor | None,
    validate: bool,
) -> Tensor:
    """`Support.mean` for one bandwidth. `left_out` (..., m, n) marks the pairs to drop."""
    logits = _gaussian_logits(query, points, bandwidth) if kernel.log_profile is gaussian else None
    if logits is None:
        logits = LogKernel(points, bandwidth, kernel, values.dtype).in_tiles(query) * LOG2_E
    if log_weights is not None:
        logits = logits.add(log_weights.unsqueeze(-2), alpha=LOG2_E)
    if left_out is not None:
        logits = logits.masked_fill(left_out, -torch.inf)
    peak = logits.detach().amax(-1, keepdim=True)
    weights = logits.sub_(peak if left_out is None else peak.nan_to_num(neginf=0)).exp2_()
    mass = weights.sum(-1, keepdim=True)
    if left_out is None:
        return (weights @ values.double() / mass).to(values.dtype)
    mean = weights @ values.double() / mass.masked_fill(mass == 0, 1)
    return checks.with_support(mean.to(values.dtype), peak.squeeze(-1), validate)


def _gaussian_logits(query: Tensor, points: Tensor, bandwidth: Tensor) -> Tensor | None:
    """log₂ K up to each row's constant, from the uncentred expansion, or None if that is not accurate."""
    wide, h = points.double(), bandwidth.item()
    norms = torch.linalg.vecdot(wide, wide)
    if not (1e-100 < h < 1e100 and norms.max().item() <= EXPANSION_LIMIT[points.dtype] * h * h):
        return None
    if bandwidth.requires_grad:
        factor = bandwidth**-2 * gaussian(LOG2_E)
        return ((query.double() * (-2 * factor)) @ wide.mT).add_((norms * factor).unsqueeze(-2))
    slope = gaussian(LOG2_E / h**2)
    if query.ndim == points.ndim == 2:
        return torch.addmm(norms, query.double(), wide.T, beta=slope, alpha=-2 * slope)
    return (query.double() @ wide.mT).mul_(-2 * slope).add_(norms.unsqueeze(-2), alpha=slope)
