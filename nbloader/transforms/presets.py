"""Defines the presets. Each is a plain torchvision Compose, fused by the same rules as the user's own."""

from collections.abc import Callable
from typing import Any

import torch
from torchvision.transforms import InterpolationMode, v2

from nbloader.errors import OptionError, did_you_mean
from nbloader.options.spec import PRESETS, LoaderSpec
from nbloader.transforms.steps import Letterbox

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
IMAGENET_GRAY = (0.449,), (0.226,)


def preset(name: str, spec: LoaderSpec, *, boxes: bool = False, masks: bool = False) -> v2.Compose:
    """Returns a preset's steps, for samples with boxes, with mask files or with neither."""
    if name not in PRESETS:
        raise OptionError(
            f"There is no preset {name!r}, only {', '.join(PRESETS)}.{did_you_mean(name, PRESETS)}"
        )
    if name == "letterbox":
        return letterbox(spec, flips=True)
    if name == "none":
        return v2.Compose(_to_float())
    if boxes:  # Detection models resize and normalise by themselves.
        return v2.Compose(_to_float() if name == "eval" else [v2.RandomHorizontalFlip(), *_to_float()])
    if masks and name == "randaugment":
        raise OptionError(
            'transform="randaugment" does not combine with masks, since RandAugment would move the image and '
            'leave its mask behind. Take "train", or list steps such as v2.RandomAffine and v2.ColorJitter.'
        )
    steps = centre_of(spec.size, spec.size, masks=masks) if name == "eval" else _TRAINING[name](spec.size)
    return v2.Compose([*steps, *_to_float(), *_normalizing(spec)])


def letterbox(spec: LoaderSpec, *, flips: bool) -> v2.Compose:
    """Returns the `letterbox` preset, which normalises only by a mean and a deviation that the user gave."""
    normalizing = [] if isinstance(spec.normalize, str) else _normalizing(spec)
    return v2.Compose(
        [Letterbox(spec.size), *[v2.RandomHorizontalFlip()] * flips, *_to_float(), *normalizing]
    )


def centre_of(height: int, width: int, *, masks: bool = False, **resizing: Any) -> list[Any]:
    """Returns validation's counterpart of a random resized crop. With masks, every pixel is to be scored."""
    if masks:
        return [v2.Resize((height, width), **resizing)]
    around = [int(length * 256 / 224) for length in (height, width)]
    return [v2.Resize(around[0] if height == width else around, **resizing), v2.CenterCrop((height, width))]


def _to_float() -> list[Any]:
    return [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]


def _normalizing(spec: LoaderSpec) -> list[Any]:
    values: Any = spec.normalize
    if values == "imagenet":
        values = {"rgb": IMAGENET, "gray": IMAGENET_GRAY}.get(spec.mode, "none")
    if values == "none":
        return []
    if spec.mode == "gray" and len(values[0]) != 1:
        raise OptionError(
            f'mode="gray" gives one channel, so normalize takes one mean and one std, not {len(values[0])}.'
        )
    return [v2.Normalize(*values)]


def _train(size: int) -> list[Any]:
    return [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]


def _mae(size: int) -> list[Any]:
    """Follows He et al. 2021, for pre-training."""
    crop = v2.RandomResizedCrop(size, scale=(0.2, 1.0), interpolation=InterpolationMode.BICUBIC)
    return [crop, v2.RandomHorizontalFlip()]


def _randaugment(size: int) -> list[Any]:
    """Follows Cubuk et al. 2019, for ResNet-50 on ImageNet."""
    return [*_train(size), v2.RandAugment(num_ops=2, magnitude=9)]


def _simclr(size: int) -> list[Any]:
    """Follows Chen et al. 2020, at colour strength 1. `views=2` gives their pair."""
    return [
        *_train(size),
        v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        v2.RandomGrayscale(p=0.2),
        v2.RandomApply([v2.GaussianBlur(size // 10 | 1, sigma=(0.1, 2.0))], p=0.5),
    ]


_TRAINING: dict[str, Callable[[int], list[Any]]] = {
    "train": _train,
    "mae": _mae,
    "randaugment": _randaugment,
    "simclr": _simclr,
}
