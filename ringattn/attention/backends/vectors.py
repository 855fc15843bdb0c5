"""Vectors of fp32 for numba, as wide as the CPU's registers. LLVM maps them to any instruction set.

numba's cache watches only a kernel's own file, so touch that file after a change here.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils, config
from numba.extending import intrinsic, models, register_model

_FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in _FEATURES else 8
LOADS_FLOAT16 = "+f16c" in _FEATURES or "x86" not in binding.get_process_triple()

_INT = ir.IntType(32)
_FLOATS, _INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(_INT, LANES)
_Typed = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: its signature, and what emits its code


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


vector = Vector()


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _FLOATS)


def _address(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Of `array[index]`, the first two arguments. Nothing checks the bounds."""
    data = context.make_array(signature.args[0])(context, builder, arguments[0]).data
    return builder.bitcast(builder.gep(data, [arguments[1]]), pointee.as_pointer())


def _call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _shuffle(builder: Any, a: Any, b: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(a, b, ir.Constant(_INTS, lanes))


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _lanewise(emit: Callable[..., Any]) -> Any:
    @intrinsic
    def operation(_: Any, a: Any, b: Any) -> _Typed:
        return vector(vector, vector), lambda context, builder, signature, pair: emit(builder, *pair)

    return operation


add = _lanewise(ir.IRBuilder.fadd)
subtract = _lanewise(ir.IRBuilder.fsub)
multiply = _lanewise(ir.IRBuilder.fmul)
maximum = _lanewise(_larger)  # gives the second if either is NaN


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> _Typed:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, *arguments)

    return vector(vector, vector, vector), emit


@intrinsic
def full(_: Any, value: Any) -> _Typed:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(ir.Constant(_FLOATS, None), arguments[0], _INT(0))
        return _shuffle(builder, first, first, [0] * LANES)

    return vector(types.float32), emit


@intrinsic
def load(_: Any, array: Any, index: Any) -> _Typed:
    """Widens as it loads. numba has no 16-bit floats, so uint16 stands for bf16, and int16 for fp16."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        element = ir.HalfType() if array.dtype == types.int16 else context.get_data_type(array.dtype)
        stored = builder.load(
            _address(context, builder, signature, arguments, ir.VectorType(element, LANES)), align=1
        )
        if array.dtype == types.uint16:
            high_halves = builder.shl(builder.zext(stored, _INTS), ir.Constant(_INTS, [16] * LANES))
            return builder.bitcast(high_halves, _FLOATS)
        if array.dtype == types.int16:
            return builder.fpext(stored, _FLOATS)
        return builder.sitofp(stored, _FLOATS) if array.dtype == types.int8 else stored

    return vector(array, types.intp), emit


@intrinsic
def load_float(_: Any, array: Any, index: Any) -> _Typed:
    """The one fp32 number whose bytes begin there, whatever the array's type."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_address(context, builder, signature, arguments, ir.FloatType()), align=1)

    return types.float32(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> _Typed:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _address(context, builder, signature, arguments, _FLOATS), align=1)

    return types.void(array, types.intp, vector), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> _Typed:
    """Asks for a cache line ahead of its use. Any address is harmless."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        address = _address(context, builder, signature, arguments, ir.IntType(8))
        for_reading, nearest_cache, data = _INT(0), _INT(3), _INT(1)
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, for_reading, nearest_cache, data)

    return types.void(array, types.intp), emit


@intrinsic
def exp2(_: Any, x: Any) -> _Typed:
    """2 ** x for x <= 0, within 2e-7 of its value. From -127 down it is 0, and NaN stays NaN."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        def constant(value: float) -> Any:
            return ir.Constant(_FLOATS, [value] * LANES)

        x = _larger(builder, constant(-127), arguments[0])
        # Adding this rounds to a whole number, and leaves it in the low bits with the exponent's bias.
        rounder = constant(1.5 * 2**23 + 127)
        rounded = builder.fadd(x, rounder)
        fraction = builder.fsub(x, builder.fsub(rounded, rounder))
        power = builder.shl(builder.bitcast(rounded, _INTS), ir.Constant(_INTS, [23] * LANES))
        series = constant(1.5403530e-4)
        for term in (1.3333558e-3, 9.6181291e-3, 5.5504109e-2, 0.24022651, 0.69314718, 1.0):
            series = _call(builder, f"llvm.fmuladd.v{LANES}f32", _FLOATS, series, fraction, constant(term))
        return builder.fmul(series, builder.bitcast(power, _FLOATS))

    return vector(vector), emit


# The rest treats a vector as groups of four lanes. Lane n of each group belongs to the n-th of four rows.


@intrinsic
def store_sums(_: Any, array: Any, index: Any, first: Any, second: Any) -> _Typed:
    """Stores eight numbers: the sums of each of the four vectors in `first`, and then in `second`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        def add_lanes(a: Any, b: Any, left: list[int], right: list[int]) -> Any:
            groups = range(0, LANES, 4)
            sides = ([group + lane for group in groups for lane in lanes] for lanes in (left, right))
            return builder.fadd(*(_shuffle(builder, a, b, side) for side in sides))

        def by_row(four: Any) -> Any:
            a, b, c, d = cgutils.unpack_tuple(builder, four)
            lower, upper = [0, LANES, 1, LANES + 1], [2, LANES + 2, 3, LANES + 3]
            ab, cd = add_lanes(a, b, lower, upper), add_lanes(c, d, lower, upper)
            return add_lanes(ab, cd, [0, 1, LANES, LANES + 1], [2, 3, LANES + 2, LANES + 3])

        first, second = by_row(arguments[2]), by_row(arguments[3])
        eight = ir.VectorType(_INT, 8)
        groups = [
            builder.shuffle_vector(
                first, second, eight([*range(at, at + 4), *range(LANES + at, LANES + at + 4)])
            )
            for at in range(0, LANES, 4)
        ]
        sums = groups[0]
        for group in groups[1:]:
            sums = builder.fadd(sums, group)
        builder.store(sums, _address(context, builder, signature, arguments, sums.type), align=1)

    return types.void(array, types.intp, first, second), emit


@intrinsic
def row_maxima(_: Any, x: Any) -> _Typed:
    """In every lane, the largest value of that lane's row."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        x = arguments[0]
        for distance in (4, 8)[: LANES // 8]:
            x = _larger(builder, x, _shuffle(builder, x, x, [lane ^ distance for lane in range(LANES)]))
        return x

    return vector(vector), emit
