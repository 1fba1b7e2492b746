"""Says by the names of folders and files which values of `masks` are worth trying.

An ordinary source costs no pass over its keys: only its folders and a few neighbouring names are looked at.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from nbloader.sources.companions.pairing import image_names
from nbloader.sources.keys.files import Files, glob_for
from nbloader.sources.keys.namesakes import (
    is_named_as_images,
    is_named_as_masks,
    split_in,
    stem_of,
    words_of,
)
from nbloader.sources.keys.probing import spread
from nbloader.sources.keys.split_names import NO_SPLIT, is_plain_split

_NEIGHBOURHOODS, _NEIGHBOURS = 20, 6
_LOSSLESS = re.compile(r"(?i)\.(png|bmp|gif|tiff?|npy)$")
_WORD_BEFORE_MORE = re.compile(r"(?<![A-Za-z])[A-Za-z]+[-_]?(?=\d|(?<=[-_])[A-Za-z])")
_MOST_FOLDERS = 6


def candidates(files: Files) -> Iterator[tuple[str, bool]]:
    """Yields values of `masks` that are worth trying, and whether names alone show that they are masks."""
    folders = files.folders_holding(files.images)
    for names in folder_families(folders, named_as_masks=True):
        for typed in _typed_for(files, names):
            yield typed, lies_beside_images(folders, names)
    if any(map(is_named_as_images, folders)):
        are_sure = any(
            lies_beside_images(folders, names) for names in folder_families(folders, named_as_masks=True)
        )
        for names in folder_families(folders, named_as_masks=False):
            first = files.listing.keys[int(files.images_below(names)[0])]
            is_lossy = first.lower().endswith((".jpg", ".jpeg"))
            for typed in _typed_for(files, names):
                yield typed, are_sure and not is_lossy
    keys = [files.listing.keys[row] for row in some_neighbours(files.images)]
    for pattern in _patterns_among_neighbours(keys):
        yield pattern, is_named_as_masks(pattern)
    for pattern in [*_patterns_with_a_word(files, keys), *_names_in_every_folder(keys)]:
        yield pattern, False


def folder_families(folders: Collection[str], named_as_masks: bool) -> list[list[str]]:
    """Groups the names that differ only in their split, as train_labels and val_labels do.

    Those that are not named as masks are the outermost names that no folder of images has.
    """
    with_images = {name for folder in folders if is_named_as_images(folder) for name in folder.split("/")}
    families = defaultdict[tuple[str, ...], set[str]](set)
    for folder in folders:
        names = folder.split("/")[:-1]
        marked = list(filter(_could_be_named_as_masks, names))
        if named_as_masks:
            own = marked
        elif marked:
            continue
        else:
            own = [name for name in names if name not in with_images and not is_plain_split(name)][:1]
        for name in own:
            families[_own_words(name, names)].add(name)
    # A name that every folder has, such as that of the whole data set, sets nothing apart.
    partial = [sorted(names) for names in families.values()]
    partial = [names for names in partial if any(set(names).isdisjoint(each.split("/")) for each in folders)]
    return sorted(partial)[:_MOST_FOLDERS]


def _own_words(name: str, path: Sequence[str]) -> tuple[str, ...]:
    """Returns a folder's words but for a split, and for those of the folder above, as in cat/cat_masks/."""
    position = path.index(name)
    above = words_of(path[position - 1]) if position else []
    words = [word for word in words_of(name) if split_in(word) == NO_SPLIT]
    return tuple(word for word in words if word not in above or is_named_as_masks(word))


def _could_be_named_as_masks(name: str) -> bool:
    # The first test is only quicker, for a source with thousands of class folders.
    return bool(re.search("(?i)ma?sk|l.?b.?l|ann|gt|truth|seg|trimap", name)) and is_named_as_masks(name)


def lies_beside_images(folders: Collection[str], names: Collection[str]) -> bool:
    """Tells masks from a class: mask/1.jpg beside no_mask/1.jpg are two photos of faces."""
    inside = [folder for folder in folders if not set(names).isdisjoint(folder.split("/"))]
    usual = {"", *(name for folder in inside for name in folder.split("/"))}
    for folder in set(folders).difference(inside):
        own = set(folder.split("/")) - usual
        if any(map(is_named_as_images, own)) or all(map(is_plain_split, own)):
            return True
    return False


def _typed_for(files: Files, names: Sequence[str]) -> Iterator[str]:
    """Yields what a user would type for the files in these folders: one value for each pattern of names."""
    folder = glob_for(names)
    rows = files.images_below(names)
    others = files.keys(np.setdiff1d(files.images, rows))
    known = {name for key in others for name in image_names(stem_of(key))}
    patterns = Counter(_pattern_of(files.listing.keys[row], known) for row in some_neighbours(rows))
    del patterns[""]
    plain = [pattern for pattern in patterns if pattern.count(".") == 1 and pattern.startswith("*.")]
    # Where no name holds an image's, those of a folder that is named for masks may still differ alike.
    if len(plain) == len(patterns) and (plain or is_named_as_masks(names[0])):
        yield folder
        return
    for pattern, count in patterns.most_common(_MOST_FOLDERS):
        if count > patterns.total() / 10:
            yield f"{folder}/{pattern}"


def in_each_subfolder(files: Files, typed: str) -> list[str]:
    """Returns a value of `masks` for each folder within the one that `typed` names, with its pattern."""
    folder, slash, pattern = typed.partition("/")
    if "/" in pattern or (pattern and "*" not in pattern):
        return []
    inner = set()
    for path in files.folders_holding(files.images_below([folder])):
        names = path.split("/")
        inner.add(names[names.index(folder) + 1])
    names = sorted(name for name in inner if name and not is_plain_split(name))
    return [f"{folder}/{name}{slash}{pattern}" for name in names[:_MOST_FOLDERS]]


def some_neighbours(rows: np.ndarray) -> list[int]:
    """Returns runs of neighbouring rows, since the files of one image are listed next to each other."""
    starts = spread(len(rows), _NEIGHBOURHOODS)
    return sorted({row for start in starts for row in rows[start : start + _NEIGHBOURS].tolist()})


def _pattern_of(key: str, known: Collection[str]) -> str:
    """Returns a file's name with a star for the longest image's name within it, or "" if it holds none."""
    stem, suffix = stem_of(key), posixpath.splitext(key)[1]
    first_word = re.match(r"[A-Za-z]+[-_ .]?", stem)
    starts = [0, first_word.end()] if first_word else [0]
    stops = [len(stem), *(mark.start() for mark in re.finditer(r"[-_ .]", stem))]
    spans = [
        (start, stop) for start in starts for stop in stops if start < stop and stem[start:stop] in known
    ]
    if not spans:
        return ""
    start, stop = max(spans, key=lambda span: span[1] - span[0])
    return f"{stem[:start]}*{stem[stop:]}{suffix}"


def _patterns_among_neighbours(keys: Sequence[str]) -> list[str]:
    """Returns patterns such as *_mask.png, or *.png for a.png beside a.jpg."""
    patterns = Counter[str]()
    for position, key in enumerate(keys):
        folder = posixpath.dirname(key)
        beside = [each for each in keys[max(position - 3, 0) : position + 4] if each != key]
        beside = [each for each in beside if posixpath.dirname(each) == folder]
        if not _LOSSLESS.search(key):
            # Masks are seldom lossy, so such a file must say that it is one.
            if not is_named_as_masks(stem_of(key)):
                continue
        patterns[_pattern_of(key, _names_of_photos(key, beside))] += 1
    del patterns[""]
    # One array whose name starts as another's does, among several images, is no pattern.
    return [
        pattern
        for pattern, count in patterns.most_common(3)
        if count > len(keys) / 10 and (count > 1 or len(keys) <= 4 or not pattern.endswith(".npy"))
    ]


def _patterns_with_a_word(files: Files, keys: Sequence[str]) -> list[str]:
    """Returns patterns for masks that are listed apart from the images in their folder.

    Such a name has a word for masks, as mask_1.png has, or adds one within an image's, as a_dots_1.png does.
    """
    patterns = Counter[str]()
    for key in filter(_LOSSLESS.search, keys):
        name_start = key.rfind("/") + 1
        for word in _WORD_BEFORE_MORE.finditer(key, name_start):
            without_word = key[: word.start()] + key[word.end() :]
            if is_named_as_masks(word[0]) or files.listing.keys.row_of(without_word) is not None:
                before = "*" if word.start() > name_start else ""
                patterns[f"{before}{word[0]}*{posixpath.splitext(key)[1]}"] += 1
    return [pattern for pattern, count in patterns.most_common(2) if 0.25 < count / len(keys) < 0.75]


def _names_in_every_folder(keys: Sequence[str]) -> list[str]:
    """Returns names such as mask.png, which come again and again where each sample has its own folder."""
    names = Counter(map(posixpath.basename, keys))
    repeated = [name for name, count in names.items() if count > max(names.total() / 12, 1)]
    return [name for name in repeated if is_named_as_masks(stem_of(name))]


def _names_of_photos(key: str, beside: Sequence[str]) -> set[str]:
    """Returns the names by which a mask with this key could know the photos beside it."""
    names = set()
    for photo in beside:
        stem = stem_of(photo)
        if is_named_as_masks(stem):
            continue
        names.add(stem)
        # Each may have a word of its own, as a_sat.jpg and a_mask.png or a_raw.jpg and a_road.png do.
        if is_named_as_masks(stem_of(key)) or is_named_as_images(stem.rpartition("_")[2]):
            names.update(image_names(stem))
    return names
