"""Leaves out a second copy of a data set that lies within the source."""

import posixpath
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from nbloader.errors import Note
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.namesakes import is_named_as_masks
from nbloader.sources.keys.probing import read_sample, spread
from nbloader.sources.keys.split_names import NO_SPLIT, loose_splits
from nbloader.sources.keys.splits import SplitLayout, split_folders_of, steps_of
from nbloader.sources.model.notes import left_out

_FOLDERS_TRIED = 16
_NAMES_TRIED = 64
_TWINS_COMPARED = 4
_LEAST_SHARE_COPIED = 0.9


def without_copies(files: Files, spec: LoaderSpec) -> tuple[Files, list[Note]]:
    """Returns the files with each image once, and notes on those that are left out."""
    files, about_nested = _without_nested_copy(files)
    files, about_undivided = _without_undivided_copy(files, spec)
    return files, about_nested + about_undivided


def _without_nested_copy(files: Files) -> tuple[Files, list[Note]]:
    """Leaves out a folder whose images all lie beside it too, as those of pets/train/ or sample/train/ do."""
    for above, inner in _candidates(files.folders_holding(files.images)):
        is_inside = files.lie_in(files.images, inner)
        copies, rest = files.images[is_inside], files.images[~is_inside]
        if _sizes_by_key(files, copies, inner).items() <= _sizes_by_key(files, rest, above).items():
            notes = left_out(
                "image", f"in {inner}, a copy of what lies beside it", files.keys(copies), code="copy"
            )
            return files.without_folders(inner), notes
    return files, []


def _candidates(folders: list[str]) -> list[tuple[str, str]]:
    """Returns each folder, after its parent, where some path is there both with and without it."""
    known, found = set(folders), {}
    for position in spread(len(folders), _FOLDERS_TRIED):
        for above, name in steps_of(folders[position])[:-1]:
            inner = f"{above}{name}/"
            # Images that are in test/ too are a leak, which the check reports.
            if above + folders[position].removeprefix(inner) in known and not loose_splits(name):
                found[inner] = above
    return [(above, inner) for inner, above in found.items()]


def _sizes_by_key(files: Files, rows: np.ndarray, top: str) -> dict[str, int]:
    rows = rows[files.lie_in(rows, top)]
    keys = [key.removeprefix(top) for key in files.keys(rows)]
    return dict(zip(keys, files.listing.sizes[rows].tolist(), strict=True))


def _without_undivided_copy(files: Files, spec: LoaderSpec) -> tuple[Files, list[Note]]:
    """Leaves out the folders whose images a script has copied into train/ and val/.

    Labels would fit those just as well, and the held-out images would then train.
    """
    splits = split_folders_of(files)
    if not splits.has_pair:
        return files, []
    is_divided = files.by_folder(files.images, splits.number_of) != NO_SPLIT
    divided, undivided = files.images[is_divided], files.images[~is_divided]
    undivided = undivided[files.by_folder(undivided, partial(_may_hold_companions, spec)) == 0]
    if not len(undivided) or not twins_among(files, divided[spread(len(divided), _NAMES_TRIED)], undivided):
        return files, []
    twins = twins_among(files, undivided, divided)
    # Whole folders go or stay, since a table's paths into a folder that is half there would be half lost.
    rows = undivided[np.isin(files.folder_of[undivided], files.folder_of[list(twins)])]
    if len(twins) < _LEAST_SHARE_COPIED * len(rows) or not have_same_bytes(files, twins):
        return files, []

    is_copied = np.isin(rows, list(twins))
    copied, rest = files.keys(rows[is_copied]), files.keys(rows[~is_copied])
    notes = left_out("image", "whose copy is in a split", copied, warning=False, code="copy")
    notes += left_out("image", "that no split has a copy of", rest)
    others = np.setdiff1d(files.others, _copied_label_files(files, rows, splits))
    return replace(files, images=np.setdiff1d(files.images, rows), others=others), notes


def _may_hold_companions(spec: LoaderSpec, folder: str) -> bool:
    named = [each for each in (spec.masks, spec.pairs) if isinstance(each, str)]
    return is_named_as_masks(folder) or not set(named).isdisjoint(folder.split("/"))


def _copied_label_files(files: Files, images: np.ndarray, splits: SplitLayout) -> list[int]:
    """Returns the rows of files such as a.xml beside these images, which were copied along with them."""
    paths = {posixpath.splitext(key)[0] for key in files.keys(images)}
    is_beside = np.array([posixpath.splitext(key)[0] in paths for key in files.keys(files.others)], bool)
    is_divided = files.by_folder(files.others, splits.number_of) != NO_SPLIT
    return list(twins_among(files, files.others[is_beside], files.others[is_divided]))


def twins_among(files: Files, rows: np.ndarray, others: np.ndarray) -> dict[int, int]:
    """Returns, for each of the rows that has one, the row among the others with the same name and size."""
    sizes = files.listing.sizes

    def marks(some: np.ndarray) -> Iterator[tuple[str, int]]:
        return zip(map(posixpath.basename, files.keys(some)), sizes[some].tolist(), strict=True)

    others = others[np.isin(sizes[others], sizes[rows])]
    by_mark = dict(zip(marks(others), others.tolist(), strict=True))
    marked = zip(rows.tolist(), marks(rows), strict=True)
    return {row: by_mark[mark] for row, mark in marked if mark in by_mark}


def have_same_bytes(files: Files, twins: dict[int, int]) -> bool:
    """Compares a few, since a mask has the name and the size of its image where neither is compressed."""
    pairs = list(twins.items())
    return all(are_copies(files, *pairs[position]) for position in spread(len(pairs), _TWINS_COMPARED))


def are_copies(files: Files, row: int, other: int) -> bool:
    """Tells whether two files have the same bytes."""
    refs = [files.listing.ref(row), files.listing.ref(other)]
    contents = [data for _, data in read_sample(files.store, refs)]
    return len(contents) == 2 and contents[0] == contents[1]
