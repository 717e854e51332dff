"""An episode's two kernel matrices, in the fewest passes over its coordinates, which are its main cost."""

import math
from typing import Any

import torch
from torch import Tensor

from torchkreg.core.kernels import Kernel, gaussian
from torchkreg.core.tracing import is_concrete, is_traced, needs_graph
from torchkreg.reduction.torch_loop import EXPANSION_LIMIT, smooth_log_profile
from torchkreg.solvers.operator import from_logs, matrix

WIDE = 16  # Past this width, differences of every coordinate would cost too much memory.


def kernel_matrices(
    query: Tensor, points: Tensor, bandwidth: Tensor, kernel: Kernel, wait: bool
) -> list[Tensor]:
    """K (..., n, n) among the points and (..., m, n) from the queries, in float64.

    Without `wait`, nothing is read back from a GPU.
    """
    readable = (wait or points.is_cpu) and is_concrete()
    # Unchecked, the float64 expansion is still finer than the rounding of narrower floats.
    trusted = points.dtype != torch.float64 and points.shape[-1] > WIDE
    if kernel.max_slope < math.inf and (readable or trusted):
        among, across = _squared_distances(query, points)
        scale = bandwidth**-2
        # The points are centred on the first, so the first row holds their squared norms.
        reach = among.detach()[..., 0, :].max() * scale.detach() * kernel.max_slope
        if not readable or 0 < reach.item() <= EXPANSION_LIMIT[torch.float64]:
            if kernel.log_profile is gaussian:  # It is linear, which saves a pass.
                return [from_logs(squared * gaussian(scale)) for squared in (among, across)]
            return [from_logs(smooth_log_profile(kernel, squared * scale)) for squared in (among, across)]
    return [matrix(rows.double(), points, bandwidth, kernel, wait) for rows in (points, query)]


def _squared_distances(query: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    centre = points.detach()[..., :1, :].double()
    if is_traced() or query.shape[:-2] != points.shape[:-2]:
        far = query - centre
        return _expand(points - centre, far, far.square().sum(-1, keepdim=True))
    near, far = (rows.to(torch.float64, copy=True).sub_(centre) for rows in (points, query))
    return (_Expansion.apply if needs_graph(near, far) else _Expansion.forward)(near, far)


def _expand(near: Tensor, far: Tensor, far_norms: Tensor) -> tuple[Tensor, Tensor]:
    products = near @ near.mT
    norms = products.diagonal(0, -2, -1)[..., None, :]
    return (norms + norms.mT).sub_(products, alpha=2), (norms + far_norms).sub_(far @ near.mT, alpha=2)


class _Expansion(torch.autograd.Function):
    """`_expand`, with a backward pass of three matrix products and one sum."""

    @staticmethod
    def forward(near: Tensor, far: Tensor) -> tuple[Tensor, Tensor]:
        return _expand(near, far, torch.linalg.vector_norm(far, dim=-1, keepdim=True).square())

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Tensor, Tensor], output: Any) -> None:
        ctx.save_for_backward(*inputs)

    @staticmethod
    def backward(ctx: Any, among: Tensor, across: Tensor) -> tuple[Tensor | None, Tensor | None]:
        near, far = ctx.saved_tensors
        to_near, to_far, across = None, None, -2 * across
        if ctx.needs_input_grad[0]:
            among = -2 * (among + among.mT)
            among = among - torch.diag_embed(among.sum(-1) + across.sum(-2))
            to_near = (among @ near).add_(across.mT @ far)
        if ctx.needs_input_grad[1]:
            to_far = (across @ near).addcmul_(across.sum(-1, keepdim=True), far, value=-1)
        return to_near, to_far
