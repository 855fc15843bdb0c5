"""A small matrix product for numba, and the packing of its right side.

Operands are made of 32-bit *words*: one fp32 number, or two bf16 numbers that are neighbours along the
product's depth. The type of an operand's array says which. Indices and strides count its elements.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from ringattn.attention.backends.vectors import (
    FEATURES,
    FLOATS,
    INT,
    INTS,
    LANES,
    Typed,
    address,
    broadcast,
    call,
    emit_load,
    emit_multiply_add,
    emit_prefetch,
    emit_round,
    emitter,
    prefetch_line,
)

MULTIPLIES_BF16 = "+avx512bf16" in FEATURES and LANES == 16
HAS_AMX = MULTIPLIES_BF16 and "+amx-bf16" in FEATURES
_VECTORS = LANES // 4  # side by side in a product. With its rows, they fill half of the registers
COLUMNS = _VECTORS * LANES
VECTOR_ROWS, AMX_ROWS = 4, 16
TILE = 2 * COLUMNS  # keys that are packed together
_BYTE, _INDEX = ir.IntType(8), ir.IntType(64)


class _Matrix:
    """An (array, first index, row stride) argument, while code is emitted."""

    def __init__(self, builder: Any, matrix: Any, kind: Any) -> None:
        array, first, stride = cgutils.unpack_tuple(builder, matrix)
        self._builder, self._start = builder, address(builder, array, first, _BYTE)
        self.row_bytes = builder.mul(stride, _INDEX(kind[0].dtype.bitwidth // 8))

    def at(self, row: Any, word: Any, pointee: Any = FLOATS) -> Any:
        builder = self._builder
        row, word = (_INDEX(x) if isinstance(x, int) else x for x in (row, word))
        offset = builder.add(builder.mul(row, self.row_bytes), builder.mul(word, _INDEX(4)))
        return builder.bitcast(builder.gep(self._start, [offset]), pointee.as_pointer())


@intrinsic(prefer_literal=True)
def product(_: Any, out: Any, left: Any, right: Any, depth: Any, adds: Any, ahead: Any) -> Typed:
    """out [rows, COLUMNS] in fp32 is, or `adds`, left [rows, depth] times right [depth, COLUMNS], in words.

    It has AMX_ROWS rows for bf16 on a CPU with AMX, and else VECTOR_ROWS. Meanwhile it prefetches `ahead`, an
    (array, first index, stride) with a row for each word of depth, unless that stride is 0.
    """
    pairs, kinds = left[0].dtype == types.uint16, (out, left, right)

    def emit(builder: Any, *arguments: Any) -> None:
        matrices = [_Matrix(builder, *each) for each in zip(arguments, kinds, strict=False)]
        matrices.append(_Matrix(builder, arguments[5], ahead))
        if pairs and HAS_AMX:
            _amx_product(builder, *matrices, depth=arguments[3], adds=adds.literal_value)
        else:
            _vector_product(builder, *matrices, depth=arguments[3], adds=adds.literal_value, pairs=pairs)

    return types.void(out, left, right, types.intp, adds, ahead), emitter(emit)


def _prefetch_rows(builder: Any, ahead: _Matrix, first: Any, rows: range) -> None:
    with builder.if_then(builder.icmp_signed("!=", ahead.row_bytes, _INDEX(0))):
        for row in rows:
            for word in range(0, COLUMNS // 2, 16):
                prefetch_line(builder, ahead.at(builder.add(first, _INDEX(row)), word, _BYTE))


def _vector_product(builder: Any, *matrices: _Matrix, depth: Any, adds: bool, pairs: bool) -> None:
    out, left, right, ahead = matrices
    cells = [(row, column) for row in range(VECTOR_ROWS) for column in range(0, COLUMNS, LANES)]
    totals = {cell: cgutils.alloca_once(builder, FLOATS) for cell in cells}
    for cell in cells:
        builder.store(builder.load(out.at(*cell), align=1) if adds else FLOATS(0.0), totals[cell])
    with cgutils.for_range(builder, depth) as loop:
        _prefetch_rows(builder, ahead, loop.index, range(1))
        for row, column in cells:
            a = broadcast(builder, builder.load(left.at(row, loop.index, ir.FloatType())))
            b, total = builder.load(right.at(loop.index, column), align=1), builder.load(totals[row, column])
            if pairs:
                words = builder.bitcast(a, INTS), builder.bitcast(b, INTS)
                total = call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, total, *words)
            else:
                total = emit_multiply_add(builder, a, b, total)
            builder.store(total, totals[row, column])
    for cell in cells:
        builder.store(builder.load(totals[cell]), out.at(*cell), align=1)


def _amx_product(builder: Any, *matrices: _Matrix, depth: Any, adds: bool) -> None:
    """Tiles of 16 by 16 words: 0 to 3 hold the result, 4 the left side, and 6 and 7 the right in turns."""
    out, left, right, ahead = matrices

    def move(name: str, tile: int, matrix: _Matrix, row: Any, word: Any) -> None:
        call(builder, name, ir.VoidType(), _BYTE(tile), matrix.at(row, word, _BYTE), matrix.row_bytes)

    for tile in range(_VECTORS):
        if adds:
            move("llvm.x86.tileloadd64", tile, out, 0, tile * LANES)
        else:
            call(builder, "llvm.x86.tilezero", ir.VoidType(), _BYTE(tile))
    with cgutils.for_range_slice(builder, _INDEX(0), depth, _INDEX(LANES)) as (word, _):
        move("llvm.x86.tileloadd64", 4, left, 0, word)
        for tile in range(_VECTORS):
            move("llvm.x86.tileloadd64", 6 + tile % 2, right, word, tile * LANES)
            call(builder, "llvm.x86.tdpbf16ps", ir.VoidType(), _BYTE(tile), _BYTE(4), _BYTE(6 + tile % 2))
            _prefetch_rows(builder, ahead, word, range(4 * tile, 4 * tile + 4))
    for tile in range(_VECTORS):
        move("llvm.x86.tilestored64", tile, out, 0, tile * LANES)


@intrinsic
def prepare_products(_: Any, like: Any) -> Typed:
    """A thread calls this before it multiplies operands of this array's type. AMX must know its tiles."""

    def emit(builder: Any, _: Any) -> None:
        if HAS_AMX and like.dtype == types.uint16:
            palette, row_bytes, rows = [1] + [0] * 15, [64, 0] * 8 + [0] * 16, [AMX_ROWS] * 8 + [0] * 8
            shapes = cgutils.alloca_once_value(builder, ir.VectorType(_BYTE, 64)(palette + row_bytes + rows))
            call(builder, "llvm.x86.ldtilecfg", ir.VoidType(), builder.bitcast(shapes, _BYTE.as_pointer()))

    return types.void(like), emitter(emit)


@intrinsic(prefer_literal=True)
def pack(_: Any, target: Any, source: Any, offsets: Any, channel: Any, dim: Any, transposed: Any) -> Typed:
    """LANES words from `channel` on, of the LANES heads at these offsets, as a right side.

    The product's depth runs along the channels if `transposed`, and else along the heads.
    While it transposes, it prefetches the heads that come TILE later.
    """
    pairs = target[0].dtype == types.uint16

    def emit(builder: Any, matrix: Any, array: Any, offsets: Any, channel: Any, dim: Any, _: Any) -> None:
        starts = [builder.load(address(builder, offsets, _INDEX(head), _INDEX)) for head in range(LANES)]
        for head in range(TILE, TILE + LANES) if transposed.literal_value else ():
            later = builder.add(builder.load(address(builder, offsets, _INDEX(head), _INDEX)), channel)
            emit_prefetch(builder, array, later)
        rows = [_words(builder, array, source.dtype, start, channel, dim, pairs) for start in starts]
        to = _Matrix(builder, matrix, target)
        for row, words in enumerate(_transposed(builder, rows) if transposed.literal_value else rows):
            if transposed.literal_value or not pairs:
                builder.store(words, to.at(row, 0), align=1)
            elif row % 2:
                both = _interleaved(builder, rows[row - 1], words)
                builder.store(both, to.at(row // 2, 0, both.type), align=1)

    return types.void(target, source, offsets, types.intp, types.intp, transposed), emitter(emit)


@intrinsic
def copy_words(_: Any, target: Any, index: Any, source: Any, offset: Any, channel: Any) -> Typed:
    """LANES words from `channel` on, of the head at this offset, as a left side."""

    def emit(builder: Any, to: Any, index: Any, array: Any, offset: Any, channel: Any) -> None:
        words = _words(builder, array, source.dtype, offset, channel, None, target.dtype == types.uint16)
        builder.store(words, address(builder, to, index, FLOATS), align=1)

    return types.void(target, types.intp, source, types.intp, types.intp), emitter(emit)


def _words(builder: Any, array: Any, dtype: Any, offset: Any, channel: Any, dim: Any, pairs: bool) -> Any:
    first = builder.add(offset, channel)
    if dtype != types.int8:
        return (
            builder.load(address(builder, array, first, FLOATS), align=1)
            if pairs
            else emit_load(builder, array, dtype, first)
        )
    # A head's 8-bit numbers are followed by their scale.
    scale = builder.load(address(builder, array, builder.add(offset, dim), ir.FloatType()), align=1)
    low, *high = (
        builder.fmul(emit_load(builder, array, dtype, at), broadcast(builder, scale))
        for at in ([first, builder.add(first, _INDEX(LANES))] if pairs else [first])
    )
    if not pairs:
        return low
    order = ir.VectorType(INT, 2 * LANES)(list(range(2 * LANES)))
    return builder.bitcast(
        builder.shuffle_vector(emit_round(builder, low), emit_round(builder, *high), order), FLOATS
    )


def _transposed(builder: Any, rows: list[Any]) -> list[Any]:
    for bit in (1, 2, 4, 8)[: LANES.bit_length() - 1]:  # swaps this bit of the row with that of the lane
        low = [(lane & ~bit) + LANES * bool(lane & bit) for lane in range(LANES)]
        picks = INTS(low), INTS([lane + bit for lane in low])
        rows = [
            builder.shuffle_vector(rows[row & ~bit], rows[row | bit], picks[bool(row & bit)])
            for row in range(LANES)
        ]
    return rows


def _interleaved(builder: Any, *rows: Any) -> Any:
    """Two rows of bf16, as one in which each word has a number of each."""
    count = 2 * LANES
    order = ir.VectorType(INT, 2 * count)([lane + side for lane in range(count) for side in (0, count)])
    return builder.shuffle_vector(
        *(builder.bitcast(row, ir.VectorType(ir.IntType(16), count)) for row in rows), order
    )
