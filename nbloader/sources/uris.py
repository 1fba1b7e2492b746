"""Reads a source that is a DataFrame, a Series or a list of images' paths. Nothing is listed."""

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from nbloader.errors import OptionError, SourceError, did_you_mean
from nbloader.formatting import composed
from nbloader.options.kinds import is_data_frame, is_series
from nbloader.options.spec import LoaderSpec
from nbloader.sources.companions.attaching import set_apart
from nbloader.sources.join import Images, join
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource, OwnKeysSource, names_no_file
from nbloader.sources.keys.match import has_image_suffix
from nbloader.sources.keys.split_names import TRAIN
from nbloader.sources.keys.splits import split_folders
from nbloader.sources.model.labels import Classes, Labels, NoLabels
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.reading import ReadOptions
from nbloader.sources.model.samples import Samples
from nbloader.sources.one_reading import SourceContents
from nbloader.sources.one_source import label_packed
from nbloader.sources.readers import in_memory
from nbloader.storage.listing import Listing, PackedStrings
from nbloader.storage.locations import scheme_of
from nbloader.storage.uris import UriStore

_ROWS_LOOKED_AT = 100


def names_images(source: Any) -> bool:
    """Tells whether a source gives the images themselves, and not folders or archives that hold them."""
    if isinstance(source, tuple):
        return all(map(_is_image_path, source)) and not os.path.isdir(source[0])
    return is_data_frame(source) or is_series(source)


def _is_image_path(path: str) -> bool:
    return has_image_suffix(path) or (path.startswith("http") and has_image_suffix(path.partition("?")[0]))


def read_uris(spec: LoaderSpec) -> SourceContents:
    """Returns a sample for each row, in the table's order. A DataFrame is the label table too."""
    is_frame = is_data_frame(spec.source)
    column = _column_of_paths(spec) if is_frame else None
    paths = _paths(spec.source if column is None else spec.source[column])
    store = UriStore(PackedStrings.of(paths), spec, "the table" if is_frame else "the list")
    listing = store.list()
    files = Files.of_samples(store, listing)
    samples = Samples(store, listing, _folder_labels(files, spec), _folder_splits(files))

    found = {}
    if column is not None:
        source = OwnKeysSource(files, spec)
        options = replace(ReadOptions.of(spec), key_column=str(column), reads_labels=_is_auto(spec.labels))
        table = in_memory.read_frame(spec.source, source, options)
        table = source.matcher.match(table)
        samples, found = join(Images(files, samples), [table], spec), dict(table.found)
        if spec.key_column is None:
            found["key_column"] = str(column)
    elif spec.label_column and names_no_file(spec.labels):
        raise OptionError("label_column names a column of a DataFrame, and the source is a list of paths.")
    if not names_no_file(spec.labels):
        own = spec.replace(key_column=None) if is_frame and not is_data_frame(spec.labels) else spec
        samples = label_packed(samples, Listing.of([]), own).samples
    samples = set_apart(ListedSource(files, spec)).attach(samples)
    return SourceContents(samples, listing.keys, found)


def _is_auto(labels: Any) -> bool:
    return isinstance(labels, str) and labels == "auto"


def _column_of_paths(spec: LoaderSpec) -> Any:
    frame = spec.source
    names = {str(name): name for name in frame.columns}
    if spec.key_column is not None:
        if spec.key_column not in names:
            hint = did_you_mean(spec.key_column, names) or f" It has {some_of(names, 20)}."
            raise OptionError(f"The table has no column {spec.key_column!r}, which key_column names.{hint}")
        return names[spec.key_column]
    fitting = []
    for text, name in names.items():
        cells = [str(cell) for cell in frame[name].head(_ROWS_LOOKED_AT).dropna()]
        is_path = [_is_image_path(cell) or bool(scheme_of(cell)) for cell in cells]
        if 2 * sum(is_path) > len(cells) and text not in (spec.masks, spec.pairs, spec.label_column):
            fitting.append(text)
    if len(fitting) == 1:
        return names[fitting[0]]
    if fitting:
        raise SourceError(
            f"Several of the table's columns hold paths: {some_of(fitting)}.",
            code="several-key-columns",
            choices=[{"key_column": name} for name in fitting],
        )
    raise SourceError(
        "No column of the table holds images' paths or URIs. If its ids name the images of a folder, give "
        "that folder as the source, and the table as labels.",
        code="no-key-column",
    )


def _paths(cells: Any) -> Sequence[str]:
    paths = list(cells)
    if not paths:
        raise SourceError("The table has no rows.", code="no-samples")
    try:
        stripped = [path.strip() if type(path) is str else os.fspath(path).strip() for path in paths]
    except TypeError:
        stripped = [os.fspath(path) if isinstance(path, str | os.PathLike) else "" for path in paths]
    if "" in stripped:
        row = stripped.index("")
        raise SourceError(
            f"Row {row} of the table has {paths[row]!r:.80} for its image. Give each row a path, or drop "
            "such rows with dropna().",
            code="no-path",
        )
    return stripped


def _folder_labels(files: Files, spec: LoaderSpec) -> Labels:
    """With labels="folders", an image's class is the folder that it lies in."""
    if not spec.asks_for_folders:
        return NoLabels.of(len(files.listing))
    names = {folder: composed(folder[:-1].rpartition("/")[2]) for folder in files.folders}
    if "" in names.values():
        raise SourceError(
            "Some of the paths have no folder.", code="no-class-folders", choices=[{"labels": "none"}]
        )
    classes = tuple(sorted(set(names.values())))
    numbers = {name: number for number, name in enumerate(classes)}
    return Classes(files.by_folder(files.images, lambda folder: numbers[names[folder]]), classes)


def _folder_splits(files: Files) -> np.ndarray | None:
    """Returns the splits that the paths' folders are named for."""
    shared = os.path.commonprefix(files.folders)  # noqa: RUF071
    # The last two folders are kept, as in val/images/ or val/cat/.
    start = len("/".join(shared.split("/")[:-3]))
    layout = split_folders([folder[start:].lstrip("/") for folder in files.folders])
    if all(top.number == TRAIN for top in layout.tops):
        return None
    return np.maximum(
        files.by_folder(files.images, lambda folder: layout.number_of(folder[start:].lstrip("/"))), TRAIN
    )
