"""Chooses each split's transform, and derives validation's from training's."""

import copy
from typing import Any

import numpy as np
from PIL import Image
from torchvision.transforms import v2

from nbloader.decode.forms import as_float, size_of
from nbloader.errors import OptionError, warn
from nbloader.options.spec import HELD_OUT, LoaderSpec
from nbloader.randomness import seeded_globals
from nbloader.transforms import adapters
from nbloader.transforms.presets import letterbox, preset
from nbloader.transforms.steps import (
    ViewTransforms,
    every_step,
    flatten,
    inner_steps,
    is_image_processor,
    library_of,
    name_of,
)
from nbloader.transforms.table import Effect, is_random, known

_ASK = 'Pass eval_transform= as well: a transform without random steps, or the preset "eval".'
_TRIALS = 12


def transform_for(
    split: str | None, spec: LoaderSpec, *, among_splits: bool = False, masks: bool | None = None
) -> Any:
    """Returns a preset's name or a transform. Among splits, `transform` is the training split's alone."""
    is_held_out, is_auto = split in HELD_OUT, _is_word(spec.transform, "auto")
    given = "train" if is_auto else spec.transform
    if is_auto and isinstance(spec.views, list | tuple):
        given = spec.views[0] if is_held_out else view_transforms(spec)
    if is_held_out and (among_splits or is_auto):
        if _is_word(spec.eval_transform, "auto"):
            given = for_evaluation(given, masks=bool(spec.masks) if masks is None else masks)
        else:
            given = spec.eval_transform
    return letterbox(spec, flips=False) if is_held_out and _is_word(given, "letterbox") else given


def view_transforms(spec: LoaderSpec) -> ViewTransforms:
    assert isinstance(spec.views, list | tuple)
    return ViewTransforms(tuple(preset(view, spec) if isinstance(view, str) else view for view in spec.views))


def _is_word(transform: Any, word: str) -> bool:
    return isinstance(transform, str) and transform == word


def for_evaluation(transform: Any, *, masks: bool = False) -> Any:
    """Returns a transform's fixed steps, with a counterpart for each random step that sets the size."""
    if isinstance(transform, str):
        return transform if transform in ("none", "letterbox") else "eval"
    steps = _opened(flatten(transform))
    reading = _Reading(masks)
    kept: list[Any] = []
    unknown: list[str] = []
    for step in steps:
        counterparts = reading.counterparts(step)
        if counterparts is not None:
            kept += counterparts
        elif any(type(each).__name__ == "Normalize" for each in steps[: steps.index(step)] if known(each)):
            raise _unreadable(name_of(step))
        else:
            unknown.append(name_of(step))
    if unknown and not (any(map(_sets_the_size, kept)) and any(map(_normalizes, kept))):
        raise _unreadable(unknown[0])
    if left_out := ", ".join(unknown + reading.left_out):
        warn(f"Validation leaves out {left_out}, taking it for augmentation. If it is not: {_ASK}")
    if reading.kept:
        warn(f"Validation keeps {', '.join(reading.kept)}, which may be random. If it is: {_ASK}")
    if len(kept) == len(steps) and all(new is old for new, old in zip(kept, steps, strict=True)):
        return transform
    return kept if isinstance(transform, list | tuple) or not kept else v2.Compose(kept)


class _Reading:
    """Finds steps' counterparts, and names the steps about which it is in doubt."""

    def __init__(self, masks: bool) -> None:
        self.masks = masks
        self.left_out: list[str] = []
        self.kept: list[str] = []

    def counterparts(self, step: Any) -> list[Any] | None:
        """Returns the steps that take this one's place, or None if the size or scale may depend on it."""
        if is_image_processor(step):
            return [step]
        row = known(step)
        if row is None:
            is_users = library_of(step) in (None, "nbloader") or type(step).__name__ == "Lambda"
            return None if is_users else self._by_trial(step)
        if not is_random(step, row):
            return self._inside(step) if row.effect is Effect.HOLDS else [step]
        if row.counterpart:
            return row.counterpart(step, self.masks)
        sizing = [each for each in every_step([step]) if _sets_the_size(each)]
        if sizing and getattr(step, "p", 1) != 0:
            if any(library_of(each) in ("v1", "v2") for each in sizing):
                return None
            self.left_out.append(name_of(step))
        return []

    def _inside(self, step: Any) -> list[Any]:
        kept: list[Any] = []
        for inner in flatten(inner_steps(step)):
            counterparts = self.counterparts(inner)
            if counterparts is None:
                self.left_out.append(name_of(inner))
            kept += counterparts or []
        return kept

    def _by_trial(self, step: Any) -> list[Any]:
        """Runs a library's step with several seeds, to see whether it is random as it is set."""
        if getattr(step, "p", 1) != 1:
            return []
        image = Image.fromarray(np.random.default_rng(0).integers(20, 236, (96, 128, 3), np.uint8))
        try:
            twin, first = copy.deepcopy(step), None
            for seed in range(_TRIALS):
                with seeded_globals(seed):
                    result = as_float(adapters.call(twin, image.copy()))
                first = result if first is None else first
                if not result.equal(first):
                    self.left_out += [name_of(step)] * (
                        size_of(result) != image.size or size_of(first) != image.size
                    )
                    return []
        except MemoryError:
            raise
        except Exception:
            self.kept.append(name_of(step))
        return [step]


def _sets_the_size(step: Any) -> bool:
    row = known(step)
    return is_image_processor(step) or bool(row and row.effect is Effect.SIZES)


def _normalizes(step: Any) -> bool:
    names = ("Normalize", "ImageClassification", "SemanticSegmentation")
    return is_image_processor(step) or bool(known(step) and type(step).__name__ in names)


def _unreadable(name: str) -> OptionError:
    return OptionError(
        f"Validation's size and normalisation cannot be read from {name} in the transform. {_ASK}"
    )


def _opened(steps: list[Any]) -> list[Any]:
    """Opens Albumentations' Compose too, unless it is an augmentation that is applied by chance."""
    opened = []
    for step in steps:
        inner = inner_steps(step)
        is_compose = library_of(step) and type(step).__name__ == "Compose"
        if is_compose and (step.p == 1 or any(_sets_the_size(each) or _normalizes(each) for each in inner)):
            opened += _opened(inner)
        else:
            opened.append(step)
    return opened
