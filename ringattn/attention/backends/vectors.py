"""Vectors of fp32 for numba, as wide as the CPU's registers. LLVM maps them to any instruction set.

Arrays are flat, have the types of `addresses.LIKE`, and nothing checks their bounds.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import njit, types
from numba.core import cgutils, config
from numba.extending import intrinsic, models, register_model

FEATURES = binding.get_host_cpu_features().flatten() if config.CPU_FEATURES is None else config.CPU_FEATURES
LANES = 16 if "+avx512f" in FEATURES else 8
LOADS_FLOAT16 = "+f16c" in FEATURES or "x86" not in binding.get_process_triple()
CACHE_LINE = 64  # bytes

inner = njit(_nrt=False, error_model="numpy", forceinline=True)  # for code that allocates nothing

INT = ir.IntType(32)
FLOATS, INTS = ir.VectorType(ir.FloatType(), LANES), ir.VectorType(INT, LANES)
Typed = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: its signature, and what emits its code


class Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(f"float32x{LANES}")


vector = Vector()
register_model(Vector)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def address(builder: Any, array: Any, index: Any, pointee: Any) -> Any:
    """Of `array[index]`."""
    data = builder.extract_value(array, 4)  # after its owners, its length and its item size
    return builder.bitcast(builder.gep(data, [index]), pointee.as_pointer())


def broadcast(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, INT(0))
    return builder.shuffle_vector(first, first, INTS(0))


def emit_multiply_add(builder: Any, a: Any, b: Any, c: Any) -> Any:
    return call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, a, b, c)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)


def _lanewise(emit: Callable[..., Any]) -> Any:
    return intrinsic(lambda _, a, b: (vector(vector, vector), lambda _, builder, __, ab: emit(builder, *ab)))


def emitter(emit: Callable[..., Any]) -> Callable[..., Any]:
    """From a function of LLVM's builder and of an intrinsic's arguments."""
    return lambda context, builder, signature, arguments: emit(builder, *arguments)


add = _lanewise(ir.IRBuilder.fadd)
multiply = _lanewise(ir.IRBuilder.fmul)
maximum = _lanewise(_larger)


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Typed:
    return vector(vector, vector, vector), emitter(emit_multiply_add)


@intrinsic
def full(_: Any, number: Any) -> Typed:
    return vector(types.float32), emitter(broadcast)


@intrinsic
def lane(_: Any, x: Any, index: Any) -> Typed:
    """That lane's number in all lanes."""
    return vector(vector, types.int32), emitter(
        lambda builder, *at: broadcast(builder, builder.extract_element(*at))
    )


@intrinsic
def largest(_: Any, x: Any) -> Typed:
    name = f"llvm.vector.reduce.fmax.v{LANES}f32"
    return types.float32(vector), emitter(lambda builder, x: call(builder, name, ir.FloatType(), x))


@intrinsic
def any_above(_: Any, x: Any, limit: Any) -> Typed:
    def emit(builder: Any, x: Any, limit: Any) -> Any:
        above = builder.fcmp_ordered(">", x, broadcast(builder, limit))
        return call(builder, f"llvm.vector.reduce.or.v{LANES}i1", ir.IntType(1), above)

    return types.boolean(vector, types.float32), emitter(emit)


@intrinsic
def hide(_: Any, x: Any, positions: Any, index: Any, newest: Any, window: Any) -> Typed:
    """-inf in the lanes whose position lies outside the `window` that ends at `newest`."""

    def emit(builder: Any, x: Any, positions: Any, index: Any, newest: Any, window: Any) -> Any:
        own = builder.load(address(builder, positions, index, INTS), align=1)
        distance = builder.sub(broadcast(builder, newest), own)
        inside = builder.icmp_unsigned("<", distance, broadcast(builder, window))
        return builder.select(inside, x, FLOATS(-np.inf))

    return vector(vector, positions, types.intp, types.int32, types.int32), emitter(emit)


def emit_load(builder: Any, array: Any, dtype: Any, index: Any) -> Any:
    """Widens as it loads."""
    element = {types.float32: ir.FloatType(), types.int16: ir.HalfType()}.get(
        dtype, ir.IntType(dtype.bitwidth)
    )
    stored = builder.load(address(builder, array, index, ir.VectorType(element, LANES)), align=1)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, INTS), INTS(16)), FLOATS)
    if dtype == types.int16:
        return builder.fpext(stored, FLOATS)
    return builder.sitofp(stored, FLOATS) if dtype == types.int8 else stored


def emit_round(builder: Any, x: Any) -> Any:
    """To bf16, on a CPU that multiplies it."""
    return call(builder, "llvm.x86.avx512bf16.cvtneps2bf16.512", ir.VectorType(ir.IntType(16), LANES), x)


@intrinsic
def load(_: Any, array: Any, index: Any) -> Typed:
    return vector(array, types.intp), emitter(
        lambda builder, data, at: emit_load(builder, data, array.dtype, at)
    )


@intrinsic
def store(_: Any, array: Any, index: Any, x: Any) -> Typed:
    def emit(builder: Any, data: Any, index: Any, x: Any) -> None:
        x = emit_round(builder, x) if array.dtype == types.uint16 else x
        builder.store(x, address(builder, data, index, x.type), align=1)

    return types.void(array, types.intp, vector), emitter(emit)


@intrinsic
def store_sums(_: Any, array: Any, index: Any, four: Any) -> Typed:
    """The sum of each vector's lanes, side by side."""

    def emit(builder: Any, data: Any, index: Any, four: Any) -> None:
        def fold(x: Any, y: Any, firsts: list[int], distance: int) -> Any:
            picks = (ir.VectorType(INT, len(firsts))([n + by for n in firsts]) for by in (0, distance))
            return builder.fadd(*(builder.shuffle_vector(x, y, pick) for pick in picks))

        a, b, c, d = cgutils.unpack_tuple(builder, four)
        pairs = [first + n for first in range(0, LANES, 4) for n in (0, 2, LANES, LANES + 2)]
        sums = fold(fold(a, b, pairs, 1), fold(c, d, pairs, 1), pairs, 1)  # a, b, c and d in turns
        while half := sums.type.count // 8 * 4:
            sums = fold(sums, sums, list(range(half)), half)
        builder.store(sums, address(builder, data, index, sums.type), align=1)

    return types.void(array, types.intp, four), emitter(emit)


def emit_prefetch(builder: Any, array: Any, index: Any) -> None:
    prefetch_line(builder, address(builder, array, index, ir.IntType(8)))


def prefetch_line(builder: Any, line: Any) -> None:
    for_reading, second_cache, not_code = INT(0), INT(2), INT(1)
    call(builder, "llvm.prefetch.p0", ir.VoidType(), line, for_reading, second_cache, not_code)


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Typed:
    return types.void(array, types.intp), emitter(emit_prefetch)


@intrinsic
def take_next(_: Any, counter: Any) -> Typed:
    """`counter[0]`, which it raises by one. No two threads get the same number."""
    return types.int32(counter), emitter(
        lambda builder, data: builder.atomic_rmw(
            "add", address(builder, data, INT(0), INT), INT(1), "monotonic"
        )
    )


@intrinsic
def exp2(_: Any, x: Any, like: Any) -> Typed:
    """2 ** x, more exactly than an element of the array `like` holds it. NaN stays NaN."""
    fit = np.polynomial.Chebyshev.interpolate(np.exp2, 3 if like.dtype == types.uint16 else 6, (0, 1))
    terms = [FLOATS(float(term)) for term in fit.convert(kind=np.polynomial.Polynomial).coef]

    def series(builder: Any, fraction: Any) -> Any:
        total = terms[-1]
        for term in terms[-2::-1]:
            total = emit_multiply_add(builder, total, fraction, term)
        return total

    def emit_avx512(builder: Any, x: Any, _: Any) -> Any:
        rounding_down, plainly = INT(9), (x, ir.IntType(16)(-1), INT(4))
        fraction = call(builder, "llvm.x86.avx512.mask.reduce.ps.512", FLOATS, x, rounding_down, *plainly)
        return call(
            builder, "llvm.x86.avx512.mask.scalef.ps.512", FLOATS, series(builder, fraction), x, *plainly
        )

    def emit(builder: Any, x: Any, _: Any) -> Any:
        x = _larger(builder, FLOATS(-127.0), x)  # whose power has the bits of 0, as 128's has those of inf
        x = builder.select(builder.fcmp_ordered("<", FLOATS(128.0), x), FLOATS(128.0), x)
        whole = call(builder, f"llvm.floor.v{LANES}f32", FLOATS, x)
        power = builder.shl(builder.add(builder.fptosi(whole, INTS), INTS(127)), INTS(23))
        return builder.fmul(series(builder, builder.fsub(x, whole)), builder.bitcast(power, FLOATS))

    return vector(vector, like), emitter(emit_avx512 if LANES == 16 else emit)
