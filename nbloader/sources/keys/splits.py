"""Decides which split a sample is in. The first of these that says so wins:

1. the format, as YOLO's data.yaml does, or a column (`Annotations.splits`)
2. the names of the label files and lists (`splits_of_label_files`), together with
3. the images' folders (`split_folders`, and `combined` for both)
4. the names of shards (`with_shard_splits`), or of the images themselves (`with_splits_of_names`)
5. the source's own name (`split_of_source`), which holds it out as a whole

The words for splits are in `split_names`.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from nbloader.errors import Keywords, Note, SourceError
from nbloader.options.spec import SPLITS, LoaderSpec
from nbloader.sources.keys.files import Files, all_below
from nbloader.sources.keys.namesakes import stem_of
from nbloader.sources.keys.probing import spread
from nbloader.sources.keys.split_names import (
    CONTAINERS,
    NO_SPLIT,
    TRAIN,
    implied_training,
    is_plain_split,
    loose_splits,
    parse_name,
    split_number,
    split_of_file,
    splits_among,
    splits_beside_plain_name,
    splits_of_shards,
    splits_of_siblings,
)
from nbloader.sources.model.notes import left_out, some_of
from nbloader.sources.model.samples import Samples

_NAMES_TRIED = 16
_LEAST_SHARE_NAMED = 0.75
_NAMES_OF_THE_REST = ("images", "image", "imgs", "img", "data", "dataset")

# Folders


class SplitFolder(NamedTuple):
    """A folder that holds one split."""

    above: str  # its parent, which is "" or ends in a slash
    name: str  # It is empty where the split's class folders lie in `above` itself.
    number: int  # a position in SPLITS

    @property
    def path(self) -> str:
        return f"{self.above}{self.name}/" if self.name else self.above


@dataclass(frozen=True)
class SplitLayout:
    """The split folder that each folder of images lies in. Folders that lie in none are absent."""

    of: dict[str, SplitFolder]

    @property
    def tops(self) -> list[SplitFolder]:
        return sorted(set(self.of.values()), key=lambda top: (top.number, top.path))

    @property
    def has_pair(self) -> bool:
        """Whether there is a training folder and a held-out one."""
        numbers = {top.number for top in self.of.values()}
        return TRAIN in numbers and len(numbers) > 1

    def number_of(self, folder: str) -> int:
        return self.of[folder].number if folder in self.of else NO_SPLIT

    def notes(self) -> list[Note]:
        """Says which names were taken for splits, unless they are the usual ones."""
        taken = {top.name: SPLITS[top.number] for top in self.tops if top.name}
        if NO_SPLIT not in map(split_number, taken):
            return []
        names = ", ".join(f"{name!r} as {split}" for name, split in taken.items())
        return [Note(f"Took the folders {names}.", code="split-folders")]


NO_LAYOUT = SplitLayout({})
_layouts = WeakKeyDictionary[Files, SplitLayout]()


def split_folders_of(files: Files) -> SplitLayout:
    """Returns the split folders of all the images. Several stages ask, so it is worked out once."""
    if files not in _layouts:
        _layouts[files] = split_folders(files.folders_holding(files.images))
    return _layouts[files]


def split_folders(folders: Collection[str]) -> SplitLayout:
    """Finds the folders that are named as splits, at any depth. The outermost one counts."""
    names = {name for folder in folders for name in folder.split("/")}
    names = set(filter(loose_splits, names))
    if not names:
        return NO_LAYOUT
    children = defaultdict(set)
    for folder in folders:
        for above, name in steps_of(folder):
            children[above].add(name)
    anywhere = splits_among(names)
    splits_in = {above: _splits_of_children(own, anywhere) for above, own in children.items()}
    # A folder that holds nothing but splits, as in training/train and training/val, is not one.
    wrappers = {above for above, own in children.items() if splits_of_siblings(own)}
    for above, own in children.items():
        for name in (own & names) - splits_in[above].keys():
            if _is_held_out_alone(name, holds_folders=f"{above}{name}/" in children):
                splits_in[above][name] = split_of_source(name)
        splits_in[above] |= _training_beside(own & names, splits_in[above])

    found = {}
    for folder in folders:
        for above, name in steps_of(folder):
            if name in splits_in[above] and f"{above}{name}/" not in wrappers:
                found[folder] = SplitFolder(above, name, splits_in[above][name])
                break
    return SplitLayout(found)


def _is_held_out_alone(name: str, holds_folders: bool) -> bool:
    """Tells whether a name with no counterpart is a split, as en_val is, unlike blood_test or not_valid."""
    if split_of_source(name) <= TRAIN:
        return False
    return holds_folders or name.lower().endswith(("val", "validation"))


def _training_beside(names: set[str], splits: dict[str, int]) -> dict[str, int]:
    """Returns the training folder of held-out ones that have none, as en_train_filtered is for en_val."""
    if not splits or TRAIN in splits.values():
        return {}
    shared_words = set.intersection(*(set(parse_name(name)[1]) for name in splits))
    training = [name for name in names if parse_name(name)[0] == TRAIN]
    if len(training) != 1 or not shared_words <= set(parse_name(training[0])[1]):
        return {}
    return {training[0]: TRAIN}


def _splits_of_children(names: set[str], anywhere: dict[str, int]) -> dict[str, int]:
    """Returns the splits among one folder's folders. `anywhere` has the names that are one in any place."""
    numbers = {name: anywhere[name] for name in names & anywhere.keys()}
    numbers |= splits_of_siblings(names) or {}
    if TRAIN not in anywhere.values():
        numbers |= dict.fromkeys(implied_training(names), TRAIN) | splits_beside_plain_name(names)
    return numbers


def steps_of(folder: str) -> list[tuple[str, str]]:
    """Returns each name in a path with the path above it."""
    return [(folder[: name.start()], name[0]) for name in re.finditer("[^/]+", folder)]


@dataclass(frozen=True)
class _Dividing:
    """Some images, for which it is being decided whether the folders that are named as splits count."""

    files: Files
    rows: np.ndarray
    spec: LoaderSpec
    folders_label: bool

    @cached_property
    def whole(self) -> SplitLayout:
        """Holds the split folders of the whole source."""
        return split_folders_of(self.files)

    @cached_property
    def folders(self) -> list[str]:
        return self.files.folders_holding(self.rows)

    @cached_property
    def inside(self) -> SplitLayout:
        """Holds the split folders that these images lie in."""
        of = self.whole.of
        return SplitLayout({folder: of[folder] for folder in self.folders if folder in of})

    @cached_property
    def above(self) -> set[str]:
        """Holds the folders that the split folders lie in."""
        return {above for top in self.inside.tops for above, _ in steps_of(top.path)}

    @cached_property
    def outside(self) -> list[str]:
        """Holds the other folders. A picture above the split folders, such as a cover, does not count."""
        return [each for each in self.folders if each not in self.inside.of and each not in self.above]

    @cached_property
    def are_most_inside(self) -> bool:
        splits = self.files.by_folder(self.rows, self.whole.number_of)
        return bool(2 * np.count_nonzero(splits == NO_SPLIT) <= len(self.rows))

    @cached_property
    def are_leaves(self) -> bool:
        """Whether the split folders hold their images directly, as class folders do."""
        return all(top.path == folder for folder, top in self.inside.of.items())

    @property
    def may_be_classes(self) -> bool:
        return self.folders_label and (self.are_leaves or not self.inside.has_pair)


def layout_of(files: Files, rows: np.ndarray, spec: LoaderSpec, *, folders_label: bool) -> SplitLayout:
    """Returns the split folders that count for these images. Any that lie outside them are to be left out.

    The first rule that fits decides. Where none does, the names may just as well mean something else, such as
    classes, and the source is refused. `folders_label` says whether the folders are to give the labels too.
    """
    dividing = _Dividing(files, rows, spec, folders_label)
    for rule in _RULES:
        if (layout := rule(dividing)) is not None:
            return layout
    raise _unclear_folders(dividing)


def _no_split_folders(dividing: _Dividing) -> SplitLayout | None:
    if dividing.inside.of:
        return None
    return NO_LAYOUT


def _plain_names_asked_for_as_classes(dividing: _Dividing) -> SplitLayout | None:
    """crash/ and crash_test/ are two classes where the user says that the folders are."""
    if not splits_beside_plain_name({top.name for top in dividing.inside.tops}):
        return None
    return _asked_for_as_classes(dividing)


def _no_other_folders(dividing: _Dividing) -> SplitLayout | None:
    if not dividing.outside and (dividing.are_most_inside or dividing.whole.has_pair):
        return dividing.whole
    return None


def _a_pair_with_most_images(dividing: _Dividing) -> SplitLayout | None:
    if dividing.inside.has_pair and dividing.are_most_inside and not dividing.may_be_classes:
        return dividing.whole
    return None


def _images_beside_held_out_ones(dividing: _Dividing) -> SplitLayout | None:
    """images/ beside val/ is for training, unless it may hold all the images, and val/ copies of some."""
    tops = dividing.inside.tops
    if tops[0].number == TRAIN or len({top.above for top in tops}) > 1 or not dividing.outside:
        return None
    above = tops[0].above
    names = {folder.removeprefix(above).partition("/")[0] for folder in dividing.outside}
    inner = {folder.removeprefix(top.path).partition("/")[0] for folder, top in dividing.inside.of.items()}
    if len(names) == 1 and min(names).lower() in _NAMES_OF_THE_REST:
        training = SplitFolder(above, min(names), TRAIN)
    elif len(inner) > 1 and inner <= names:  # Class folders lie beside test/, which has them too.
        training = SplitFolder(above, "", TRAIN)
    else:
        return None
    files = dividing.files
    is_held_out = files.by_folder(dividing.rows, dividing.inside.number_of) != NO_SPLIT
    held_out, rest = (
        set(map(stem_of, files.keys(dividing.rows[chosen]))) for chosen in (is_held_out, ~is_held_out)
    )
    if not held_out.isdisjoint(rest):
        return None
    return SplitLayout(dividing.whole.of | dict.fromkeys(dividing.outside, training))


def _only_a_folder_named_train(dividing: _Dividing) -> SplitLayout | None:
    """Either train is a vehicle, or nothing is held out."""
    if any(top.number != TRAIN for top in dividing.inside.tops):
        return None
    if dividing.are_leaves or not dividing.folders_label:
        return NO_LAYOUT
    return None


def _asked_for_as_classes(dividing: _Dividing) -> SplitLayout | None:
    spec = dividing.spec
    if not dividing.may_be_classes or spec.labels_text != "folders":
        return None
    if spec.split in (None, "all") or spec.val_fraction or spec.folds:
        return NO_LAYOUT
    return None


def _asked_for_all(dividing: _Dividing) -> SplitLayout | None:
    if dividing.spec.split == "all" and not dividing.folders_label:
        return NO_LAYOUT
    return None


def _asked_for_as_splits(dividing: _Dividing) -> SplitLayout | None:
    if dividing.spec.split in SPLITS:
        return dividing.whole
    return None


def _among_the_included(dividing: _Dividing) -> SplitLayout | None:
    """The images that `include` leaves may raise no doubt."""
    files, spec = dividing.files, dividing.spec
    if not spec.include:
        return None
    wanted = files.wanted(dividing.rows, spec)
    if len(wanted) in (0, len(dividing.rows)):
        return None
    return layout_of(files, wanted, spec.replace(include=None), folders_label=dividing.folders_label)


_RULES: tuple[Callable[[_Dividing], SplitLayout | None], ...] = (
    _no_split_folders,
    _plain_names_asked_for_as_classes,
    _no_other_folders,
    _a_pair_with_most_images,
    _images_beside_held_out_ones,
    _only_a_folder_named_train,
    _asked_for_as_classes,
    _asked_for_all,
    _asked_for_as_splits,
    _among_the_included,
)


def _unclear_folders(dividing: _Dividing) -> SourceError:
    tops = dividing.inside.tops
    choices: list[Keywords] = [
        {"split": SPLITS[tops[0].number]},
        {"include": [all_below(top.path) for top in tops]},
    ]
    if dividing.may_be_classes:
        choices.append({"labels": "folders"})
    if not dividing.folders_label:
        choices.append({"split": "all"})
    outside = dividing.outside or sorted(dividing.above)
    return SourceError(
        f"{dividing.files.store.root} has folders named as splits ({some_of(top.path for top in tops)}), and "
        f"images outside them ({some_of(folder or './' for folder in outside)}).{_data_hint(dividing)}",
        code="unclear-splits",
        choices=choices,
    )


def _data_hint(dividing: _Dividing) -> str:
    """Points to the one folder that has nearly all the images, as in a repository with a few examples."""
    keys = dividing.files.keys(dividing.rows)
    ((top, count),) = Counter(key[: key.find("/") + 1] for key in keys).most_common(1)
    if not top or count < 0.9 * len(keys) or any(each.path.startswith(top) for each in dividing.inside.tops):
        return ""
    return f" Nearly all lie in {top}, so that may be the source to name."


# Label files


def splits_of_label_files(names: Sequence[str]) -> list[int]:
    """Returns the split that each label file is named for, or NO_SPLIT."""
    stems = [name.rpartition("/")[2].rpartition(".")[0] for name in names]
    loose = splits_of_siblings(set(stems)) or splits_among(stems)
    numbers = []
    for name, stem in zip(names, stems, strict=True):
        numbers.append(loose.get(stem, split_of_file(name)))
    return numbers


def combined(by_file: np.ndarray, by_folder: np.ndarray | None) -> np.ndarray | None:
    """Returns each image's split from what its label file is named for and what its folder is named for.

    What either of them holds out is held out: val.csv may name images in train/, and train.csv may label the
    whole source. It returns None where no folder gives a split and all the files are named alike.
    """
    if by_folder is None:
        if (by_file <= TRAIN).all() or (by_file == by_file[0]).all():
            return None
        return np.maximum(by_file, TRAIN)
    splits = by_folder.copy()
    for number in range(NO_SPLIT, len(SPLITS)):
        in_folder = by_folder == number
        held_out = in_folder & (by_file > TRAIN)
        if number == NO_SPLIT:
            splits[in_folder] = by_file[in_folder]
        elif number == TRAIN or len(np.unique(by_file[held_out])) > 1:
            splits[held_out] = by_file[held_out]
    return splits


# Shards


def with_shard_splits(samples: Samples) -> Samples:
    """Gives the samples of shards the splits that their shards are named for, unless they have some."""
    spans: Any = samples.objects
    if samples.splits is not None or not hasattr(spans, "shard_files"):
        return samples
    names = list(spans.shard_files.keys)
    numbers = np.array(splits_of_shards(names))
    if (numbers == NO_SPLIT).all():
        return samples
    unnamed = [name for name, number in zip(names, numbers, strict=True) if number == NO_SPLIT]
    why = "whose name gives no split, beside others whose names do. To load such shards, name them alone"
    samples = replace(samples, splits=numbers[spans.shards]).with_notes(left_out("shard", why, unnamed))
    return samples.take(np.flatnonzero(numbers[spans.shards] != NO_SPLIT))


# The images' own names


def with_splits_of_names(samples: Samples) -> Samples:
    """Gives samples that have no splits those that nearly all their names state, as in train_1.jpg."""
    if samples.splits is not None:
        return samples
    some = [_name_without_numbers(samples.key(row)) for row in spread(len(samples), _NAMES_TRIED)]
    if sum(bool(loose_splits(name)) for name in some) < _LEAST_SHARE_NAMED * len(some):
        return samples
    names = list(map(_name_without_numbers, samples.keys))
    numbers = splits_among(set(names))
    if TRAIN not in numbers.values() or max(numbers.values()) == TRAIN:
        return samples
    splits = np.array([numbers.get(name, NO_SPLIT) for name in names], np.int64)
    if np.count_nonzero(splits != NO_SPLIT) < _LEAST_SHARE_NAMED * len(names):
        return samples
    note = Note("The splits are those in the images' names.", code="split-names", choices=[{"split": "all"}])
    # An image whose name gives no split is not held out.
    return replace(samples, splits=np.maximum(splits, TRAIN)).with_notes([note])


def _name_without_numbers(key: str) -> str:
    """Returns train for train_12.jpg, and test for testA_3.jpg, whose letter numbers a part of the split."""
    return re.sub(r"(?<=[a-z])[A-Z](?![A-Za-z])|\d+", "", stem_of(key))


# The source's own name


def own_name(root: str) -> str:
    """Returns the last part of a source's path that says something: val for data/val/images or val.zip."""
    *_, parent, name = ["", "", *root.replace("\\", "/").split("/")]
    return (parent if name.lower() in CONTAINERS else name).partition(".")[0]


def split_of_source(name: str, siblings: Collection[str] = ()) -> int:
    """Returns the split that a source's own name stands for, given the names that lie beside it.

    With no counterpart beside it, seg_test is held out and test_tubes is not.
    """
    number, other_words = parse_name(name)
    if number == NO_SPLIT:
        return NO_SPLIT
    counterparts = [each for each in siblings if loose_splits(each) and parse_name(each)[1] == other_words]
    if name in (numbers := splits_among([name, *counterparts])):
        return numbers[name]
    last_word = re.split(r"[\W_]+", name)[-1]
    return parse_name(last_word)[0] if is_plain_split(last_word) else NO_SPLIT
