"""Says what we know of a step: its operation, whether it is random, and its counterpart for validation.

To fuse another step, write its operation in `operations.py` and give it a row here. A builder returns None
for a setting that its operation does not match. Such a step runs as it is, and so does any subclass.
"""

import copy
import itertools
import math
import sys
from collections.abc import Callable, Sequence
from enum import Enum
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image
from torchvision import tv_tensors
from torchvision.transforms import InterpolationMode, v2

from nbloader.randomness import Rng
from nbloader.transforms import operations as ops
from nbloader.transforms import policies
from nbloader.transforms.fused import FusedImage
from nbloader.transforms.operations import Convert, Fill, Normalize, Operation, Resampling
from nbloader.transforms.presets import centre_of
from nbloader.transforms.steps import flatten, inner_steps, library_of

#: The first and the last release of each library that the operations are tested against.
TESTED_VERSIONS = {"torchvision": ((0, 23), (0, 29)), "timm": ((1, 0), (1, 0))}

_SMOOTH = ("bilinear", "bicubic")
_PILLOW_MODES = {0: "nearest", 1: "lanczos", 2: "bilinear", 3: "bicubic", 4: "box", 5: "hamming"}
_NUMPY_PADDING = ("constant", "edge", "reflect", "symmetric")


class Effect(Enum):
    """What a step does to an image."""

    CONVERTS = "converts"  # it changes the type or the scale of the values
    COLOURS = "colours"  # it changes values, which it takes to lie between black and white
    PAINTS = "paints"  # it changes values on any scale
    MOVES = "moves"
    SIZES = "sizes"  # it moves pixels, and sets the size that a batch will have
    HOLDS = "holds"  # it runs other steps


class Context(NamedTuple):
    """What a builder must know of the place where its step stands."""

    form: type | None = Image.Image  # of the image; None after a step that we do not know
    keeps_rgb: bool = False
    has_kernels: bool = True


Built = Operation | list[Operation] | None


class Known(NamedTuple):
    """One row of the table."""

    effect: Effect
    build: Callable[[Any, Context], Built] | None = None
    #: Whether its parameters vary, as it is set. A chance `p` below 1 makes any step random.
    random: bool | Callable[[Any], bool] = False
    #: What takes its place in validation where it is random, given whether there are masks.
    counterpart: Callable[[Any, bool], list[Any] | None] | None = None
    needs_kernels: bool = True
    moves_only_the_image: bool = False  # even in torchvision v2


def known(step: Any) -> Known | None:
    """Returns the row for exactly this step's class."""
    return _TABLES.get(library_of(step), {}).get(type(step).__name__)


def operations_for(step: Any, context: Context) -> list[Operation] | None:
    """Returns the operations that equal a step, or None if it must run as it is."""
    row = known(step)
    if row is None or row.build is None or _is_patched(step):
        return None
    is_timm = library_of(step) == "timm"
    if (row.needs_kernels and not context.has_kernels) or ((row.needs_kernels or is_timm) and untested(step)):
        return None
    try:
        built = row.build(step, context)
    except (AttributeError, TypeError, ValueError):
        return None  # The step itself will say what is wrong with its settings.
    return built if built is None or isinstance(built, list) else [built]


def untested(step: Any) -> str | None:
    """Returns the name and version of a step's library, if the operations are not tested against it."""
    package = type(step).__module__.partition(".")[0]
    if package not in TESTED_VERSIONS:
        return None
    (first, last), version = TESTED_VERSIONS[package], sys.modules[package].__version__
    release = tuple(int(part) if part.isdigit() else -1 for part in version.split(".")[:2])
    return None if first <= release <= last else f"{package} {version}"


def _is_patched(step: Any) -> bool:
    own = vars(step)
    hooked = own.get("_forward_hooks") or own.get("_forward_pre_hooks")
    return bool(hooked) or not own.keys().isdisjoint(("forward", "transform", "make_params", "get_params"))


# Reading settings


def _lengths(value: Any) -> tuple[int, ...]:
    lengths = tuple(value) if isinstance(value, Sequence) else (value,)
    if not all(isinstance(length, int) and length >= 0 for length in lengths):
        raise ValueError(value)
    return lengths


def _size(value: Any) -> ops.Size:
    height, width = _lengths(value)
    if not (height and width):
        raise ValueError(value)
    return height, width


def _sides(padding: Any) -> tuple[int, ...]:
    """Returns the padding at left, top, right and bottom."""
    lengths = _lengths(padding or 0)
    left, top, right, bottom = lengths * (4 // len(lengths))
    return left, top, right, bottom


def _mode(interpolation: Any, allowed: Sequence[str] = _SMOOTH) -> str:
    name = getattr(interpolation, "value", interpolation)
    return allowed[allowed.index(_PILLOW_MODES.get(name, name))]


def _resizing_mode(step: Any, context: Context) -> str:
    if step.antialias is not True and context.form is not Image.Image:  # Pillow always antialiases.
        raise ValueError(step.antialias)
    return _mode(step.interpolation)


def _resampling(step: Any) -> Resampling:
    return Resampling(_mode(step.interpolation, ("nearest", *_SMOOTH)), Fill(step.fill))


def _padding(step: Any) -> tuple[str, Fill]:
    return _NUMPY_PADDING[_NUMPY_PADDING.index(step.padding_mode)], Fill(step.fill)


def _varies(*ranges: Any) -> bool:
    return any(bounds is not None and bounds[0] != bounds[1] for bounds in ranges)


# Builders for geometry


def _center_crop(size: Any) -> Operation:
    return partial(ops.center_crop, _size(size), "constant", Fill())


def _random_crop(step: Any, context: Context) -> Built:
    sides = _sides(step.padding)
    if library_of(step) == "v2":  # It keeps them as left, right, top and bottom.
        sides = sides[0], sides[2], sides[1], sides[3]
    return partial(ops.random_crop, _size(step.size), sides, step.pad_if_needed, *_padding(step))


def _resize(step: Any, context: Context) -> Built:
    size = _lengths(step.size)
    is_plain = len(size) in (1, 2) and min(size) > 0 and step.max_size is None
    return partial(ops.resize, size, _resizing_mode(step, context)) if is_plain else None


def _random_resized_crop(step: Any, context: Context) -> Built:
    if library_of(step) == "timm":
        given = step.interpolation
        modes = tuple(map(_mode, given if isinstance(given, tuple | list) else [given]))
    else:
        modes = (_resizing_mode(step, context),)
    return partial(ops.random_resized_crop, _size(step.size), tuple(step.scale), tuple(step.ratio), modes)


def _resize_keep_ratio(step: Any, context: Context) -> Built:
    if _scales_at_random(step):
        return None
    return partial(ops.resize_keeping_ratio, _size(step.size), step.longest, _mode(step.interpolation))


def _scales_at_random(step: Any) -> bool:
    return bool(step.random_scale_prob or step.random_aspect_prob or isinstance(step.interpolation, tuple))


def _letterbox(step: Any, image: FusedImage, rng: Rng) -> None:
    width, height, sides = step.layout(image.width, image.height)
    image.resize(width, height, "bilinear")
    ops.pad(sides, "constant", Fill(), image, rng)


def _rotation(step: Any, context: Context) -> Built:
    if step.expand and step.center is not None:  # Pillow and torch place the result differently.
        return None
    return partial(ops.rotate, tuple(step.degrees), step.expand, step.center, _resampling(step))


def _affine(step: Any, context: Context) -> Built:
    shear = (*(step.shear or ()), 0, 0, 0, 0)[:4]
    ranges = tuple(step.degrees), step.translate or (0, 0), step.scale or (1, 1), shear
    return partial(ops.affine, *ranges, step.center, _resampling(step))


def _affine_varies(step: Any) -> bool:
    shear = step.shear or (0, 0)
    return _varies(step.degrees, step.scale, shear[:2], shear[2:] or None) or any(step.translate or ())


# Builders for colour


def _sometimes(step: Any, operation: Operation) -> Operation:
    return partial(ops.maybe, step.p, [operation])


def _by_chance(method: Callable[..., None], *settings: str) -> Callable[[Any, Context], Built]:
    """Returns the builder for a step that by its chance `p` calls a method of the image."""
    return lambda step, _: _sometimes(
        step, partial(ops.fixed, method, tuple(getattr(step, name) for name in settings))
    )


def _color_jitter(step: Any, context: Context) -> Built:
    ranges = ((kind, getattr(step, name)) for name, kind in ops.COLOUR_KINDS.items())
    return partial(ops.color_jitter, [(kind, bounds and tuple(bounds)) for kind, bounds in ranges])


def _grayscale(step: Any, context: Context) -> Built:
    channels = 3 if context.keeps_rgb else step.num_output_channels
    return partial(ops.fixed, FusedImage.make_grey, (channels,)) if channels in (1, 3) else None


def _posterize(step: Any, context: Context) -> Built:
    return _by_chance(FusedImage.posterize, "bits")(step, context) if step.bits in range(9) else None


def _erasing(step: Any, context: Context) -> Built:
    is_noise = step.value is None or isinstance(step.value, str)
    log_ratio = math.log(step.ratio[0]), math.log(step.ratio[1])
    return partial(ops.erase, step.p, (1, 1), step.scale, log_ratio, "pixel" if is_noise else step.value)


def _timm_erasing(step: Any, context: Context) -> Built:
    if torch.device(step.device).type != "cpu":
        return None
    value = "pixel" if step.per_pixel else "channel" if step.rand_color else 0
    counts, scale = (step.min_count, step.max_count), (step.min_area, step.max_area)
    return partial(ops.erase, step.probability, counts, scale, step.log_aspect_ratio, value)


# Builders for conversions


def _to_dtype(step: Any, context: Context) -> Built:
    dtype = step.dtype
    if isinstance(dtype, dict):
        of_masks, of_boxes = (dtype.get(kind, dtype.get("others")) for kind in _FOLLOWERS)
        if context.form in (None, Image.Image) or of_masks not in (None, torch.int64) or of_boxes:
            return None
        dtype = dtype.get(context.form)
    return (
        Convert(dtype=dtype)
        if getattr(step, "scale", True) and dtype in (torch.float32, torch.uint8)
        else None
    )


_FOLLOWERS = tv_tensors.Mask, tv_tensors.BoundingBoxes


def _normalize(step: Any, context: Context) -> Normalize | None:
    mean, std = np.broadcast_arrays(*(_numbers(values) for values in (step.mean, step.std)))
    broadcasts = library_of(step) == "v2" and not step.inplace
    return Normalize(mean, std, broadcasts) if std.all() and len(std) else None


def _numbers(values: Any) -> np.ndarray:
    return np.array(values.tolist() if isinstance(values, torch.Tensor) else values, float).reshape(-1)


def _of_weights(step: Any, context: Context) -> Built:
    """Builds what `weights.transforms()` gives for a classifier or a segmentation model."""
    built: list[Any] = []
    if step.resize_size is not None:
        built.append(partial(ops.resize, _lengths(step.resize_size), _resizing_mode(step, context)))
    if hasattr(step, "crop_size"):
        built.append(_center_crop(list(step.crop_size) * 2))
    normalize = _normalize(step, context)
    return [*built, Convert(torch.Tensor, torch.float32), normalize] if normalize else None


def _converts(form: type | None = None, dtype: torch.dtype | None = None) -> Known:
    return Known(Effect.CONVERTS, lambda *_: Convert(form, dtype), needs_kernels=False)


def _maybe_to_tensor(step: Any, context: Context) -> Built:
    return Convert(torch.Tensor, torch.float32) if context.form is Image.Image else None


# Builders for steps made of steps


def _parts(step: Any, context: Context) -> list[list[Operation]]:
    parts: list[list[Operation]] = []
    for part in inner_steps(step):
        parts.append([])
        for inner in flatten(part):
            built = operations_for(inner, context._replace(keeps_rgb=False))
            # What converts, or drops channels, would leave the steps after it with either of two forms.
            if built is None or any(isinstance(each, Convert | Normalize) for each in built):
                raise ValueError(inner)
            if getattr(inner, "num_output_channels", 3) != 3 and context.keeps_rgb:
                raise ValueError(inner)
            parts[-1] += built
    return parts


def _random_apply(step: Any, context: Context) -> Built:
    return partial(ops.maybe, step.p, list(itertools.chain(*_parts(step, context))))


def _random_choice(step: Any, context: Context) -> Built:
    parts = _parts(step, context)
    bounds = list(itertools.accumulate(step.p or [1] * len(parts)))
    return partial(ops.one_of, bounds, parts) if len(bounds) == len(parts) > 0 else None


def _rand_augment(step: Any, context: Context) -> Built:
    augmenter = policies.Augmenter(policies.Strengths(), step.num_magnitude_bins, _resampling(step))
    is_usual = step.magnitude in range(augmenter.bins) and augmenter.bins > 1
    return partial(policies.rand_augment, augmenter, step.num_ops, step.magnitude) if is_usual else None


def _trivial_augment(step: Any, context: Context) -> Built:
    augmenter = policies.Augmenter(policies.WIDE, step.num_magnitude_bins, _resampling(step))
    return partial(policies.trivial_augment, augmenter) if augmenter.bins > 1 else None


def _auto_augment(step: Any, context: Context) -> Built:
    listed = step.policies if library_of(step) == "v1" else step._policies
    return partial(
        policies.auto_augment, policies.Augmenter(policies.Strengths(), 10, _resampling(step)), listed
    )


def _timm_change(change: Any) -> policies.TimmChange:
    timm, name = sys.modules[type(change).__module__], change.name
    is_stock = library_of(change) == "timm" and name in policies.TIMM_NAMES
    if (
        not is_stock
        or change.aug_fn is not timm.NAME_TO_OP[name]
        or change.level_fn is not timm.LEVEL_TO_ARG[name]
    ):
        raise ValueError(name)
    given, settings = change.kwargs["resample"], change.hparams
    modes = [
        _mode(each, ("nearest", *_SMOOTH)) for each in (given if isinstance(given, Sequence) else [given])
    ]
    shift = (
        settings.get("translate_pct", 0.45) if name.endswith("Rel") else settings.get("translate_const", 0)
    )
    spread = max(change.magnitude_std, 0), change.magnitude_max or 10
    fill = tuple(change.kwargs["fillcolor"])
    return policies.TimmChange(name, change.prob, change.magnitude, *spread, tuple(modes), fill, shift)


def _timm_rand_augment(step: Any, context: Context) -> Built:
    weights = None if step.choice_weights is None else list(step.choice_weights)
    return partial(policies.timm_rand_augment, list(map(_timm_change, step.ops)), step.num_layers, weights)


def _timm_auto_augment(step: Any, context: Context) -> Built:
    choices: list[list[Any]] = [list(map(_timm_change, policy)) for policy in step.policy]
    return partial(ops.one_of, range(1, len(choices) + 1), choices)


# Counterparts for validation


def _resized_and_centred(step: Any, masks: bool) -> list[Any]:
    mode = step.interpolation
    if library_of(step) == "albumentations":
        mode = "bicubic" if mode == 2 else "bilinear"  # OpenCV's numbers are not Pillow's.
    mode = InterpolationMode("bilinear" if isinstance(mode, tuple | list) else _PILLOW_MODES.get(mode, mode))
    return centre_of(*step.size, masks=masks, interpolation=mode)


def _centred(step: Any, masks: bool) -> list[Any]:
    return [v2.CenterCrop(step.size if hasattr(step, "size") else (step.height, step.width))]


def _centred_or_padded(step: Any, masks: bool) -> list[Any]:
    return [sys.modules[type(step).__module__].CenterCropOrPad(step.size, step.fill, step.padding_mode)]


def _at_one_scale(step: Any, masks: bool) -> list[Any]:
    steady = copy.copy(step)
    steady.random_scale_prob = steady.random_aspect_prob = 0
    if isinstance(step.interpolation, tuple):
        steady.interpolation = step.interpolation[0]
    return [steady]


def _at_middle_clip_limit(step: Any, masks: bool) -> list[Any]:
    """CLAHE prepares an image rather than augments it, though it draws its limit from a range."""
    steady = copy.deepcopy(step)
    steady.clip_limit = (sum(step.clip_limit) / 2,) * 2
    return [steady] if step.p == 1 else []


def _resized_whole(step: Any, masks: bool) -> list[Any]:
    return [v2.Resize((step.height, step.width))]


def _padded_evenly(step: Any, masks: bool) -> list[Any]:
    steady = copy.deepcopy(step)
    steady.position = "center"
    return [steady] if step.p == 1 else []


def _has_several_sizes(step: Any) -> bool:
    return len(np.unique(step.max_size or 0)) > 1


def _at_middle_size(step: Any, masks: bool) -> list[Any] | None:
    steady, sizes = copy.deepcopy(step), np.unique(step.max_size or 0).tolist()
    steady.max_size = sizes[len(sizes) // 2]
    return [steady] if step.p == 1 else None


def _unreadable(step: Any, masks: bool) -> None:
    return None


# The table


def _geometric(effect: Effect, build: Callable[[Any, Context], Built], **rest: Any) -> Known:
    return Known(effect, build, needs_kernels=False, **rest)


_RESIZED_CROP = _geometric(
    Effect.SIZES,
    _random_resized_crop,
    random=lambda step: min(step.scale) < 1 or _varies(step.ratio),
    counterpart=_resized_and_centred,
)
_RANDOM_SIZE = Known(Effect.SIZES, random=True, counterpart=_unreadable)
_POLICY = partial(Known, Effect.MOVES, random=True, moves_only_the_image=True)

# fmt: off
_TORCHVISION = {
    "RandomResizedCrop": _RESIZED_CROP,
    "Resize": _geometric(Effect.SIZES, _resize),
    "CenterCrop": _geometric(Effect.SIZES, lambda step, _: _center_crop(step.size)),
    "RandomCrop": _geometric(Effect.SIZES, _random_crop, random=True, counterpart=_centred),
    "Pad": _geometric(Effect.MOVES, lambda step, _: partial(ops.pad, _sides(step.padding), *_padding(step))),
    "RandomHorizontalFlip": _geometric(Effect.MOVES, lambda step, _: partial(ops.flip, True, step.p)),
    "RandomVerticalFlip": _geometric(Effect.MOVES, lambda step, _: partial(ops.flip, False, step.p)),
    "RandomRotation": Known(Effect.MOVES, _rotation, lambda step: _varies(step.degrees)),
    "RandomAffine": Known(Effect.MOVES, _affine, _affine_varies),
    "RandomPerspective": Known(
        Effect.MOVES,
        lambda step, _: _sometimes(step, partial(ops.perspective, step.distortion_scale, _resampling(step))),
        lambda step: step.distortion_scale > 0),
    **dict.fromkeys(("ElasticTransform", "RandomZoomOut", "RandomIoUCrop"), Known(Effect.MOVES, random=True)),
    **dict.fromkeys(("RandomResize", "RandomShortestSize", "ScaleJitter", "FiveCrop", "TenCrop"),
                    _RANDOM_SIZE),

    "ColorJitter": Known(
        Effect.COLOURS, _color_jitter,
        lambda step: _varies(*(getattr(step, name) for name in ops.COLOUR_KINDS))),
    "Grayscale": Known(Effect.PAINTS, _grayscale),
    "RandomGrayscale": Known(Effect.PAINTS, lambda step, _: _sometimes(step, ops.grey_in_place)),
    "GaussianBlur": Known(
        Effect.PAINTS, lambda step, _: partial(ops.gaussian_blur, _size(step.kernel_size), tuple(step.sigma)),
        lambda step: _varies(step.sigma)),
    "RandomAdjustSharpness": Known(Effect.COLOURS, _by_chance(FusedImage.sharpen, "sharpness_factor")),
    "RandomInvert": Known(
        Effect.COLOURS,
        lambda step, _: _sometimes(step, partial(ops.fixed, FusedImage.solarize, (-math.inf,)))),
    "RandomPosterize": Known(Effect.COLOURS, _posterize),
    "RandomSolarize": Known(Effect.COLOURS, _by_chance(FusedImage.solarize, "threshold")),
    "RandomAutocontrast": Known(Effect.PAINTS, _by_chance(FusedImage.autocontrast)),
    "RandomEqualize": Known(Effect.COLOURS, _by_chance(FusedImage.equalize)),
    "RandomErasing": Known(Effect.PAINTS, _erasing, random=True),
    "JPEG": Known(Effect.COLOURS, random=lambda step: _varies(step.quality)),
    "GaussianNoise": Known(Effect.PAINTS, random=lambda step: step.sigma > 0),
    "RandomPhotometricDistort": Known(Effect.COLOURS, random=True),
    "RandomChannelPermutation": Known(Effect.PAINTS, random=True),

    "RandAugment": _POLICY(_rand_augment),
    "TrivialAugmentWide": _POLICY(_trivial_augment),
    "AutoAugment": _POLICY(_auto_augment),
    "AugMix": _POLICY(),
    "RandomApply": Known(Effect.HOLDS, _random_apply),
    "RandomChoice": Known(Effect.HOLDS, _random_choice, lambda step: len(step.transforms) > 1),
    "RandomOrder": Known(
        Effect.HOLDS, lambda step, context: partial(ops.in_any_order, _parts(step, context))),

    "ToTensor": _converts(torch.Tensor, torch.float32),
    "ObjectDetection": _converts(torch.Tensor, torch.float32),
    "PILToTensor": _converts(),
    "ToImage": _converts(tv_tensors.Image),
    "ToPureTensor": Known(
        Effect.CONVERTS, lambda _, context: None if context.form is Image.Image else Convert(torch.Tensor),
        needs_kernels=False),
    "ToDtype": Known(Effect.CONVERTS, _to_dtype, needs_kernels=False),
    "ConvertImageDtype": Known(Effect.CONVERTS, _to_dtype, needs_kernels=False),
    "Normalize": Known(Effect.CONVERTS, _normalize, needs_kernels=False),
    **dict.fromkeys(("ToPILImage", "RGB", "LinearTransformation", "Identity"), Known(Effect.CONVERTS)),
    **dict.fromkeys(("ClampBoundingBoxes", "SanitizeBoundingBoxes", "ConvertBoundingBoxFormat"),
                    Known(Effect.MOVES)),
    **dict.fromkeys(("ImageClassification", "SemanticSegmentation"), _geometric(Effect.SIZES, _of_weights)),
}

_TIMM = {
    "RandomResizedCropAndInterpolation": _RESIZED_CROP,
    "ResizeKeepRatio": _geometric(
        Effect.SIZES, _resize_keep_ratio, random=_scales_at_random, counterpart=_at_one_scale),
    "CenterCropOrPad": _geometric(
        Effect.SIZES, lambda step, _: partial(ops.center_crop, _size(step.size), *_padding(step))),
    "RandomCropOrPad": Known(Effect.SIZES, random=True, counterpart=_centred_or_padded),
    "TrimBorder": Known(Effect.MOVES),
    "RandAugment": _POLICY(_timm_rand_augment),
    "AutoAugment": _POLICY(_timm_auto_augment),
    "AugMixAugment": _POLICY(),
    "RandomErasing": Known(Effect.PAINTS, _timm_erasing, random=True),
    "MaybeToTensor": Known(Effect.CONVERTS, _maybe_to_tensor, needs_kernels=False),
    "MaybePILToTensor": _converts(),
    **dict.fromkeys(("ToTensor", "ToNumpy"), Known(Effect.CONVERTS)),
}

# Albumentations keeps its own code. Validation tries those of its steps that are not here.
_ALBUMENTATIONS = {
    **dict.fromkeys(("RandomResizedCrop", "RandomSizedCrop"),
                    Known(Effect.SIZES, random=True, counterpart=_resized_and_centred)),
    **dict.fromkeys(("RandomCrop", "CropNonEmptyMaskIfExists"),
                    Known(Effect.SIZES, random=True, counterpart=_centred)),
    "RandomSizedBBoxSafeCrop": Known(Effect.SIZES, random=True, counterpart=_resized_whole),
    **dict.fromkeys(("Resize", "CenterCrop", "Crop"), Known(Effect.SIZES)),
    **dict.fromkeys(("SmallestMaxSize", "LongestMaxSize"),
                    Known(Effect.SIZES, random=_has_several_sizes, counterpart=_at_middle_size)),
    "Pad": Known(Effect.MOVES),
    "PadIfNeeded": Known(
        Effect.MOVES, random=lambda step: step.position == "random", counterpart=_padded_evenly),
    **dict.fromkeys(("RandomRotate90", "D4", "SquareSymmetry", "BBoxSafeRandomCrop", "MaskDropout",
                     "AtLeastOneBBoxRandomCrop", "ConstrainedCoarseDropout"),
                    Known(Effect.MOVES, random=True)),
    **dict.fromkeys(("Normalize", "ToFloat", "FromFloat"), Known(Effect.CONVERTS, counterpart=_unreadable)),
    **dict.fromkeys(("ToTensorV2", "ToRGB"), Known(Effect.CONVERTS)),
    "CLAHE": Known(
        Effect.PAINTS, random=lambda step: _varies(step.clip_limit), counterpart=_at_middle_clip_limit),
    **dict.fromkeys(("Compose", "Sequential"), Known(Effect.HOLDS)),
    **dict.fromkeys(("OneOf", "SomeOf", "OneOrOther", "RandomOrder"),
                    Known(Effect.HOLDS, random=lambda step: len(step.transforms) > 1)),
}
# fmt: on

_TABLES: dict[str | None, dict[str, Known]] = {
    "v1": _TORCHVISION,
    "v2": _TORCHVISION,
    "timm": _TIMM,
    "albumentations": _ALBUMENTATIONS,
    "nbloader": {"Letterbox": _geometric(Effect.SIZES, lambda step, _: partial(_letterbox, step))},
}


def is_random(step: Any, row: Known) -> bool:
    """Tells whether a step's result varies, as it is set."""
    chance = getattr(step, "p", 1)
    return (isinstance(chance, int | float) and chance < 1) or (
        row.random if isinstance(row.random, bool) else row.random(step)
    )


def moves_pixels(step: Any) -> bool:
    row = known(step)
    return row is not None and row.effect in (Effect.MOVES, Effect.SIZES)


def leaves_followers_behind(step: Any) -> bool:
    """Tells whether a step is known to move the image, and to take no masks or boxes along."""
    row = known(step)
    return bool(
        row and moves_pixels(step) and (row.moves_only_the_image or library_of(step) in ("v1", "timm"))
    )
