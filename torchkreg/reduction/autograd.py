"""The fused reduction under autograd, `torch.compile`, export and vmap.

Arguments come in one order throughout: query (B, m, D), points (B, n, D), values (B, n, C),
bandwidth (B,), log weights (B, n), query groups (B, m) and point groups (B, n).
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import zip_longest
from typing import Any, cast

import torch
from torch import Tensor

from torchkreg.core.kernels import KERNELS
from torchkreg.core.tracing import is_concrete, without_autocast
from torchkreg.reduction import torch_loop
from torchkreg.reduction.fused import Reduction
from torchkreg.reduction.layout import Layout, Prepared
from torchkreg.reduction.passes import Loop

LOOPS = ("torch", "numba", "triton")
SMALL_WORK = 2**19  # Pairs that torch reduces in a few milliseconds: not worth waking a compiler.
QUERY_SIDE = (0, 5, 7, 8, 9, 10)  # The arguments, with those that backward adds, that have a row per query.


def choose_loop(query: Tensor, points: Tensor) -> str:
    """The tile loop for a built-in kernel. It depends on shapes alone, so results are repeatable."""
    # Even one query costs a pass over the support, which is as dear as several more queries.
    rows, columns, width = query.shape[-2], points.shape[-2], points.shape[-1]
    batch = 1
    if query.ndim > 2 or points.ndim > 2:
        batch = math.prod(map(max, zip_longest(query.shape[-3::-1], points.shape[-3::-1], fillvalue=1)))
    work = batch * (rows + 8) * columns * (1 + width // 128)
    if query.is_cuda:
        small = batch * rows * columns * width <= torch_loop.SMALL_GPU_WORK
        return "torch" if small or not _runs_triton(query.device) else "triton"
    return "numba" if query.is_cpu and work > SMALL_WORK else "torch"


@cache
def _runs_triton(device: torch.device) -> bool:
    nvidia = torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    return nvidia and find_spec("triton") is not None


def prepare(inputs: Sequence[Any], kernel: str, loop: str, support: Prepared | None = None) -> Reduction:
    query, points, values, bandwidth, log_weights, query_groups, point_groups = inputs
    module = cast(Loop, import_module(f"torchkreg.reduction.{loop}_loop"))
    support = support or Prepared(Layout(points, log_weights, point_groups), values)
    return Reduction(module, KERNELS[kernel], support, query, query_groups, bandwidth)


def _tile_gradients(kernel: str, groups: Sequence[Any], *tensors: Tensor) -> tuple[Tensor, ...]:
    """The five gradients for one tile of queries, by differentiable torch operations."""
    query, points, values, bandwidth, log_weights, d_mean, d_log_mass = tensors

    def forward(query: Tensor, points: Tensor, values: Tensor, *rest: Tensor) -> tuple[Tensor, Tensor]:
        return torch_loop.average(
            query, points, values, rest[0], rest[1], groups[0], groups[1], KERNELS[kernel]
        )

    pullback = torch.func.vjp(forward, query, points, values, bandwidth, log_weights)[1]
    d_query, d_points, d_values, d_bandwidth, d_log_weights = pullback((d_mean, d_log_mass))
    # The bandwidth's gradient is reported by row, and only ever summed.
    by_row = (d_bandwidth / query.shape[1])[:, None].expand(query.shape[:2])
    return d_query, by_row, d_points, d_values, d_log_weights


def _over_tiles(
    tile: Callable[[slice, Callable[..., Any], list[Tensor]], Sequence[Tensor]],
    by_row: Sequence[bool],
    inputs: Sequence[Any],
    cotangents: Sequence[Tensor],
    kernel: str,
) -> list[Tensor]:
    """Run `tile` on each tile of queries, then join its results that are `by_row` and sum the others."""
    query, points, values, bandwidth, log_weights, query_groups, point_groups = inputs
    log_weights = values.new_zeros(points.shape[:2]) if log_weights is None else log_weights
    totals: list[Any] = [[] if rowwise else 0 for rowwise in by_row]
    for rows in torch_loop.row_slices(query.shape[1], points.numel(), query.device):
        groups = None if query_groups is None else query_groups[:, rows], point_groups
        tensors = [query[:, rows], points, values, bandwidth, log_weights]
        # Unlike a slice, `narrow` works on the gradients that `is_grads_batched=True` passes.
        tensors += [c.narrow(1, rows.start, tensors[0].shape[1]) for c in cotangents]
        with without_autocast(query.device):
            parts = tile(rows, partial(_tile_gradients, kernel, groups), tensors)
        totals = [[*t, p] if r else t + p for t, p, r in zip(totals, parts, by_row, strict=True)]
    return [torch.cat(total, 1) if rowwise else total for total, rowwise in zip(totals, by_row, strict=True)]


def _torch_gradients(inputs: Sequence[Any], cotangents: Sequence[Tensor], kernel: str) -> list[Tensor]:
    by_row = True, True, False, False, False
    return _over_tiles(lambda _, first, tensors: first(*tensors), by_row, inputs, cotangents, kernel)


def _asked(parts: Sequence[Any], to_query: bool, to_support: bool) -> list[Any]:
    return [*parts[: 2 * to_query], *parts[2 : 2 + 3 * to_support]]


@torch.library.custom_op("torchkreg::average", mutates_args=())
def average_op(
    query: Tensor,
    points: Tensor,
    values: Tensor,
    bandwidth: Tensor,
    log_weights: Tensor | None,
    query_groups: Tensor | None,
    point_groups: Tensor | None,
    kernel: str,
    loop: str | None,
) -> tuple[Tensor, Tensor]:
    inputs = query, points, values, bandwidth, log_weights, query_groups, point_groups
    loop = loop or choose_loop(query, points)
    with without_autocast(query.device):
        if loop == "torch":
            mean, log_mass = torch_loop.average(*inputs, KERNELS[kernel])
        else:
            mean, log_mass = prepare(inputs, kernel, loop).forward()
    return mean.contiguous(), log_mass.contiguous()


@torch.library.custom_op("torchkreg::average_backward", mutates_args=())
def backward_op(
    query: Tensor,
    points: Tensor,
    values: Tensor,
    bandwidth: Tensor,
    log_weights: Tensor | None,
    query_groups: Tensor | None,
    point_groups: Tensor | None,
    mean: Tensor,
    log_mass: Tensor,
    d_mean: Tensor,
    d_log_mass: Tensor,
    kernel: str,
    loop: str | None,
    to_query: bool,
    to_support: bool,
) -> list[Tensor]:
    inputs = query, points, values, bandwidth, log_weights, query_groups, point_groups
    loop = loop or choose_loop(query, points)
    if loop == "torch":
        parts = _asked(_torch_gradients(inputs, (d_mean, d_log_mass), kernel), to_query, to_support)
    else:
        parts = prepare(inputs, kernel, loop).backward(
            mean, log_mass, d_mean, d_log_mass, to_query, to_support
        )
    like = _fake_backward(*inputs, to_query, to_support)
    return [part.to(empty.dtype).contiguous() for part, empty in zip(parts, like, strict=True)]


@average_op.register_fake
def _fake_average(query: Tensor, points: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return values.new_empty(*query.shape[:2], values.shape[2]), query.new_empty(
        query.shape[:2], dtype=torch.float64
    )


def _fake_backward(query: Tensor, points: Tensor, values: Tensor, *rest: Any) -> list[Tensor]:
    parts = [query.new_empty(shape) for shape in (query.shape, points.shape, values.shape, points.shape[:2])]
    parts.insert(1, query.new_empty(query.shape[:2], dtype=torch.float64))
    return _asked(parts, *rest[-2:])


def _vmap(op: Any, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    size = info.batch_size
    # Mapping over queries alone is just more queries, which spares a copy of the support for each.
    more_queries = args[-1] is not True and all(d is None or i in QUERY_SIDE for i, d in enumerate(dims))
    axis = int(more_queries)

    def fold(position: int, arg: Any, dim: int | None) -> Any:
        if not isinstance(arg, Tensor) or (more_queries and position not in QUERY_SIDE):
            return arg
        arg = arg.expand(size, *arg.shape) if dim is None else arg.movedim(dim, 0)
        return arg.movedim(0, axis).flatten(axis, axis + 1)

    results = op(*(fold(i, arg, dim) for i, (arg, dim) in enumerate(zip(args, dims, strict=True))))
    kind = type(results)
    return kind(result.unflatten(axis, (size, -1)) for result in results), kind(axis for _ in results)


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.save_for_backward(*inputs[:7], *output)
    ctx.settings = inputs[7:]


def _gradients(pullback: Callable[..., Sequence[Tensor]], ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
    needs = ctx.needs_input_grad
    to_query, to_support = needs[0] or needs[3], needs[1] or needs[2] or needs[4]
    *inputs, mean, log_mass = ctx.saved_tensors
    parts = pullback(
        *inputs, mean.detach(), log_mass.detach(), *cotangents, *ctx.settings, to_query, to_support
    )
    d_query, d_bandwidth = (parts[0], parts[1].sum(1)) if to_query else (None, None)
    d_points, d_values, d_log_weights = parts[-3:] if to_support else (None, None, None)
    return (
        d_query,
        d_points,
        d_values,
        d_bandwidth,
        d_log_weights if needs[4] else None,
        *[None] * (len(needs) - 5),
    )


backward_op.register_fake(_fake_backward)
average_op.register_autograd(partial(_gradients, backward_op), setup_context=_save)
average_op.register_vmap(partial(_vmap, average_op))
backward_op.register_vmap(partial(_vmap, backward_op))


class Average(torch.autograd.Function):
    """The eager entry. Unlike the operator, it can keep a plan, and has higher derivatives."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor]:
        *inputs, kernel, loop, reduction = args
        return average_op(*inputs, kernel, loop) if reduction is None else reduction.forward()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, inputs, output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        return _gradients(_Pullback.apply, ctx, *cotangents)


class _Pullback(torch.autograd.Function):
    """The fused backward pass, whose own derivative takes the torch loop a tile at a time."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        *tensors, kernel, loop, reduction, to_query, to_support = args
        if any(map(torch._C._functorch.is_legacy_batchedtensor, tensors[9:])):  # `is_grads_batched=True`
            return tuple(_asked(_torch_gradients(tensors[:7], tensors[9:], kernel), to_query, to_support))
        if reduction is None or not is_concrete():
            return tuple(backward_op(*tensors, kernel, loop, to_query, to_support))
        return tuple(reduction.backward(*tensors[7:], to_query, to_support))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        ctx.save_for_backward(*inputs[:7], *inputs[9:11])
        ctx.kernel, ctx.asked = inputs[11], inputs[14:]

    @staticmethod
    def backward(ctx: Any, *seconds: Tensor) -> tuple[Any, ...]:
        *inputs, d_mean, d_log_mass = ctx.saved_tensors
        rowwise = 2 * ctx.asked[0]

        def tile(rows: slice, first: Callable[..., Any], tensors: list[Tensor]) -> Sequence[Tensor]:
            pullback = torch.func.vjp(lambda *t: _asked(first(*t), *ctx.asked), *tensors)[1]
            return pullback([*(second[:, rows] for second in seconds[:rowwise]), *seconds[rowwise:]])

        by_row = True, False, False, False, False, True, True
        parts: list[Any] = _over_tiles(tile, by_row, inputs, (d_mean, d_log_mass), ctx.kernel)
        parts[4] = None if inputs[4] is None else parts[4]
        return *parts[:5], *[None] * 4, *parts[5:], *[None] * 5
