"""Splits and classes from the names of folders."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.options.spec import SPLITS, LoaderSpec
from nbloader.sources.files import Files
from nbloader.sources.index import UNLABELLED, Note
from nbloader.sources.labelled import NO_SPLIT, Labelled, composed, split_number
from nbloader.sources.notes import left_out, some_of

#: A folder of such a name, with no other beside it, is a container and not a class.
_CONTAINERS = ("images", "image", "imgs", "img", "jpegimages", "unknown", "unlabeled", "unlabelled")
_LEFT_OUT = -2


class SplitFolders(NamedTuple):
    base: str  # the folder that holds them
    names: list[str]

    def top_of(self, folder: str) -> str | None:
        """The path of the split folder in which a folder lies."""
        name = _name_below(self.base, folder)
        return f"{self.base}{name}/" if name in self.names else None

    def number_of(self, folder: str) -> int:
        return split_number(_name_below(self.base, folder))


def find_split_folders(folders: Collection[str], spec: LoaderSpec) -> SplitFolders | None:
    """The split folders above these folders of images, if that is what they are."""
    base = _below_wrappers("", folders)
    names = _names_below(base, folders)
    splits = [name for name in names if split_number(name) != NO_SPLIT]
    others = [name for name in names if name not in splits]
    if not splits:
        return None
    if others:
        is_vehicle = [name.lower() for name in splits] == ["train"]  # as in CIFAR-100
        if is_vehicle and all(f"{base}{name}/" in folders for name in names):
            return None
        if spec.labels == "folders" and (not spec.split or spec.val_fraction):
            return None
        if spec.labels == "auto" and not spec.split:
            raise SourceError(
                f"{spec.source} has folders named as splits ({some_of(splits)}) beside others "
                f'({some_of(others)}). Give labels="folders" if they are all classes, or '
                f'split="{SPLITS[split_number(splits[0])]}" to load a split and leave the others out.'
            )
        if not spec.split:
            return None
    return SplitFolders(base, splits)


def splits_of(files: Files, rows: np.ndarray, found: SplitFolders) -> tuple[np.ndarray, list[Note]]:
    """Each row's split, and a note on those that have none."""
    splits = files.by_folder(rows, found.number_of)
    return splits, left_out("image", "outside the split folders", files.keys(rows[splits == NO_SPLIT]))


def without_labels(files: Files, spec: LoaderSpec) -> Labelled:
    rows, splits, notes = files.images[files.order(files.images, lambda folder: 0)], None, list[Note]()
    if found := find_split_folders(dict.fromkeys(files.folders_holding(rows)), spec):
        splits, notes = splits_of(files, rows, found)
        rows, splits = rows[splits != NO_SPLIT], splits[splits != NO_SPLIT]
    return Labelled(rows, np.full(len(rows), UNLABELLED), splits=splits, notes=notes)


def label_by_folders(files: Files, spec: LoaderSpec) -> Labelled:
    rows, splits, notes = files.images, None, list[Note]()
    folders = dict.fromkeys(files.folders_holding(rows))
    groups: dict[str, Collection[str]] = {"": folders}
    if found := find_split_folders(folders, spec):
        splits, notes = splits_of(files, rows, found)
        rows, splits = rows[splits != NO_SPLIT], splits[splits != NO_SPLIT]
        tops = [f"{found.base}{name}/" for name in sorted(found.names, key=split_number)]
        groups = {top: {each for each in folders if found.top_of(each) == top} for top in tops}

    spellings: set[str] = set()
    bases: dict[str, str] = {}  # for each folder, the path above its class folder
    unlabelled: set[str] = set()
    for top, group in groups.items():
        base = _below_wrappers(top, group, spellings)
        names = _names_below(base, group)
        if len(names) == 1 and names[0] not in spellings and _is_container(names[0], spec):
            names = []
        spellings.update(names)
        bases.update(dict.fromkeys(group, base))
        if not names:
            unlabelled.update(group)
        elif base != top:
            notes.append(Note(f"The class folders are in {base}."))
    if found and found.base:
        notes.append(Note(f"The split folders are in {found.base}."))
    if spec.labels == "folders" and not spellings:
        raise SourceError(
            f'{files.store.root} has no class folders. Name the folder above them, or give labels="none".'
        )

    classes = tuple(dict.fromkeys(composed(name) for name in sorted(spellings)))
    numbers = {name: number for number, name in enumerate(classes)}

    def label_of(folder: str) -> int:
        if folder in unlabelled:
            return UNLABELLED
        return numbers.get(composed(_name_below(bases[folder], folder)), _LEFT_OUT)

    labels = files.by_folder(rows, label_of)
    notes += left_out("loose image", "beside the class folders", files.keys(rows[labels == _LEFT_OUT]))
    if classes and unlabelled:
        keys = files.keys(rows[labels == UNLABELLED])
        bare = some_of(top for top, group in groups.items() if unlabelled.issuperset(group))
        notes.append(Note(f"No class folders in {bare}: {counted(len(keys), 'image')} with label -1.", keys))
    if spec.classes is None:
        notes += _number_order_warning(classes)

    order = files.order(rows, lambda folder: len(bases[folder]))
    order = order[labels[order] != _LEFT_OUT]
    return Labelled(rows[order], labels[order], classes, None if splits is None else splits[order], notes)


def _is_container(name: str, spec: LoaderSpec) -> bool:
    return spec.labels == "auto" and (name.lower() in _CONTAINERS or split_number(name) != NO_SPLIT)


def _name_below(base: str, folder: str) -> str:
    return folder[len(base) :].partition("/")[0] if folder.startswith(base) else ""


def _names_below(base: str, folders: Collection[str]) -> list[str]:
    return sorted({_name_below(base, folder) for folder in folders} - {""})


def _below_wrappers(base: str, folders: Collection[str], classes: Collection[str] = ()) -> str:
    """Goes down through folders that stand alone and only hold other folders."""
    while len(names := _names_below(base, folders)) == 1 and names[0] not in classes:
        if not base and split_number(names[0]) != NO_SPLIT:
            break
        inner = f"{base}{names[0]}/"
        # One stray image, such as a cover, does not make a wrapper a class.
        if len(_names_below(inner, folders)) < (2 if inner in folders else 1):
            break
        base = inner
    return base


def _number_order_warning(classes: tuple[str, ...]) -> list[Note]:
    if not all(re.fullmatch(r"[0-9]{1,18}", name) for name in classes):
        return []
    by_number = sorted(classes, key=int)
    moved = [index for index, name in enumerate(classes) if name != by_number[index]]
    if not moved:
        return []
    first, last = int(by_number[0]), int(by_number[-1])
    is_range = len(classes) == last - first + 1 and all(name == str(int(name)) for name in classes)
    fix = f"range({first}, {last + 1})" if is_range else f"[{some_of(by_number, 20)}]"
    text = (
        f"Class folders are sorted as text, as ImageFolder does, so {classes[moved[0]]} is index {moved[0]}. "
        f"For the order of the numbers, give classes={fix}."
    )
    return [Note(text, warning=True)]
