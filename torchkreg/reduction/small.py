"""The mean alone, in one tile, for problems so small that the number of operations is the whole cost."""

import torch
from torch import Tensor

from torchkreg.kernels import Kernel, gaussian
from torchkreg.reduction.torch_loop import EXPANSION_LIMIT, LOG2_E, LogKernel


def small_mean(
    query: Tensor,
    points: Tensor,
    values: Tensor,
    bandwidth: Tensor,
    log_weights: Tensor | None,
    kernel: Kernel,
) -> Tensor:
    """The mean (..., m, C) of `Support.average`, for one bandwidth and no groups."""
    logits = _gaussian_logits(query, points, bandwidth) if kernel.log_profile is gaussian else None
    if logits is None:
        logits = LogKernel(points, bandwidth, kernel, values.dtype).in_tiles(query) * LOG2_E
    if log_weights is not None:
        logits = logits.add(log_weights.unsqueeze(-2), alpha=LOG2_E)
    weights = logits.sub_(logits.detach().amax(-1, keepdim=True)).exp2_()
    return (weights @ values.double() / weights.sum(-1, keepdim=True)).to(values.dtype)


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
