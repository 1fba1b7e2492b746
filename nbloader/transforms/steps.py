"""What a transform is made of."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbloader.decode.forms import as_array, as_pil, as_tensor, describe
from nbloader.errors import OptionError

Normalization = tuple[tuple[float, ...], tuple[float, ...]]


@dataclass(frozen=True)
class OnArray:
    """A step on HWC arrays that takes and gives torchvision's forms, so it also fits a stock Compose."""

    fn: Callable[[np.ndarray], np.ndarray]
    channels: str

    def __call__(self, image: Any) -> Any:
        result = self.fn(self._ordered(as_array(image)))
        if not isinstance(result, np.ndarray):
            raise TypeError(f"An on_array step must return a NumPy array, not {describe(result)}.")
        return like(image, self._ordered(result))

    def _ordered(self, array: np.ndarray) -> np.ndarray:
        is_colour = array.ndim == 3 and array.shape[2] >= 3
        return np.ascontiguousarray(array[:, :, 2::-1]) if self.channels == "bgr" and is_colour else array


def on_array(fn: Callable[[np.ndarray], np.ndarray], *, channels: str = "rgb") -> OnArray:
    """Marks a step that takes and returns an HWC NumPy array, in "rgb" or, as OpenCV has it, "bgr"."""
    if not callable(fn):
        raise OptionError(f"on_array takes a function, not {fn!r:.80}.")
    if str(channels).lower() not in ("rgb", "bgr"):
        raise OptionError(f'channels must be "rgb" or "bgr", not {channels!r}.')
    return OnArray(fn, channels.lower())


def like(given: Any, result: Any) -> Any:
    """An array step's result in the form that it was given, as far as that can hold it."""
    if not isinstance(result, np.ndarray) or isinstance(given, np.ndarray):
        return result
    if result.dtype == np.uint8 and not isinstance(given, torch.Tensor):
        return as_pil(result)
    tensor = as_tensor(result)
    return tensor.float() if tensor.is_floating_point() else tensor


def flatten(transform: Any) -> list[Any]:
    """The steps in order. A subclass of Compose may run them in any way, so it stays one step."""
    if type(transform) in (v1.Compose, v2.Compose):
        transform = list(transform.transforms)
    if isinstance(transform, list | tuple) or type(transform) is torch.nn.Sequential:
        return [step for part in transform for step in flatten(part)]
    return [] if transform is None else [transform]


def name_of(step: Any) -> str:
    if isinstance(step, OnArray):
        return f"on_array({name_of(step.fn)})"
    if isinstance(step, partial):
        return name_of(step.func)
    if is_albumentations(step):
        return f"A.{type(step).__name__}"
    return getattr(step, "__name__", type(step).__name__)


def is_albumentations(step: Any) -> bool:
    return any(kind.__module__.startswith("albumentations.") for kind in type(step).__mro__)


def normalization_of(transform: Any) -> Normalization | None:
    """The mean and deviation, on the scale of [0, 1], that undo all of a transform's Normalize steps."""
    found = _normalizations(flatten(transform))
    mean, std = np.zeros(3), np.ones(3)
    for step_mean, step_std in found:
        mean, std = mean + std * step_mean, std * step_std
    return (tuple(mean.tolist()), tuple(std.tolist())) if found else None


def _normalizations(steps: list[Any]) -> list[tuple[np.ndarray, np.ndarray]]:
    found = []
    for step in steps:
        if isinstance(getattr(step, "transforms", None), list):
            found += _normalizations(flatten(step.transforms))
        elif isinstance(step, v1.Normalize | v2.Normalize) or (
            name_of(step) == "A.Normalize" and getattr(step, "normalization", "standard") == "standard"
        ):
            unit = getattr(step, "max_pixel_value", 255) / 255
            mean, std = (np.asarray(values, float).reshape(-1) * unit for values in (step.mean, step.std))
            if {len(mean), len(std)} <= {1, 3}:
                found.append((mean, std))
    return found
