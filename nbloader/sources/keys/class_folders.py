"""Reads classes from the names of folders, as ImageFolder does."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from nbloader.errors import Keywords, Note, SourceError
from nbloader.formatting import composed
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.files import Files, all_below
from nbloader.sources.keys.split_names import (
    CONTAINERS,
    TEST,
    TRAIN,
    is_plain_split,
    parse_name,
    without_split_word,
)
from nbloader.sources.keys.splits import SplitFolder, SplitLayout
from nbloader.sources.model.labels import UNLABELLED, Classes, Labels, NoLabels
from nbloader.sources.model.notes import some_of

_LEFT_OUT = -2
_WHOLE_SOURCE = SplitFolder("", "", TRAIN)
_STORAGE_WORDS = {"images", "image", "imgs", "img", "jpegimages", "jpg", "jpeg", "png", "photos"}
_STORAGE_FOLDER = re.compile(
    r"""(jpeg)?(images?|imgs?|data|dataset)([\W_]*(part)?[\W_]*\d+)?
    | (part|batch|chunk|disk|fold|folder|photos|set|shard|split)[\W_]*\d+
    | group[\W_]*\d{3,}""",
    re.IGNORECASE | re.VERBOSE,
)


@dataclass
class ClassLayout:
    """What the folders say about classes.

    Attributes:
        names: The class of each folder of images, as it is spelt there. It is None for a folder without
            classes, and absent for one whose images lie loose beside class folders.
        bases: For each folder, the path above its class folder.
        spellings: For each split folder, the classes that it has.
    """

    names: dict[str, str | None] = field(default_factory=dict)
    bases: dict[str, str] = field(default_factory=dict)
    spellings: list[set[str]] = field(default_factory=list)
    notes: list[Note] = field(default_factory=list)

    @property
    def classes(self) -> tuple[str, ...]:
        used = set(one_spelling(self.spellings).values())
        return tuple(dict.fromkeys(composed(name) for name in sorted(used)))

    @cached_property
    def subfolders(self) -> dict[str, str | None]:
        """Holds, for each folder that has a class, the next name in its path that says something, if any."""
        below = {}
        for folder, name in self.names.items():
            if name is not None:
                steps = folder.removeprefix(self.bases[folder]).split("/")[1:-1]
                if len(name) > 2:  # An unpacked archive often has pets/pets/, but 0/0/ are two levels.
                    steps = [step for step in steps if step != name]
                own = [step for step in steps if not _says_nothing(step)]
                below[folder] = own[0] if own else None
        return below

    @cached_property
    def subfolders_by_class(self) -> dict[str, set[str]]:
        """Holds the folders in each class folder, or nothing where one has photos of its own."""
        by_class = defaultdict(set)
        for folder, subfolder in self.subfolders.items():
            if subfolder is None:
                return {}
            by_class[str(self.names[folder])].add(subfolder)
        return by_class

    @property
    def holds_only_folders(self) -> bool:
        """Whether the class folders hold no photos of their own, but folders, as fruit/ holds apple/."""
        return any(len(names) > 1 for names in self.subfolders_by_class.values())

    def one_level_down(self) -> "ClassLayout":
        """Returns the layout in which the folders inside these class folders are the classes."""
        names = {folder: None for folder, name in self.names.items() if name is None}
        named = {folder: name for folder, name in self.subfolders.items() if name is not None}
        by_top = defaultdict(set)
        for folder, name in named.items():
            by_top[self.bases[folder], self.names[folder]].add(name)
        return ClassLayout({**names, **named}, self.bases, list(by_top.values()))


def _says_nothing(name: str) -> bool:
    return is_plain_split(name) or is_storage_folder(name)


def is_storage_folder(name: str) -> bool:
    """Tells whether a name, such as images or part_2, says only that the folder holds files."""
    return bool(_STORAGE_FOLDER.fullmatch(name))


def holds_only_files(name: str) -> bool:
    """Tells whether a folder is named for holding images, as scan_images is, and not for what they show."""
    return is_storage_folder(name) or not _STORAGE_WORDS.isdisjoint(re.findall(r"[a-z]+", name.lower()))


def class_layout(files: Files, rows: np.ndarray, splits: SplitLayout, spec: LoaderSpec) -> ClassLayout:
    """Finds the class folders of these images, which lie below the split folders or above them."""
    groups: dict[SplitFolder, list[str]] = defaultdict(list)
    for folder in files.folders_holding(rows):
        groups[splits.of.get(folder, _WHOLE_SOURCE)].append(folder)
    layout = ClassLayout()
    below = {}
    for top in sorted(groups, key=lambda top: (top.number, top.path)):
        below[top] = _add_classes_below(layout, top, dict.fromkeys(groups[top]), spec)

    owners = _owners(list(groups))
    if spec.labels_text == "subfolders":
        # The top folders of site1/train/cat/ lie above the splits, so cat is already a level down.
        return layout if owners else layout.one_level_down()
    if not owners:
        return layout
    if len({top.above for top in owners}) == 1 and _share_classes(owners, below):
        return layout  # train_a/cat and train_b/cat are two parts of one split.
    if spec.labels_text != "folders" and _share_classes(owners, below):
        wanted = files.wanted(rows, spec.replace(split=None))
        if len(wanted) in (0, len(rows)):
            raise _two_levels(files, owners, below)
        return class_layout(files, wanted, splits, spec)
    layout = ClassLayout(spellings=[set(owners.values())])
    base = _common_parent(groups)
    for top, folders in groups.items():
        layout.bases.update(dict.fromkeys(folders, base))
        if top in owners:
            layout.names.update(dict.fromkeys(folders, owners[top]))
    return layout


def _add_classes_below(
    layout: ClassLayout, top: SplitFolder, folders: Collection[str], spec: LoaderSpec
) -> set[str]:
    """Adds the classes of one split folder, and returns them. The training folders come first."""
    start = top.path
    known = {folded(name) for names in layout.spellings for name in names}
    base = below_wrappers(start, folders, known)
    names = set(names_below(base, folders))
    if len(names) == 1 and not _is_lone_class(min(names), top, known, spec):
        names = set()
    layout.spellings.append(names)
    layout.bases.update(dict.fromkeys(folders, base))
    if not names:
        layout.names.update(dict.fromkeys(folders))
        return names
    layout.names.update({folder: name for folder in folders if (name := name_below(base, folder))})
    if base != start:
        layout.notes.append(Note(f"The class folders are in {base}."))
    return names


def _is_lone_class(name: str, top: SplitFolder, known: Collection[str], spec: LoaderSpec) -> bool:
    """Tells whether the only folder in a split is a class. `known` has those of the splits before it."""
    if folded(name) in known:
        return True
    # ImageFolder needs a folder, so unlabelled test images are often put into one of any name.
    if top.number == TEST and len(known) > 1:
        return False
    if spec.labels_text == "folders" and not known:
        return True
    if name.lower() in CONTAINERS or "dataset" in name.lower() or is_storage_folder(name):
        return False
    return name != top.name and not is_plain_split(name)


def _owners(tops: list[SplitFolder]) -> dict[SplitFolder, str]:
    """Returns the name that tells apart the folders of one split: cat for cat/train/ and for train_cat/."""
    base = _common_parent(tops)
    above = {top: name_below(base, top.above) for top in tops if top.above != base}
    first = min(top.number for top in tops)
    if len({name for top, name in above.items() if top.number == first}) > 1:
        return above
    other_words = {parse_name(top.name)[1] for top in tops if top.number == first}
    if len(other_words) > 1 and () not in other_words:
        return {top: without_split_word(top.name) for top in tops}
    return {}


def _common_parent(tops: Iterable[SplitFolder]) -> str:
    shared = os.path.commonprefix([top.above for top in tops])  # noqa: RUF071
    return shared[: shared.rfind("/") + 1]


def _share_classes(owners: dict[SplitFolder, str], below: dict[SplitFolder, set[str]]) -> bool:
    """Tells site1/train/cat beside site2/train/cat from cat/train/tabby beside dog/train/pug."""
    by_owner: dict[Any, set[Any]] = defaultdict(set)
    for top, owner in owners.items():
        by_owner[owner].update(map(folded, below[top]))
    every = [name for names in by_owner.values() for name in names]
    return 1 < len(set(every)) < len(every)


def _two_levels(
    files: Files, owners: dict[SplitFolder, str], below: dict[SplitFolder, set[str]]
) -> SourceError:
    names = sorted(set(owners.values()))
    choices: list[Keywords] = [
        {"include": [all_below(top.path) for top, owner in owners.items() if owner == name]}
        for name in names[:4]
    ]
    return SourceError(
        f"In {files.store.root}, the classes may be {some_of(names, 4)}, or the folders below the splits, "
        f"such as {some_of(sorted(set().union(*below.values())), 4)}.",
        code="unclear-classes",
        choices=[{"labels": "subfolders"}, *choices, {"labels": "folders"}, {"labels": "none"}],
    )


class FolderLabels(NamedTuple):
    """The images that folders label."""

    rows: np.ndarray  # in ImageFolder's order
    labels: Labels
    notes: list[Note]
    layout: ClassLayout


def labels_by_folders(files: Files, rows: np.ndarray, splits: SplitLayout, spec: LoaderSpec) -> FolderLabels:
    """Labels these images by their folders, and leaves out those that lie loose beside class folders."""
    layout = class_layout(files, rows, splits, spec)
    classes, spelling = layout.classes, one_spelling(layout.spellings)
    if spec.asks_for_folders and not classes:
        raise SourceError(
            f"{files.store.root} has no class folders.", code="no-class-folders", choices=[{"labels": "none"}]
        )
    if spec.classes is None:
        require_numbers_or_names([sorted(names) for names in layout.spellings], "split")
    numbers = {name: number for number, name in enumerate(classes)}

    def label_of(folder: str) -> int:
        if folder not in layout.names:
            return _LEFT_OUT
        name = layout.names[folder]
        return UNLABELLED if name is None else numbers[composed(spelling[name])]

    values = files.by_folder(rows, label_of)
    notes = layout.notes + files.left_out(
        "loose image", "beside the class folders", rows[values == _LEFT_OUT], spec
    )
    if spec.classes is None:
        notes += _number_order_note(classes)
    order = image_order(files, rows, splits, layout.bases)
    order = order[values[order] != _LEFT_OUT]
    labels = Classes(values[order], classes) if classes else NoLabels(values[order])
    return FolderLabels(rows[order], labels, notes, layout)


def image_order(files: Files, rows: np.ndarray, splits: SplitLayout, bases: dict[str, str]) -> np.ndarray:
    """Sorts each split's rows by class folder, folder and name. The splits keep the listing's order."""
    firsts = {top.number: top.path for top in reversed(splits.tops)}

    def place(folder: str) -> tuple[str, ...]:
        base = bases.get(folder, "")
        return firsts.get(splits.number_of(folder), ""), base, name_below(base, folder), folder[:-1]

    ranks = {folder: rank for rank, folder in enumerate(sorted(files.folders_holding(rows), key=place))}
    return np.argsort(files.by_folder(rows, ranks.__getitem__), kind="stable")


def folded(name: str) -> str:
    """Returns the same text for Cat, cat and "cat ", and for hot_dog and "hot dog"."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def one_spelling(lists: Collection[Collection[str]]) -> dict[str, str]:
    """Maps each name to its spelling in the first list that has it.

    A list that has both a and A, as a set of letters does, means them to differ.
    """
    distinct: set[Any] = set()
    for names in lists:
        spellings = defaultdict(set)
        for name in names:
            spellings[folded(name)].add(composed(name))
        distinct.update(form for form, each in spellings.items() if len(each) > 1)
    first: dict[str, str] = {}
    return {
        name: name if folded(name) in distinct else first.setdefault(folded(name), name)
        for names in lists
        for name in names
    }


def require_numbers_or_names(lists: Collection[Collection[str]], noun: str) -> None:
    """Refuses classes that are numbers in one split or source, and names in another."""
    by_kind = {all(name.isdecimal() for name in names): names for names in lists if names}
    if len(by_kind) < 2 or not set(by_kind[True]).isdisjoint(by_kind[False]):
        return
    raise SourceError(
        f"One {noun} has numbers for classes ({some_of(by_kind[True], 4)}) and another has names "
        f"({some_of(by_kind[False], 4)}), so it is unknown which belong together.",
        code="numbers-and-names",
        choices=[{"classes": list(by_kind[False])}, {"labels": "none"}],
    )


def name_below(base: str, folder: str) -> str:
    return folder[len(base) :].partition("/")[0] if folder.startswith(base) else ""


def names_below(base: str, folders: Collection[str]) -> list[str]:
    return sorted({name_below(base, folder) for folder in folders} - {""})


def below_wrappers(base: str, folders: Collection[str], known_classes: Collection[str] = ()) -> str:
    """Descends through folders that stand alone and only hold other folders."""
    while len(names := names_below(base, folders)) == 1 and folded(names[0]) not in known_classes:
        inner = f"{base}{names[0]}/"
        # One stray image, such as a cover, does not make a wrapper a class.
        if len(names_below(inner, folders)) < (2 if inner in folders else 1):
            break
        base = inner
    return base


def _number_order_note(classes: tuple[str, ...]) -> list[Note]:
    if not all(re.fullmatch(r"[0-9]{1,18}", name) for name in classes):
        return []
    by_number = sorted(classes, key=int)
    moved = [index for index, name in enumerate(classes) if name != by_number[index]]
    if not moved:
        return []
    text = (
        f"Class folders are sorted as text, as ImageFolder does, so {classes[moved[0]]} is index {moved[0]}."
    )
    if len(classes) > 20:
        return [Note(f"{text} For the order of the numbers, list them in classes.", code="numbered-folders")]
    return [Note(text, code="numbered-folders", choices=[{"classes": by_number}])]
