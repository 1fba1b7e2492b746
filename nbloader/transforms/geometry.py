"""torchvision's crops, resizes and flips as moves on a canvas, with its sizes and its distributions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from torchvision import transforms as v1
from torchvision.transforms import v2

from nbloader.randomness import Rng
from nbloader.transforms.canvas import Canvas

Move = Callable[[Canvas, Rng], None]


def move_for(step: Any, on_tensor: bool) -> Move | None:
    """The move that equals a step. None for a subclass, or for any setting that is not matched here."""
    kind = type(step)
    if kind in (v1.RandomHorizontalFlip, v2.RandomHorizontalFlip):
        return partial(_flip, Canvas.mirror, step.p)
    if kind in (v1.RandomVerticalFlip, v2.RandomVerticalFlip):
        return partial(_flip, Canvas.turn_upside_down, step.p)
    if kind in (v1.CenterCrop, v2.CenterCrop) and (size := _pair(step.size)):
        return partial(_center_crop, *size)
    if kind in (v1.RandomCrop, v2.RandomCrop) and (size := _pair(step.size)):
        padding = _lengths(step.padding or 0)
        is_black = not any(padding) or (step.padding_mode == "constant" and step.fill == 0)
        if len(set(padding)) == 1 and padding[0] >= 0 and is_black and not step.pad_if_needed:
            return partial(_random_crop, *size, padding[0])
    if kind in (v1.Resize, v2.Resize) and (mode := _filter(step, on_tensor)) and step.max_size is None:
        sides = _lengths(step.size)
        return partial(_resize, sides, mode) if len(sides) in (1, 2) and min(sides) > 0 else None
    if kind in (v1.RandomResizedCrop, v2.RandomResizedCrop) and (mode := _filter(step, on_tensor)):
        size = _pair(step.size)
        return (
            partial(_random_resized_crop, *size, tuple(step.scale), tuple(step.ratio), mode) if size else None
        )
    return None


def _lengths(value: Any) -> tuple[int, ...]:
    lengths = tuple(value) if isinstance(value, Sequence) else (value,)
    return lengths if all(isinstance(length, int) for length in lengths) else ()


def _pair(size: Any) -> tuple[int, int] | None:
    """Height and width."""
    lengths = _lengths(size)
    return (lengths[0], lengths[1]) if len(lengths) == 2 and min(lengths) > 0 else None


def _filter(step: Any, on_tensor: bool) -> str | None:
    name = getattr(step.interpolation, "value", step.interpolation)
    is_antialiased = step.antialias is True or not on_tensor  # Pillow always antialiases
    return name if name in ("bilinear", "bicubic") and is_antialiased else None


def _flip(flip: Callable[[Canvas], None], chance: float, canvas: Canvas, draws: Rng) -> None:
    if draws.uniform() < chance:
        flip(canvas)


def _center_crop(height: int, width: int, canvas: Canvas, draws: Rng) -> None:
    wider, taller = max(width - canvas.width, 0), max(height - canvas.height, 0)
    if wider or taller:
        canvas.pad(wider // 2, taller // 2, (wider + 1) // 2, (taller + 1) // 2)
    canvas.crop(round((canvas.width - width) / 2), round((canvas.height - height) / 2), width, height)


def _random_crop(height: int, width: int, padding: int, canvas: Canvas, draws: Rng) -> None:
    if padding:
        canvas.pad(padding, padding, padding, padding)
    if width > canvas.width or height > canvas.height:
        raise ValueError(f"A crop of {width}×{height} does not fit. Resize first, or set pad_if_needed=True.")
    _crop_anywhere(canvas, draws, width, height)


def _crop_anywhere(canvas: Canvas, draws: Rng, width: int, height: int) -> None:
    canvas.crop(draws.below(canvas.width - width + 1), draws.below(canvas.height - height + 1), width, height)


def _resize(size: tuple[int, ...], mode: str, canvas: Canvas, draws: Rng) -> None:
    if len(size) == 2:
        height, width = size
    elif canvas.width <= canvas.height:
        width, height = size[0], int(size[0] * canvas.height / canvas.width)
    else:
        width, height = int(size[0] * canvas.width / canvas.height), size[0]
    canvas.resize(width, height, mode)


def _random_resized_crop(
    out_height: int,
    out_width: int,
    scale: tuple[float, float],
    ratio: tuple[float, float],
    mode: str,
    canvas: Canvas,
    draws: Rng,
) -> None:
    for _ in range(10):
        area = canvas.width * canvas.height * draws.uniform(*scale)
        aspect = math.exp(draws.uniform(math.log(ratio[0]), math.log(ratio[1])))
        width, height = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < width <= canvas.width and 0 < height <= canvas.height:
            _crop_anywhere(canvas, draws, width, height)
            break
    else:  # the largest central crop whose shape is allowed
        width = max(min(canvas.width, round(canvas.height * max(ratio))), 1)
        height = max(min(canvas.height, round(canvas.width / min(ratio))), 1)
        canvas.crop((canvas.width - width) // 2, (canvas.height - height) // 2, width, height)
    canvas.resize(out_width, out_height, mode)
