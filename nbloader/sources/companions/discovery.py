"""Looks for masks and second images that nobody named, on behalf of `detect`.

An ordinary source costs no pass over its keys: only its folders and a few neighbouring names are looked at.
"""

import posixpath
import re
from bisect import bisect_left
from collections import Counter, defaultdict, deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from nbloader.decode import jpeg
from nbloader.decode.image import EncodedImage
from nbloader.decode.masks import EncodedMask, StoredMask
from nbloader.errors import DecodeError, Keywords, SourceError
from nbloader.sources.companions.pairing import Pairing, image_names, is_one_name, pairing_for
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource
from nbloader.sources.keys.namesakes import (
    is_named_as_drawings,
    is_named_as_images,
    is_named_as_masks,
    namesakes,
    split_in,
    stem_of,
    stems_at,
    words_of,
)
from nbloader.sources.keys.probing import read_sample, spread
from nbloader.sources.keys.split_names import NO_SPLIT, is_plain_split
from nbloader.sources.model.reading import Holds, Reading

#: The names of a folder of inputs and of the folder of their second images.
_PAIRED_FOLDERS = (
    *(("lr", "hr"), ("low res", "high res"), ("lowres", "highres"), ("noisy", "clean"), ("blur", "sharp")),
    *(("input", "target"), ("inputs", "targets"), ("hazy", "clear"), ("rgb", "depth"), ("images", "depth")),
)
_PREDICTIONS = re.compile(r"(?i)predict|inference|(?<![a-z])(preds?|results?)(?![a-z])")
_NEIGHBOURHOODS, _NEIGHBOURS = 20, 6
_LAST_WORD = re.compile(r"(?P<start>.+)(?P<ending>[-_](?P<word>[A-Za-z]+)\.\w+)")
_LOSSLESS = re.compile(r"(?i)\.(png|bmp|gif|tiff?|npy)$")
_WORD_BEFORE_MORE = re.compile(r"(?<![A-Za-z])[A-Za-z]+[-_]?(?=\d|(?<=[-_])[A-Za-z])")
_FILES_READ, _MOST_FOLDERS = 4, 6
_TIMES_FEWER = 20
_MOST_VALUES_OF_A_MASK = 64


def mask_readings(source: ListedSource) -> list[Reading]:
    """Returns a reading for each set of files that seem to be the other images' masks."""
    readings: list[Reading] = []
    refusals = []
    candidates = deque(_candidates(source.files))
    while candidates:
        name, is_sure = candidates.popleft()
        if is_named_as_drawings(name) or _PREDICTIONS.search(name):
            continue
        typed = source.unmistakable(name)
        try:
            pairing = pairing_for(source, "masks", typed)
        except SourceError as error:
            if error.code == "two-images-for-a-file" and (is_sure or is_one_name(name)):
                refusals.append(_with_second_images(error, typed))
            if error.code == "two-files-for-an-image":  # as with masks/road/ and masks/car/
                candidates.extend((each, is_sure) for each in _in_each_subfolder(source.files, name))
            continue
        is_new = not any(np.isin(pairing.named.rows, each.rows).all() for each in readings)
        if is_new and _are_masks(source.files, pairing, is_sure):
            readings.append(Reading({"masks": typed}, Holds.MASKS, pairing.named.rows))
    if refusals and not readings:
        raise refusals[0]
    # A few files that show how the masks were made are no rival to the masks.
    most = max((len(each.rows) for each in readings), default=0)
    return [each for each in readings if _TIMES_FEWER * len(each.rows) > most]


def _are_masks(files: Files, pairing: Pairing, is_sure: bool) -> bool:
    """Tells whether most of the files, or of the other images, are paired, and names or pixels show masks."""
    other_images = len(files.images) - len(pairing.named)
    if 2 * len(pairing.rows) <= min(len(pairing.named), other_images):
        return False
    return is_sure or _look_like_masks(files, pairing)


def refuse_unnamed_pairs(files: Files) -> None:
    """Refuses lr/ beside hr/ and their like, which would otherwise be two classes."""
    _refuse_paired_names(files)
    folders = files.folders_holding(files.images)
    by_words = defaultdict(set)
    for name in {name for folder in folders for name in folder.split("/")}:
        by_words[" ".join(word for word in words_of(name) if split_in(word) == NO_SPLIT)].add(name)
    for letter in "xy":  # x_train and y_train are inputs and targets, but x and y alone may be any classes.
        by_words[letter] -= {letter, letter.upper()}
    for first, second in (*_PAIRED_FOLDERS, ("x", "y")):
        if not by_words[first] or not by_words[second]:
            continue
        inputs, targets = files.images_below(by_words[first]), files.images_below(by_words[second])
        shared = list(namesakes(replace(files, images=inputs), files, stems_at(files, targets)))
        if len(shared) > 0.9 * max(len(inputs), len(targets)):
            typed = _glob_for(sorted(by_words[second]))
            as_masks = [{"masks": typed}] if _have_few_values(files, targets) else []
            raise SourceError(
                f"{min(by_words[first])}/ and {min(by_words[second])}/ in {files.store.root} hold images of "
                "the same names, so they may be pairs, or two classes.",
                code="pairs-or-classes",
                choices=[*as_masks, {"pairs": typed}, {"labels": "folders"}],
            )


def _refuse_paired_names(files: Files) -> None:
    """Refuses a_LR.png beside a_HR.png, which would otherwise be two samples."""
    keys = [files.listing.keys[row] for row in _some_neighbours(files.images)]
    by_ending = defaultdict[str, dict[str, str]](dict)
    for key in keys:
        if marked := _LAST_WORD.fullmatch(key):
            by_ending[marked["word"].lower()][marked["start"]] = marked["ending"]
    for first, second in _PAIRED_FOLDERS:
        shared = sorted(by_ending[first].keys() & by_ending[second].keys())
        if len(shared) > len(keys) / 4:
            start, ending = shared[0], by_ending[second][shared[0]]
            raise SourceError(
                f"{files.store.root} holds images such as {start}{by_ending[first][start]} and "
                f"{start}{ending}, which may be pairs.",
                code="pairs-or-samples",
                choices=[{"pairs": f"*{ending}"}, {"labels": "none"}],
            )


def refuse_second_images(files: Files) -> None:
    """Refuses a.png beside a.jpg where one has a single band and the other colours, as depth maps have."""
    rows = _some_neighbours(files.images)
    by_name = defaultdict(list)
    for row in rows:
        by_name[posixpath.splitext(files.listing.keys[row])[0]].append(row)
    twins = [each for each in by_name.values() if len(each) == 2]
    if len(twins) < _FILES_READ or len(twins) < len(rows) / 4:
        return
    key_by_bands = {}
    for ref, data in read_sample(files.store, list(map(files.listing.ref, twins[0]))):
        with suppress(DecodeError):
            key_by_bands[min(EncodedImage(ref.key, data).stored.bands, 3)] = ref.key
    if key_by_bands.keys() == {1, 3}:
        photos, others = (f"*{posixpath.splitext(key_by_bands[bands])[1]}" for bands in (3, 1))
        raise SourceError(
            f"{files.store.root} holds images such as {key_by_bands[3]} and {key_by_bands[1]}, which may be "
            "pairs.",
            code="pairs-or-samples",
            choices=[{"pairs": others}, {"include": photos}, {"labels": "none"}],
        )


def _with_second_images(error: SourceError, typed: str) -> SourceError:
    """Two images for each mask, as in A/ and B/ beside label/, may be pairs."""
    choices: list[Keywords] = [{"masks": typed, **choice} for choice in error.choices]
    if len(choices) == 2:
        glob = str(choices[1]["include"])
        is_folder = glob.endswith("/*")
        second = glob.strip("*/") if is_folder or is_one_name(typed) else "*" + glob.rpartition("*")[2]
        choices.insert(0, {"masks": typed, "pairs": second})
    return SourceError(error.message, code="several-readings", choices=choices)


def refuse_unpaired_masks(files: Files) -> None:
    """Refuses a folder of masks whose names fit no image, since they would otherwise be samples."""
    folders = files.folders_holding(files.images)
    for names in _folder_families(folders, named_as_masks=True):
        if is_named_as_drawings(names[0]):
            continue
        if _lies_beside_images(folders, names) and any(map(is_named_as_images, folders)):
            rows = files.images_below(names)
            if _have_few_values(files, rows):
                raise SourceError(
                    f"{files.listing.keys[int(rows[0])]} and others in {files.store.root} look like masks, "
                    "but their names do not say which image each belongs to. Give masks= a function from an "
                    "image's key to its mask's.",
                    code="unpaired-masks",
                    choices=[{"labels": "none", "exclude": [f"*{name}/*" for name in names]}],
                )


# Candidates


def _candidates(files: Files) -> Iterator[tuple[str, bool]]:
    """Yields values of `masks` that are worth trying, and whether names alone show that they are masks."""
    folders = files.folders_holding(files.images)
    for names in _folder_families(folders, named_as_masks=True):
        for typed in _typed_for(files, names):
            yield typed, _lies_beside_images(folders, names)
    if any(map(is_named_as_images, folders)):
        are_sure = any(
            _lies_beside_images(folders, names) for names in _folder_families(folders, named_as_masks=True)
        )
        for names in _folder_families(folders, named_as_masks=False):
            first = files.listing.keys[int(files.images_below(names)[0])]
            is_lossy = first.lower().endswith((".jpg", ".jpeg"))
            for typed in _typed_for(files, names):
                yield typed, are_sure and not is_lossy
    for pattern in _patterns_among_neighbours(files):
        yield pattern, is_named_as_masks(pattern)
    for pattern in [*_patterns_with_a_word(files), *_names_in_every_folder(files)]:
        yield pattern, False


def _folder_families(folders: Collection[str], named_as_masks: bool) -> list[list[str]]:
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
    return bool(re.search("(?i)mask|l.?b.?l|ann|gt|truth|seg|trimap", name)) and is_named_as_masks(name)


def _lies_beside_images(folders: Collection[str], names: Collection[str]) -> bool:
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
    folder = _glob_for(names)
    rows = files.images_below(names)
    others = files.keys(np.setdiff1d(files.images, rows))
    known = {name for key in others for name in image_names(stem_of(key))}
    patterns = Counter(_pattern_of(files.listing.keys[row], known) for row in _some_neighbours(rows))
    del patterns[""]
    plain = [pattern for pattern in patterns if pattern.count(".") == 1 and pattern.startswith("*.")]
    # Where no name holds an image's, those of a folder that is named for masks may still differ alike.
    if len(plain) == len(patterns) and (plain or is_named_as_masks(names[0])):
        yield folder
        return
    for pattern, count in patterns.most_common(_MOST_FOLDERS):
        if count > patterns.total() / 10:
            yield f"{folder}/{pattern}"


def _glob_for(names: Sequence[str]) -> str:
    """Returns the one name, or a glob such as *_labels for the names of several splits."""
    if len(names) == 1:
        return names[0]
    ending = posixpath.commonprefix([name[::-1] for name in names])[::-1]
    return f"{posixpath.commonprefix(list(names))}*{ending}"


def _in_each_subfolder(files: Files, typed: str) -> list[str]:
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


def _some_neighbours(rows: np.ndarray) -> list[int]:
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


def _patterns_among_neighbours(files: Files) -> list[str]:
    """Returns patterns such as *_mask.png, or *.png for a.png beside a.jpg."""
    keys = [files.listing.keys[row] for row in _some_neighbours(files.images)]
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


def _patterns_with_a_word(files: Files) -> list[str]:
    """Returns patterns for masks that are listed apart from the images in their folder.

    Such a name has a word for masks, as mask_1.png has, or adds one within an image's, as a_dots_1.png does.
    """
    keys = [files.listing.keys[row] for row in _some_neighbours(files.images)]
    patterns = Counter[str]()
    for key in filter(_LOSSLESS.search, keys):
        name_start = key.rfind("/") + 1
        for word in _WORD_BEFORE_MORE.finditer(key, name_start):
            if is_named_as_masks(word[0]) or _is_listed(files, key[: word.start()] + key[word.end() :]):
                before = "*" if word.start() > name_start else ""
                patterns[f"{before}{word[0]}*{posixpath.splitext(key)[1]}"] += 1
    return [pattern for pattern, count in patterns.most_common(2) if 0.25 < count / len(keys) < 0.75]


def _names_in_every_folder(files: Files) -> list[str]:
    """Returns names such as mask.png, which come again and again where each sample has its own folder."""
    names = Counter(posixpath.basename(files.listing.keys[row]) for row in _some_neighbours(files.images))
    repeated = [name for name, count in names.items() if count > max(names.total() / 12, 1)]
    return [name for name in repeated if is_named_as_masks(stem_of(name))]


def _is_listed(files: Files, key: str) -> bool:
    keys = files.listing.keys
    row = bisect_left(keys, key)
    return row < len(keys) and keys[row] == key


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


# A look at the pixels


def _look_like_masks(files: Files, pairing: Pairing) -> bool:
    """Tells whether the files have few values, and are unlike their images in that or in their format."""
    images, masks = np.array(list(pairing.rows)), np.array(list(pairing.rows.values()))
    if not _have_few_values(files, masks):
        return False
    image, mask = (posixpath.splitext(files.listing.keys[int(rows[0])])[1] for rows in (images, masks))
    return image != mask or not _have_few_values(files, images)


def _have_few_values(files: Files, rows: np.ndarray) -> bool:
    """Tells whether some of these files each hold flat regions of a few values, as a mask does."""
    refs = [files.listing.ref(int(rows[at])) for at in spread(len(rows), _FILES_READ)]
    counts = []
    for ref, data in read_sample(files.store, refs):
        with suppress(DecodeError):
            pixels = EncodedMask(ref.key, data, "stored").read_stored()
            if data.startswith(jpeg.MAGIC):
                counts.append(2 if pixels.is_black_and_white() else _MOST_VALUES_OF_A_MASK + 1)
            elif pixels.pixels.ndim == 2 or len(pixels.values()) > 1:  # One colour alone is no mask.
                counts.append(2 if _is_soft_edged(pixels) else len(pixels.values()))
    # One may be a cover that merely fits the pattern.
    return bool(counts) and 4 * sum(count <= _MOST_VALUES_OF_A_MASK for count in counts) >= 3 * len(counts)


def _is_soft_edged(mask: StoredMask) -> bool:
    """Tells whether nearly all is pure black or white, as in a binary mask that was drawn with a brush."""
    return mask.pixels.ndim == 2 and np.isin(mask.pixels, (0, mask.white)).mean() > 0.95
