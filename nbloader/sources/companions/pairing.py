"""Finds each image's own file among those that `masks` or `pairs` names."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbloader.errors import Keywords, SourceError, TransformError
from nbloader.formatting import composed
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource, NamedFiles, is_local
from nbloader.sources.keys.match import has_image_suffix
from nbloader.sources.keys.namesakes import pair_by_name, stem_of, stems_at
from nbloader.sources.model.labels import NoLabels
from nbloader.sources.model.reading import NO_FILE, Annotations, ReadOptions
from nbloader.sources.readers import ground_truth
from nbloader.storage.locations import normalize_source, scheme_of

_MANIFEST_SUFFIXES = (".manifest", ".jsonl", ".json")
#: Some sets mark their images too, as in 12_sat.jpg beside 12_mask.png, 12x4.png, or img_12 beside mask_12.
_MARKS = (re.compile(r"[-_ .][A-Za-z][A-Za-z0-9]*$|(?<=\d)x\d$"), re.compile(r"^[A-Za-z]+[-_ .]?"))
_NUMBER_OR_WORD = re.compile(r"\d+|[^\W\d_]+")
_NOUNS = {"masks": "mask", "pairs": "second image"}


class Pairing(NamedTuple):
    """The files that an option names, and the row of its own among them for the row of each image."""

    named: NamedFiles
    rows: dict[int, int]


def pairing_for(source: ListedSource, option: str, value: Any) -> Pairing:
    """Pairs the images with the files that a folder, a pattern, a function or a manifest names."""
    if callable(value):
        return _by_function(source, option, value)
    if value.lower().endswith(_MANIFEST_SUFFIXES):
        return _by_function(source, option, _in_manifests(source, value).get)
    if is_one_name(value):
        return _in_own_folder(source, option, value)
    folder, _, name = value.replace("\\", "/").rstrip("/").rpartition("/")
    is_glob_of_folders = "*" in name and "*" not in folder.split("/") and source.find_inside(folder)
    if "*" in folder and not is_glob_of_folders:
        return _by_function(source, option, _path_function(value))
    return _by_name(source, option, value)


def is_one_name(typed: str) -> bool:
    """Tells a name such as mask.png, which a file has in each sample's own folder, from a pattern or path."""
    return has_image_suffix(typed) and not re.search(r"[*/\\]", typed)


def without_named(files: Files, named: NamedFiles) -> Files:
    """Returns the source's files, among whose images the named ones no longer count."""
    if not named.is_inside:
        return files
    return replace(files, images=np.setdiff1d(files.images, named.rows))


def image_names(stem: str) -> list[str]:
    """Returns the names by which an image's files may know it: its own, and that without a mark."""
    return [stem, *(mark.sub("", stem) or stem for mark in _MARKS)]


# A folder or a pattern


def _by_name(source: ListedSource, option: str, typed: str) -> Pairing:
    """Takes a folder, a pattern of names beside the images, or a folder followed by a pattern."""
    files = source.files
    path, _, pattern = typed.replace("\\", "/").rpartition("/")
    if "*" not in pattern or "." not in pattern:  # With no extension it is a glob of folders, as in *_labels.
        path, pattern = typed, ""
    folder = _folder(source, option, path) if path else NamedFiles(files, files.images)
    folder = replace(folder, rows=np.intersect1d(folder.rows, folder.files.images))
    stems = _stems_by_pattern(folder, pattern) if pattern else stems_at(folder.files, folder.rows)
    named = replace(folder, rows=np.fromiter(stems, np.int64, len(stems)))
    images = without_named(files, named)
    if not len(images.images) or files.store.root.startswith(named.files.store.root + "/"):
        raise SourceError(
            f"{option}={typed!r} takes every image in {files.store.root} for a {_NOUNS[option]}. As the "
            "source, name the folder of the images, or one that holds both.",
            code="no-images",
        )
    rows = _paired(images, named.files, stems, source.spec.include)
    if not rows and path and pattern:
        # The folder's other files may be further annotations, as a_color.png is beside a_labelIds.png.
        rows = _paired(without_named(files, folder), named.files, stems, source.spec.include)
    if not rows:
        rows = _paired_by_differences(images, named, source.spec.include)
    if not rows:
        raise _nothing_paired(option, typed, images, path, list(folder.keys))
    return Pairing(named, rows)


def _in_own_folder(source: ListedSource, option: str, name: str) -> Pairing:
    """Takes a file's name such as mask.png, where each sample has a folder of its own."""
    files = source.files
    is_named = [posixpath.basename(key).lower() == name.lower() for key in files.keys(files.images)]
    named = NamedFiles(files, files.images).where(is_named)
    images = without_named(files, named)

    def folders_of(rows: np.ndarray) -> dict[int, str]:
        return {row: files.folders[files.folder_of[row]] for row in rows.tolist()}

    rows = pair_by_name(images, files, folders_of(named.rows), source.spec.include, folders_of(images.images))
    if not rows:
        raise SourceError(
            f"{option}={name!r} gives no image a {_NOUNS[option]}, as none lies beside such a file.",
            code="nothing-paired",
        )
    return Pairing(named, rows)


def _paired(images: Files, others: Files, stems: Mapping[int, str], include: Any) -> dict[int, int]:
    """Pairs by the images' own names, or else by those names without a mark."""
    own_stems = stems_at(images, images.images)
    rows = pair_by_name(images, others, stems, include, own_stems)
    for mark in _MARKS:
        if not rows:
            unmarked = {row: mark.sub("", stem) or stem for row, stem in own_stems.items()}
            rows = pair_by_name(images, others, stems, include, unmarked)
    return rows


def _paired_by_differences(images: Files, named: NamedFiles, include: Any) -> dict[int, int]:
    """Pairs a_img_1 with a_mask_1, and t001 with man_seg1, by what varies among each folder's names.

    That says less than a shared name does, so each of the files must find an image.
    """
    image_stems = _varying_parts(images, stems_at(images, images.images))
    stems = _varying_parts(named.files, stems_at(named.files, named.rows))
    rows = pair_by_name(images, named.files, stems, include, image_stems)
    return rows if len(rows) == len(named) else {}


def _varying_parts(files: Files, stems: Mapping[int, str]) -> dict[int, str]:
    """Returns the numbers and words of each name, without the words that all names in its folder have."""
    by_folder = defaultdict[int, dict[int, list[str]]](dict)
    for row, stem in stems.items():
        by_folder[files.folder_of[row]][row] = _NUMBER_OR_WORD.findall(stem.lower())
    varying = {}
    for parts_by_row in by_folder.values():
        if len(parts_by_row) > 1 and len({tuple(parts[-1:]) for parts in parts_by_row.values()}) == 1:
            for parts in parts_by_row.values():  # The last may be a number too, as in case_1_0000.
                del parts[-1:]
        in_all = set.intersection(*map(set, parts_by_row.values()))
        for row, parts in parts_by_row.items():
            if own := [part for part in parts if part.isdecimal() or part not in in_all]:
                varying[row] = " ".join(part.lstrip("0") or "0" for part in own)
    return varying


def _stems_by_pattern(folder: NamedFiles, pattern: str) -> dict[int, str]:
    """Returns what the star stands for in the name of each file that fits the pattern, by its row."""
    fit = re.compile(re.escape(composed(pattern)).replace(r"\*", "(.+)"), re.IGNORECASE).fullmatch
    stems = {}
    for row, key in zip(folder.rows.tolist(), folder.keys, strict=True):
        if match := fit(composed(key.rpartition("/")[2])):
            stems[row] = match[1]
    return stems


def _folder(source: ListedSource, option: str, typed: str) -> NamedFiles:
    # "../masks" is written from the images' point of view: it lies in the source, or beside it.
    name = re.sub(r"^(\.\.[/\\])+", "", typed)
    if name != typed and not os.path.exists(typed) and (inside := source.find_inside(name.rstrip("/"))):
        return inside
    return source.find(typed, option)


def _nothing_paired(option: str, typed: str, images: Files, path: str, others: list[str]) -> SourceError:
    """Offers the pattern that would pair some image with a file that holds its name."""
    text = f"{option}={typed!r} gives no image a {_NOUNS[option]}."
    if not others:
        return SourceError(f"{text} It holds no image files.", code="nothing-paired")
    keys = images.keys(images.images[:20])
    for key in keys:
        for stem in image_names(stem_of(key)):
            # The name must be no part of a longer word.
            within = re.compile(rf"(?<![^\W_]){re.escape(stem)}(?![^\W_])")
            fitting = [each for each in others if within.search(stem_of(each)) and stem_of(each) != stem]
            if fitting:
                name = min((each.rpartition("/")[2] for each in fitting), key=len)
                choice: Keywords = {option: posixpath.join(path, within.sub("*", name, 1))}
                return SourceError(
                    f"{text} {name} may belong to {key}.", code="nothing-paired", choices=[choice]
                )
    return SourceError(
        f"{text} Images look like {keys[0]!r}, and those files like {others[0]!r}. Give a pattern in which * "
        "is the image's name, such as '*_mask.png', or a function from an image's key to its file's.",
        code="nothing-paired",
    )


# A function


def _in_manifests(source: ListedSource, typed: str) -> dict[str, str]:
    """Returns each image's mask from Ground Truth's manifests: its key in the source, or else its URI."""
    uris: dict[str, str] = {}
    for file in source.find(typed, "masks").texts():
        if ground_truth.recognise(file, source) is None:
            raise SourceError(
                f"{file.name} is no Ground Truth manifest.",
                code="no-masks",
                choices=[{"labels": typed, "masks": True}],
            )
        uris |= ground_truth.mask_locations(file, source, ReadOptions.of(source.spec))
    # The job's output may have been copied into the source, together with the images.
    entries = Annotations(list(uris.values()), NoLabels.of(len(uris)), lambda _: typed)
    rows = np.asarray(source.matcher.match(entries).rows).tolist()
    keys = source.files.listing.keys
    copies = {key: keys[row] for key, row in zip(uris, rows, strict=True) if row != NO_FILE}
    return {key: mask for key, mask in copies.items() if mask not in uris} or uris


def _path_function(pattern: str) -> Callable[[str], str]:
    """Turns a pattern that has the image's name in a folder, such as `*/mask.png`, into a function."""
    return lambda key: posixpath.join(posixpath.dirname(key), pattern.replace("*", stem_of(key)))


def _by_function(source: ListedSource, option: str, function: Callable[[str], Any]) -> Pairing:
    """The function gives a key, a path from the source or the working folder, a URI, or None."""
    files = source.files
    paths: dict[int, str] = {}
    failures: dict[int, Exception] = {}
    for row, key in zip(files.images.tolist(), files.keys(files.images), strict=True):
        try:
            if (result := function(key)) is not None:
                paths[row] = os.fspath(result).replace("\\", "/")
        except Exception as error:  # The key may be a mask's own, which is known only at the end.
            failures[row] = error

    holder, rows = _located(source, paths)
    is_inside = holder is files
    companions = set(rows.values()) if is_inside else set()
    their_folders = {files.folder_of[row] for row in companions} - {files.folder_of[row] for row in rows}
    for row, failure in failures.items():
        if row not in companions and files.folder_of[row] not in their_folders:
            raise TransformError(
                f"The {option} function failed on {files.listing.keys[row]!r}: {type(failure).__name__}: "
                f"{failure}. It must give a key or a path, or None for an image without a {_NOUNS[option]}.",
                code="function-failed",
            ) from failure
    rows = {image: row for image, row in rows.items() if image not in companions}
    if not rows:
        changed = [row for row, path in paths.items() if path != files.listing.keys[row]]
        row = [*changed, *paths, int(files.images[0])][0]
        raise SourceError(
            f"{option}= gives no image a {_NOUNS[option]}. For {files.listing.keys[row]!r} it gives "
            f"{paths.get(row)!r}, which is no other image file in {files.store.root} or the working folder.",
            code="nothing-paired",
        )
    return Pairing(NamedFiles(holder, np.unique(list(rows.values())), is_inside=is_inside), rows)


def _located(source: ListedSource, paths: Mapping[int, str]) -> tuple[Files, dict[int, int]]:
    """Looks for the paths in the source, and where none is there, in the folder that holds them all."""
    files = source.files
    rows = _rows_of(files, paths, is_source=True)
    if rows or not paths:
        return files, rows

    whole = {row: source.above(path) or normalize_source(path) for row, path in paths.items()}
    whole = {row: path.replace("\\", "/") for row, path in whole.items() if scheme_of(path) or is_local(path)}
    parts = os.path.commonprefix([path.split("/")[:-1] for path in whole.values()])  # noqa: RUF071
    common = "/".join(parts)
    has_no_folder = not common.rpartition("://")[2].strip("/")
    if has_no_folder or f"{common}/".startswith(_root_of(files)):
        return files, _rows_of(files, whole, is_source=True)
    store = source.open_store(common)
    outside = Files.of(store, store.list())
    keys = {row: path.removeprefix(f"{common}/") for row, path in whole.items()}
    return outside, _rows_of(outside, keys, is_source=False)


def _root_of(files: Files) -> str:
    return files.store.root.replace("\\", "/") + "/"


def _rows_of(files: Files, paths: Mapping[int, str], is_source: bool) -> dict[int, int]:
    """Returns the row in `files` of each path that is an image there. No image is its own companion."""
    root = _root_of(files)
    row_of = dict(zip(files.keys(files.images), files.images.tolist(), strict=True))
    rows = {}
    for image, path in paths.items():
        key = path.removeprefix(root)
        row = row_of.get(key, row_of.get(posixpath.normpath(key)))
        if row is not None and not (is_source and row == image):
            rows[image] = row
    return rows
