"""Labels from the file or files that `labels` names."""

import os
import re
from collections.abc import Iterator

import numpy as np

from nbloader.errors import SourceError, did_you_mean
from nbloader.options.spec import OPTIONS, LoaderSpec
from nbloader.sources import formats
from nbloader.sources.files import Files, glob_matcher
from nbloader.sources.index import Note
from nbloader.sources.labelled import NO_SPLIT, Labelled, split_of_file
from nbloader.sources.labelling.entries import Entries, joined
from nbloader.sources.labelling.joining import join
from nbloader.sources.labelling.label_file import LabelFile
from nbloader.sources.labelling.matching import Matcher
from nbloader.storage.locations import scheme_of
from nbloader.storage.opening import normalize_source, open_file

_MAY_HOLD_LABELS = re.compile(r"\.(csv|tsv|lst|manifest|jsonl?|ya?ml)$", re.IGNORECASE)
_WELL_KNOWN = re.compile(
    r"(^|/)(data\.yaml|metadata\.(jsonl|csv)|output\.manifest|(instances_.*|.*\.coco)\.json)$"
)


def label_by_file(files: Files, typed: str, spec: LoaderSpec) -> Labelled:
    parts = list(_read_all(files, typed, spec))
    splits = [split for _, split in parts]
    by_name = None
    if len(parts) > 1 and NO_SPLIT not in splits:
        by_name = np.repeat(splits, [len(entries.ids) for entries, _ in parts])
    return join(files, joined([entries for entries, _ in parts]), spec, by_name)


def unused_label_files(files: Files, has_classes: bool) -> list[Note]:
    """Points to files that look like labels, as those are read only when named."""
    pattern = _WELL_KNOWN if has_classes else _MAY_HOLD_LABELS
    keys = [key for key in files.keys(files.others) if pattern.search(key)]
    if not keys:
        return []
    best = min(keys, key=lambda key: (not _WELL_KNOWN.search(key), not re.search("label|train", key), key))
    name = best.rpartition("/")[2]
    typed = name if sum(key.endswith(f"/{name}") for key in keys) > 1 else best
    return [Note(f"If {best} holds the labels, give labels={typed!r}.", keys, warning=True)]


def _read_all(files: Files, typed: str, spec: LoaderSpec) -> Iterator[tuple[Entries, int]]:
    """Each file's entries, matched, and the split that its name gives."""
    matcher = Matcher(files, spec.include)
    for location, row in _locations(files, typed):
        # Looked up afresh: the listing may be a saved one, and label files get edited.
        file = LabelFile.read(*open_file(location, spec), None if row is None else files.listing.keys[row])
        entries = formats.reader_of(file)(file, matcher, spec)
        if not entries.ids:
            raise SourceError(f"{file.url} names no images. Check that it is the label file.")
        if entries.rows is None:
            entries.rows = matcher.match(entries, file)
        how = "" if file.encoding.startswith("utf") else f", read as {file.encoding}"
        entries.notes.insert(0, Note(f"The labels are from {file.key or file.url}{how}."))
        entries.read += [] if row is None else [row]
        yield entries, split_of_file(file.name)


def _locations(files: Files, typed: str) -> list[tuple[str, int | None]]:
    """A path or URI as it is; else a key, a glob or a name within the source. Each with its row there."""
    location, root = normalize_source(typed), files.store.root + "/"
    is_relative = not (
        scheme_of(location) or os.path.isabs(os.path.expanduser(typed)) or os.path.isfile(location)
    )
    if not is_relative and not location.startswith(root):
        return [(location, None)]
    wanted = typed.replace("\\", "/").removeprefix("./") if is_relative else location.removeprefix(root)
    rows = dict(zip(files.keys(files.others), files.others.tolist(), strict=True))
    keys = [wanted] if wanted in rows else list(filter(glob_matcher(wanted), rows))
    if is_relative:
        keys = keys or list(filter(glob_matcher(f"*/{wanted}"), rows))
    if keys or not is_relative:
        return [(files.store.url(key), rows[key]) for key in keys] or [(location, None)]
    hint = did_you_mean(typed, [*OPTIONS["labels"].kind.words, *list(rows)[:1000]])
    raise SourceError(
        f"There is no label file {typed!r}, in the working folder or in {files.store.root}."
        + (hint or " Give its whole path or URI.")
    )
