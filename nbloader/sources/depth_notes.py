"""Reads a few of a source's images, and notes where their depth or bands do not fit the options."""

from contextlib import suppress
from dataclasses import replace

from nbloader.decode.depth import DepthSurvey
from nbloader.decode.image import DecodeOptions, EncodedImage
from nbloader.errors import DecodeError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.index import Index, Splits
from nbloader.sources.notes import Note
from nbloader.sources.probing import read_sample, spread

#: Files with these endings hold at most 8 bits of three bands and alpha, so they are never read for this.
_PLAIN_SUFFIXES = (
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo"),
    *(".webp", ".bmp", ".gif", ".avif", ".heic", ".heif"),
)
_KEYS_LOOKED_AT = 200
_FIRST_SAMPLE, _WHOLE_SAMPLE = 4, 16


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
    notes += [Note(*finding) for finding in survey.on_not_finite()]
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
