"""Reads splits and classes from the names of folders."""

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.options.spec import SPLITS, LoaderSpec
from nbloader.sources.files import Files, composed
from nbloader.sources.index import UNLABELLED, Labelled, similar_classes_warning
from nbloader.sources.notes import Note, some_of
from nbloader.sources.split_names import (
    NO_SPLIT,
    TEST,
    TRAIN,
    loose_splits,
    merged_splits_warning,
    split_number,
    split_pair,
    splits_of_siblings,
    takes_loose_splits,
)

#: A folder of such a name, with no other beside it, is a container and not a class.
CONTAINERS = ("images", "image", "imgs", "img", "jpegimages", "unknown", "unlabeled", "unlabelled")
_MASKS_ENDING = re.compile(r"(annot|annotation|label|mask|gt|seg)s?$", re.IGNORECASE)
_LEFT_OUT = -2


class SplitFolders(NamedTuple):
    """The folders that hold a source's splits."""

    base: str  # the folder that holds them, or that holds the class folders
    numbers: dict[str, int]  # the position in SPLITS of each, by name
    in_classes: bool = False  # as in cat/train/ and dog/train/

    @property
    def is_loose(self) -> bool:
        return self.in_classes or NO_SPLIT in map(split_number, self.numbers)

    def name_of(self, folder: str) -> str:
        """Returns the name of the folder, above or at this one, that could be its split's."""
        base = f"{self.base}{_name_below(self.base, folder)}/" if self.in_classes else self.base
        return _name_below(base, folder)

    def number_of(self, folder: str) -> int:
        return self.numbers.get(self.name_of(folder), NO_SPLIT)

    def note(self) -> Note:
        taken = ", ".join(f"{name!r} as {SPLITS[number]}" for name, number in self.numbers.items())
        return Note(f"Took the folders {taken}{', inside each class folder' * self.in_classes}.")


def without_labels(files: Files, spec: LoaderSpec) -> Labelled:
    """Takes every image, with its split but no label."""
    rows = files.images[files.order(files.images, lambda folder: 0)]
    rows, splits, _, notes = _split_by_folders(files, rows, spec, loose=False)
    return Labelled(rows, np.full(len(rows), UNLABELLED), splits=splits, notes=notes)


def label_by_folders(files: Files, spec: LoaderSpec, loose: bool = False) -> Labelled:
    """Labels each image by its class folder. `loose` says whether loose names of splits count."""
    rows, splits, found, notes = _split_by_folders(files, files.images, spec, loose)
    folders = dict.fromkeys(files.folders_holding(rows))
    groups: dict[str, Collection[str]] = {"": folders}
    if found and not found.in_classes:
        groups = {
            f"{found.base}{name}/": {each for each in folders if found.name_of(each) == name}
            for name in sorted(found.numbers, key=found.numbers.__getitem__)
        }

    spellings: set[str] = set()
    by_split: list[set[str]] = []
    bases: dict[str, str] = {}  # for each folder, the path above its class folder
    unlabelled: set[str] = set()
    for top, group in groups.items():
        base = _below_wrappers(top, group, spellings)
        names = _names_below(base, group)
        if len(names) == 1 and names[0] not in spellings and _is_container(names[0], found, spec):
            names = []
        spellings.update(names)
        by_split.append(set(map(composed, names)))
        bases.update(dict.fromkeys(group, base))
        if not names:
            unlabelled.update(group)
        elif base != top:
            notes.append(Note(f"The class folders are in {base}."))
    if found and found.base and not found.in_classes:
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
    notes += files.left_out("loose image", "beside the class folders", rows[labels == _LEFT_OUT], spec)
    if classes and unlabelled:
        keys = files.keys(rows[labels == UNLABELLED])
        bare = some_of(top for top, group in groups.items() if unlabelled.issuperset(group))
        text = f"No class folders in {bare}: {counted(len(keys), 'image')} with label -1."
        # Only a test split is expected to come without labels.
        lacking = files.wanted(rows[(labels == UNLABELLED) & (splits != TEST)], spec)
        fix = " If a file holds their labels, name it in labels=." * bool(len(lacking))
        notes.append(Note(text + fix, keys, warning=bool(fix)))
    if spec.classes is None:
        notes += _number_order_warning(classes)
        # One split that has both a/ and A/, as a set of letters does, means them to differ.
        if not any(len(names) == len(classes) for names in by_split):
            notes += similar_classes_warning(classes)

    order = files.order(rows, lambda folder: len(bases[folder]))
    order = order[labels[order] != _LEFT_OUT]
    return Labelled(rows, labels, classes, splits, notes, is_corrected=bool(found and found.is_loose)).take(
        order
    )


def loose_split_folders(folders: Collection[str]) -> SplitFolders | None:
    """Finds splits under loose names, such as training_set/ beside test_set/, or inside class folders."""
    if not any("train" in folder.lower() for folder in folders):
        return None
    base = _below_wrappers("", folders)
    names = _names_below(base, folders)
    if numbers := splits_of_siblings(names):
        found = SplitFolders(base, numbers)
        return found if found.is_loose else None
    if len(names) < 2 or split_pair(names) or any(split_number(name) > TRAIN for name in names):
        return None
    found = SplitFolders(base, {}, in_classes=True)
    inner = sorted({found.name_of(folder) for folder in folders if _name_below(base, folder)})
    return found._replace(numbers=numbers) if (numbers := splits_of_siblings(inner)) else None


def split_folders_warning(files: Files, rows: np.ndarray, spec: LoaderSpec) -> list[Note]:
    """Warns where the rows, which are loaded as one set, lie in folders for training and for testing."""
    folders = files.folders_holding(files.wanted(rows, spec.replace(split=None)))
    pair = split_pair({name for folder in folders for name in folder.split("/")})
    layout = loose_split_folders(folders)
    if not (pair or layout):
        return []
    names = list(layout.numbers) if layout else pair or ()
    keys = [folder for folder in folders if not set(folder.split("/")).isdisjoint(names)]
    training = next(name for name in names if loose_splits(name) == (TRAIN,))
    base = _below_wrappers("", folders)
    # Where these folders are the classes, choosing one with include= would leave one class.
    are_classes = (
        isinstance(spec.labels, str) and spec.labels == "auto" and training in _names_below(base, folders)
    )
    if are_classes:
        fix = f"name {files.store.url(base + training)} as the source"
    else:
        fix = f'choose the images with include=, as in include="*{training}/*"'
    if layout:
        return [merged_splits_warning(f"The folders {some_of(names)}", keys, spec, fix)]
    if are_classes and takes_loose_splits(spec, all_splits=True):
        fix += f", or give nbloader.load_splits include={[f'{base}{name}/*' for name in names]}"
    text = (
        f"The folders {some_of(names)} look like splits, but others beside them do not, so held-out and "
        f"training images are loaded together. To keep them apart, {fix}."
    )
    return [Note(text, keys, warning=True)]


def _split_by_folders(
    files: Files, rows: np.ndarray, spec: LoaderSpec, loose: bool
) -> tuple[np.ndarray, np.ndarray | None, SplitFolders | None, list[Note]]:
    """Returns the rows that are kept, their splits, the split folders, and notes."""
    folders = dict.fromkeys(files.folders_holding(rows))
    layout = loose_split_folders(folders)
    if loose and spec.include and not layout:  # It may rule out the siblings that are no splits.
        layout = loose_split_folders(files.folders_holding(files.wanted(rows, spec.replace(split=None))))
    are_classes = spec.labels == "folders" and not (layout and layout.in_classes)
    layout = None if are_classes else layout
    found = layout if layout and loose else _exact_split_folders(folders, spec, layout)
    if found is None:
        return rows, None, None, [] if are_classes else split_folders_warning(files, rows, spec)
    splits = files.by_folder(rows, found.number_of)
    notes = [found.note()] if found.is_loose else []
    notes += files.left_out("image", "outside the split folders", rows[splits == NO_SPLIT], spec)
    return rows[splits != NO_SPLIT], splits[splits != NO_SPLIT], found, notes


def _exact_split_folders(
    folders: Collection[str], spec: LoaderSpec, layout: SplitFolders | None
) -> SplitFolders | None:
    """Finds the folders named train, val and test. `layout` is taken where they mix with other names."""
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
            if layout:
                return layout
            ending = next(filter(None, map(_MASKS_ENDING.search, others)), None)
            masks = f' If those hold masks, give masks="*{ending[0]}".' if ending else ""
            first = SPLITS[min(map(split_number, splits))]
            raise SourceError(
                f"{spec.source} has folders named as splits ({some_of(splits)}) beside others "
                f'({some_of(others)}). Give labels="folders" if they are all classes, or '
                f'split="{first}" to load a split and leave the others out.{masks}'
            )
        if not spec.split:
            return None
    return SplitFolders(base, {name: split_number(name) for name in splits})


def _is_container(name: str, found: SplitFolders | None, spec: LoaderSpec) -> bool:
    is_split = split_number(name) != NO_SPLIT or bool(found and found.is_loose and loose_splits(name))
    return spec.labels == "auto" and (name.lower() in CONTAINERS or is_split)


def _name_below(base: str, folder: str) -> str:
    return folder[len(base) :].partition("/")[0] if folder.startswith(base) else ""


def _names_below(base: str, folders: Collection[str]) -> list[str]:
    return sorted({_name_below(base, folder) for folder in folders} - {""})


def _below_wrappers(base: str, folders: Collection[str], classes: Collection[str] = ()) -> str:
    """Descends through folders that stand alone and only hold other folders."""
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
