"""Refuses second images that nobody named, since they would otherwise be samples or classes."""

import posixpath
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import replace

from nbloader.decode.image import EncodedImage
from nbloader.errors import DecodeError, SourceError
from nbloader.sources.companions.mask_names import some_neighbours
from nbloader.sources.keys.files import Files, glob_for
from nbloader.sources.keys.mask_pixels import have_few_values
from nbloader.sources.keys.namesakes import (
    namesakes,
    split_in,
    stems_at,
    words_of,
)
from nbloader.sources.keys.probing import read_sample
from nbloader.sources.keys.split_names import NO_SPLIT

#: The names of a folder of inputs and of the folder of their second images.
_PAIRED_FOLDERS = (
    *(("lr", "hr"), ("low res", "high res"), ("lowres", "highres"), ("noisy", "clean"), ("blur", "sharp")),
    *(("input", "target"), ("inputs", "targets"), ("hazy", "clear"), ("rgb", "depth"), ("images", "depth")),
)
_LAST_WORD = re.compile(r"(?P<start>.+)(?P<ending>[-_](?P<word>[A-Za-z]+)\.\w+)")
_LEAST_TWINS = 4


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
            typed = glob_for(sorted(by_words[second]))
            as_masks = [{"masks": typed}] if have_few_values(files, targets) else []
            raise SourceError(
                f"{min(by_words[first])}/ and {min(by_words[second])}/ in {files.store.root} hold images of "
                "the same names, so they may be pairs, or two classes.",
                code="pairs-or-classes",
                choices=[*as_masks, {"pairs": typed}, {"labels": "folders"}],
            )


def _refuse_paired_names(files: Files) -> None:
    """Refuses a_LR.png beside a_HR.png, which would otherwise be two samples."""
    keys = [files.listing.keys[row] for row in some_neighbours(files.images)]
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
    rows = some_neighbours(files.images)
    by_name = defaultdict(list)
    for row in rows:
        by_name[posixpath.splitext(files.listing.keys[row])[0]].append(row)
    twins = [each for each in by_name.values() if len(each) == 2]
    if len(twins) < _LEAST_TWINS or len(twins) < len(rows) / 4:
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
