"""The steps that the studio can add and tune, and the sliders of each. torchvision's v1 and v2 share them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np


def _as_it_is(value: Any, *_: Any) -> Any:
    return value


@dataclass(frozen=True)
class Knob:
    """A slider for one argument. A pair gets two handles."""

    label: str
    argument: str
    least: float
    most: float
    step: float
    read: Callable[[Any], Any] = _as_it_is  # the slider's position; None where this slider does not suit
    write: Callable[[Any, Any], Any] = _as_it_is  # the argument, from the position and the old argument


@dataclass(frozen=True)
class Kind:
    label: str
    knobs: tuple[Knob, ...]
    first: dict[str, Any]  # the arguments of a new step, but for its size
    is_optional: bool = False  # it has no `p` of its own, so RandomApply gives it one


def _lengths(value: Any) -> list[Any]:
    return np.ravel(value).tolist()


def _even(value: Any) -> Any:
    """The one number of a size or padding that is the same in every direction."""
    lengths = set(_lengths(value))
    return lengths.pop() if len(lengths) == 1 else None


def _side(at: int, label: str) -> Knob:
    def read(size: Any) -> Any:
        return None if _even(size) or len(_lengths(size)) != 2 else size[at]

    return Knob(label, "size", 8, 512, 1, read, lambda new, old: (old[0], new) if at else (new, old[1]))


def _range(label: str, argument: str, least: float, most: float, step: float, unset: float = 0) -> Knob:
    return Knob(
        *(label, argument, least, most, step),
        read=lambda pair: tuple(pair[:2]) if pair else (unset, unset),
        write=lambda new, old: (*new, *(old or ())[2:]),
    )


def _angle(label: str, argument: str, most: int) -> tuple[Knob, Knob]:
    """One handle where it turns as far each way, and else two."""
    both = _range(label, argument, -most, most, 1)

    def reach(pair: Any) -> float | None:
        low, high = both.read(pair)
        return high if low == -high else None

    return (
        Knob(f"{label} ±", argument, 0, most, 1, reach, lambda new, old: both.write((-new, new), old)),
        replace(both, read=lambda pair: both.read(pair) if reach(pair) is None else None),
    )


def _jitter(argument: str, centre: float, most: float) -> Knob:
    def read(pair: Any) -> float:
        return round(max(abs(end - centre) for end in pair), 6) if pair else 0

    return Knob(argument, argument, 0, most, 0.01, read)


def _resized(new: int, old: Any) -> Any:
    return (new, new) if len(_lengths(old)) == 2 else new


CHANCE = Knob("chance", "p", 0, 1, 0.01)
_SIZE = Knob("size", "size", 8, 512, 1, _even, _resized), _side(0, "height"), _side(1, "width")
_DEGREES = _angle("degrees", "degrees", 180)

#: By class name, in the order of the menu.
KINDS = {
    "RandomResizedCrop": Kind(
        "Random resized crop",
        (*_SIZE, _range("area", "scale", 0.01, 1, 0.01), _range("aspect", "ratio", 0.25, 3, 0.01)),
        {},
    ),
    "RandomCrop": Kind(
        "Random crop",
        (*_SIZE, Knob("padding", "padding", 0, 64, 1, lambda padding: _even(padding or 0))),
        {"padding": 8},
    ),
    "CenterCrop": Kind("Centre crop", _SIZE, {}),
    "Resize": Kind("Resize", _SIZE, {}),
    "RandomHorizontalFlip": Kind("Horizontal flip", (CHANCE,), {}),
    "RandomVerticalFlip": Kind("Vertical flip", (CHANCE,), {}),
    "RandomRotation": Kind("Rotation", _DEGREES, {"degrees": 15}, is_optional=True),
    "RandomAffine": Kind(
        "Affine",
        (
            *_DEGREES,
            Knob(
                "shift", "translate", 0, 0.5, 0.01, lambda both: max(both or [0]), lambda new, _: (new, new)
            ),
            _range("zoom", "scale", 0.3, 2, 0.01, unset=1),
            *_angle("shear", "shear", 45),
        ),
        {"degrees": 10, "translate": (0.1, 0.1), "scale": (0.9, 1.1)},
        is_optional=True,
    ),
    "RandomPerspective": Kind(
        "Perspective", (Knob("distortion", "distortion_scale", 0, 1, 0.01), CHANCE), {"distortion_scale": 0.3}
    ),
    "ColorJitter": Kind(
        "Colour jitter",
        (*(_jitter(name, 1, 1) for name in ("brightness", "contrast", "saturation")), _jitter("hue", 0, 0.5)),
        {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4},
        is_optional=True,
    ),
    "RandomGrayscale": Kind("Grey", (CHANCE,), {"p": 0.2}),
    "GaussianBlur": Kind(
        "Blur",
        (Knob("kernel", "kernel_size", 1, 31, 2, _even), _range("sigma", "sigma", 0.1, 6, 0.1)),
        {"kernel_size": 9},
        is_optional=True,
    ),
    "RandomSolarize": Kind(
        "Solarise",
        (  # on the scale of bytes, or of floats
            Knob("threshold", "threshold", 2, 255, 1, lambda level: level if level > 1 else None),
            Knob("threshold", "threshold", 0, 1, 0.01, lambda level: level if level <= 1 else None),
            CHANCE,
        ),
        {"threshold": 128},
    ),
    "RandAugment": Kind(
        "RandAugment",
        (Knob("operations", "num_ops", 1, 6, 1), Knob("magnitude", "magnitude", 0, 30, 1)),
        {},
        is_optional=True,
    ),
    "TrivialAugmentWide": Kind(
        "TrivialAugment", (Knob("strengths", "num_magnitude_bins", 2, 61, 1),), {}, is_optional=True
    ),
    "RandomErasing": Kind("Erasing", (_range("area", "scale", 0.01, 0.8, 0.01), CHANCE), {}),
}
