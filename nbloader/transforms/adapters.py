"""Calling one step of any library with the form of image that it takes, and with the boxes."""

import inspect
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbloader.decode.forms import as_float, as_pil, as_tensor, size_of
from nbloader.errors import OptionError
from nbloader.transforms import albumentations
from nbloader.transforms.steps import is_albumentations, name_of
from nbloader.transforms.targets import Target, tracked

Result = tuple[Any, Target | None]

_TO_FLOAT = (v1.ToTensor, v2.ToTensor)
_TO_TENSOR = (v1.PILToTensor, v2.PILToTensor)
_TO_PIL = (v1.ToPILImage, v2.ToPILImage)
_NEED_FLOATS = (v1.Normalize, v2.Normalize, v1.LinearTransformation, v2.LinearTransformation)
_NEED_A_TENSOR = (v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype)
_NEED_FLOATS_FOR_PIL = (v1.RandomErasing, v2.RandomErasing, v2.GaussianNoise)
_V1_MOVING = (
    *(v1.Resize, v1.CenterCrop, v1.RandomCrop, v1.RandomResizedCrop, v1.Pad),
    *(v1.RandomHorizontalFlip, v1.RandomVerticalFlip, v1.RandomRotation, v1.RandomAffine),
    *(v1.RandomPerspective, v1.ElasticTransform),
    *(v1.RandAugment, v1.AutoAugment, v1.TrivialAugmentWide, v1.AugMix),
)


def call(step: Any, image: Any, target: Target | None, *, among_others: bool) -> Result:
    """Nothing is converted for a step that can take the image as it is."""
    if is_albumentations(step):
        return albumentations.call(step, image, target)
    kind = type(step)
    if isinstance(image, torch.Tensor) and kind in _TO_FLOAT + _TO_TENSOR:
        return as_float(image) if kind in _TO_FLOAT else image, target
    if isinstance(image, Image.Image) and kind in _TO_PIL:
        return image, target
    if isinstance(image, Image.Image | np.ndarray | torch.Tensor):
        if kind in _NEED_FLOATS or (kind in _NEED_FLOATS_FOR_PIL and not isinstance(image, torch.Tensor)):
            image = as_float(image)
        elif kind in _NEED_A_TENSOR:
            image = as_tensor(image)
        elif kind is v2.JPEG and _is_unit_float(image):
            return _call_on_pil(step, image, target)
    try:
        return _call(step, image, target)
    except (TypeError, AttributeError):
        # That is how a step says that it wants the other form. If it does not, its first complaint stands.
        with suppress(Exception):
            if among_others and isinstance(image, Image.Image):
                return _call(step, as_float(image), target)
            if among_others and isinstance(image, torch.Tensor):
                return _call_on_pil(step, image, target)
        raise


def _is_unit_float(image: Any) -> bool:
    return (
        isinstance(image, torch.Tensor)
        and image.is_floating_point()
        and bool(0 <= image.min() <= image.max() <= 1)
    )


def _call_on_pil(step: Any, tensor: Any, target: Target | None) -> Result:
    if tensor.dtype != torch.uint8 and not _is_unit_float(tensor):
        raise ValueError("normalised values do not fit a PIL image")
    result, target = _call(step, as_pil(tensor), target)
    if isinstance(result, Image.Image):
        result = as_float(result) if tensor.is_floating_point() else as_tensor(result)
    return result, target


def _call(step: Any, image: Any, target: Target | None) -> Result:
    if target is None:
        return step(image), None
    if isinstance(step, v2.Transform) or _takes_target(step):
        image, target = step(image, target)
        return image, target | {"boxes": tracked(target["boxes"], size_of(image) or (0, 0))}
    result = step(image)
    if size_of(result) != size_of(image):
        raise ValueError(
            "It changed the image's size but was not given the boxes. Use a step of "
            "torchvision.transforms.v2, or a function that takes and returns (image, target)."
        )
    return result, target


def _takes_target(step: Any) -> bool:
    with suppress(ValueError):  # a built-in without a signature
        parameters = inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step).parameters
        second = list(parameters.values())[1:2]
        return any(
            each.kind <= each.POSITIONAL_OR_KEYWORD and (each.default is each.empty or each.name == "target")
            for each in second
        )
    return False


def require_following_boxes(steps: list[Any]) -> None:
    for step in steps:
        if isinstance(step, _V1_MOVING):
            raise OptionError(
                f"{name_of(step)} of torchvision.transforms would move the image and leave its boxes behind. "
                "Take it from torchvision.transforms.v2."
            )
        if type(step).__module__ == v1.Compose.__module__:
            require_following_boxes(list(getattr(step, "transforms", ())))
