"""Reads a few of a source's images, and notes where their depth or bands do not fit the options."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nbloader.decode.depth import DepthSurvey
from nbloader.decode.image import DecodeOptions, EncodedImage
from nbloader.errors import DecodeError, ReadError
from nbloader.options.spec import LoaderSpec
from nbloader.resources import result_of
from nbloader.sources.index import Index, Splits
from nbloader.sources.notes import Note
from nbloader.storage.listing import ObjectRef
from nbloader.storage.store import Store

#: Files with these endings hold at most 8 bits of three bands and alpha, so they are never read for this.
_PLAIN_SUFFIXES = (
    ".jpg",
    ".jpeg",
    ".jpe",
    ".jfif",
    ".mpo",
    ".webp",
    ".bmp",
    ".gif",
    ".avif",
    ".heic",
    ".heif",
)
_KEYS_LOOKED_AT = 200
_FIRST_SAMPLE, _WHOLE_SAMPLE = 4, 16
_MOST_BYTES = 48 * 2**20


def with_depth_notes(found: Splits, spec: LoaderSpec) -> Splits:
    """Gives every split the same notes and the same reading of float TIFFs, from one sample of them all."""
    options = DecodeOptions.of(spec)
    looks_at_all = spec.decoder is not None or spec.value_range is not None
    chosen = [
        (index, row)
        for index in found.values()
        for row in spread(len(index), _KEYS_LOOKED_AT)
        if looks_at_all
        or not (index.key(row) + getattr(index, "image_suffix", "")).lower().endswith(_PLAIN_SUFFIXES)
    ]
    chosen = [chosen[at] for at in spread(len(chosen), _WHOLE_SAMPLE)]
    first = [chosen[at] for at in spread(len(chosen), _FIRST_SAMPLE)]
    survey = DepthSurvey(options)
    # Most PNGs are plain, which a few of them show.
    if _add(survey, first, options):
        _add(survey, [each for each in chosen if each not in first], options)
    notes = [Note(*finding) for finding in survey.findings()]
    if not notes:
        return found
    return {
        split: replace(index, notes=(*index.notes, *notes), eight_bit_tiffs=survey.eight_bit_tiffs)
        for split, index in found.items()
    }


def _add(survey: DepthSurvey, samples: list[tuple[Index, int]], options: DecodeOptions) -> bool:
    """Surveys samples, and tells whether any could be deep."""
    by_ref, is_deep = {index.ref(row): (index, row) for index, row in samples}, False
    for ref, data in read_sample(samples[0][0].store, list(by_ref)) if samples else ():
        index, row = by_ref[ref]
        with suppress(DecodeError):
            is_deep |= survey.add(
                EncodedImage(index.url(row), index.unpack(row, data)[0], options), index.key(row)
            )
    return is_deep


def spread(count: int, most: int) -> list[int]:
    """Returns up to `most` positions among `count`, evenly apart."""
    return np.linspace(0, count - 1, min(count, most)).round().astype(int).tolist()


def read_sample(store: Store, refs: Sequence[ObjectRef]) -> Iterator[tuple[ObjectRef, bytes]]:
    """Reads as many of the objects as a small budget of bytes allows, and at least one."""
    sizes = np.cumsum([ref.size if ref.span is None else ref.span[1] - ref.span[0] for ref in refs])
    refs = refs[: max(int((sizes <= _MOST_BYTES).sum()), 1)]
    # Fetching a span would bring its whole shard into the disk cache.
    reads = [(ref, store.peek(ref) if ref.span else store.fetch(ref)) for ref in refs]
    try:
        for ref, read in reads:
            with suppress(ReadError, DecodeError):  # Loading it will say what is wrong.
                yield ref, result_of(read)
    finally:
        for _, read in reads:
            read.cancel()
