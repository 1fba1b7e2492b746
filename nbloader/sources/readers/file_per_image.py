"""What the formats with a label file for each image share: finding that image, and saying so."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from nbloader.errors import Note
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.keys.namesakes import pair_by_name, stem_of, stems_at
from nbloader.sources.model.reading import NO_FILE, Annotations, Holds


def holds_if_named_as_an_image(holds: Holds, source: ListedSource, *names: str) -> Holds:
    """Returns `holds` where some image has the stem of one of these names."""
    stems = [stem_of(name.replace("\\", "/")) for name in names]
    if any(stem and source.matcher.knows(stem) for stem in stems):
        return holds
    return Holds.NOTHING


def image_rows_of(
    named: NamedFiles, source: ListedSource, stems: Mapping[int, str], stated: Mapping[int, str] | None = None
) -> np.ndarray:
    """Returns the row of each file's image, or NO_FILE. `stems` has that image's name, by the file's row."""
    pairs = pair_by_name(source.files, named.files, stems, source.spec.include, stated=stated)
    image_of = {row: image for image, row in pairs.items()}
    return np.array([image_of.get(row, NO_FILE) for row in named.rows.tolist()], np.int64)


def with_images(
    annotations: Annotations, named: NamedFiles, source: ListedSource, format: str
) -> Annotations:
    """Gives each entry its image. The entries are the named files, and their ids the images that those state.

    A file's own name comes first, since renaming images and their files leaves the stated name behind.
    """
    stems = stems_at(named.files, named.rows)
    names = (id.replace("\\", "/").rpartition("/")[2] for id in annotations.ids)
    stated = dict(zip(stems, names, strict=True))
    rows = image_rows_of(named, source, stems, stated)
    if (rows == NO_FILE).all():
        rows = image_rows_of(named, source, {row: stem_of(name) for row, name in stated.items()}, stated)
    keys = source.files.listing.keys
    return replace(
        annotations,
        ids=[
            stem if row == NO_FILE else keys[row]
            for row, stem in zip(rows.tolist(), stems.values(), strict=True)
        ],
        rows=rows,
        notes=[*origin_notes(named, len(rows), f"{format} file"), *annotations.notes],
    )


def origin_notes(named: NamedFiles, count: int, noun: str) -> Sequence[Note]:
    """Says how many files were read, and where they lie if that is outside the source."""
    where = "" if named.is_inside else f" in {named.files.store.root}"
    return [Note(f"Read {{count}}{where}.", code="label-files", count=count, noun=noun)]
