"""Reads captions that lie in a text file beside each image, as a.txt beside a.jpg.

Tools for OCR write a line's text into a.gt.txt, beside a.png or a.bin.png.
"""

import re

import numpy as np

from nbloader.sources.keys.label_file import LabelFile
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.keys.namesakes import stem_of, stems_at
from nbloader.sources.model.columns import object_array
from nbloader.sources.model.labels import Texts
from nbloader.sources.model.reading import Annotations, Fit, Holds, ReadOptions, Recognition
from nbloader.sources.readers.file_per_image import image_rows_of, origin_notes

NAME = "a caption in a text file for each image"
SUFFIXES = (".txt", ".caption")


def recognise(file: LabelFile, source: ListedSource) -> Recognition | None:
    if file.suffix not in SUFFIXES or _name_of_image(stem_of(file.name), source) is None:
        return None
    # The labels of detectors are mostly numbers, and a caption is mostly words.
    parts = re.split(r"[\s,;]+", file.head.strip())
    words = [part for part in parts if re.search(r"[^\W\d_eE]", part)]
    if 2 * len(words) <= len(parts) or file.head.startswith(("{", "<", "#")):
        return None
    return Recognition(Fit.BY_SYNTAX, Holds.CAPTIONS)


def read(named: NamedFiles, source: ListedSource, options: ReadOptions) -> list[Annotations]:
    """Gives an entry to each line, since some sets have several captions for an image."""
    named = named.ending_in(*SUFFIXES) or named
    stems = stems_at(named.files, named.rows)
    stems = {row: _name_of_image(stem, source) or stem for row, stem in stems.items()}
    images = image_rows_of(named, source, stems)
    names, rows, captions = [], [], []
    for image, file in zip(images.tolist(), named.texts(), strict=True):
        for caption in [line for _, line in file.filled_lines()] or [""]:
            names.append(file.name)
            rows.append(image)
            captions.append(caption)
    return [
        Annotations(
            names,
            Texts(object_array(captions)),
            names.__getitem__,
            rows=np.array(rows, np.int64),
            notes=origin_notes(named, len(named), "caption file"),
        )
    ]


def _name_of_image(stem: str, source: ListedSource) -> str | None:
    """Returns the name of the image that a text file belongs to, or None if the source has none."""
    if source.matcher.knows(stem):
        return stem
    if not stem.endswith(".gt"):
        return None
    line = stem.removesuffix(".gt")
    return next(filter(source.matcher.knows, [line, f"{line}.nrm", f"{line}.bin"]), None)
