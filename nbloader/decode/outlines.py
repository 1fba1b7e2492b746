"""Draws objects' outlines as masks, through pycocotools: polygons, and COCO's two kinds of run lengths."""

import marshal
import math
from functools import cache
from typing import Any

import numpy as np

from nbloader.decode.masks import MaskSizeError
from nbloader.errors import DecodeError, OptionError

_LEAST_NUMBERS = 6  # pycocotools takes four numbers for a box, and fewer than three points enclose nothing.


@cache
def pycocotools_mask() -> Any:
    try:
        from pycocotools import mask
    except ImportError:
        raise OptionError(
            "masks=True draws outlines with pycocotools, which is not installed. Run "
            "`pip install pycocotools`, or install nbloader with the extra [coco]."
        ) from None
    return mask


def pack_outline(segmentation: Any) -> bytes | None:
    """Checks a COCO `segmentation`, and packs it in a quarter of the memory that lists of floats take.

    Returns None where it encloses nothing. A misshapen one raises ValueError, TypeError or KeyError.
    """
    if isinstance(segmentation, dict):
        (height, width), counts = map(int, segmentation["size"]), segmentation["counts"]
        if not isinstance(counts, str):
            counts = [int(count) for count in counts]
            if sum(counts) != height * width or min(counts) < 0:
                raise ValueError
        return marshal.dumps({"size": [height, width], "counts": counts})
    polygons = polygons_of(segmentation)
    return marshal.dumps(polygons) if polygons else None


def polygons_of(segmentation: Any) -> list[list[float]]:
    """Returns the polygons that have three points or more. Some tools write one without the outer list."""
    if not segmentation:
        return []
    nested = segmentation if isinstance(segmentation[0], list) else [segmentation]
    polygons = [
        list(map(float, each[: len(each) // 2 * 2])) for each in nested if len(each) >= _LEAST_NUMBERS
    ]
    if not math.isfinite(sum(map(sum, polygons))):
        raise ValueError
    return polygons


def run_length_bounds(packed: bytes) -> list[float]:
    """Returns the x, y, width and height of a packed outline that holds run lengths."""
    return pycocotools_mask().toBbox(_compressed(marshal.loads(packed))).tolist()


def draw_outlines(
    outlines: np.ndarray, corners: np.ndarray, size: tuple[int, int], relative: bool, image_name: str
) -> np.ndarray:
    """Returns uint8 masks of shape (H, W, N). An object with no outline fills its box."""
    width, height = size
    if not len(outlines):
        return np.zeros((height, width, 0), np.uint8)
    coco, sides, encoded = pycocotools_mask(), np.array(size, float), []
    for packed, (left, top, right, bottom) in zip(outlines, corners.tolist(), strict=True):
        outline = marshal.loads(packed) if packed else [[left, top, right, top, right, bottom, left, bottom]]
        if isinstance(outline, dict):
            if outline["size"] != [height, width]:
                cause = "its mask in the label file is {1}×{0}, but it is {2}×{3}".format(
                    *outline["size"], *size
                )
                message = f"{image_name} does not load: {cause}. Use the images that were labelled."
                raise MaskSizeError(message, cause)
            encoded.append(_compressed(outline))
            continue
        points = [np.reshape(polygon, (-1, 2)) * (sides if relative else 1) for polygon in outline]
        # pycocotools walks along every edge, so a point far outside would take all the memory.
        polygons = [each.clip(-8 * sides, 9 * sides).ravel().tolist() for each in points]
        encoded.append(coco.merge(coco.frPyObjects(polygons, height, width)))
    try:
        return coco.decode(encoded)
    except ValueError as error:
        cause = f"its run lengths in the label file are damaged ({error})"
        raise DecodeError(f"{image_name} does not load: {cause}. Export the labels again.", cause) from None


def _compressed(runs: dict[str, Any]) -> dict[str, Any]:
    return runs if isinstance(runs["counts"], str) else pycocotools_mask().frPyObjects(runs, *runs["size"])
