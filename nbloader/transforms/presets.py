"""The presets. Each is a plain torchvision Compose, fused by the same rules as the user's own."""

from typing import Any

import torch
from torchvision.transforms import InterpolationMode, v2

from nbloader.options.spec import LoaderSpec

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def preset(name: str, spec: LoaderSpec, *, boxes: bool = False, masks: bool = False) -> v2.Compose:
    to_float = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
    if name == "none":
        return v2.Compose(to_float)
    if boxes:  # detection models resize and normalise by themselves
        return v2.Compose(to_float if name == "eval" else [v2.RandomHorizontalFlip(), *to_float])
    normalization: Any = IMAGENET if spec.normalize == "imagenet" else spec.normalize
    normalize = [] if normalization == "none" else [v2.Normalize(*normalization)]
    return v2.Compose([*_AUGMENTATIONS[name](spec.size), *to_float, *normalize])


def centre_of(height: int, width: int, **resizing: Any) -> list[Any]:
    """The evaluation counterpart of a random resized crop."""
    around = [int(length * 256 / 224) for length in (height, width)]
    return [v2.Resize(around[0] if height == width else around, **resizing), v2.CenterCrop((height, width))]


def _train(size: int) -> list[Any]:
    return [v2.RandomResizedCrop(size), v2.RandomHorizontalFlip()]


def _mae(size: int) -> list[Any]:
    """He et al. 2021, for pre-training."""
    crop = v2.RandomResizedCrop(size, scale=(0.2, 1.0), interpolation=InterpolationMode.BICUBIC)
    return [crop, v2.RandomHorizontalFlip()]


def _randaugment(size: int) -> list[Any]:
    """Cubuk et al. 2019, for ResNet-50 on ImageNet."""
    return [*_train(size), v2.RandAugment(num_ops=2, magnitude=9)]


def _simclr(size: int) -> list[Any]:
    """Chen et al. 2020, at colour strength 1. It gives one view."""
    return [
        *_train(size),
        v2.RandomApply([v2.ColorJitter(0.8, 0.8, 0.8, 0.2)], p=0.8),
        v2.RandomGrayscale(p=0.2),
        v2.RandomApply([v2.GaussianBlur(size // 10 | 1, sigma=(0.1, 2.0))], p=0.5),
    ]


_AUGMENTATIONS = {
    "train": _train,
    "eval": lambda size: centre_of(size, size),
    "mae": _mae,
    "randaugment": _randaugment,
    "simclr": _simclr,
}
