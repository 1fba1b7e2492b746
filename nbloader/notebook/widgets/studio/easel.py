"""The studio's pictures. This is the work of its thread."""

import io
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from nbloader.errors import BatchError
from nbloader.notebook.widgets.jobs import Job
from nbloader.notebook.widgets.studio.histogram import histogram
from nbloader.notebook.widgets.studio.parallel import in_parallel
from nbloader.notebook.widgets.studio.steps import Step
from nbloader.notebook.widgets.studio.subject import Original, Sample, Subject
from nbloader.randomness import Rng, mix
from nbloader.reports import markup, scaling, tiles
from nbloader.reports.entries import entries_in
from nbloader.reports.labelling import LegibleNames, labelled_tile
from nbloader.reports.shapes import shapes
from nbloader.transforms.steps import normalization_of

ORIGINALS, VARIANTS = 4, 4
SIDE = 139
_STEP_COLUMNS, _STEP_SIDE = 3, 235
_HISTOGRAM_SIDE = 64  # about this many pixels each way are counted of each sample


class Request(NamedTuple):
    steps: list[Step]
    only_class: int | None
    images: int  # how often new images were asked for
    draws: int  # and new draws
    followed: int | None  # which original to show after each step, in place of the grid


@dataclass
class Painting:
    tiles: list[tiles.Tile]
    sheet: Image.Image
    jpeg: bytes  # a tenth of a PNG's time and bytes, which matters while a slider moves
    histogram: markup.Html
    rows: list[int]
    size: tuple[int, int]  # of the first sample
    remarks: list[str]


class Easel:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._fetched: tuple[object, list[Original], list[str]] = None, [], []

    def paint(self, request: Request, job: Job) -> Painting:
        originals, remarks = self._originals(request, job)
        steps, names = [step for step in request.steps if step.is_on], LegibleNames(self._subject.classes)
        if request.followed is None:
            shown, samples = self._grid(originals, steps, request.draws, names, job)
            sheet = tiles.sheet(shown, 1 + VARIANTS, SIDE)
        else:
            original = originals[min(request.followed, len(originals) - 1)]
            shown, samples = self._after_each_step(original, steps, request.draws, names, job)
            sheet = tiles.sheet(shown, _STEP_COLUMNS, _STEP_SIDE)
        sheet.save(jpeg := io.BytesIO(), "JPEG", quality=92, subsampling=0)
        sizes = list(dict.fromkeys(scaling.hwc(_first_image(sample)).shape[:2] for sample in samples))
        remarks = remarks + [f"{number} is {name}." for number, name in names.legend.items()]
        if len(sizes) > 1 and originals[0].target is None:
            remarks.append("The samples differ in size, so they stack into no batch. Add a crop or a resize.")
        rows = [original.row for original in originals]
        counted = histogram([_model_values(sample) for sample in samples], sizes)
        return Painting(shown, sheet, jpeg.getvalue(), counted, rows, sizes[0], remarks)

    def _originals(self, request: Request, job: Job) -> tuple[list[Original], list[str]]:
        subject, wanted, fetched = self._subject, (request.only_class, request.images), self._fetched
        if fetched[0] != wanted:
            rows = subject.rows if request.only_class is None else subject.rows_of(request.only_class)
            if not len(rows):
                raise BatchError("This loader has no image of that class. Choose another.")
            chosen, found = _spread(rows, request.images), []
            job.report("Fetching images", 0, len(chosen))
            for each in subject.originals(chosen, _STEP_SIDE, job):
                found.append(each)
                job.report("Fetching images", len(found), len(chosen))
            originals = [each for each in found if isinstance(each, Original)]
            fetched = self._fetched = wanted, originals, [each for each in found if isinstance(each, str)]
        if not fetched[1]:
            raise BatchError(f"{fetched[2][0]} So are the others. Try New images.")
        return fetched[1:]

    def _grid(
        self, originals: list[Original], steps: list[Step], draws: int, names: LegibleNames, job: Job
    ) -> tuple[list[tiles.Tile], list[Sample]]:
        make, done = self._subject.maker(steps, job), count()
        cells = [(original, variant) for original in originals for variant in range(VARIANTS)]

        def draw(cell: tuple[Original, int]) -> tuple[tiles.Tile, Sample]:
            original, variant = cell
            job.report("Drawing", next(done), len(cells))
            sample = make(original, seed_of(original.row, draws, variant))
            return _tile(sample, steps, names, SIDE), sample

        drawn, shown = in_parallel(draw, cells), []
        for row, original in enumerate(originals):
            shown.append(_original_tile(original, names, SIDE))
            shown += [tile for tile, _ in drawn[row * VARIANTS : (row + 1) * VARIANTS]]
        return shown, [sample for _, sample in drawn]

    def _after_each_step(
        self, original: Original, steps: list[Step], draws: int, names: LegibleNames, job: Job
    ) -> tuple[list[tiles.Tile], list[Sample]]:
        """It is the grid's first augmentation of this original that comes about."""
        seed = seed_of(original.row, draws, 0)

        def draw(length: int) -> tuple[tiles.Tile, Sample]:
            job.report("Drawing", length, len(steps))
            sample = self._subject.maker(steps[:length], job)(original, seed)
            title = f"{length}. {steps[length - 1].label}" if steps else "no steps"
            return _tile(sample, steps[:length], names, _STEP_SIDE)._replace(title=title), sample

        drawn = in_parallel(draw, range(bool(steps), len(steps) + 1))
        return [_original_tile(original, names, _STEP_SIDE), *(tile for tile, _ in drawn)], [drawn[-1][1]]


def seed_of(row: int, draws: int, variant: int) -> int:
    return mix(draws, row, variant)


def _spread(rows: np.ndarray, turn: int) -> list[int]:
    """A row from each of several equal stretches, so that data sorted by class show several classes."""
    stretches = np.array_split(rows, min(ORIGINALS, len(rows)))
    draws = Rng(len(rows))
    return [int(each[(draws.below(len(each)) + turn * _stride(len(each))) % len(each)]) for each in stretches]


def _stride(length: int) -> int:
    """A step that visits every row before any comes again."""
    return next(step for step in range(int(length * 0.618), length + 2) if np.gcd(step, length) == 1)


def _original_tile(original: Original, names: LegibleNames, side: int) -> tiles.Tile:
    tile = labelled_tile(original.thumbnail, original.label, names, side, original.key)
    return tile._replace(title=f"original: {tile.title}".rstrip(": "))


def _first_image(sample: Sample) -> Any:
    """A transform may give several views."""
    for entry in entries_in(sample.image, 1):
        return entry.image
    raise BatchError(f"The transform gives {shapes(sample.image):.200}, which holds no image to draw.")


def _tile(sample: Sample, steps: list[Step], names: LegibleNames, side: int) -> tiles.Tile:
    values = scaling.hwc(_first_image(sample))
    if values.dtype != np.uint8:
        known = normalization_of([step.core for step in steps])
        values = (scaling.undoing(known) if known else scaling.guessed([values])).colours(values)
    return labelled_tile(np.ascontiguousarray(values), sample.target, names, side)


def _model_values(sample: Sample) -> np.ndarray:
    """HWC, thinned out."""
    if sample.finish is None:
        values = scaling.hwc(_first_image(sample))
        stride = max(min(values.shape[:2]) // _HISTOGRAM_SIDE, 1)
        return values[::stride, ::stride]
    stride = max(min(sample.image.shape[1:]) // _HISTOGRAM_SIDE, 1)
    return scaling.hwc(sample.finish(sample.image[:, ::stride, ::stride]))
