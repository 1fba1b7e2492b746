"""Calls one step of any library, with the form of image that it takes and with the masks and boxes."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision import tv_tensors
from torchvision.transforms import v2

from nbloader.decode.forms import as_float, as_pil, as_tensor, describe, size_of
from nbloader.transforms import albumentations
from nbloader.transforms.generators import seeded_generators
from nbloader.transforms.steps import every_step, is_albumentations
from nbloader.transforms.table import Effect, known, leaves_followers_behind
from nbloader.transforms.targets import Followers, Target, mask_size, tracked

_TO_FLOAT = (v1.ToTensor, v2.ToTensor)
_TO_TENSOR = (v1.PILToTensor, v2.PILToTensor)
_TO_PIL = (v1.ToPILImage, v2.ToPILImage)
_NEED_FLOATS = (v1.Normalize, v2.Normalize, v1.LinearTransformation, v2.LinearTransformation)
_NEED_A_TENSOR = (v1.ConvertImageDtype, v2.ConvertImageDtype, v2.ToDtype)
_NEED_FLOATS_FOR_PIL = (v1.RandomErasing, v2.RandomErasing, v2.GaussianNoise)


def call(
    step: Any,
    image: Any,
    followers: Followers | None = None,
    *,
    among_others: bool = True,
    finished: Callable[[str], None] | None = None,
) -> Any:
    """Returns the step's image, and moves the followers. The image is converted only where it must be."""
    if is_albumentations(step):
        return albumentations.call(step, image, followers, finished)
    with seeded_generators(step):
        return _call_in_its_form(step, image, followers, among_others)


def _call_in_its_form(step: Any, image: Any, followers: Followers | None, among_others: bool) -> Any:
    kind = type(step)
    if isinstance(image, torch.Tensor) and kind in _TO_FLOAT + _TO_TENSOR:
        return as_float(image) if kind in _TO_FLOAT else image
    if isinstance(image, Image.Image) and kind in _TO_PIL:
        return image
    if isinstance(image, Image.Image | np.ndarray | torch.Tensor):
        if kind in _NEED_FLOATS or (kind in _NEED_FLOATS_FOR_PIL and not isinstance(image, torch.Tensor)):
            image = as_float(image)
        elif kind in _NEED_A_TENSOR:
            image = as_tensor(image)
        elif kind is v2.JPEG and _is_unit_float(image):
            return _call_on_pil(step, image, followers)
    try:
        return _call(step, image, followers)
    except (TypeError, AttributeError):
        # That is how a step says that it wants the other form. If it does not, its first complaint stands.
        try:
            if among_others and isinstance(image, Image.Image):
                return _call(step, as_float(image), followers)
            if among_others and isinstance(image, torch.Tensor):
                return _call_on_pil(step, image, followers)
        except MemoryError:
            raise
        except Exception:
            pass
        raise


def pixel_values(features: Any) -> Any:
    """Returns the one image in what a Hugging Face image processor gives, as a tensor."""
    values = features["pixel_values"][0]
    return values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values, order="C"))


def takes_followers(step: Any) -> bool:
    """Tells whether a step is called with the masks or the boxes."""
    if isinstance(step, v2.Transform) or is_albumentations(step):
        return True
    with suppress(ValueError):  # A built-in has no signature.
        parameters = inspect.signature(step.forward if isinstance(step, torch.nn.Module) else step).parameters
        return any(
            each.kind <= each.POSITIONAL_OR_KEYWORD
            and (each.default is each.empty or each.name in ("target", "mask"))
            for each in list(parameters.values())[1:2]
        )
    return False


def _is_unit_float(image: Any) -> bool:
    return (
        isinstance(image, torch.Tensor)
        and image.is_floating_point()
        and bool(0 <= image.min() <= image.max() <= 1)
    )


def _call_on_pil(step: Any, tensor: Any, followers: Followers | None) -> Any:
    if tensor.dtype != torch.uint8 and not _is_unit_float(tensor):
        raise ValueError("Normalised values do not fit a PIL image.")
    result = _call(step, as_pil(tensor), followers)
    if isinstance(result, Image.Image):
        result = as_float(result) if tensor.is_floating_point() else as_tensor(result)
    return result


def _call(step: Any, image: Any, followers: Followers | None) -> Any:
    if not followers or _keeps_places(step):
        return step(image)
    if type(step) is v2.Lambda and followers.target is None:  # It would apply its function to the mask too.
        is_for_masks = tv_tensors.Mask in step.types
        return (
            _call_with_mask(step, image, followers) if is_for_masks else _call_alone(step, image, followers)
        )
    if not takes_followers(step) or any(map(leaves_followers_behind, every_step([step]))):
        return _call_alone(step, image, followers)
    if followers.target is None:
        return _call_with_mask(step, image, followers)
    return _call_with_target(step, image, followers)


def _keeps_places(step: Any) -> bool:
    rows = [known(each) for each in every_step([step])]
    return all(row and row.effect not in (Effect.MOVES, Effect.SIZES) for row in rows)


def _call_alone(step: Any, image: Any, followers: Followers) -> Any:
    result = step(image)
    if size_of(result) != size_of(image) and not (followers.optional and followers.target is None):
        what, name = ("mask", "mask") if followers.target is None else ("boxes", "target")
        raise ValueError(
            f"It changed the image's size but was not given the {what}. Use a step of "
            f"torchvision.transforms.v2, or a function that takes and returns (image, {name})."
        )
    return result


def _call_with_mask(step: Any, image: Any, followers: Followers) -> Any:
    image, mask = _pair(step(image, _as_mask(followers.mask)), "mask")
    _take_mask(mask, image, followers)
    return image


def _call_with_target(step: Any, image: Any, followers: Followers) -> Any:
    target: Target = followers.target | {
        "boxes": tracked(followers.target["boxes"], size_of(image) or (0, 0))
    }
    if "masks" in target:
        target["masks"] = tv_tensors.Mask(target["masks"])
    drops_boxes = type(step) is v2.SanitizeBoundingBoxes
    if followers.mask is not None and not drops_boxes:
        target["mask"] = _as_mask(followers.mask)
    # torchvision drops only labels and masks with their boxes, so the labels carry the rows for the rest.
    numbers_rows = ("area" in target or "iscrowd" in target) and _only_sanitizes_by_labels(step)
    if numbers_rows:
        target["labels"] = torch.arange(len(target["labels"]))
    image, target = _pair(step(image, target), "target")

    boxes, target = target["boxes"], dict(target)
    if isinstance(boxes, tv_tensors.BoundingBoxes) and boxes.format is not tv_tensors.BoundingBoxFormat.XYXY:
        boxes = v2.functional.convert_bounding_box_format(boxes, new_format="XYXY")
    target["boxes"] = tracked(boxes, (0, 0))
    if followers.mask is not None and not drops_boxes and ("mask" in target or not followers.optional):
        _take_mask(target.pop("mask", None), image, followers)
    if "masks" in target and size_of(image) not in (None, mask_size(target["masks"])):
        raise ValueError("It changed the image's size, but not that of target['masks']. Move them alike.")
    if numbers_rows:
        moved: Target = {name: target[name] for name in ("boxes", "masks") if name in target}
        followers.update_target(moved, target["labels"])
    else:
        followers.replace_target(target)
    return image


def _only_sanitizes_by_labels(step: Any) -> bool:
    steps = list(every_step([step]))
    return any(type(each) is v2.SanitizeBoundingBoxes for each in steps) and all(map(known, steps))


def _as_mask(mask: torch.Tensor) -> tv_tensors.Mask:
    """Returns a copy, since the memory cache may hold the mask, in a dtype that torch can flip."""
    return tv_tensors.Mask(mask.long() if mask.dtype in (torch.uint16, torch.uint32) else mask.clone())


def _take_mask(mask: Any, image: Any, followers: Followers) -> None:
    if not isinstance(mask, torch.Tensor | np.ndarray | Image.Image):
        raise ValueError(
            f"It returned {describe(mask)} for the mask. Return the mask, moved as the image is."
        )
    followers.mask = mask
    if size_of(image) not in (None, mask_size(followers.mask)) and not followers.optional:
        raise ValueError(f"It returned {describe(image)} and {describe(mask)} as its mask. Move them alike.")


def _pair(result: Any, second: str) -> Any:
    if not (isinstance(result, tuple | list) and len(result) == 2):
        raise ValueError(f"It takes (image, {second}), so it must return both, not {describe(result)}.")
    return result
