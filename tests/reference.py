"""Dense float64 formulas that share no code with the library."""

import math

import torch

# log K as a function of r = distance / bandwidth. Compact kernels fall to exp(-1000 r²) past their reach.
LOG_KERNELS = {
    "gaussian": lambda r: -(r**2) / 2,
    "laplace": lambda r: -r,
    "matern32": lambda r: torch.log1p(math.sqrt(3) * r) - math.sqrt(3) * r,
    "matern52": lambda r: torch.log1p(math.sqrt(5) * r + 5 * r**2 / 3) - math.sqrt(5) * r,
    "epanechnikov": lambda r: torch.where(r < 1, torch.log1p(-((r * (r < 1)) ** 2)), -1000 * r**2),
    "tricube": lambda r: torch.where(r < 1, 3 * torch.log1p(-((r * (r < 1)) ** 3)), -1000 * r**2),
}


def log_weights(
    query, points, bandwidth, kernel="gaussian", weights=None, query_groups=None, point_groups=None
):
    distances = torch.cdist(query.double(), points.double(), compute_mode="donot_use_mm_for_euclid_dist")
    bandwidth = torch.as_tensor(bandwidth, dtype=torch.float64, device=query.device)
    logits = LOG_KERNELS[kernel](distances / bandwidth[..., None, None])
    if weights is not None:
        logits = logits + weights.double().log()[..., None, :]
    if query_groups is not None:
        logits = logits.masked_fill(query_groups[..., :, None] == point_groups[..., None, :], -math.inf)
    return logits


def kernel_average(query, points, values, bandwidth, **options):
    logits = log_weights(query, points, bandwidth, **options)
    return logits.softmax(-1) @ values.double(), logits.logsumexp(-1)


def sphere(*shape, dtype=torch.float32):
    return torch.nn.functional.normalize(torch.randn(*shape, dtype=dtype), dim=-1)


def local_linear_weights(query, points, bandwidth, **options):
    """Row i holds the intercept's weights in a ridge fit of 1 and points − query[i], solved as written."""
    weights = log_weights(query, points, bandwidth, **options).softmax(-1)
    design = torch.nn.functional.pad(points.double()[None] - query.double()[:, None], (1, 0), value=1)
    ridge = torch.diag(torch.tensor([0.0] + [0.01] * points.shape[1], dtype=torch.float64)) * bandwidth**2
    weighted = design.mT * weights[:, None]
    return torch.linalg.solve(weighted @ design + ridge, weighted)[:, 0]
