"""Tells top folders that only look like classes: those for storage, a site, a size, a date or a version."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from nbloader.decode.image import EncodedImage
from nbloader.errors import DecodeError, Keywords, SourceError
from nbloader.formatting import composed
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.class_folders import (
    ClassLayout,
    folded,
    holds_only_files,
    is_storage_folder,
    name_below,
)
from nbloader.sources.keys.files import Files, all_below
from nbloader.sources.keys.mask_pixels import have_few_values
from nbloader.sources.keys.namesakes import is_named_as_images, stem_of
from nbloader.sources.keys.probing import read_sample, spread
from nbloader.sources.keys.same_pictures import hold_the_same_pictures, versions_among
from nbloader.sources.keys.split_names import TRAIN, is_plain_split, parse_name
from nbloader.sources.model.index import index_of
from nbloader.sources.model.notes import some_of

#: Few pictures in a folder of such a name are no class, even among class folders.
_OF_A_PROJECT = re.compile(r"(?i)docs?|assets|figures|results?|runs|outputs?|plots|examples|readme.*")
#: These could be classes, as figs and screenshots are, but not beside a folder such as dataset/.
_ILLUSTRATIONS = re.compile(
    r"(?i)docs?|examples?|samples?|assets|fig(ure)?s|screenshots?|demos?|previews?|readme.*"
)
_UNLABELLED = re.compile(r"(?i)un_?labell?ed|unsorted")
#: Such as 7, c7, class_7 or 10 euro.
_NUMBERED_CLASS = re.compile(
    r"(?i)([a-z]|class|label|categ\w+|grade|level|stage|type|digit|age)?[\W_]*\d{1,3}([\W_][^\W\d_]\D*)?"
)
_COLLECTION = re.compile(r"(?i)^images?[\W_]|dataset|[\W_]sets?$")
_DATE = re.compile(r"(19|20)\d\d([-_.]?)[01]\d\2[0-3]\d")
_SIDE = re.compile(r"(?<!\d)[1-9]\d{1,3}(?!\d)")
_HEXADECIMAL = re.compile("[0-9a-f]+")
_LONG_ID = re.compile("[0-9a-f-]{7,}")
_PROGRAM_FILE = re.compile(r"(?i)\.(py|ipynb|m|c|cc|cpp|cu|h|java|js|lua|r|sh)$")
_LEAST_SHARE_OF_DATA = 0.9
_ENOUGH_FOR_A_SET = 20
_NAMES_TRIED = 16
_MOST_SIZES = 24


def doubt_about(files: Files, layout: ClassLayout) -> SourceError | None:
    """Returns the refusal of folders that may be no classes, or None where nothing speaks against them."""
    classes = layout.classes
    if len(classes) < 2:
        return None
    if sizes := _size_folders(files, classes):
        return _refusal(files, layout, sizes, f"{some_of(sizes, 4)} are named for the size of their images")
    if versions := versions_among(files, classes):
        return _refusal_of_versions(files, layout, versions)
    if _may_hold_the_classes(layout):
        inner = sorted(set().union(*layout.subfolders_by_class.values()))
        why = f"so may the folders in them, such as {some_of(inner, 4)}"
        return _refusal(files, layout, classes[:4], why, {"labels": "subfolders"})
    if inner_versions := _versions_within_a_class(files, layout):
        photos, other = inner_versions
        why = f"they hold each picture twice, in {photos}/ and in {other}/"
        return _refusal(files, layout, [], why, {"include": f"*/{photos}/*"}, {"pairs": other})
    if holder := _holder_of_other_classes(files, layout):
        others = [name for name in classes if name != holder]
        return _refusal(
            files, layout, [], f"{holder!r} only holds folders named as the others", {"classes": others}
        )
    if storage := list(filter(is_storage_folder, classes)):
        offered = list(dict.fromkeys([*storage, *filter(is_plain_split, classes)]))
        return _refusal(files, layout, offered[:4], "some are named as if they only held files")
    if strays := _stray_folders(files, classes):
        return _refusal(files, layout, [], f"{some_of(strays)} seems to be none")
    if _are_starts_of_ids(files, classes):
        return _refusal(files, layout, [], "they are named for how their files' names start")
    if all(map(_DATE.fullmatch, classes)):
        return _refusal(files, layout, [], "they are named for dates")
    if _hold_mostly_code(files, classes):
        return _refusal(files, layout, classes[:4], "they hold more files of code than images")
    return None


def _versions_within_a_class(files: Files, layout: ClassLayout) -> tuple[str, str] | None:
    """Returns the names of cat/images/ and cat/contours/, where both show the same pictures."""
    photos = next((each for each in layout.names if is_named_as_images(_last_name(each))), None)
    if photos is None or layout.names[photos] in (None, _last_name(photos)):
        return None

    parent = photos.removesuffix(f"{_last_name(photos)}/")
    beside = [each for each in layout.names if each == f"{parent}{_last_name(each)}/" and each != photos]
    for folder in beside[:_NAMES_TRIED]:
        if hold_the_same_pictures(files, photos, folder):
            return _last_name(photos), _last_name(folder)
    return None


def _last_name(folder: str) -> str:
    return folder[:-1].rpartition("/")[2]


def _may_hold_the_classes(layout: ClassLayout) -> bool:
    """Tells whether the top folders only group class folders, as sites, domains, folds or initials do."""
    inner = layout.subfolders_by_class
    if not layout.holds_only_folders or _inner_ones_only_count(inner):
        return False
    return _are_initials(inner) or all(map(_COLLECTION.search, inner)) or _share_inner_names(inner)


def _inner_ones_only_count(inner: dict[str, set[str]]) -> bool:
    """Tells cat/batch1/, cat/2020/ and cat/1/ from 8863/1/, where it is the top folder that counts."""
    names = set().union(*inner.values())
    return only_count(names) or (all(map(str.isdecimal, names)) and not only_count(inner))


def _are_initials(inner: dict[str, set[str]]) -> bool:
    return all(name[0].lower() == top.lower() for top, own in inner.items() for name in own)


def _share_inner_names(inner: dict[str, set[str]]) -> bool:
    """Tells whether two or more of the inner names, and half of them, occur in several top folders."""
    tops_with = Counter(name for own in inner.values() for name in set(map(folded, own)))
    shared = sum(count > 1 for count in tops_with.values())
    return shared > 1 and 2 * shared >= len(tops_with)


def _holder_of_other_classes(files: Files, layout: ClassLayout) -> str | None:
    """Returns a top folder such as extra/ that has no photos of its own, but only extra/cat/ beside cat/."""
    inner = defaultdict(set)
    for folder, subfolder in layout.subfolders.items():
        inner[composed(str(layout.names[folder]))].add(subfolder)
    with_photos = {name for name, own in inner.items() if None in own}
    if len(with_photos) < 2:
        return None
    for name, own in inner.items():
        if own <= with_photos and len(files.images_below([name])) >= _ENOUGH_FOR_A_SET:
            return name
    return None


def _stray_folders(files: Files, classes: Collection[str]) -> list[str]:
    """Returns folders such as unlabelled/, or assets/ with a few pictures, among several class folders."""
    named = [name for name in classes if _UNLABELLED.fullmatch(name) or _OF_A_PROJECT.fullmatch(name)]
    if len(classes) - len(named) < 2:
        return []
    few = len(files.images) / len(classes) / 3
    strays = []
    for name in named:
        # It is 0 for a class that is part of a name, as in docs_train.
        count = len(files.images_below([name]))
        if count and (count < few or _UNLABELLED.fullmatch(name)):
            strays.append(name)
    return strays


def _are_starts_of_ids(files: Files, classes: Collection[str]) -> bool:
    """Tells whether the folders only spread out the files, as 3f/ does that holds 3f9a01c7.jpg."""
    if not are_bare_numbers(classes) or min(map(len, classes)) < 2:
        return False
    for key in files.keys(files.images[spread(len(files.images), _NAMES_TRIED)]):
        stem = stem_of(key)
        is_start = any(stem.startswith(name) for name in key.split("/")[:-1] if name in classes)
        if not (is_start and _LONG_ID.fullmatch(stem)):
            return False
    return True


def are_bare_numbers(classes: Collection[str]) -> bool:
    """Tells whether folders are named by bare numbers, decimal or hexadecimal, and not by words."""
    return all(map(_HEXADECIMAL.fullmatch, classes)) and not all(map(str.isalpha, classes))


def _hold_mostly_code(files: Files, classes: Collection[str]) -> bool:
    """Tells whether the folders are those of a program, with a few pictures here and there."""
    if len(files.others) <= len(files.images):
        return False
    code = list(filter(_PROGRAM_FILE.search, files.keys(files.rows_below(files.others, classes))))
    return len(code) > len(files.images)


def are_a_series(names: Collection[str]) -> bool:
    """Tells shard-000 and shard-001 from cat and dog, and from ImageNet's n01440764 and n01443537."""
    if not all(re.search(r"\d", name) for name in names):
        return False
    are_classes = all(re.fullmatch(r"n\d{8}|\d+[-_. ][^\W\d_]\D+", name) for name in names)
    if are_classes and len({re.sub(r"\d", "", name) for name in names} - {"n"}) != 1:
        return False
    return len({re.sub(r"(?<=\D)\d.*|^\d+", "", name) for name in names}) < len(names)


def only_count(classes: Collection[str]) -> bool:
    """Tells whether folders only count things, as tile_1 or a patient's number does, and name no classes.

    They may still be classes, as person_1 is. So they give way only to masks or labels that say more.
    """
    if any(map(_NUMBERED_CLASS.fullmatch, classes)) or not are_a_series(classes):
        return False
    return 2 * len({re.sub(r"\d.*", "", name) for name in classes}) <= len(classes)


def are_named_as_sources(classes: Collection[str]) -> bool:
    """Tells whether folders are named for where their images came from, and not for what those show.

    Most then count or hold a year or an archive's number, or one is named for a split or for holding images.
    """
    if only_count(classes) or 2 * sum(map(_has_own_number, classes)) > len(classes):
        return True
    return any(holds_only_files(name) or parse_name(name)[0] > TRAIN for name in classes)


def _has_own_number(name: str) -> bool:
    """A number that counts the classes, as in 001.Albatross or in WordNet's n01440764, is not meant."""
    if _NUMBERED_CLASS.fullmatch(name) or re.match(r"n\d{8}", name):
        return False
    return bool(re.search(r"\d{3}", name))


def are_unknown_to_like(classes: Collection[str], spec: LoaderSpec) -> bool:
    """Tells whether the loader in `like` knows none of these folders as a class, as where they are dates."""
    if spec.like is None or spec.classes:
        return False
    return set(map(folded, classes)).isdisjoint(map(folded, index_of(spec.like).classes))


def beside_the_data(files: Files, classes: Collection[str]) -> np.ndarray:
    """Returns the rows in stray folders, or in examples/ where dataset/ has nearly all the images."""
    if strays := _stray_folders(files, classes):
        return files.images_below(strays)
    others = [name for name in classes if not _ILLUSTRATIONS.fullmatch(name)]
    if len(others) != 1 or len(classes) == 1 or not is_storage_folder(others[0]):
        return files.images[:0]
    data = files.images_below(others)
    if len(data) < _LEAST_SHARE_OF_DATA * len(files.images):
        return files.images[:0]
    return np.setdiff1d(files.images, data)


def _size_folders(files: Files, classes: Collection[str]) -> list[str]:
    """Returns folders such as 64/ and 128px/, if most are such and hold images of just that size."""
    sides = {name: set(map(int, _SIDE.findall(name))) for name in classes}
    sides = {name: numbers for name, numbers in sides.items() if numbers}
    are_most = 2 * len(sides) > len(classes)
    if not are_most or len(sides) > _MOST_SIZES or len(set(map(frozenset, sides.values()))) < 2:
        return []
    if all(_has_side(files, name, numbers) for name, numbers in sides.items()):
        return list(sides)
    return []


def _has_side(files: Files, name: str, sides: set[int]) -> bool:
    """Tells whether the first image below a folder is as wide or as high as one of these numbers."""
    for row in files.images_below([name])[:1].tolist():
        for ref, data in read_sample(files.store, [files.listing.ref(row)]):
            with suppress(DecodeError):
                return not sides.isdisjoint(EncodedImage(ref.key, data).size)
    return False


def _refusal(
    files: Files, layout: ClassLayout, offered: Collection[str], why: str, *first: Keywords
) -> SourceError:
    choices: list[Keywords] = [{"include": _globs_below(layout, name)} for name in offered]
    return SourceError(
        f"The folders {some_of(layout.classes, 4)} in {files.store.root} may be classes, but {why}.",
        code="unclear-classes",
        choices=[*first, *choices, {"labels": "none"}, {"labels": "folders"}],
    )


def _refusal_of_versions(files: Files, layout: ClassLayout, versions: list[str]) -> SourceError:
    *inputs, target = versions
    as_pairs: list[Keywords] = [{"pairs": target, "include": _globs_below(layout, name)} for name in inputs]
    if have_few_values(files, files.images_below([target])):
        as_pairs.insert(0, {"masks": target})
    return SourceError(
        f"The folders {some_of(versions, 4)} in {files.store.root} hold versions of the same pictures, under "
        "the same names. They may be pairs, or classes, or one may be enough.",
        code="pairs-or-classes",
        choices=[*as_pairs[:4], {"include": _globs_below(layout, target)}, {"labels": "folders"}],
    )


def _globs_below(layout: ClassLayout, name: str) -> list[str]:
    """Returns a glob for each top folder of this class, as there is one in each split."""
    paths = set()
    for folder, own in layout.names.items():
        if own is not None and composed(own) == name:
            base = layout.bases[folder]
            paths.add(f"{base}{name_below(base, folder)}/")
    return list(map(all_below, sorted(paths)))
