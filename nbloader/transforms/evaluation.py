"""The transform for validation that goes with a training transform."""

from typing import Any

from torchvision.transforms import InterpolationMode, v2

from nbloader.errors import OptionError, warn
from nbloader.options.spec import HELD_OUT, LoaderSpec
from nbloader.transforms.presets import centre_of
from nbloader.transforms.steps import flatten, name_of

# Steps are known by their class names, which torchvision v1 and v2, Albumentations and timm largely share.
_LIBRARIES = ("torchvision", "albumentations", "timm")
_SIZING = {"Resize", "CenterCrop", "SmallestMaxSize", "LongestMaxSize"}
_FIXED = _SIZING | {
    *("Pad", "PadIfNeeded", "Grayscale", "RGB", "Normalize", "LinearTransformation"),
    *("ToTensor", "ToTensorV2", "MaybeToTensor", "PILToTensor", "MaybePILToTensor", "ToPILImage", "ToImage"),
    *(
        "ToDtype",
        "ToFloat",
        "ConvertImageDtype",
        "ToPureTensor",
        "ClampBoundingBoxes",
        "SanitizeBoundingBoxes",
    ),
}
_RESIZED_CROPS = {"RandomResizedCrop", "RandomResizedCropAndInterpolation", "RandomSizedCrop"}
_RANDOM_SIZING = {"RandomResize", "RandomShortestSize", "ScaleJitter", "FiveCrop", "TenCrop"}
_ASK = 'Pass eval_transform= as well: a transform without random steps, or the preset "eval".'


def for_evaluation(transform: Any) -> Any:
    """Its size and normalisation without its random steps."""
    if isinstance(transform, str):
        return "none" if transform == "none" else "eval"
    steps = _opened(flatten(transform))
    kept: list[Any] = []
    unknown: list[str] = []
    for step in steps:
        counterparts = _counterparts(step)
        if counterparts is not None:
            kept += counterparts
        elif "Normalize" in map(_kind, kept):
            raise _unreadable(name_of(step))
        else:
            unknown.append(name_of(step))
    if unknown:
        kinds = set(map(_kind, kept))
        if not (kinds & _SIZING and "Normalize" in kinds):
            raise _unreadable(unknown[0])
        warn(f"Validation leaves out {', '.join(unknown)}, taking it for augmentation. If it is not: {_ASK}")
    return kept if isinstance(transform, list | tuple) or not kept else v2.Compose(kept)


def _unreadable(name: str) -> OptionError:
    return OptionError(
        f"Validation's size and normalisation cannot be read from {name} in the transform. {_ASK}"
    )


def _opened(steps: list[Any]) -> list[Any]:
    return [
        inner
        for step in steps
        for inner in (_opened(step.transforms) if _kind(step) == "Compose" else [step])
    ]


def _kind(step: Any) -> str | None:
    kind = type(step)
    return kind.__name__ if kind.__module__.startswith(_LIBRARIES) and kind.__name__ != "Lambda" else None


def _counterparts(step: Any) -> list[Any] | None:
    """The steps that take this one's place; None if that cannot be known."""
    kind = _kind(step)
    if kind is None or kind in _RANDOM_SIZING:
        return None
    if kind in _FIXED:
        return [step] if getattr(step, "p", 1) == 1 else None
    if kind in _RESIZED_CROPS:
        mode = step.interpolation
        return centre_of(*step.size, **{"interpolation": mode} if isinstance(mode, InterpolationMode) else {})
    if kind == "RandomCrop":
        return [v2.CenterCrop(step.size if hasattr(step, "size") else (step.height, step.width))]
    choices = (_counterparts(inner) for inner in getattr(step, "transforms", ()) if _kind(inner))
    return [] if all(choice == [] for choice in choices) else None


def transform_for(split: str | None, spec: LoaderSpec, *, among_splits: bool = False) -> Any:
    """A preset's name or the user's own. Among splits, `transform` is the training one's alone."""
    given = "train" if _is_auto(spec.transform) else spec.transform
    if split not in HELD_OUT or not (among_splits or _is_auto(spec.transform)):
        return given
    return for_evaluation(given) if _is_auto(spec.eval_transform) else spec.eval_transform


def _is_auto(transform: Any) -> bool:
    return isinstance(transform, str) and transform == "auto"
