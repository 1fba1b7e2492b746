"""Lists the steps that the studio can add and tune, with their sliders. They hold for v1 and v2 alike."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torchvision import transforms as v1
from torchvision.transforms import v2


def torchvision_name(transform: Any) -> str | None:
    """Returns the class's name, where it is torchvision's own and no subclass."""
    name = type(transform).__name__
    return name if type(transform) in (getattr(v1, name, None), getattr(v2, name, None)) else None


def arguments_of(transform: Any) -> dict[str, Any]:
    """Returns what builds one of torchvision's steps again, or raises AttributeError where it kept less."""
    parameters = inspect.signature(type(transform)).parameters.values()
    return {
        each.name: getattr(transform, each.name) for each in parameters if each.kind < each.VAR_POSITIONAL
    }


def _as_it_is(value: Any, *_: Any) -> Any:
    return value


@dataclass(frozen=True)
class SliderSpec:
    """Describes the slider of one argument. A pair of numbers gets two handles."""

    label: str
    argument: str
    least: float
    most: float
    step: float
    read: Callable[[Any], Any] = _as_it_is  # the slider's position; None where this slider does not suit
    write: Callable[[Any, Any], Any] = _as_it_is  # the argument, from the position and the old argument
    limits: tuple[float, float] | None = None  # of a typed number, where it may lie beyond the slider's ends


@dataclass(frozen=True)
class StepType:
    """Describes a step of the menu, and the images that it can work on."""

    label: str
    sliders: tuple[SliderSpec, ...]
    first: dict[str, Any]  # the arguments of a new step, but for its size
    is_optional: bool = False  # it has no `p` of its own, so RandomApply gives it one
    needs_levels: bool = False  # it takes 0 for black and 1 or 255 for white, and clips what lies beyond
    channels: tuple[int, ...] = ()  # how many it works on, unless that is any number
    follows_targets: bool = True  # boxes and masks stay true


def _lengths(value: Any) -> list[Any]:
    return np.ravel(value).tolist()


def _even(value: Any) -> Any:
    """Returns the one number of a size or padding that is the same in every direction."""
    lengths = set(_lengths(value))
    return lengths.pop() if len(lengths) == 1 else None


def _side(at: int, label: str) -> SliderSpec:
    def read(size: Any) -> Any:
        return None if _even(size) or len(_lengths(size)) != 2 else size[at]

    return replace(
        _SQUARE, label=label, read=read, write=lambda new, old: (old[0], new) if at else (new, old[1])
    )


def _range(
    label: str, argument: str, least: float, most: float, step: float, unset: float = 0, limits: Any = None
) -> SliderSpec:
    return SliderSpec(
        *(label, argument, least, most, step),
        read=lambda pair: tuple(pair[:2]) if pair else (unset, unset),
        write=lambda new, old: (*new, *(old or ())[2:]),
        limits=limits,
    )


def _angle(label: str, argument: str, most: int) -> tuple[SliderSpec, SliderSpec]:
    """Returns a slider with one handle, for a step that turns as far each way, and one with two."""
    both = _range(label, argument, -most, most, 1, limits=(-2 * most, 2 * most))

    def reach(pair: Any) -> float | None:
        low, high = both.read(pair)
        return high if low == -high else None

    return (
        SliderSpec(
            f"{label} ±",
            argument,
            0,
            most,
            1,
            reach,
            lambda new, old: both.write((-new, new), old),
            (0, 2 * most),
        ),
        replace(both, read=lambda pair: both.read(pair) if reach(pair) is None else None),
    )


def _jitter(argument: str, centre: float, most: float) -> SliderSpec:
    def read(pair: Any) -> float:
        return round(max(abs(end - centre) for end in pair), 6) if pair else 0

    return SliderSpec(argument, argument, 0, most, 0.01, read, limits=(0, 10) if centre else None)


def _resized(new: int, old: Any) -> Any:
    return (new, new) if len(_lengths(old)) == 2 else new


CHANCE = SliderSpec("chance", "p", 0, 1, 0.01)
_SQUARE = SliderSpec("size", "size", 8, 512, 1, _even, _resized, limits=(1, 4096))
_SIZE = _SQUARE, _side(0, "height"), _side(1, "width")
_COLOUR: dict[str, Any] = {"needs_levels": True, "channels": (1, 3)}
_POLICY: dict[str, Any] = _COLOUR | {"is_optional": True, "follows_targets": False}
_DEGREES = _angle("degrees", "degrees", 180)

#: By class name, in the order of the menu.
STEP_TYPES = {
    "RandomResizedCrop": StepType(
        "Random resized crop",
        (
            *_SIZE,
            _range("area", "scale", 0.01, 1, 0.01, limits=(0.0001, 1)),
            _range("aspect", "ratio", 0.25, 3, 0.01, limits=(0.01, 100)),
        ),
        {},
    ),
    "RandomCrop": StepType(
        "Random crop",
        (
            *_SIZE,
            SliderSpec("padding", "padding", 0, 64, 1, lambda padding: _even(padding or 0), limits=(0, 1024)),
        ),
        {"padding": 8, "pad_if_needed": True},
    ),
    "CenterCrop": StepType("Centre crop", _SIZE, {}),
    "Resize": StepType("Resize", _SIZE, {}),
    "RandomHorizontalFlip": StepType("Horizontal flip", (CHANCE,), {}),
    "RandomVerticalFlip": StepType("Vertical flip", (CHANCE,), {}),
    "RandomRotation": StepType("Rotation", _DEGREES, {"degrees": 15}, is_optional=True),
    "RandomAffine": StepType(
        "Affine",
        (
            *_DEGREES,
            SliderSpec(
                "shift",
                "translate",
                0,
                0.5,
                0.01,
                lambda both: max(both or [0]),
                lambda new, _: (new, new),
                limits=(0, 1),
            ),
            _range("zoom", "scale", 0.3, 2, 0.01, unset=1, limits=(0.01, 100)),
            *_angle("shear", "shear", 45),
        ),
        {"degrees": 10, "translate": (0.1, 0.1), "scale": (0.9, 1.1)},
        is_optional=True,
    ),
    "RandomPerspective": StepType(
        "Perspective",
        (SliderSpec("distortion", "distortion_scale", 0, 1, 0.01), CHANCE),
        {"distortion_scale": 0.3},
    ),
    "ColorJitter": StepType(
        "Colour jitter",
        (*(_jitter(name, 1, 1) for name in ("brightness", "contrast", "saturation")), _jitter("hue", 0, 0.5)),
        {"brightness": 0.4, "contrast": 0.4, "saturation": 0.4},
        is_optional=True,
        **_COLOUR,
    ),
    "RandomGrayscale": StepType("Grey", (CHANCE,), {"p": 0.2}, channels=(3,)),
    "GaussianBlur": StepType(
        "Blur",
        (
            SliderSpec("kernel", "kernel_size", 1, 31, 2, _even, limits=(1, 255)),
            _range("sigma", "sigma", 0.1, 6, 0.1, limits=(0.01, 100)),
        ),
        {"kernel_size": 9},
        is_optional=True,
    ),
    "RandomSolarize": StepType(
        "Solarise",
        (  # on the scale of bytes, or of floats
            SliderSpec("threshold", "threshold", 2, 255, 1, lambda level: level if level > 1 else None),
            SliderSpec("threshold", "threshold", 0, 1, 0.01, lambda level: level if level <= 1 else None),
            CHANCE,
        ),
        {"threshold": 128},
        **_COLOUR,
    ),
    "RandAugment": StepType(
        "RandAugment",
        (
            SliderSpec("operations", "num_ops", 1, 6, 1, limits=(1, 20)),
            SliderSpec("magnitude", "magnitude", 0, 30, 1),
        ),
        {},
        **_POLICY,
    ),
    "TrivialAugmentWide": StepType(
        "TrivialAugment", (SliderSpec("strengths", "num_magnitude_bins", 2, 61, 1),), {}, **_POLICY
    ),
    "RandomErasing": StepType(
        "Erasing", (_range("area", "scale", 0.01, 0.8, 0.01, limits=(0, 1)), CHANCE), {}
    ),
}
