"""The one path from a picture to a sample.

A transform is cut in three. The head (crops, resizes, flips) and the tail (to floats, normalise) are fused
and safe on any thread. The middle is the user's own code, which draws from the global generators.
"""

from collections.abc import Callable
from typing import Any

import torch
from PIL import Image

from nbloader.decode.forms import as_float, as_pil, as_rgb, as_tensor, describe, size_of
from nbloader.decode.image import EncodedImage
from nbloader.errors import DecodeError, Note
from nbloader.options.spec import LoaderSpec
from nbloader.randomness import Rng, mix, seed_globals
from nbloader.sample import BatchBuffer, FieldKind, Sample
from nbloader.timing import DECODING, StageTimer
from nbloader.transforms import adapters
from nbloader.transforms.canvas import Canvas
from nbloader.transforms.failures import UserCodeError
from nbloader.transforms.geometry import Move, move_for
from nbloader.transforms.steps import flatten, name_of
from nbloader.transforms.tail import TO_UINT8_TENSOR, Tail
from nbloader.transforms.targets import Target, settled, tracked


class CompiledTransform:
    def __init__(self, transform: Any, exact: bool = False, dtype: torch.dtype = torch.float32) -> None:
        self.steps = flatten(transform)
        self.stages = [f"{place + 1}. {name_of(step)}" for place, step in enumerate(self.steps)]
        self.streams = list(range(len(self.steps)))  # which of a seed's streams each step draws from
        self.dtype = dtype
        self.notes: list[Note] = []  # for the card, and for `loader.notes`
        self.letterboxes = False  # whether images with boxes come out at one size, to be stacked
        self.tail = Tail([] if exact else self.steps)
        self._keeps_rgb = isinstance(transform, list | tuple)
        self._gives_tensors = transform is not None
        self._tail_start = len(self.steps) - self.tail.length
        self._moves: list[tuple[int, Move]] = []
        self._conversions: list[int] = []  # to a uint8 tensor, which can wait until the moves are made
        for place, step in enumerate([] if exact else self.steps[: self._tail_start]):
            if type(step) in TO_UINT8_TENSOR:
                self._conversions.append(place)
            elif move := move_for(step, on_tensor=bool(self._conversions)):
                self._moves.append((place, move))
            else:
                break
        self._middle_start = len(self._moves) + len(self._conversions)
        self.needs_workers = self._middle_start < self._tail_start

    @property
    def unfused(self) -> list[str]:
        return [name_of(step) for step in self.steps[self._middle_start : self._tail_start]]

    @property
    def fused(self) -> list[str]:
        return [name_of(step) for step in self.steps[: self._middle_start] + self.steps[self._tail_start :]]

    def apply_head(self, sample: Sample, timer: StageTimer) -> None:
        """Runs the fused steps before the first unfused one. The image is still encoded when it starts."""
        image, target = sample.fields["image"], _target(sample)
        if target is not None:
            adapters.require_following_boxes(self.steps)
        if self.needs_workers and not (self._moves or image.keep or image.is_decoded):
            return  # bytes travel lighter
        canvas = Canvas(image, tracked(target["boxes"], image.size) if target else None, timer)
        seed = sample.seed
        if seed is None:
            seed = int(torch.randint(2**62, ())) if self._moves else 0
        for place, move in self._moves:
            try:
                move(canvas, Rng(mix(seed, self.streams[place])))
            except (DecodeError, MemoryError):
                raise
            except Exception as error:
                given = f"an image of {canvas.width}×{canvas.height}"
                raise self._failure(place, sample.url, given, error) from error
            timer.record(self.stages[place])
        pixels, target = canvas.pixels(), target and target | {"boxes": canvas.boxes}
        is_tail_next = self._gives_tensors and (self.tail.length or not self._conversions)
        if self.needs_workers:
            _store(sample, pixels, target)
        elif is_tail_next and _is_uint8_rgb(pixels):
            _store(sample, pixels, target and settled(target, size_of(pixels)), pending=True)
        else:
            _store(sample, pixels, target)
            self._run_steps(sample, None, timer, int)  # no step here draws

    def apply_unfused(
        self, sample: Sample, timer: StageTimer, entering: Callable[[int], object] = int
    ) -> None:
        """Runs the steps that need a worker. Given a seed, it leaves the global generators changed.

        `entering` hears each step's place.
        """
        self._run_steps(sample, sample.seed, timer, entering)

    def apply_tail(self, sample: Sample, timer: StageTimer, buffer: BatchBuffer | None = None) -> None:
        """Finishes the image, in the batch's buffer where it fits. It stays pending only for a device."""
        image = sample.fields["image"]
        if not sample.pending:
            sample.fields["image"] = (
                buffer.put(sample, "image", image) if buffer and _is_chw(image) else image
            )
            return
        dtype = torch.uint8 if buffer and buffer.keeps_uint8 else self.dtype
        column = buffer and buffer.column("image", 0, tuple(image.shape), dtype)
        if column and dtype is torch.uint8:
            sample.fields["image"] = column.rows[sample.slot].copy_(image)
        else:
            out = column.rows[sample.slot] if column else None
            sample.fields["image"], sample.pending = self.tail.apply(image, self.dtype, out), False

    def to_float(self, pixels: torch.Tensor, view: int = 0) -> torch.Tensor:
        """Finishes a pending image, or a batch of them on any device."""
        return self.tail.apply(pixels, self.dtype)

    def _run_steps(
        self, sample: Sample, seed: int | None, timer: StageTimer, entering: Callable[[int], object]
    ) -> None:
        given, target = sample.fields["image"], _target(sample)
        if isinstance(given, EncodedImage):
            image = given.upright()
        else:
            image = as_pil(given) if given.dtype == torch.uint8 else given.contiguous().clone()
        timer.record(DECODING)
        if target is not None:
            target = target | {"boxes": tracked(target["boxes"], size_of(image) or (0, 0))}
        pending = False
        for place in [*self._conversions, *range(self._middle_start, len(self.steps))]:
            if pending := place == self._tail_start and _is_uint8_rgb(image):
                break
            entering(place)
            if seed is not None:
                seed_globals(mix(seed, self.streams[place]))  # so that no step shifts another's draws
            image, target = self._step(place, image, target, sample.url)
            timer.record(self.stages[place])
        target = target and settled(target, size_of(image))
        if pending or (self._gives_tensors and isinstance(image, Image.Image) and _is_uint8_rgb(image)):
            _store(sample, as_tensor(image), target, pending=True)
        else:
            _store(sample, self._plain(image) if self._gives_tensors else image, target)

    def _step(self, place: int, image: Any, target: Target | None, name: str) -> adapters.Result:
        try:
            result, target = adapters.call(self.steps[place], image, target, among_others=len(self.steps) > 1)
            if result is None:
                raise TypeError("It returned None. End it with a return of the image.")
        except (Exception, SystemExit) as error:
            raise self._failure(place, name, describe(image), error) from error
        return as_rgb(result) if self._keeps_rgb else result, target

    def _plain(self, image: Any) -> Any:
        """Plain tensors of the loader's dtype, also where a transform gives several views."""
        if type(image) in (list, tuple):
            return type(image)(self._plain(view) for view in image)
        if type(image) is dict:
            return {name: self._plain(view) for name, view in image.items()}
        if isinstance(image, Image.Image):
            image = as_float(image)
        if not isinstance(image, torch.Tensor):
            return image
        is_cast = image.is_floating_point() and self.dtype != torch.float32
        return (image.to(self.dtype) if is_cast else image).detach().as_subclass(torch.Tensor)

    def _failure(self, place: int, name: str, given: str, error: BaseException) -> UserCodeError:
        return UserCodeError.of(f"{self.describe_step(place)} failed on {name}. It was given {given}.", error)

    def describe_step(self, place: int) -> str:
        return f"Step {place + 1} of the transform, {name_of(self.steps[place])},"


def _is_uint8_rgb(image: Any) -> bool:
    if isinstance(image, torch.Tensor):
        return image.dtype == torch.uint8 and image.ndim == 3 and len(image) == 3
    return isinstance(image, Image.Image) and image.mode == "RGB"


def _is_chw(image: Any) -> bool:
    return isinstance(image, torch.Tensor) and image.ndim >= 3


def _target(sample: Sample) -> Target | None:
    return sample.fields["label"] if sample.kinds.get("label") is FieldKind.BOXES else None


def _store(sample: Sample, image: Any, target: Target | None, pending: bool = False) -> None:
    sample.fields["image"], sample.pending = image, pending
    if target is not None:
        sample.fields["label"] = target


def compile_transform(
    transform: Any, spec: LoaderSpec, split: str | None, *, boxes: bool = False, stored_masks: bool = False
) -> CompiledTransform:
    """Compiles a dataset's transform, with the options that bear on it."""
    return CompiledTransform(transform, spec.exact, spec.dtype)
