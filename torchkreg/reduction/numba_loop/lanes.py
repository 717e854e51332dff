"""A SIMD value for Numba, with the operators and functions that the formulas expect of `xp`.

Spelling vectors out, rather than hoping that LLVM finds them, keeps accumulators in registers and
makes the speed the same for every kernel and width. LLVM splits them to suit any processor.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

# Two registers a value, so that four sums keep eight fused multiply-adds in flight.
BYTES = 128 if binding.get_host_cpu_features().get("avx512f") else 64


class Lanes(types.Type):
    def __init__(self, dtype: Any, width: int) -> None:
        self.dtype, self.width = dtype, width
        super().__init__(f"Lanes{width}x{dtype}")


def _lanes_of(dtype: Any) -> Lanes:
    return Lanes(dtype, BYTES * 8 // dtype.bitwidth)


@register_model(Lanes)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, lanes.width))


def _broadcast(context: Any, builder: Any, value: Any, source: Any, lanes: Lanes) -> Any:
    """Scalars take the lanes' precision, so a literal never widens a float32 formula."""
    if isinstance(source, Lanes):
        return value
    vector = context.get_value_type(lanes)(ir.Undefined)
    first = builder.insert_element(
        vector, context.cast(builder, value, source, lanes.dtype), ir.IntType(32)(0)
    )
    return builder.shuffle_vector(first, vector, ir.VectorType(ir.IntType(32), lanes.width)(None))


def _constant(vector: Any, value: float) -> Any:
    return vector([vector.element(value)] * vector.count)


def _call(builder: Any, name: str, *args: Any) -> Any:
    vector = args[0].type
    signature = ir.FunctionType(vector, [vector] * len(args))
    name = f"llvm.{name}.v{vector.count}{vector.element.intrinsic_name}"
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args)


def _define(operation: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    @type_callable(operation)
    def typing(_: Any) -> Any:
        def result(a: Any, b: Any) -> Lanes | None:
            lanes = a if isinstance(a, Lanes) else b
            if not isinstance(lanes, Lanes):
                return None
            return Lanes(types.boolean, lanes.width) if compares else lanes

        return result

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        lanes = next(t for t in signature.args if isinstance(t, Lanes))
        pairs = zip(args, signature.args, strict=True)
        return emit(builder, *(_broadcast(context, builder, *pair, lanes) for pair in pairs))

    for pair in ((Lanes, Lanes), (Lanes, types.Number), (types.Number, Lanes)):
        lower_builtin(operation, *pair)(lower)


# Sums may fuse with a product but never regroup. Products may, which folds a formula's constants.
_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract", "reassoc", "nsz"]))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b, flags=["arcp"]))
_define(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), compares=True)
_define(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), compares=True)
_define(operator.eq, lambda builder, a, b: builder.fcmp_ordered("==", a, b), compares=True)
type_callable(operator.neg)(lambda _: lambda a: a if isinstance(a, Lanes) else None)
lower_builtin(operator.neg, Lanes)(lambda context, builder, signature, args: builder.fneg(args[0]))


@intrinsic
def where(_: Any, mask: Any, a: Any, b: Any) -> Any:
    lanes = a if isinstance(a, Lanes) else b

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        first, second = (_broadcast(context, builder, args[i], signature.args[i], lanes) for i in (1, 2))
        return builder.select(args[0], first, second)

    return lanes(mask, a, b), emit


@intrinsic
def every(_: Any, mask: Any) -> Any:
    bits = ir.IntType(mask.width)
    return types.boolean(mask), lambda c, b, s, args: b.icmp_signed("==", b.bitcast(args[0], bits), bits(-1))


@intrinsic
def sqrt(_: Any, x: Any) -> Any:
    return x(x), lambda context, builder, signature, args: _call(builder, "sqrt", args[0])


@intrinsic
def magnitude(_: Any, x: Any) -> Any:
    return x(x), lambda context, builder, signature, args: _call(builder, "fabs", args[0])


def _polynomial(builder: Any, x: Any, coefficients: Any) -> Any:
    total = _constant(x.type, float(coefficients[-1]))
    for coefficient in coefficients[-2::-1]:
        total = _call(builder, "fmuladd", total, x, _constant(x.type, float(coefficient)))
    return total


@intrinsic
def exp(_: Any, x: Any) -> Any:
    """For x up to a few tens. Tiny results become 0, because products with them would be slow denormals."""
    info = np.finfo(str(x.dtype))
    degree, least = (5, -60.0) if info.bits == 32 else (10, -150.0)
    power_of_two = np.polynomial.Chebyshev.interpolate(np.exp2, degree, [-0.5, 0.5])
    coefficients = power_of_two.convert(kind=np.polynomial.Polynomial).coef

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        value, floats = args[0], args[0].type
        integers = ir.VectorType(ir.IntType(info.bits), x.width)
        doublings = builder.fmul(value, _constant(floats, math.log2(math.e)))
        whole = _call(builder, "roundeven", doublings)
        fraction = builder.fsub(doublings, whole)
        # Adding this leaves an integer in the low bits, without a conversion that AVX2 lacks for float64.
        low_bits = builder.bitcast(builder.fadd(whole, _constant(floats, 1.5 * 2.0**info.nmant)), integers)
        exponent = builder.shl(low_bits, _constant(integers, info.nmant))
        bits = builder.add(builder.bitcast(_polynomial(builder, fraction, coefficients), integers), exponent)
        tiny = builder.fcmp_ordered("<", value, _constant(floats, least))
        return builder.select(tiny, floats(None), builder.bitcast(bits, floats))

    return x(x), emit


@intrinsic
def log(_: Any, x: Any) -> Any:
    """For normal x > 0: split off the exponent, and sum the series of 2 atanh((f − 1) / (f + 1))."""
    info = np.finfo(str(x.dtype))
    coefficients = [2 / (2 * k + 1) for k in range(4 if info.bits == 32 else 10)]
    root_half = int(np.array(math.sqrt(0.5), info.dtype).view(f"int{info.bits}"))

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floats, integers = args[0].type, ir.VectorType(ir.IntType(info.bits), x.width)
        bits, shift = builder.bitcast(args[0], integers), _constant(integers, info.nmant)
        exponent = builder.ashr(builder.sub(bits, _constant(integers, root_half)), shift)
        fraction = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), floats)
        one = _constant(floats, 1)
        z = builder.fdiv(builder.fsub(fraction, one), builder.fadd(fraction, one))
        series = builder.fmul(z, _polynomial(builder, builder.fmul(z, z), coefficients))
        whole = builder.sitofp(builder.trunc(exponent, ir.VectorType(ir.IntType(32), x.width)), floats)
        return _call(builder, "fmuladd", whole, _constant(floats, math.log(2)), series)

    return x(x), emit


def _row(context: Any, builder: Any, signature: Any, args: Any, width: int) -> Any:
    buffer = context.make_array(signature.args[0])(context, builder, args[0])
    vector = ir.VectorType(context.get_data_type(signature.args[0].dtype), width)
    return builder.gep(builder.bitcast(buffer.data, vector.as_pointer()), [args[1]])


@intrinsic
def load(_: Any, buffer: Any, row: Any) -> Any:
    """One row of a C-contiguous buffer whose rows are as wide as the lanes."""
    lanes = _lanes_of(buffer.dtype)
    return lanes(buffer, types.intp), lambda c, b, s, args: b.load(_row(c, b, s, args, lanes.width), align=4)


@intrinsic
def store(_: Any, buffer: Any, row: Any, value: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        builder.store(args[2], _row(context, builder, signature, args, value.width), align=4)

    return types.void(buffer, types.intp, value), emit


@intrinsic
def accumulate(_: Any, totals: Any, row: Any, factor: Any, part: Any) -> Any:
    """totals[row] = totals[row] · factor + part, in float64: a long float32 sum would drift."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        place = _row(context, builder, signature, args, part.width)
        total = builder.load(place, align=4)
        wide = (
            builder.fpext(_broadcast(context, builder, args[i], signature.args[i], part), total.type)
            for i in (2, 3)
        )
        builder.store(_call(builder, "fmuladd", total, *wide), place, align=4)

    return types.void(totals, types.intp, factor, part), emit


@intrinsic
def spread(_: Any, table: Any, row: Any, column: Any) -> Any:
    """table[row, column] in every lane, without Numba's test for negative indices."""
    lanes = _lanes_of(table.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(table)(context, builder, args[0])
        scalar = builder.load(cgutils.get_item_pointer(context, builder, table, array, args[1:]))
        return _broadcast(context, builder, scalar, table.dtype, lanes)

    return lanes(table, types.intp, types.intp), emit


@intrinsic
def prefetch(_: Any, table: Any, row: Any, column: Any) -> Any:
    """Ask for the cache line of table[row, column], which may lie past the table's end."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        array, integer = context.make_array(table)(context, builder, args[0]), ir.IntType(32)
        place = builder.bitcast(
            cgutils.get_item_pointer(context, builder, table, array, args[1:]), cgutils.voidptr_t
        )
        signature = ir.FunctionType(ir.VoidType(), [place.type, integer, integer, integer])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [place, integer(0), integer(3), integer(1)])

    return types.void(table, types.intp, types.intp), emit


@intrinsic
def full(_: Any, like: Any, value: Any) -> Any:
    """`value` in every lane, in the precision of the array `like`."""
    lanes = _lanes_of(like.dtype)
    return lanes(like, value), lambda context, builder, s, args: _broadcast(
        context, builder, args[1], value, lanes
    )
