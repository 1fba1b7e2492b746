"""Reads the driving_log.csv of Udacity's simulator: three cameras, steering, throttle, brake and speed."""

import re
from dataclasses import replace

from nbloader.sources.keys.label_file import LabelFile
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.model.reading import Annotations, Fit, Holds, ReadOptions, Recognition
from nbloader.sources.readers import text_table

NAME = ""  # It is no format to convert labels to.
SUFFIXES = (".csv",)

_CAMERAS = ", *".join(rf"[^,\n]*?({camera}_[\d_]+\.jpg)" for camera in ("center", "left", "right"))
_ROW = re.compile(rf"^{_CAMERAS}(?:, *[-+.\deE]+){{4}}\r?$", re.MULTILINE)
_HEADER = re.compile(r"(?im)^ *(cent\w+) *,[^,\n]*,[^,\n]*, *(\w[^,\n]*?) *,[^\d\n]*$")


def recognise(file: LabelFile, source: ListedSource) -> Recognition | None:
    if file.suffix not in SUFFIXES or "center_" not in file.head:
        return None
    if not any(source.matcher.knows(centre) for centre, _, _ in _ROW.findall(file.head)):
        return None
    return Recognition(Fit.BY_HEADER, Holds.LABELS)


def read(named: NamedFiles, source: ListedSource, options: ReadOptions) -> list[Annotations]:
    """Labels the centre camera's images with the steering angle, unless the options name other columns."""
    centre, steering = "1", "4"
    # The simulator writes no header, but the published sample has one.
    if header := _HEADER.search(named.start(0).head):
        centre, steering = header.groups()
    key, label = options.key_column or centre, options.label_column or (steering,)
    return text_table.read(named, source, replace(options, key_column=key, label_column=label))
