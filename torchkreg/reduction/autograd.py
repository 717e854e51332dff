"""The fused reduction under autograd, `torch.compile`, export and vmap."""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from importlib.util import find_spec
from itertools import zip_longest
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor

from torchkreg.core.kernels import KERNELS
from torchkreg.core.tracing import is_concrete, without_autocast
from torchkreg.reduction import torch_loop
from torchkreg.reduction.fused import Reduction
from torchkreg.reduction.layout import Layout, Prepared
from torchkreg.reduction.passes import Loop
from torchkreg.reduction.tiling import row_slices

LOOPS = ("torch", "numba", "triton")
SMALL_WORK = 2**19  # Torch reduces this many pairs in a few milliseconds, less than loading Numba takes.


class Call(NamedTuple):
    """The arguments of `backward_op`. Those of `average_op` end at `loop`."""

    query: Tensor  # (B, m, D)
    points: Tensor  # (B, n, D)
    values: Tensor  # (B, n, C)
    bandwidth: Tensor  # (B,)
    log_weights: Tensor | None  # (B, n)
    query_groups: Tensor | None  # (B, m)
    point_groups: Tensor | None  # (B, n)
    kernel: str
    loop: str | None
    mean: Any = None  # (B, m, C)
    log_mass: Any = None  # (B, m)
    grad_mean: Any = None
    grad_log_mass: Any = None
    to_query: bool = False
    to_support: bool = False

    def get(self, names: Sequence[str]) -> list[Any]:
        return [getattr(self, name) for name in names]

    @property
    def asked(self) -> tuple[str, ...]:
        """The arguments whose gradients `backward_op` returns. The bandwidth's is by row, (B, m)."""
        return TO_QUERY * self.to_query + TO_SUPPORT * self.to_support


TO_QUERY, TO_SUPPORT = ("query", "bandwidth"), ("points", "values", "log_weights")
INPUTS = "query", "points", "values", "bandwidth", "log_weights", "query_groups", "point_groups"
OUTPUTS, COTANGENTS = ("mean", "log_mass"), ("grad_mean", "grad_log_mass")
BY_QUERY = "query", "query_groups", *OUTPUTS, *COTANGENTS  # These have a row for each query.
Gradients = dict[str, Tensor]  # by the argument's name

_ARGUMENTS = (
    "Tensor query, Tensor points, Tensor values, Tensor bandwidth, Tensor? log_weights, "
    "Tensor? query_groups, Tensor? point_groups, str kernel, str? loop"
)
_BACKWARD_SCHEMA = (
    f"({_ARGUMENTS}, Tensor mean, Tensor log_mass, Tensor grad_mean, Tensor grad_log_mass, "
    "bool to_query, bool to_support) -> Tensor[]"
)


def choose_loop(query: Tensor, points: Tensor) -> str:
    """The tile loop for a built-in kernel. It depends on shapes alone, so results are repeatable."""
    rows, columns, width = query.shape[-2], points.shape[-2], points.shape[-1]
    batch = 1
    if query.ndim > 2 or points.ndim > 2:
        batch = math.prod(map(max, zip_longest(query.shape[-3::-1], points.shape[-3::-1], fillvalue=1)))
    # Reading the support once costs as much as eight more queries.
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


def _torch_average(call: Call) -> tuple[Tensor, Tensor]:
    return torch_loop.average(*call.get(INPUTS), kernel=KERNELS[call.kernel])  # type: ignore[misc]


def _vjp(function: Callable[[Call], Any], call: Call, names: Sequence[str], cotangents: Any) -> Gradients:
    leaves = {name: getattr(call, name) for name in names}
    return torch.func.vjp(lambda leaves: function(call._replace(**leaves)), leaves)[1](cotangents)[0]


def _tile_gradients(tile: Call) -> Gradients:
    """The gradients asked for, by differentiable torch operations."""
    found = _vjp(_torch_average, tile, tile.asked, (tile.grad_mean, tile.grad_log_mass))
    if tile.to_query:  # The rows of the bandwidth's gradient are only ever summed, so equal shares will do.
        found["bandwidth"] = (found["bandwidth"] / tile.query.shape[1])[:, None].expand(tile.query.shape[:2])
    return found


def _over_tiles(function: Callable[[Call, slice], Gradients], call: Call, by_row: Sequence[str]) -> Gradients:
    """Run `function` on each tile of queries, then join its results that are `by_row` and sum the others."""
    if call.log_weights is None:
        call = call._replace(log_weights=call.values.new_zeros(call.points.shape[:2]))
    tensors = {name: tensor for name in BY_QUERY if (tensor := getattr(call, name)) is not None}
    totals: dict[str, Any] = {}
    for rows in row_slices(call.query.shape[1], call.points.numel(), call.query.device):
        height = min(rows.stop, call.query.shape[1]) - rows.start
        # Unlike a slice, `narrow` works on the gradients that `is_grads_batched=True` passes.
        tile: dict[str, Any] = {name: t.narrow(1, rows.start, height) for name, t in tensors.items()}
        with without_autocast(call.query.device):
            for name, part in function(call._replace(**tile), rows).items():
                totals[name] = [*totals.get(name, ()), part] if name in by_row else totals.get(name, 0) + part
    return {name: torch.cat(total, 1) if name in by_row else total for name, total in totals.items()}


def _torch_backward(call: Call) -> list[Tensor]:
    return list(_over_tiles(lambda tile, _: _tile_gradients(tile), call, TO_QUERY).values())


def _fused_backward(call: Call, reduction: Reduction) -> list[Tensor]:
    return reduction.backward(*call.get((*OUTPUTS, *COTANGENTS, "to_query", "to_support")))


@torch.library.custom_op("torchkreg::average", mutates_args=(), schema=f"({_ARGUMENTS}) -> (Tensor, Tensor)")
def average_op(*args: Any) -> tuple[Tensor, Tensor]:
    call = Call(*args)
    loop = call.loop or choose_loop(call.query, call.points)
    with without_autocast(call.query.device):
        if loop == "torch":
            mean, log_mass = _torch_average(call)
        else:
            mean, log_mass = prepare(call.get(INPUTS), call.kernel, loop).forward()
    return mean.contiguous(), log_mass.contiguous()


@torch.library.custom_op("torchkreg::average_backward", mutates_args=(), schema=_BACKWARD_SCHEMA)
def backward_op(*args: Any) -> list[Tensor]:
    call = Call(*args)
    if (loop := call.loop or choose_loop(call.query, call.points)) == "torch":
        parts = _torch_backward(call)
    else:
        parts = _fused_backward(call, prepare(call.get(INPUTS), call.kernel, loop))
    return [part.to(like.dtype).contiguous() for part, like in zip(parts, _fake_backward(*args), strict=True)]


@average_op.register_fake
def _fake_average(query: Tensor, points: Tensor, values: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    rows = query.shape[:2]
    return values.new_empty(*rows, values.shape[2]), query.new_empty(rows, dtype=torch.float64)


def _fake_backward(*args: Any) -> list[Tensor]:
    call = Call(*args)
    like = call._replace(bandwidth=call.log_mass, log_weights=call.points[..., 0])
    return [tensor.new_empty(tensor.shape) for tensor in like.get(call.asked)]


def _vmap(op: Any, info: Any, dims: Sequence[int | None], *args: Any) -> tuple[Any, Any]:
    size, named = info.batch_size, list(zip(Call._fields, args, dims, strict=False))
    # Mapping over queries alone is just more queries, which spares a copy of the support for each.
    more_queries = not Call(*args).to_support and all(d is None or name in BY_QUERY for name, _, d in named)
    axis = int(more_queries)

    def fold(name: str, arg: Any, dim: int | None) -> Any:
        if not isinstance(arg, Tensor) or (more_queries and name not in BY_QUERY):
            return arg
        arg = arg.expand(size, *arg.shape) if dim is None else arg.movedim(dim, 0)
        return arg.movedim(0, axis).flatten(axis, axis + 1)

    results = op(*(fold(*argument) for argument in named))
    kind = type(results)
    return kind(result.unflatten(axis, (size, -1)) for result in results), kind(axis for _ in results)


def _save(ctx: Any, call: Call, names: Sequence[str]) -> None:
    ctx.save_for_backward(*call.get(names))
    ctx.names, ctx.call = (
        names,
        call._replace(**dict.fromkeys(INPUTS + OUTPUTS + COTANGENTS, cast(Any, None))),
    )


def _saved(ctx: Any) -> Call:
    return ctx.call._replace(**dict(zip(ctx.names, ctx.saved_tensors, strict=True)))


def _needs(ctx: Any) -> dict[str, bool]:
    return dict(zip((*Call._fields, "reduction"), ctx.needs_input_grad, strict=False))


def _setup_average(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    _save(ctx, Call(*inputs)._replace(mean=output[0], log_mass=output[1]), INPUTS + OUTPUTS)


def _gradients(backward: Callable[..., Sequence[Tensor]], ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
    call, needs = _saved(ctx), _needs(ctx)
    call = call._replace(
        mean=call.mean.detach(),
        log_mass=call.log_mass.detach(),
        grad_mean=cotangents[0],
        grad_log_mass=cotangents[1],
        to_query=any(needs[name] for name in TO_QUERY),
        to_support=any(needs[name] for name in TO_SUPPORT),
    )
    found = dict(zip(call.asked, backward(*call), strict=True))
    if call.to_query:
        found["bandwidth"] = found["bandwidth"].sum(1)
    return tuple(found[name] if need else None for name, need in needs.items())


backward_op.register_fake(_fake_backward)
average_op.register_autograd(partial(_gradients, backward_op), setup_context=_setup_average)
average_op.register_vmap(partial(_vmap, average_op))
backward_op.register_vmap(partial(_vmap, backward_op))


class Average(torch.autograd.Function):
    """`average_op` with higher derivatives. A last argument, a `Reduction` or None, reuses a plan."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, Tensor]:
        *arguments, reduction = args
        return average_op(*arguments) if reduction is None else reduction.forward()

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        *arguments, ctx.reduction = inputs
        _setup_average(ctx, arguments, output)

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Any, ...]:
        return _gradients(lambda *call: _Backward.apply(*call, ctx.reduction), ctx, *cotangents)


class _Backward(torch.autograd.Function):
    """Likewise for `backward_op`. Its own derivative takes the torch loop a tile at a time."""

    generate_vmap_rule = True

    @staticmethod
    def forward(*args: Any) -> tuple[Tensor, ...]:
        call, reduction = Call(*args[:-1]), args[-1]
        # Torch has no public test for the tensors of `is_grads_batched=True`.
        if any(map(is_legacy_batchedtensor, call.get(COTANGENTS))):
            return tuple(_torch_backward(call))
        if reduction is None or not is_concrete():
            return tuple(backward_op(*call))
        return tuple(_fused_backward(call, reduction))

    @staticmethod
    def setup_context(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
        _save(ctx, Call(*inputs[:-1]), INPUTS + COTANGENTS)

    @staticmethod
    def backward(ctx: Any, *seconds: Tensor) -> tuple[Any, ...]:
        call = _saved(ctx)

        def on_tile(tile: Call, rows: slice) -> Gradients:
            pairs = zip(call.asked, seconds, strict=True)
            cotangents = {name: second[:, rows] if name in TO_QUERY else second for name, second in pairs}
            return _vjp(_tile_gradients, tile, TO_QUERY + TO_SUPPORT + COTANGENTS, cotangents)

        found = _over_tiles(on_tile, call, BY_QUERY)
        return tuple(found[name] if need else None for name, need in _needs(ctx).items())
