"""The one gradient rule, for every solver.

A solution z makes the residual b(θ) − M(θ) z vanish, with M symmetric. So a gradient g of z becomes
v = M⁻¹ g, pulled back through the residual to θ. No factorisation or iteration is differentiated,
and nothing is computed until a gradient is asked for.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchkreg.core.tracing import needs_graph, without_autocast

Inverse = Callable[[Tensor], Tensor]
Residual = Callable[..., Tensor]


def implicit(
    solution: Tensor, inverse: Inverse, residual: Residual, targets: Tensor, *tensors: Tensor
) -> Tensor:
    """`solution`, with derivatives of every order in `targets` and `tensors`.

    `residual(z, targets, *tensors)` is linear in z and the targets together, and `inverse` applies M⁻¹.
    """
    if not needs_graph(targets, *tensors):
        return solution
    return _Implicit.apply(solution, inverse, residual, None, targets, *tensors)


class _Implicit(torch.autograd.Function):
    """z with residual(z, targets, *tensors) + r = 0. The backward pass is such a z too, with r = g."""

    @staticmethod
    def forward(ctx: Any, solution: Tensor, inverse: Inverse, residual: Residual, *inputs: Any) -> Tensor:
        solution = solution.detach()
        ctx.inverse, ctx.residual = inverse, residual
        ctx.save_for_backward(solution, *inputs[1:])
        ctx.set_materialize_grads(False)
        return solution

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        solution, *tensors = ctx.saved_tensors
        higher, needs = torch.is_grad_enabled(), ctx.needs_input_grad[4:]
        with without_autocast(gradient.device):
            with torch.no_grad():
                adjoint = ctx.inverse(gradient)
            if higher:
                rest = gradient, torch.zeros_like(tensors[0]), *tensors[1:]
                adjoint = _Implicit.apply(adjoint, ctx.inverse, ctx.residual, *rest)
            with torch.enable_grad():
                # Differentiating to fresh views leaves out the route through the solution itself.
                views = [t.view_as(t) if need else t.detach() for t, need in zip(tensors, needs, strict=True)]
                wanted = [view for view, need in zip(views, needs, strict=True) if need]
                residual = ctx.residual(solution if higher else solution.detach(), *views)
            parts = iter(
                torch.autograd.grad(residual, wanted, adjoint, create_graph=higher) if wanted else ()
            )
        grad_right_hand_side = adjoint if ctx.needs_input_grad[3] else None
        return None, None, None, grad_right_hand_side, *(next(parts) if need else None for need in needs)
