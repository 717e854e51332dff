"""Few regressors: their local moments are more columns of the fused reduction."""

import torch
from torch import Tensor


def column_count(width: int, outputs: int) -> int:
    return width * (width + 3) // 2 + (width + 1) * outputs


def columns(regressors: Tensor, values: Tensor) -> Tensor:
    """z, the upper triangle of z zᵀ, y and z yᵀ for each point, from z (..., n, r) and y (..., n, C)."""
    first, second = torch.triu_indices(*[regressors.shape[-1]] * 2, device=regressors.device)
    squares = regressors[..., first] * regressors[..., second]
    products = (regressors.unsqueeze(-1) * values.unsqueeze(-2)).flatten(-2)
    return torch.cat([regressors, squares, values, products], -1)


def intercept(moments: Tensor, query: Tensor, ridge: Tensor) -> Tensor:
    """The local line's value (..., m, C) at `query` (..., m, r), from kernel means of `columns`."""
    width = query.shape[-1]
    pairs = width * (width + 1) // 2
    outputs = (moments.shape[-1] - width - pairs) // (width + 1)
    centre, squares, mean, products = moments.split([width, pairs, outputs, width * outputs], -1)
    axis = torch.arange(width, device=query.device)
    low, high = torch.minimum(axis[:, None], axis), torch.maximum(axis[:, None], axis)
    covariance = squares[..., low * (2 * width - low - 1) // 2 + high] - _outer(centre, centre)
    cross = products.unflatten(-1, (width, outputs)) - _outer(centre, mean)
    return mean + (solve(covariance, ridge, query - centre).unsqueeze(-1) * cross).sum(-2)


def solve(covariance: Tensor, ridge: Tensor, offset: Tensor) -> Tensor:
    """v (..., r) with (covariance + ridge · I) v = offset."""
    identity = torch.eye(offset.shape[-1], dtype=offset.dtype, device=offset.device)
    return torch.linalg.solve_ex(covariance + ridge * identity, offset.unsqueeze(-1))[0].squeeze(-1)


def _outer(a: Tensor, b: Tensor) -> Tensor:
    return a.unsqueeze(-1) * b.unsqueeze(-2)
