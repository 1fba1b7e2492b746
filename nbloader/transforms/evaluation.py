"""Chooses each split's transform, and derives validation's from training's."""

import copy
import random
from collections.abc import Callable
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from PIL import Image
from torchvision.transforms import v2

from nbloader.decode.forms import as_float, size_of
from nbloader.errors import Note, OptionError, warn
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

_ASK = 'pass eval_transform= as well: a transform without random steps, or the preset "eval".'
_TRIALS = 12


def _warn(note: Note) -> None:
    warn(note.text)


def transform_for(
    split: str | None,
    spec: LoaderSpec,
    *,
    among_splits: bool = False,
    stored_masks: bool = False,
    on_doubt: Callable[[Note], object] = _warn,
) -> Any:
    """Returns a preset's name or a transform. Among splits, `transform` is the training split's alone."""
    is_held_out, is_auto = split in HELD_OUT, _is_word(spec.transform, "auto")
    given = "train" if is_auto else spec.transform
    if is_auto and isinstance(spec.views, list | tuple):
        given = spec.views[0] if is_held_out else view_transforms(spec)
    if is_held_out and (among_splits or is_auto):
        if _is_word(spec.eval_transform, "auto"):
            given = for_evaluation(given, masks=stored_masks or bool(spec.masks), on_doubt=on_doubt)
        else:
            given = spec.eval_transform
    return letterbox(spec, flips=False) if is_held_out and _is_word(given, "letterbox") else given


def view_transforms(spec: LoaderSpec) -> ViewTransforms:
    assert isinstance(spec.views, list | tuple)
    return ViewTransforms(tuple(preset(view, spec) if isinstance(view, str) else view for view in spec.views))


def _is_word(transform: Any, word: str) -> bool:
    return isinstance(transform, str) and transform == word


def for_evaluation(transform: Any, *, masks: bool = False, on_doubt: Callable[[Note], object] = _warn) -> Any:
    """Returns a transform's fixed steps, with a counterpart for each random step that sets the size."""
    if isinstance(transform, str):
        return transform if transform in ("none", "letterbox") else "eval"
    steps, chooser = _opened(flatten(transform)), _StepChooser(masks)
    chosen = [chooser.counterparts(step) for step in steps]
    _require_size_and_scale(steps, chosen)
    kept: list[Any] = []
    for step, counterparts in zip(steps, chosen, strict=True):
        kept += chooser.unknown(step, after=kept) if counterparts is None else counterparts

    if chooser.left_out:
        text = f"Validation leaves out {', '.join(chooser.left_out)}, taking it for augmentation."
        on_doubt(Note(f"{text} If it is not, {_ASK}", warning=True))
    if chooser.kept:
        text = f"Validation keeps {', '.join(chooser.kept)}, which was not seen to be random."
        on_doubt(Note(f"{text} If it is, {_ASK}", warning=True))
    if len(kept) == len(steps) and all(new is old for new, old in zip(kept, steps, strict=True)):
        return transform
    return kept if isinstance(transform, list | tuple) or not kept else v2.Compose(kept)


def _require_size_and_scale(steps: list[Any], chosen: list[list[Any] | None]) -> None:
    """Raises if a step that has no known counterpart may be the one that sets the size or the scale."""
    known_steps = [each for counterparts in chosen for each in counterparts or ()]
    has_both = any(map(_sets_the_size, known_steps)) and any(map(_normalizes, known_steps))
    is_normalized = False
    for step, counterparts in zip(steps, chosen, strict=True):
        if counterparts is None and (is_normalized or not has_both):
            raise OptionError(
                f"Validation's size and normalisation cannot be read from {name_of(step)} in the transform. "
                f"To set them, {_ASK}"
            )
        is_normalized |= bool(known(step)) and type(step).__name__ == "Normalize"


class _StepChooser:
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
            is_unreadable = _is_users(step) or any(map(_normalizes, every_step([step])))
            return None if is_unreadable else self._of_library(step)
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

    def unknown(self, step: Any, after: list[Any]) -> list[Any]:
        """Keeps a step of the user's only if it draws no random number, since its chance may be small."""
        is_fixed = _is_users(step) and _try(step, after) is _Outcome.DRAWS_NOTHING
        (self.kept if is_fixed else self.left_out).append(name_of(step))
        return [step] if is_fixed else []

    def _inside(self, step: Any) -> list[Any]:
        kept: list[Any] = []
        for inner in flatten(inner_steps(step)):
            counterparts = self.counterparts(inner)
            kept += self.unknown(inner, after=kept) if counterparts is None else counterparts
        return kept

    def _of_library(self, step: Any) -> list[Any]:
        """Keeps a library's step that is not in the table, unless it is random as it is set."""
        outcome = _try(step, []) if getattr(step, "p", 1) == 1 else _Outcome.VARIES
        if outcome is _Outcome.FAILS:
            self.kept.append(name_of(step))
        elif outcome is _Outcome.VARIES_AND_RESIZES:
            self.left_out.append(name_of(step))
        return [] if outcome in (_Outcome.VARIES, _Outcome.VARIES_AND_RESIZES) else [step]


class _Outcome(Enum):
    """What a step did when it was tried with several seeds."""

    DRAWS_NOTHING = auto()
    NEVER_VARIES = auto()
    VARIES = auto()
    VARIES_AND_RESIZES = auto()
    FAILS = auto()


def _try(step: Any, after: list[Any]) -> _Outcome:
    """Runs a copy of a step on a noisy image, as the steps before it leave that."""
    image: Any = Image.fromarray(np.random.default_rng(0).integers(20, 236, (96, 128, 3), np.uint8))
    results, draws = [], False
    try:
        twin = copy.deepcopy(step)
        with seeded_globals(0):
            for earlier in after:
                image = adapters.call(earlier, image)
        for seed in range(_TRIALS):
            with seeded_globals(seed):
                unused = _next_draws()
            with seeded_globals(seed):
                results.append(as_float(adapters.call(twin, copy.deepcopy(image))))
                draws |= _next_draws() != unused
    except MemoryError:
        raise
    except Exception:
        return _Outcome.FAILS
    if all(result.equal(results[0]) for result in results):
        return _Outcome.NEVER_VARIES if draws else _Outcome.DRAWS_NOTHING
    resizes = any(size_of(result) != size_of(image) for result in results)
    return _Outcome.VARIES_AND_RESIZES if resizes else _Outcome.VARIES


def _next_draws() -> tuple[float, ...]:
    return random.random(), np.random.rand(), torch.rand(()).item()


def _is_users(step: Any) -> bool:
    return library_of(step) in (None, "nbloader") or type(step).__name__ == "Lambda"


def _sets_the_size(step: Any) -> bool:
    row = known(step)
    return is_image_processor(step) or bool(row and row.effect is Effect.SIZES)


def _normalizes(step: Any) -> bool:
    names = ("Normalize", "ImageClassification", "SemanticSegmentation")
    return is_image_processor(step) or bool(known(step) and type(step).__name__ in names)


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
