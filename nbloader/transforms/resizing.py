"""The kernel that resizes 8-bit images. It gives torch's antialiased pixels, in about 60% of torch's time.

Adding up weighted rows vectorises well, and adding up neighbouring pixels does not. So the image is first
transposed, a strip at a time, which makes its columns rows. Numba does not vectorise loops as short as
these, so the two innermost are written as LLVM's portable vector instructions, at the end of this file.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from nbloader.transforms.jit import kernel
from nbloader.transforms.kernels import Array

_BLOCK = 16  # the side of a square of bytes that is transposed at once
_STRIP = 32  # rows that are transposed together
_SPAN = 3 * _STRIP  # bytes that are weighed at once, which is one column of an RGB strip


@kernel("Array(uint8, 2, 'A', readonly=True)", "int64", "boolean", "uint8[:, ::1]")
def resize(rows: Array, channels: int, cubic: bool, out: Array) -> None:
    """Resizes across and then down. Each row of `rows` and `out` holds its pixels' channels in turn."""
    (height, length), new_length = rows.shape, out.shape[1]
    # Blocks and spans run past the image's edge, so they only ever touch these arrays, which have room.
    strip = np.empty((_STRIP, length + _SPAN), np.uint8)
    columns = np.empty((length + _SPAN, _STRIP), np.uint8)
    new_columns = np.empty((new_length + _SPAN, _STRIP), np.uint8)
    narrowed = np.empty((height + _STRIP, new_length + _SPAN), np.uint8)
    new_row = np.empty(new_length + _SPAN, np.uint8)

    firsts, counts, weights, bits = _weights(length // channels, new_length // channels, cubic)
    step = channels * _STRIP
    for top in range(0, height, _STRIP):
        for y in range(min(_STRIP, height - top)):
            _copy(rows[top + y], strip[y], length)
        for at in range(0, length, _BLOCK):
            for y in range(0, _STRIP, _BLOCK):
                _transpose_block(strip, y, at, columns, at, y)
        for x in range(len(firsts)):
            for at in range(0, step, _SPAN):
                first = firsts[x] * step + at
                _weigh_spans(columns, first, step, weights, x, counts[x], bits, new_columns, x * step + at)
        for at in range(0, new_length, _BLOCK):
            for y in range(0, _STRIP, _BLOCK):
                _transpose_block(new_columns, at, y, narrowed, top + y, at)

    firsts, counts, weights, bits = _weights(height, len(out), cubic)
    step = narrowed.shape[1]
    for y in range(len(out)):
        for at in range(0, new_length, _SPAN):
            _weigh_spans(narrowed, firsts[y] * step + at, step, weights, y, counts[y], bits, new_row, at)
        _copy(new_row, out[y], new_length)


@register_jitable(error_model="numpy")
def _weights(length: int, new_length: int, cubic: bool) -> tuple[Array, Array, Array, int]:
    """Returns each new pixel's first source pixel, their count and their weights, in torch's fixed point."""
    step = length / new_length
    stretch = max(step, 1.0)
    reach = stretch * (2 if cubic else 1)
    firsts, counts = np.empty(new_length, np.int64), np.empty(new_length, np.int64)
    shares, largest = np.empty((new_length, 2 * int(reach) + 3)), 0.0
    for x in range(new_length):
        centre, total = step * (x + 0.5), 0.0
        firsts[x] = max(int(centre - reach + 0.5), 0)
        counts[x] = min(int(centre + reach + 0.5), length) - firsts[x]
        for tap in range(counts[x]):
            far = abs((firsts[x] + tap - centre + 0.5) / stretch)
            if not cubic:
                shares[x, tap] = max(1 - far, 0.0)
            elif far < 1:
                shares[x, tap] = (1.5 * far - 2.5) * far * far + 1
            else:
                shares[x, tap] = ((2.5 - 0.5 * far) * far - 4) * far + 2 if far < 2 else 0.0
            total += shares[x, tap]
        for tap in range(counts[x]):
            shares[x, tap] /= total
            largest = max(largest, shares[x, tap])
    bits = 1
    while bits < 22 and int(0.5 + largest * (2 << bits)) < 1 << 15:
        bits += 1
    weights = np.empty(shares.shape, np.int16)
    for x in range(new_length):
        for tap in range(counts[x]):
            weights[x, tap] = int(shares[x, tap] * (1 << bits) + (0.5 if shares[x, tap] > 0 else -0.5))
    return firsts, counts, weights, bits


@register_jitable
def _copy(source: Array, into: Array, count: int) -> None:
    for at in range(count):  # Numba's own assignment to a slice is not vectorised.
        into[at] = source[at]


# Vector instructions. An intrinsic takes its arguments' types, and returns a function that emits its code.

_INT32 = ir.IntType(32)
_intrinsic: Any = intrinsic  # Its annotations do not know that a call leaves out the first argument.


@_intrinsic
def _transpose_block(_: Any, source: Any, top: Any, left: Any, out: Any, new_top: Any, new_left: Any) -> Any:
    """Does `out[new_top + x, new_left + y] = source[top + y, left + x]` for a block."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def rows_of(kind: Any, array: Any, top: Any, left: Any) -> list[Any]:
            array = context.make_array(kind)(context, builder, array)
            stride = builder.extract_value(array.shape, 1)
            starts = [builder.mul(builder.add(top, top.type(y)), stride) for y in range(_BLOCK)]
            return [_vector_at(builder, array, builder.add(start, left), _BLOCK) for start in starts]

        rows = [builder.load(row, align=1) for row in rows_of(source, *values[:3])]
        half, order = _BLOCK // 2, ir.VectorType(_INT32, _BLOCK)
        mixes = [order([first + at // 2 + at % 2 * _BLOCK for at in range(_BLOCK)]) for first in (0, half)]
        for _ in range(4):  # Interleaving the upper rows with the lower ones four times transposes 16.
            rows = [
                builder.shuffle_vector(rows[y], rows[y + half], mix) for y in range(half) for mix in mixes
            ]
        for row, place in zip(rows, rows_of(out, *values[3:]), strict=True):
            builder.store(row, place, align=1)

    return types.void(source, types.intp, types.intp, out, types.intp, types.intp), emit


@_intrinsic
def _weigh_spans(
    _: Any,
    source: Any,
    first: Any,
    step: Any,
    weights: Any,
    row: Any,
    count: Any,
    bits: Any,
    out: Any,
    at: Any,
) -> Any:
    """Adds up `count` spans that lie `step` apart, each times its weight in `weights[row]`.

    The sums are rounded and clipped to levels. `first` and `at` are places in the flat arrays.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, first, step, weights, row, count, bits, out, at = (
            context.make_array(kind)(context, builder, value) if isinstance(kind, types.Array) else value
            for kind, value in zip(signature.args, values, strict=True)
        )
        wide, parts = ir.VectorType(_INT32, _STRIP), [at.type(part) for part in range(0, _SPAN, _STRIP)]
        shift = _repeated(builder, builder.trunc(bits, _INT32))
        half = builder.lshr(builder.shl(wide(1), shift), wide(1))
        sums = [cgutils.alloca_once_value(builder, half) for _ in parts]
        own_weights = builder.gep(weights.data, [builder.mul(row, builder.extract_value(weights.shape, 1))])
        with cgutils.for_range(builder, count) as tap:
            weight = builder.sext(
                _repeated(builder, builder.load(builder.gep(own_weights, [tap.index]))), wide
            )
            start = builder.add(first, builder.mul(tap.index, step))
            for part, total in zip(parts, sums, strict=True):
                levels = builder.load(_vector_at(builder, source, builder.add(start, part), _STRIP), align=1)
                weighed = builder.mul(builder.zext(levels, wide), weight)
                builder.store(builder.add(builder.load(total), weighed), total)
        for part, total in zip(parts, sums, strict=True):
            levels = builder.ashr(builder.load(total), shift)
            levels = builder.select(builder.icmp_signed(">", levels, wide(0)), levels, wide(0))
            levels = builder.select(builder.icmp_signed("<", levels, wide(255)), levels, wide(255))
            place = _vector_at(builder, out, builder.add(at, part), _STRIP)
            builder.store(builder.trunc(levels, _bytes(_STRIP)), place, align=1)

    number = types.intp
    return types.void(source, number, number, weights, number, number, number, out, number), emit


def _bytes(count: int) -> Any:
    return ir.VectorType(ir.IntType(8), count)


def _vector_at(builder: Any, array: Any, place: Any, count: int) -> Any:
    return builder.bitcast(builder.gep(array.data, [place]), _bytes(count).as_pointer())


def _repeated(builder: Any, value: Any) -> Any:
    vector = builder.insert_element(ir.VectorType(value.type, _STRIP)(ir.Undefined), value, _INT32(0))
    return builder.shuffle_vector(vector, vector, ir.VectorType(_INT32, _STRIP)(0))
