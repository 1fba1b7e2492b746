"""The loops over pixels, which Numba compiles. The one that resizes is in `resizing.py`.

Planes are contiguous CHW float32. `white` is 255 where they hold an 8-bit image's levels, and otherwise 1.
Numba checks no bounds, so `FusedImage`, the only caller, allocates every output and checks the channels.
Indices are unsigned or come straight from a range, since one that may be negative is not vectorised.
"""

from typing import Any

import numpy as np
from numpy import float32, uint64

from nbloader.transforms.jit import kernel

Array = Any  # NumPy's own annotations do not describe arithmetic on scalars as Numba does it.

_LEVELS = "Array(uint8, 3, 'C', readonly=True)"
_PLANES, _TABLE, _ROW = "float32[:, :, ::1]", "float32[:, ::1]", "float32[::1]"
_0, _HALF, _1, _255 = float32(0), float32(0.5), float32(1), float32(255)
_U1, _U2, _U3 = uint64(1), uint64(2), uint64(3)
_BLOCK = 512  # values that are worked on at once, so that they stay in the first cache

BRIGHTNESS, CONTRAST, SATURATION, HUE, PILLOW_GREY = range(5)
#: What a bilinear warp does within a pixel of the border: Pillow repeats the edge, and torch fades it out.
REPEAT_EDGE, FADE_TO_ZERO, FADE_TO_FILL = range(3)


# Between levels and planes


@kernel(_LEVELS, "boolean", "boolean", _TABLE, "boolean", _PLANES)
def unpack(pixels: Array, mirrored: bool, upside_down: bool, scale: Array, divides: bool, out: Array) -> None:
    """Flips HWC levels, separates their channels, and scales them as `Scaling` describes."""
    height, width, channels = pixels.shape
    rows, last = pixels.reshape(height, width * channels), uint64(width - 1)
    lines = np.empty((channels, width), float32)  # A batch's memory is cold, and slow to write backwards.
    for y in range(height):
        row = rows[height - 1 - y if upside_down else y]
        if channels == 3:
            red, green, blue = lines[0], lines[1], lines[2]
            if mirrored:
                for x in range(uint64(width)):
                    red[last - x] = row[_U3 * x]
                    green[last - x] = row[_U3 * x + _U1]
                    blue[last - x] = row[_U3 * x + _U2]
            else:
                for x in range(uint64(width)):
                    red[x], green[x], blue[x] = row[_U3 * x], row[_U3 * x + _U1], row[_U3 * x + _U2]
        for channel in range(channels):
            line, result = lines[channel], out[channel, y]
            gain, offset = scale[0, channel], scale[1, channel]
            if channels != 3:
                for x in range(width):
                    line[width - 1 - x if mirrored else x] = row[x * channels + channel]
            if divides:
                for x in range(width):
                    result[x] = line[x] / _255
                for x in range(width if gain != _1 or offset != _0 else 0):
                    result[x] = (result[x] - offset) / gain
            else:
                for x in range(width):
                    result[x] = line[x] * gain + offset


@kernel(_PLANES, "boolean", _TABLE, "boolean", _PLANES)
def rescale(planes: Array, rounds: bool, scale: Array, divides: bool, out: Array) -> None:
    """Does for planes what `unpack` does for levels, after rounding them to levels if asked."""
    for channel in range(len(planes)):
        plane, result = planes[channel].reshape(-1), out[channel].reshape(-1)
        gain, offset = scale[0, channel], scale[1, channel]
        for at in range(len(plane)):
            value = np.floor(plane[at] + _HALF) if rounds else plane[at]
            result[at] = (value / _255 - offset) / gain if divides else value * gain + offset


@kernel(_ROW, "uint8[::1]")
def to_levels(values: Array, out: Array) -> None:
    for at in range(len(values)):
        out[at] = np.int32(values[at] + _HALF)


# Colour


@kernel(_PLANES, _TABLE, "float32", "boolean")
def adjust_colours(planes: Array, changes: Array, white: Array, truncates: bool) -> None:
    """Applies each (kind, factor) in place, to one or three planes. torchvision `truncates` uint8 tensors."""
    channels, height, width = planes.shape
    values = planes.reshape(-1)
    red, green = planes[0].reshape(-1), planes[channels // 2].reshape(-1)
    blue = planes[channels - 1].reshape(-1)

    def clipped(value: Array) -> Array:
        value = min(max(value, _0), white)
        return np.floor(value) if truncates else value

    def grey_at(at: Array) -> Array:
        grey = red[at] * float32(0.2989) + green[at] * float32(0.587) + blue[at] * float32(0.114)
        return np.floor(grey) if truncates else grey

    def lowered(top: Array, spread: Array, share: Array) -> Array:
        value = top - spread * min(max(share, _0), _1)
        return np.floor(value * float32(255.999 / 255)) if truncates else value

    for change in range(len(changes)):
        kind, factor = changes[change, 0], changes[change, 1]
        if kind in (BRIGHTNESS, CONTRAST):
            total = 0.0
            if kind == CONTRAST:
                columns = np.zeros(width, float32)  # One running sum would not be vectorised.
                for y in range(height):
                    first = uint64(y * width)
                    for x in range(uint64(width)):
                        columns[x] += grey_at(first + x) if channels == 3 else red[first + x]
                for x in range(width):
                    total += columns[x]
            offset = float32(total / (height * width)) * (_1 - factor)
            for at in range(len(values)):
                values[at] = clipped(values[at] * factor + offset)
        elif channels != 3:
            continue
        elif kind == SATURATION:
            for at in range(len(red)):
                grey = grey_at(at) * (_1 - factor)
                r, g, b = red[at] * factor + grey, green[at] * factor + grey, blue[at] * factor + grey
                red[at], green[at], blue[at] = clipped(r), clipped(g), clipped(b)
        elif kind == HUE:
            for at in range(len(red)):
                r, g, b = red[at], green[at], blue[at]
                top = max(r, max(g, b))
                spread = top - min(r, min(g, b))
                rise = g - b if top == r else b - r if top == g else r - g
                start = _0 if top == r else float32(2) if top == g else float32(4)
                hue = start + rise / max(spread, float32(1e-12)) + float32(6) * factor
                hue -= float32(6) * np.floor(hue * float32(1 / 6))  # It counts sixths of a turn from red.
                red[at] = lowered(top, spread, float32(2) - abs(hue - float32(3)))
                green[at] = lowered(top, spread, abs(hue - float32(2)) - _1)
                blue[at] = lowered(top, spread, abs(hue - float32(4)) - _1)
        else:
            for at in range(len(red)):
                grey = red[at] * float32(19595) + green[at] * float32(38470) + blue[at] * float32(7471)
                red[at] = green[at] = blue[at] = grey * float32(1 / 65536)


@kernel(_ROW, *["float32"] * 5)
def map_range(values: Array, low: Array, high: Array, gain: Array, offset: Array, top: Array) -> None:
    """Applies a gain and an offset, up to `top`, to the values from `low` and below `high`, in place."""
    for at in range(len(values)):
        value = values[at]
        is_within = (value >= low) & (value < high)
        value = value * (gain if is_within else _1) + (offset if is_within else _0)
        values[at] = min(value, top if is_within else float32(np.inf))


@kernel(_ROW, *["float32"] * 4)
def quantize(values: Array, gain: Array, offset: Array, last: Array, step: Array) -> None:
    """Puts each value into one of the bins 0 to `last`, in place, and gives it `step` times its bin."""
    for at in range(len(values)):
        values[at] = min(max(np.floor(values[at] * gain + offset), _0), last) * step


@kernel(_ROW, "float32")
def equalize(plane: Array, white: Array) -> None:
    """Spreads one plane's levels evenly, in place."""
    gain, offset = (_1, _HALF) if white == _255 else (float32(255.999), _0)
    levels = np.empty(len(plane), np.uint8)
    for at in range(len(plane)):
        levels[at] = np.int32(min(max(plane[at] * gain + offset, _0), _255))
    counts = np.zeros(1024, np.int64)  # With four tallies, equal neighbours do not wait for each other.
    for at in range(len(plane)):
        counts[uint64(4 * levels[at] + (at & 3))] += 1
    below, seen, in_last = np.empty(256, np.int64), 0, 0
    for level in range(256):
        count = counts[4 * level] + counts[4 * level + 1] + counts[4 * level + 2] + counts[4 * level + 3]
        below[level] = seen
        seen += count
        in_last = count if count else in_last
    step, table = (seen - in_last) // 255, np.empty(256, float32)
    for level in range(256):
        table[level] = (min((below[level] + step // 2) // step, 255) if step else level) * (white / _255)
    for at in range(len(plane)):
        plane[at] = table[levels[at]]


# Filters


@kernel(_PLANES, "float32", "int64", "int64", _PLANES)
def blur(planes: Array, sigma: Array, across: int, down: int, out: Array) -> None:
    """Blurs with a Gaussian that reaches so many pixels each way, fewer than the image has, and reflects."""
    channels, height, width = planes.shape
    bell = np.empty(max(across, down) + 1, float32)
    sum_across = sum_down = _1
    for far in range(1, len(bell)):
        bell[far] = np.exp(-0.5 * (far / sigma) ** 2)
        sum_across += float32(2) * bell[far] if far <= across else _0
        sum_down += float32(2) * bell[far] if far <= down else _0
    # Both passes run along the flat, padded plane in blocks, since a row is too short for vectors to pay.
    stride, rows = width + 2 * across, 4 * _BLOCK // width + 1
    padded = np.empty((height + 2 * down) * stride, float32)
    column_sums, sums = np.empty(rows * stride, float32), np.empty(rows * stride, float32)
    source, result = planes.reshape(-1), out.reshape(-1)

    def weigh(
        values: Array, first: int, count: int, step: int, reach: int, total: Array, into: Array
    ) -> None:
        centre, weight = values[first:], _1 / total
        for at in range(count):
            into[at] = centre[at] * weight
        for far in range(1, reach + 1):
            before, after, weight = (
                values[first - far * step :],
                values[first + far * step :],
                bell[far] / total,
            )
            for at in range(count):
                into[at] += (before[at] + after[at]) * weight

    for channel in range(channels):
        for y in range(height + 2 * down):
            reflected = height - 1 - abs(height - 1 - abs(y - down))
            row, start = uint64((channel * height + reflected) * width), uint64(y * stride + across)
            for x in range(uint64(width)):
                padded[start + x] = source[row + x]
            last = uint64(width - 1)
            for far in range(_U1, uint64(across + 1)):
                padded[start - far], padded[start + last + far] = source[row + far], source[row + last - far]
        for top in range(0, height, rows):
            count = min(rows, height - top)
            weigh(padded, (top + down) * stride, count * stride, stride, down, sum_down, column_sums)
            weigh(column_sums, across, count * stride - 2 * across, 1, across, sum_across, sums)
            for y in range(count):
                row, start = uint64((channel * height + top + y) * width), uint64(y * stride)
                for x in range(uint64(width)):
                    result[row + x] = sums[start + x]


@kernel(_PLANES, "float32", "float32", "boolean", _PLANES)
def sharpen(planes: Array, factor: Array, white: Array, truncates: bool, out: Array) -> None:
    """Blends with a smoothed image. `out` starts as a copy, since the border stays as it is."""
    channels, height, width = planes.shape
    for channel in range(channels):
        for y in range(1, height - 1):
            above, row, below = planes[channel, y - 1], planes[channel, y], planes[channel, y + 1]
            result = out[channel, y]
            for x in range(uint64(max(width - 2, 0))):
                centre = row[x + _U1]
                around = (above[x] + above[x + _U1] + above[x + _U2]) + (row[x] + row[x + _U2])
                around += below[x] + below[x + _U1] + below[x + _U2]
                smooth = (around + float32(5) * centre) * float32(1 / 13)
                smooth = np.floor(smooth + _HALF) if truncates else smooth
                value = min(max(centre + (smooth - centre) * (_1 - factor), _0), white)
                result[x + _U1] = np.floor(value) if truncates else value


# Warps. A pixel's centre lies at a half, and `points` holds the x and the y that each output pixel shows.


@kernel("float64[::1]", _PLANES)
def source_points(matrix: Array, points: Array) -> None:
    """Applies a 3×3 matrix, whose last entry is 1, to the centre of each pixel."""
    a, b, c, d, e, f, g, h = matrix
    is_affine = g == 0 and h == 0
    for y in range(points.shape[1]):
        xs, ys, down = points[0, y], points[1, y], y + 0.5
        for x in range(len(xs)):
            across = np.int32(x) + 0.5
            scale = 1.0 if is_affine else 1 / (g * across + (h * down + 1))
            xs[x], ys[x] = (a * across + (b * down + c)) * scale, (d * across + (e * down + f)) * scale


@kernel(_PLANES, *["int32"] * 5, "int32[:, ::1]")
def nearest_places(
    points: Array, width: int, height: int, origin: int, across: int, down: int, out: Array
) -> None:
    """Finds the pixel that each point lies in, as a place in flat memory. It is -1 outside."""
    xs, ys, places = points[0].reshape(-1), points[1].reshape(-1), out.reshape(-1)
    right, bottom = float32(width), float32(height)
    for at in range(len(places)):
        x, y = xs[at], ys[at]
        inside = (x >= _0) & (x < right) & (y >= _0) & (y < bottom)
        place = np.int32(origin + np.int32(y) * down + np.int32(x) * across)
        places[at] = place if inside else np.int32(-1)


@kernel(_LEVELS, "int32[::1]", _ROW, "uint8[:, :, ::1]")
def gather_rgb_levels(pixels: Array, places: Array, fill: Array, out: Array) -> None:
    """Fetches the pixels at the places of an HWC image, which is a quarter of the memory of its planes."""
    source, result = pixels.reshape(-1), out.reshape(-1)
    outside = np.uint8(fill[0]), np.uint8(fill[1]), np.uint8(fill[2])
    for at in range(uint64(len(places))):
        place, to = uint64(places[at]), _U3 * at
        pixel = outside if places[at] < 0 else (source[place], source[place + _U1], source[place + _U2])
        result[to], result[to + _U1], result[to + _U2] = pixel


@kernel(_TABLE, "int32[::1]", _ROW, _TABLE)
def gather(planes: Array, places: Array, fill: Array, out: Array) -> None:
    """Fetches the values at the places of each flat plane."""
    if len(planes) == 3:  # Unrolled, it reads and tests each place only once.
        for at in range(len(places)):
            if places[at] < 0:
                out[0, at], out[1, at], out[2, at] = fill[0], fill[1], fill[2]
            else:
                place = uint64(places[at])
                out[0, at], out[1, at], out[2, at] = planes[0, place], planes[1, place], planes[2, place]
        return
    for channel in range(len(planes)):
        for at in range(len(places)):
            out[channel, at] = fill[channel] if places[at] < 0 else planes[channel, uint64(places[at])]


@kernel(_PLANES, _PLANES, _ROW, "int64", _PLANES)
def warp_bilinear(planes: Array, points: Array, fill: Array, edge: int, out: Array) -> None:
    channels, height, width = planes.shape
    source, result = planes.reshape(channels, -1), out.reshape(channels, -1)
    xs, ys = points[0].reshape(-1), points[1].reshape(-1)
    margin, stride = _0 if edge == REPEAT_EDGE else _HALF, uint64(width)
    right, bottom = float32(width), float32(height)
    for at in range(len(xs)):
        x, y = xs[at] - _HALF, ys[at] - _HALF
        if x >= _0 and x < right - _1 and y >= _0 and y < bottom - _1:
            left, top = np.int32(x), np.int32(y)
            u, v, place = x - float32(left), y - float32(top), uint64(top * width + left)
            for channel in range(channels):
                a, b = source[channel, place], source[channel, place + _U1]
                c, d = source[channel, place + stride], source[channel, place + stride + _U1]
                upper = a + (b - a) * u
                result[channel, at] = upper + (c + (d - c) * u - upper) * v
        elif -margin <= xs[at] < right + margin and -margin <= ys[at] < bottom + margin:
            first_column, first_row = int(np.floor(x)), int(np.floor(y))
            for channel in range(channels):
                value = share = 0.0
                for row in range(first_row, first_row + 2):
                    for column in range(first_column, first_column + 2):
                        if edge == REPEAT_EDGE or (0 <= row < height and 0 <= column < width):
                            weight = (1 - abs(y - row)) * (1 - abs(x - column))
                            near = planes[
                                channel, min(max(row, 0), height - 1), min(max(column, 0), width - 1)
                            ]
                            value, share = value + weight * near, share + weight
                faded = (value - fill[channel]) * share + fill[channel]
                result[channel, at] = faded if edge == FADE_TO_FILL else value
        else:
            for channel in range(channels):
                result[channel, at] = fill[channel]


@kernel(_PLANES, _PLANES, _ROW, _PLANES)
def warp_bicubic(planes: Array, points: Array, fill: Array, out: Array) -> None:
    """Warps with the cubic of Pillow's `Image.transform`, which is sharper than that of its `resize`."""
    channels, height, width = planes.shape
    source, result = planes.reshape(channels, -1), out.reshape(channels, -1)
    xs, ys = points[0].reshape(-1), points[1].reshape(-1)

    def weights(t: Array) -> Array:
        rest = _1 - t
        return -t * rest * rest, _1 - t * t * (_1 + rest), _1 - rest * rest * (_1 + t), -t * t * rest

    def neighbours(first: Array, length: int, stride: int) -> Array:
        return (
            uint64(max(first - 1, 0) * stride),
            uint64(max(first, 0) * stride),
            uint64(min(first + 1, length - 1) * stride),
            uint64(min(first + 2, length - 1) * stride),
        )

    for at in range(len(xs)):
        if not (xs[at] >= _0 and xs[at] < float32(width) and ys[at] >= _0 and ys[at] < float32(height)):
            for channel in range(channels):
                result[channel, at] = fill[channel]
            continue
        left, top = np.floor(xs[at] - _HALF), np.floor(ys[at] - _HALF)
        u0, u1, u2, u3 = weights(xs[at] - _HALF - left)
        x0, x1, x2, x3 = neighbours(int(left), width, 1)
        vs, rows = weights(ys[at] - _HALF - top), neighbours(int(top), height, width)
        for channel in range(channels):
            value = _0
            for tap in range(4):
                row = rows[tap]
                near = source[channel, row + x1] * u1 + source[channel, row + x2] * u2
                value += (near + (source[channel, row + x0] * u0 + source[channel, row + x3] * u3)) * vs[tap]
            result[channel, at] = value


@kernel(_PLANES, _PLANES, _ROW, "boolean", _PLANES)
def warp_rgb_levels(planes: Array, points: Array, fill: Array, cubic: bool, out: Array) -> None:
    """Does what the two warps above do for Pillow's RGB, several times faster.

    Fetching cannot be vectorised, so two neighbouring pixels are packed into each word that is fetched.
    """
    height, width = planes.shape[1:]
    source, result = planes.reshape(3, -1), out.reshape(3, -1)
    xs, ys = points[0].reshape(-1), points[1].reshape(-1)
    stride, taps = width + 4, 4 if cubic else 2
    packed = np.empty((height + 4) * stride + 1, np.uint32)  # The edge is repeated twice on each side.
    for line in range(height + 4):
        row, start = uint64(min(max(line - 2, 0), height - 1) * width), uint64(line * stride + 2)
        for at in range(uint64(width)):
            red, green = np.int32(source[0, row + at] + _HALF), np.int32(source[1, row + at] + _HALF)
            packed[start + at] = red | green << 8 | np.int32(source[2, row + at] + _HALF) << 16
        last = start + uint64(width - 1)
        packed[start - _U1] = packed[start - _U2] = packed[start]
        packed[last + _U1] = packed[last + _U2] = packed[last]
    pairs = np.empty(len(packed) - 1, uint64)
    halves = pairs.view(np.uint32)
    for at in range(uint64(len(pairs))):
        halves[_U2 * at], halves[_U2 * at + _U1] = packed[at], packed[at + _U1]

    places, fetched = np.empty(_BLOCK, np.uint32), np.empty(_BLOCK, uint64)
    weights, pixels = np.empty((2, 4, _BLOCK), float32), fetched.view(np.uint32)
    sums = np.empty((3, _BLOCK), float32)
    right, bottom = float32(width), float32(height)

    def level(pixel: Array, shift: int) -> Array:
        return float32(np.int32(pixel >> shift & 255))

    for first in range(0, len(xs), _BLOCK):
        start, count = uint64(first), uint64(min(_BLOCK, len(xs) - first))
        for at in range(count):
            x, y = xs[start + at], ys[start + at]
            inside = (x >= _0) & (x < right) & (y >= _0) & (y < bottom)
            x, y = (x - _HALF if inside else _0), (y - _HALF if inside else _0)
            left, top = np.floor(x), np.floor(y)
            places[at] = (np.int32(top) + 3 - taps // 2) * stride + np.int32(left) + 3 - taps // 2
            weights[0, 1, at], weights[1, 1, at] = x - left, y - top
        for axis in range(2):
            w0, w1, w2, w3 = weights[axis, 0], weights[axis, 1], weights[axis, 2], weights[axis, 3]
            for at in range(count):
                t, rest = w1[at], _1 - w1[at]
                w0[at] = -t * rest * rest if cubic else rest
                w1[at] = _1 - t * t * (_1 + rest) if cubic else t
                w2[at], w3[at] = _1 - rest * rest * (_1 + t), -t * t * rest
        sums.fill(0)
        reds, greens, blues = sums[0], sums[1], sums[2]
        for down in range(taps):
            for across in range(0, taps, 2):
                offset = uint64(down * stride + across)
                for at in range(count):
                    fetched[at] = pairs[places[at] + offset]
                of_row, of_left, of_right = weights[1, down], weights[0, across], weights[0, across + 1]
                for at in range(count):
                    one, other = pixels[_U2 * at], pixels[_U2 * at + _U1]
                    u, v = of_left[at] * of_row[at], of_right[at] * of_row[at]
                    reds[at] += level(one, 0) * u + level(other, 0) * v
                    greens[at] += level(one, 8) * u + level(other, 8) * v
                    blues[at] += level(one, 16) * u + level(other, 16) * v
        for channel in range(3):
            values, plane, outside = sums[channel], result[channel], fill[channel]
            for at in range(count):
                x, y = xs[start + at], ys[start + at]
                value = min(max(np.floor(values[at] + float32(0.001)), _0), _255)  # Pillow rounds down.
                plane[start + at] = value if (x >= _0) & (x < right) & (y >= _0) & (y < bottom) else outside
