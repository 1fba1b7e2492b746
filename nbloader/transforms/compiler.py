"""The one path from a picture to a sample.

A transform is cut in three. The head (crops, resizes, flips) and the tail (to floats, normalise) are fused
and safe on any thread. The middle is the user's own code, which draws from the global generators.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from PIL import Image

from nbloader.decode.forms import as_float, as_pil, as_rgb, as_tensor, describe, size_of
from nbloader.decode.image import EncodedImage
from nbloader.errors import DecodeError
from nbloader.randomness import Rng, mix, seed_globals, seeded_globals
from nbloader.timing import DECODING, StageTimer
from nbloader.transforms import adapters
from nbloader.transforms.canvas import Canvas
from nbloader.transforms.failures import UserCodeError
from nbloader.transforms.geometry import Move, move_for
from nbloader.transforms.steps import flatten, name_of
from nbloader.transforms.tail import TO_UINT8_TENSOR, Tail
from nbloader.transforms.targets import Target, settled, tracked


class Made(NamedTuple):
    image: Any
    target: Target | None
    pending: bool  # the image is CHW `uint8` RGB, and the tail is still to be applied


class Handover(NamedTuple):
    """What the middle starts from."""

    image: EncodedImage | torch.Tensor
    target: Target | None
    seed: int | None
    name: str


class CompiledTransform:
    def __init__(self, transform: Any, exact: bool = False, dtype: torch.dtype = torch.float32) -> None:
        self.steps = flatten(transform)
        self.stages = [f"{place + 1}. {name_of(step)}" for place, step in enumerate(self.steps)]
        self.streams = list(range(len(self.steps)))  # which of a seed's streams each step draws from
        self.dtype = dtype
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
        self.has_middle = self._middle_start < self._tail_start

    @property
    def unfused(self) -> list[str]:
        return [name_of(step) for step in self.steps[self._middle_start : self._tail_start]]

    @property
    def fused(self) -> list[str]:
        return [name_of(step) for step in self.steps[: self._middle_start] + self.steps[self._tail_start :]]

    def run(self, picture: EncodedImage, seed: int | None, target: Target | None = None) -> adapters.Sample:
        """One whole sample on this thread. With no seed it draws from the global generators as they are."""
        made = self.begin(picture, seed, target, watch := StageTimer())
        if isinstance(made, Handover):
            made = self.middle_here(made, watch)
        return self.finish(made), made.target

    def begin(
        self, picture: EncodedImage, seed: int | None, target: Target | None, watch: StageTimer
    ) -> Made | Handover:
        """A handover is for `middle`, where it is safe to seed the global generators."""
        if target is not None:
            adapters.require_following_boxes(self.steps)
        if self.has_middle and not (self._moves or picture.keep or picture.is_decoded):
            return Handover(picture, target, seed, picture.name)  # bytes travel lighter
        pixels, target = self._head(picture, seed, target, watch)
        if self.has_middle:
            return Handover(pixels, target, seed, picture.name)
        if (
            self._gives_tensors
            and pixels.dtype == torch.uint8
            and (self.tail.length or not self._conversions)
        ):
            return Made(pixels, target and settled(target, size_of(pixels)), pending=True)
        return self.middle(Handover(pixels, target, None, picture.name), watch)  # no step here draws

    def finish(self, made: Made, out: torch.Tensor | None = None) -> Any:
        if made.pending:
            return self.tail.apply(made.image, self.dtype, out)
        return made.image if out is None else out.copy_(made.image)

    def _head(
        self, picture: EncodedImage, seed: int | None, target: Target | None, watch: StageTimer
    ) -> tuple[torch.Tensor, Target | None]:
        canvas = Canvas(picture, tracked(target["boxes"], picture.size) if target else None, watch)
        if seed is None:
            seed = int(torch.randint(2**62, ())) if self._moves else 0
        for place, move in self._moves:
            try:
                move(canvas, Rng(mix(seed, self.streams[place])))
            except DecodeError:
                raise
            except Exception as error:
                given = f"an image of {canvas.width}×{canvas.height}"
                raise self._failure(place, picture.name, given, error) from error
            watch.record(self.stages[place])
        return canvas.pixels(), target and target | {"boxes": canvas.boxes}

    def middle_here(self, handover: Handover, watch: StageTimer) -> Made:
        if handover.seed is None:
            return self.middle(handover, watch)
        with seeded_globals(handover.seed):
            return self.middle(handover, watch)

    def middle(self, handover: Handover, watch: StageTimer, entering: Callable[[int], object] = int) -> Made:
        """Given a seed, it leaves the global generators changed. `entering` hears each step's place."""
        given, target, seed, name = handover
        if isinstance(given, EncodedImage):
            image = given.upright()
        else:
            image = as_pil(given) if given.dtype == torch.uint8 else given.contiguous().clone()
        watch.record(DECODING)
        if target is not None:
            target = target | {"boxes": tracked(target["boxes"], size_of(image) or (0, 0))}
        for place in [*self._conversions, *range(self._middle_start, len(self.steps))]:
            if place == self._tail_start and _is_uint8_rgb(image):
                return Made(as_tensor(image), target and settled(target, size_of(image)), pending=True)
            entering(place)
            if seed is not None:
                seed_globals(mix(seed, self.streams[place]))  # so that no step shifts another's draws
            image, target = self._step(place, image, target, name)
            watch.record(self.stages[place])
        target = target and settled(target, size_of(image))
        if self._gives_tensors and isinstance(image, Image.Image) and _is_uint8_rgb(image):
            return Made(as_tensor(image), target, pending=True)
        return Made(self._plain(image) if self._gives_tensors else image, target, pending=False)

    def _step(self, place: int, image: Any, target: Target | None, name: str) -> adapters.Sample:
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
