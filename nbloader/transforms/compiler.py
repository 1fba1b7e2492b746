"""Compiles a transform to operations, and applies it to a sample in three stages.

The head runs on a thread. It draws the first crops and resizes, and decodes only what they need. The unfused
stage runs from the first step that we do not know to the last, in a worker, since such steps draw from the
global generators. The tail runs the rest on a thread again, and writes the image into its batch.
"""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from nbloader.decode.forms import as_float, as_rgb, describe, size_of
from nbloader.decode.image import EncodedImage
from nbloader.errors import DecodeError, Note, OptionError, warn
from nbloader.options.spec import HELD_OUT, LoaderSpec
from nbloader.randomness import Rng, mix, seed_globals
from nbloader.sample import BatchBuffer, Column, FieldKind, Sample
from nbloader.timing import DECODING, StageTimer
from nbloader.transforms import adapters, jit, notes
from nbloader.transforms.builders import Context
from nbloader.transforms.evaluation import view_transforms
from nbloader.transforms.failures import UserCodeError
from nbloader.transforms.fused import TO_UNIT_RANGE, FusedImage, Scaling
from nbloader.transforms.operations import Convert, Normalize, Operation
from nbloader.transforms.steps import (
    Letterbox,
    ViewTransforms,
    every_step,
    flatten,
    is_albumentations,
    is_image_processor,
    name_of,
)
from nbloader.transforms.table import (
    Effect,
    is_random,
    known,
    leaves_followers_behind,
    operations_for,
)
from nbloader.transforms.targets import Followers

#: Operations, each with the place of its step.
Operations = list[tuple[int, Operation]]


class ViewPlan(NamedTuple):
    """The part of a compiled transform that makes one view."""

    head: Operations
    unfused: range  # the places from the first unfused step to the last
    tail: Operations
    ending: Operations  # the conversions at the very end
    scaling: Scaling  # what they do to an 8-bit image
    places: range
    keeps_rgb: bool  # A list of steps stays RGB, whereas a Compose gives what it would give anywhere.


def compile_transform(
    transform: Any, spec: LoaderSpec, split: str | None, *, boxes: bool = False, stored_masks: bool = False
) -> "CompiledTransform":
    """Compiles a dataset's transform, with the options that bear on it. No kernel is compiled here."""
    views = None if split in HELD_OUT else spec.views
    if spec.views is not None and (boxes or stored_masks or spec.masks):
        raise OptionError(
            f"views does not combine with {'boxes' if boxes else 'masks'}, since each view needs its own. "
            f"Leave views out, or {'pass labels=' + repr('none') if boxes else 'the masks'}."
        )
    if isinstance(views, list | tuple):
        transform = view_transforms(spec) if transform is None else transform
        if [type(step) for step in flatten(transform)] != [ViewTransforms]:
            raise OptionError(
                "A list of views does not combine with transform, since each view has its own. "
                "Leave transform out, or give views a number."
            )
    compiled = CompiledTransform(
        transform,
        spec.exact,
        spec.dtype,
        views=views if isinstance(views, int) else None,
        is_rgb=spec.mode == "rgb",
        boxes=boxes,
        stored_masks=stored_masks,
        unwraps=not (spec.collate_fn or spec.batch_transform),
    )
    compiled.loaded_with = spec, split
    return compiled


class CompiledTransform:
    """A transform as fused operations and unfused steps. Any thread may apply it.

    Between its stages, a sample's image is a list that holds each view's seed and its image so far.
    """

    def __init__(
        self,
        transform: Any,
        exact: bool = False,
        dtype: torch.dtype = torch.float32,
        *,
        views: int | None = None,
        is_rgb: bool = True,
        boxes: bool = False,
        stored_masks: bool = False,
        unwraps: bool = True,
    ) -> None:
        self.steps: list[Any] = []
        self.dtype = dtype
        #: The options and the split, for `notes`.
        self.loaded_with: tuple[LoaderSpec, str | None] | None = None
        self._exact, self._boxes, self._stored_masks, self._unwraps = exact, boxes, stored_masks, unwraps
        self._uses_kernels = not exact and transform is not None and jit.why_unavailable() is None
        self._gives_tensors = transform is not None
        self._operations: list[list[Operation] | None] = []  # for each step; None where it is not fused
        self._checked = False

        steps = flatten(transform)
        is_listed = len(steps) == 1 and isinstance(steps[0], ViewTransforms)
        self._plans = [self._plan(each, is_rgb) for each in (steps[0].views if is_listed else [transform])]
        self._plans *= views or 1
        self._gives_list = is_listed or views is not None
        self.stages = [f"{place + 1}. {name_of(step)}" for place, step in enumerate(self.steps)]
        self.streams = list(range(len(self.steps)))  # which of a seed's streams each step draws from
        self.needs_workers = None in self._operations
        #: Whether images with boxes come out at one size, to be stacked.
        self.letterboxes = any(isinstance(step, Letterbox) for step in self.steps)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"loaded_with": None}  # The options can hold a large table.

    @property
    def fused(self) -> list[str]:
        return [name_of(step) for step, built in zip(self.steps, self._operations, strict=True) if built]

    @property
    def unfused(self) -> list[str]:
        return list(map(name_of, self._unfused_steps()))

    def describe_step(self, place: int) -> str:
        return f"Step {place + 1} of the transform, {name_of(self.steps[place])},"

    @cached_property
    def notes(self) -> list[Note]:
        """What the card and `loader.notes` say of the transform."""
        found = [] if self._exact else list(notes.about_speed(self._unfused_steps()))
        if self.loaded_with:
            spec, split = self.loaded_with
            found += notes.about_options(self.steps, spec, split, boxes=self._boxes)
            mask_files = bool(spec.masks) and not self._boxes
            if self._boxes or mask_files or self._stored_masks:
                found += notes.about_followers(
                    self.steps, boxes=self._boxes, mask_files=mask_files, stored_masks=self._stored_masks
                )
        return list({note.text: note for note in found}.values())

    @cached_property
    def _draws(self) -> bool:
        """Whether a fused step is random. If none is, the global generator is left to the unfused steps."""
        fused = [step for step, built in zip(self.steps, self._operations, strict=True) if built]
        rows = [(step, row) for step in every_step(fused) if (row := known(step))]
        return any(row.effect is Effect.HOLDS or is_random(step, row) for step, row in rows)

    def _unfused_steps(self) -> list[Any]:
        return [step for step, built in zip(self.steps, self._operations, strict=True) if not built]

    # Compiling

    def _plan(self, transform: Any, is_rgb: bool) -> ViewPlan:
        first, keeps_rgb = len(self.steps), is_rgb and isinstance(transform, list | tuple)
        context = Context(Image.Image, keeps_rgb, self._uses_kernels)
        for step in flatten(transform):
            is_left = self._exact or (self._boxes and leaves_followers_behind(step))
            built = None if is_left else operations_for(step, context)
            self.steps.append(step)
            self._operations.append(built)
            context = context._replace(form=_form_after(step, built, context.form))

        places = range(first, len(self.steps))
        unknown = [place for place in places if self._operations[place] is None]
        unfused = range(unknown[0], unknown[-1] + 1) if unknown else range(first, first)
        head, tail = self._between(first, unfused.start), self._between(unfused.stop, places.stop)
        ending = _ending(tail)
        tail = tail[: len(tail) - len(ending)]
        if not unknown:  # Kernels wait for the tail, so that an image's floats stay in the processor's cache.
            while tail and (row := known(self.steps[tail[0][0]])) and not row.needs_kernels:
                head.append(tail.pop(0))
        scaling = next((each.of_levels for _, each in ending if isinstance(each, Normalize)), TO_UNIT_RANGE)
        return ViewPlan(head, unfused, tail, ending, scaling, places, keeps_rgb)

    def _between(self, start: int, stop: int) -> Operations:
        return [(place, each) for place in range(start, stop) for each in self._operations[place] or ()]

    # The three stages

    def apply_head(self, sample: Sample, timer: StageTimer) -> None:
        """Runs the first fused steps. The image is still encoded when it starts."""
        encoded, seed, plans = sample.fields["image"], sample.seed, self._plans
        if len(sample.kinds) > 1 and not self._checked:
            self._check(sample)
        if seed is None:
            seed = int(torch.randint(2**62, ())) if self._draws else 0
        if len(plans) > 1:
            encoded = _keeping(encoded)
        decodes = not self.needs_workers or any(plan.head or not plan.unfused for plan in plans)
        views = []
        for view, plan in enumerate(plans):
            own_seed, image = _of_view(seed, view), encoded
            # An image that need not be decoded here travels lighter to its worker as bytes.
            if decodes or encoded.is_decoded or sample.fields["image"].keep:
                image = FusedImage(encoded, self._uses_kernels, timer)
                image.may_shrink = len(plans) == 1  # Views of different sizes share one decode.
                timer.record(DECODING)
                self._run(plan.head, image, own_seed, sample, timer)
                image.decode()
                if self.needs_workers:
                    image.compact()
            views.append((own_seed, image))
        sample.fields["image"] = views

    def apply_unfused(
        self, sample: Sample, timer: StageTimer, entering: Callable[[int], object] = int
    ) -> None:
        """Runs the steps that need a worker. Given a seed, it leaves the global generators changed.

        `entering` hears each step's place.
        """
        views, made = sample.fields["image"], []
        shared = _keeping(views[0][1]) if len(views) > 1 and isinstance(views[0][1], EncodedImage) else None
        for plan, (seed, image) in zip(self._plans, views, strict=True):
            if isinstance(image, EncodedImage):
                image = FusedImage(shared or image, self._uses_kernels)
                image.decode()
                timer.record(DECODING)
            if plan.unfused:
                image = self._run_from_unfused(plan, image, seed, sample, timer, entering)
            made.append((seed, image))
        sample.fields["image"] = made

    def apply_tail(self, sample: Sample, timer: StageTimer, buffer: BatchBuffer | None = None) -> None:
        """Finishes the image, in the batch's buffer where it fits. It stays pending only for a device."""
        images, can_wait = [], buffer is not None and buffer.keeps_uint8
        for plan, (seed, image) in zip(self._plans, sample.fields["image"], strict=True):
            if type(image) is not FusedImage:
                can_wait = False
            else:
                if plan.tail:
                    self._run(plan.tail, image, seed, sample, timer)
                can_wait &= self._end(plan, image, sample, timer)
            images.append(image)
        if len(sample.kinds) > 1:
            self._settle(sample, _size(images[0]))
        if can_wait and buffer:
            columns = [_column(buffer, view, image, torch.uint8) for view, image in enumerate(images)]
            sample.pending = all(columns)
        for view, image in enumerate(images):
            if sample.pending and (column := columns[view]):
                image.write_levels(column.array[sample.slot])
                images[view] = column.rows[sample.slot]
            else:
                images[view] = self._finished(image, view, sample, buffer)
        sample.fields["image"] = images if self._gives_list else images[0]

    def to_float(self, pixels: torch.Tensor, view: int = 0) -> torch.Tensor:
        """Finishes a pending image, or a batch of them on any device. It always computes in float32."""
        return self._plans[view].scaling.apply(pixels.to(torch.float32, copy=True)).to(self.dtype)

    # Running steps

    def _run(
        self, operations: Operations, image: FusedImage, seed: int, sample: Sample, timer: StageTimer
    ) -> None:
        """Applies operations to the image, and then their moves to whatever follows it."""
        followers = self._followers(sample, image) if len(sample.kinds) > 1 else None
        image.moves = [] if followers else None
        seed, streams, stages = mix(seed), self.streams, self.stages
        for place, operation in operations:
            try:
                operation(image, Rng(mix(seed ^ streams[place])))
            except (DecodeError, MemoryError):
                raise
            except Exception as error:
                raise self._failure(
                    place, sample, f"an image of {image.width}×{image.height}", error
                ) from error
            timer.record(stages[place])
        if followers:
            followers.follow(image.moves or ())
            image.moves = None

    def _run_from_unfused(
        self,
        plan: ViewPlan,
        image: Any,
        seed: int,
        sample: Sample,
        timer: StageTimer,
        entering: Callable[[int], object],
    ) -> Any:
        """Returns a `FusedImage` for the tail. If a step gives what none can hold, runs the tail too."""
        for place in range(plan.unfused.start, plan.places.stop):
            is_fusable = self._operations[place] and (
                isinstance(image, FusedImage) or FusedImage.can_hold(image)
            )
            if is_fusable and not isinstance(image, FusedImage):
                image = FusedImage(image, self._uses_kernels)
            if is_fusable and place == plan.unfused.stop:
                return image
            entering(place)
            if is_fusable:
                self._run(self._between(place, place + 1), image, seed, sample, timer)
                continue
            if sample.seed is not None:
                seed_globals(mix(seed, self.streams[place]))  # So no step shifts another's draws.
            image = self._call(place, plan, image, sample, timer)
            timer.record(self.stages[place])
        if (
            isinstance(image, Image.Image)
            and plan.unfused.stop == plan.places.stop
            and FusedImage.can_hold(image)
        ):
            return FusedImage(image, self._uses_kernels)  # Its levels travel lighter than floats.
        return self._plain(image.export() if isinstance(image, FusedImage) else image)

    def _call(self, place: int, plan: ViewPlan, image: Any, sample: Sample, timer: StageTimer) -> Any:
        step, followers = self.steps[place], self._followers(sample, image) if len(sample.kinds) > 1 else None
        finished = partial(_record_inner, timer, self.stages[place])
        # Albumentations takes an array, which is quicker to get without making a PIL image first.
        if isinstance(image, FusedImage) and not (image.is_pillow and is_albumentations(step)):
            image = image.export()
        try:
            result = adapters.call(
                step, image, followers, among_others=len(plan.places) > 1, finished=finished
            )
            if result is None:
                raise TypeError("It returned None. End it with a return of the image.")
            if self._unwraps and place == plan.places[-1] and is_image_processor(step):
                result = adapters.pixel_values(result)
        except MemoryError:
            raise
        except (Exception, SystemExit) as error:
            given = describe(image.export() if isinstance(image, FusedImage) else image)
            raise self._failure(place, sample, given, error) from error
        return as_rgb(result) if plan.keeps_rgb else result

    def _failure(self, place: int, sample: Sample, given: str, error: BaseException) -> Exception:
        if _is_out_of_memory(error):
            return MemoryError(
                f"There is not enough memory to transform {sample.url}. Free some, or lower num_workers."
            )
        return UserCodeError.of(
            f"{self.describe_step(place)} failed on {sample.url}. It was given {given}.", error
        )

    # Masks and boxes

    def _check(self, sample: Sample) -> None:
        has_mask_file = bool(sample.names(FieldKind.MASK)) and not self._stored_masks
        notes.require_following(self.steps, boxes=bool(sample.names(FieldKind.BOXES)), mask=has_mask_file)
        self._checked = True

    def _followers(self, sample: Sample, image: Any) -> Followers:
        return Followers(sample, _size(image), optional=self._stored_masks)

    def _settle(self, sample: Sample, size: tuple[int, int] | None) -> None:
        followers = Followers(sample, size, optional=self._stored_masks)
        followers.settle(size)
        if followers.mask is None and sample.names(FieldKind.MASK):
            warn(
                "A step changed the image's size and left its stored mask behind. Use steps of "
                "torchvision.transforms.v2, or a function that takes and returns (image, mask)."
            )

    # Finishing

    def _end(self, plan: ViewPlan, image: FusedImage, sample: Sample, timer: StageTimer) -> bool:
        """Applies the last conversions. Returns whether `to_float` could stand for them."""
        if not self._gives_tensors:
            return False
        is_due = plan.ending or image.form is Image.Image
        if (
            is_due
            and image.has_levels
            and image.scaling is None
            and plan.scaling.channels in (1, image.channels)
        ):
            image.scaling = plan.scaling
            return True
        self._run(plan.ending, image, 0, sample, timer)
        return False

    def _finished(self, image: Any, view: int, sample: Sample, buffer: BatchBuffer | None) -> Any:
        if type(image) is FusedImage:
            if not self._gives_tensors:
                return image.export()
            if image.scaling is None and image.has_levels:
                image = image.export().as_subclass(torch.Tensor)
            else:
                column = _column(buffer, view, image, self.dtype) if buffer else None
                return self._floats(image, column, sample.slot)
        is_chw = isinstance(image, torch.Tensor) and image.ndim >= 3
        return buffer.put(sample, "image", image, view) if buffer and is_chw else image

    def _floats(self, image: FusedImage, column: Column | None, slot: int) -> torch.Tensor:
        if column and self.dtype is torch.float32 and column.array.flags.c_contiguous:
            image.write_floats(column.array[slot])
            return column.rows[slot]
        floats = np.empty((image.channels, image.height, image.width), np.float32)
        image.write_floats(floats)
        tensor = torch.from_numpy(floats)
        return column.rows[slot].copy_(tensor) if column else tensor.to(self.dtype)

    def _plain(self, image: Any) -> Any:
        """Returns plain tensors of the loader's dtype, also where a step gives several images."""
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


def _form_after(step: Any, built: list[Operation] | None, form: type | None) -> type | None:
    """Returns the class of the image after a step, where that can be told."""
    if built is None:
        return None
    for operation in built:
        if isinstance(operation, Convert):
            form = operation.form_after(form)
    becomes_tensor = type(step).__name__ in ("Normalize", "RandomErasing") and form is Image.Image
    return torch.Tensor if becomes_tensor else form


def _ending(operations: Operations) -> Operations:
    """Returns the conversions to normalised floats with which the operations end, if they do."""
    first, scales = len(operations), False
    for _, operation in reversed(operations):
        if isinstance(operation, Normalize) and not scales:
            scales = True
        elif isinstance(operation, Convert) and operation.dtype is not torch.uint8:
            scales |= operation.dtype is torch.float32
        else:
            break
        first -= 1
    return operations[first:] if scales else []


def _of_view(seed: int, view: int) -> int:
    return mix(seed, -view) if view else seed


def _keeping(image: EncodedImage) -> EncodedImage:
    """Returns the image, or a copy that is not the memory cache's, such that it decodes only once."""
    if not image.keep:
        image = copy.copy(image)
        image.keep = True
    return image


def _size(image: Any) -> tuple[int, int] | None:
    return (image.width, image.height) if isinstance(image, FusedImage) else size_of(image)


def _column(buffer: BatchBuffer, view: int, image: FusedImage, dtype: torch.dtype) -> Column | None:
    return buffer.column("image", view, (image.channels, image.height, image.width), dtype)


def _record_inner(timer: StageTimer, stage: str, inner: str) -> None:
    timer.record(f"{stage}: {inner}")


def _is_out_of_memory(error: BaseException) -> bool:
    """torch and OpenCV have no error of their own for a failed allocation on the host."""
    is_allocators = isinstance(error, RuntimeError) and "DefaultCPUAllocator" in str(error)
    return is_allocators or (type(error).__module__ == "cv2" and "Insufficient memory" in str(error))
