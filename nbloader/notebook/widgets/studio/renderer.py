"""Makes the samples that the studio shows. All of this runs on a job's threads."""

import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
import torch

from nbloader.delivery.batches import structure
from nbloader.errors import BatchError, NbloaderError
from nbloader.machine import usable_cores
from nbloader.notebook.widgets.jobs import Job
from nbloader.notebook.widgets.studio.adapters import DatasetAdapter, FormProbe, Original
from nbloader.notebook.widgets.studio.pictures import TileSheet, histograms
from nbloader.notebook.widgets.studio.steps import MOST_CHANNELS, ImageForm, Step, StepRules
from nbloader.randomness import Rng, mix
from nbloader.reports import markup, scaling, tiles
from nbloader.reports.entries import entries_in
from nbloader.reports.labelling import labelled_tile
from nbloader.resources import start_threads
from nbloader.transforms.steps import normalization_of

ORIGINALS, VARIANTS = 4, 4
SIDE = 139
_STEP_COLUMNS, _STEP_SIDE = 3, 235
_MOST_THREADS = 8

_HISTOGRAM_SIDE = 64  # About this many pixels each way are counted of each sample.


class RenderSettings(NamedTuple):
    """Says what to draw."""

    steps: list[Step]
    only_class: int | None
    images: int  # how often new images were asked for
    draws: int  # and new draws
    followed: int | None  # which original to show after each step, in place of the grid


@dataclass
class Rendering:
    """Holds what was drawn."""

    sheet: TileSheet
    jpeg: bytes
    histogram: markup.Html
    rows: list[int]
    size: tuple[int, int]  # the least height and width of the samples
    remarks: list[str]


class _ReducedSample(NamedTuple):
    """Holds what is kept of a sample, which itself may take hundreds of megabytes."""

    pixels: np.ndarray  # HWC with three channels: bytes, or for deep images floats that are not normalised
    size: tuple[int, int]
    values: np.ndarray  # a row for each channel, of some of the pixels that the model gets
    boxes: Any
    mask: Any


class Renderer:
    """Draws one dataset under any steps. It reads the originals only when other images are asked for."""

    def __init__(self, adapter: DatasetAdapter) -> None:
        self.rules: StepRules | None = None
        self._adapter = adapter
        self._probed: list[Any] | None = None  # the fixed steps that `rules` knows in full
        self._fetched: tuple[object, list[Original], list[str]] = None, [], []

    def render(self, settings: RenderSettings, job: Job) -> Rendering:
        originals, remarks = self._originals(settings, job)
        steps = [step for step in settings.steps if step.is_on]
        self._probe(originals, steps, job)
        if settings.followed is None:
            samples = self._grid(originals, steps, settings.draws, job)
            drawn, caption = self._tiles(samples, SIDE)
            shown = []
            for row, original in enumerate(originals):
                shown += [_titled_original(original, SIDE), *drawn[row * VARIANTS : (row + 1) * VARIANTS]]
            sheet = TileSheet(shown, 1 + VARIANTS, SIDE, caption)
        else:
            original = originals[min(settings.followed, len(originals) - 1)]
            samples = self._after_each_step(original, steps, settings.draws, job)
            drawn, caption = self._tiles(samples, _STEP_SIDE)
            titles = [f"{place + 1}. {step.label}" for place, step in enumerate(steps)] or ["no steps"]
            shown = [_titled_original(original, _STEP_SIDE)]
            shown += [tile._replace(title=title) for tile, title in zip(drawn, titles, strict=True)]
            sheet, samples = TileSheet(shown, _STEP_COLUMNS, _STEP_SIDE, caption), samples[-1:]
        sizes = {sample.size for sample in samples}
        remarks = remarks + [f"{number} is {name}." for number, name in self._adapter.names.legend.items()]
        if len(sizes) > 1 and self._adapter.targets != "boxes":
            remarks.append("The samples differ in size, so they stack into no batch. Add a crop or a resize.")
        least = min(height for height, _ in sizes), min(width for _, width in sizes)
        rows = [original.row for original in originals]
        charts = histograms([sample.values for sample in samples], sizes)
        return Rendering(sheet, sheet.jpeg(), charts, rows, least, remarks)

    def _originals(self, settings: RenderSettings, job: Job) -> tuple[list[Original], list[str]]:
        adapter, wanted, fetched = self._adapter, (settings.only_class, settings.images), self._fetched
        if fetched[0] != wanted:
            rows = adapter.rows if settings.only_class is None else adapter.rows_of(settings.only_class)
            if not len(rows):
                raise BatchError("This loader has no image of that class. Choose another.")
            chosen, found = _spread(rows, settings.images), []
            job.report("Fetching images", 0, len(chosen))
            for each in adapter.originals(chosen, (SIDE, _STEP_SIDE), job):
                found.append(each)
                job.report("Fetching images", len(found), len(chosen))
            originals = [each for each in found if isinstance(each, Original)]
            fetched = self._fetched = wanted, originals, [each for each in found if isinstance(each, str)]
        if not fetched[1]:
            raise BatchError(f"{fetched[2][0]} So are the others. Try New images.")
        return fetched[1:]

    def _probe(self, originals: list[Original], steps: list[Step], job: Job) -> None:
        """Learns the image's form after each fixed step, since only running a user's own step tells it."""
        fixed = [step.core for step in steps if not (step.type or step.gives)]
        if self._probed is not None and list(map(id, fixed)) == list(map(id, self._probed)):
            return
        adapter, probes = self._adapter, [FormProbe() for _ in range(len(steps) + 1)]
        watched = [Step(0, probes[0])]
        for step, probe in zip(steps, probes[1:], strict=True):
            watched += [step, Step(0, probe)]
        with suppress(NbloaderError):  # The grid reports a failing step, under its true number.
            make = adapter.maker(watched, job)
            for original in originals:
                make(original, 0)
        forms = [_least_of(probe.seen) for probe in probes]
        after = {id(step.core): form for step, form in zip(steps, forms[1:], strict=True) if not step.type}
        self.rules = StepRules(forms[0], after, adapter.targets, adapter.is_ours)
        self._probed = fixed if all(probe.seen for probe in probes[:-1]) else None

    def _grid(
        self, originals: list[Original], steps: list[Step], draws: int, job: Job
    ) -> list[_ReducedSample]:
        make, done = self._adapter.maker(steps, job), count()
        cells = [(original, variant) for original in originals for variant in range(VARIANTS)]

        def draw(cell: tuple[Original, int]) -> _ReducedSample:
            original, variant = cell
            job.report("Drawing", next(done), len(cells))
            return self._reduced(make(original, seed_of(original.row, draws, variant)), steps, SIDE)

        return _in_parallel(draw, cells)

    def _after_each_step(
        self, original: Original, steps: list[Step], draws: int, job: Job
    ) -> list[_ReducedSample]:
        """Shows how the grid's first augmentation of this original comes about."""

        def draw(length: int) -> _ReducedSample:
            job.report("Drawing", length, len(steps))
            fields = self._adapter.maker(steps[:length], job)(original, seed_of(original.row, draws, 0))
            return self._reduced(fields, steps[:length], _STEP_SIDE)

        return _in_parallel(draw, range(bool(steps), len(steps) + 1))

    def _reduced(self, fields: dict[str, Any], steps: list[Step], side: int) -> _ReducedSample:
        image = _first_image(fields["image"])
        is_chw = isinstance(image, torch.Tensor) and image.ndim == 3 and len(image) <= MOST_CHANNELS
        pixels = scaling.hwc(image[scaling.shown_bands(len(image))] if is_chw else image)
        size, stride = (pixels.shape[0], pixels.shape[1]), max(min(pixels.shape[:2]) // _HISTOGRAM_SIDE, 1)
        if is_chw:
            values = image.detach()[:, ::stride, ::stride].float().cpu().numpy()
        else:
            is_grey = ImageForm.of(image).channels == 1
            values = pixels[::stride, ::stride, : 1 if is_grey else None].transpose(2, 0, 1)
        stride = max(max(size) // (3 * side), 1)
        pixels = pixels[::stride, ::stride]
        if pixels.dtype != np.uint8:
            known = normalization_of([step.core for step in steps])
            if self._adapter.is_ours and self.rules and not self.rules.given.is_bytes:
                mean, std = (
                    np.array(part, np.float32)[scaling.shown_bands(len(part))] for part in known or ([0], [1])
                )
                pixels = pixels * std + mean
            else:
                pixels = (scaling.undoing(known) if known else scaling.guessed([pixels])).colours(pixels)
        mask = fields.get("mask") if self._adapter.targets == "masks" else None
        mask = None if getattr(mask, "shape", ())[-2:] != size else mask[..., ::stride, ::stride].clone()  # type: ignore[index]
        values = values.reshape(len(values), -1).astype(np.float32)
        return _ReducedSample(np.ascontiguousarray(pixels), size, values, fields.get("label"), mask)

    def _tiles(self, samples: list[_ReducedSample], side: int) -> tuple[list[tiles.Tile], str]:
        """Returns a tile for each sample, and a caption. Deep images share one stretch, which that states."""
        deep = [sample.pixels for sample in samples if sample.pixels.dtype != np.uint8]
        stretch = scaling.for_deep(deep, None) if deep else scaling.AS_THEY_ARE
        drawn = []
        for pixels, size, _, boxes, mask in samples:
            zoom = pixels.shape[1] / size[1]
            drawn.append(
                labelled_tile(stretch.colours(pixels), boxes, self._adapter.names, side, "", zoom, mask)
            )
        bands = len(samples[-1].values)
        shown = "" if bands in (1, 3) else f"{'Bands 1 to 3' if bands > 3 else 'Band 1'} of {bands}. "
        return drawn, shown + stretch.caption


def seed_of(row: int, draws: int, variant: int) -> int:
    return mix(draws, row, variant)


def _spread(rows: np.ndarray, turn: int) -> list[int]:
    """Takes a row from each of several equal stretches, so that data sorted by class show several classes."""
    stretches = np.array_split(rows, min(ORIGINALS, len(rows)))
    draws = Rng(len(rows))
    return [int(each[(draws.below(len(each)) + turn * _stride(len(each))) % len(each)]) for each in stretches]


def _stride(length: int) -> int:
    """Returns a stride that visits every row before any comes again."""
    return next(step for step in range(int(length * 0.618), length + 2) if np.gcd(step, length) == 1)


def _least_of(forms: list[ImageForm]) -> ImageForm:
    """Returns the form that the fewest steps work on."""
    return min(forms, key=lambda form: (form.has_levels, form.is_bytes), default=ImageForm("other"))


def _titled_original(original: Original, side: int) -> tiles.Tile:
    tile = original.tiles[side]
    return tile._replace(title=f"original: {tile.title}".rstrip(": "))


def _first_image(result: Any) -> Any:
    """Returns the image in what a transform gave, which may be several views."""
    if isinstance(result, torch.Tensor) and result.ndim == 3:  # Many bands would pass for a stack of images.
        return result
    for entry in entries_in(result, 1):
        return entry.image
    raise BatchError(f"The transform gives {structure(result):.200}, which holds no image to draw.")


def _in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """Returns the results in order, or raises the error of the first item that failed."""
    waiting = enumerate(items)
    results: list[Any] = [None] * len(items)
    failures: dict[int, BaseException] = {}

    def run() -> None:
        for place, item in waiting:
            try:
                results[place] = work(item)
            except BaseException as error:
                failures[place] = error
            if failures:
                return

    threads: list[threading.Thread] = []
    start_threads(run, min(usable_cores(), len(items), _MOST_THREADS), threads)
    for thread in threads:
        thread.join()
    if failures:
        raise failures[min(failures)]
    return results
