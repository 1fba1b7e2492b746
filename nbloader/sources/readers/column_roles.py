"""Chooses the columns of a table that hold the image and the label, by ordered lists of rules."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property
from itertools import compress
from typing import NamedTuple

from nbloader.errors import Keywords, SourceError
from nbloader.options.spec import FIELDS
from nbloader.sources.keys.match import has_image_suffix
from nbloader.sources.model.labels import UNLABELLED
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.reading import ReadOptions, unreadable_labels
from nbloader.sources.readers import box_tables
from nbloader.sources.readers.cells import NESTED
from nbloader.sources.readers.column_choices import label_choices
from nbloader.sources.readers.table import Table, meaning_of
from nbloader.sources.readers.wording import CAPTION_NAMES, LABEL_NAMES, LIKE_A_LABEL_NAME

#: Tells whether a text is the name of some image of the source.
Knows = Callable[[str], bool]

KEY_NAMES = re.compile(
    r"(image|img|photo|picture|file)s?(file)?(id|name|path|url|uri)?|fname|path|key|ur[il]"
)
# NumPy's savetxt writes 1.000000000000000000e+00.
ONE = re.compile(r"1([.,]0*)?(e[-+]?0+)?|true", re.IGNORECASE)

_ZERO = re.compile(r"0([.,]0*)?(e[-+]?0+)?|false|", re.IGNORECASE)
_WEAK_KEY_NAMES = ("id", "name")
_ROW_NUMBER_NAMES = ("id", "index", "idx", "row", "no", "nr")
#: These say what a file is like, or who labelled it, and are never its label.
_NEVER_LABELS = re.compile(
    r"(image|img|file)(width|height|size|id)|bytes|(image|source)?url|md5(hash)?|hash|sha\d*|checksum|k?fold|"
    r"(annotator|labell?er|rater|worker)(id)?|user\.?id"
)
#: These say where a file came from, which is seldom its label.
_SELDOM_LABELS = re.compile(r"date|time(stamp)?|source|licen[sc]e|author|photographer|patient(id)?")
#: Beside a licence and an author, these only describe the file. Elsewhere they may be labels.
_CREDIT_NAMES = re.compile(r"title|rotation|.*url|original(size|md5)")
_POINTS_NAMES = re.compile(r"joint|keypoint|landmark")
_MOST_CHOICES = 8


class Form(Enum):
    """How the label columns give a label."""

    ONE_COLUMN = "one column"
    INDEX_AND_NAME = "a class index, and then the name of that class"
    ONE_HOT = "a column of 0 and 1 for each class"
    VECTOR = "a column for each number of a vector"


class LabelColumns(NamedTuple):
    """The columns that hold a table's labels. There are none where it only lists images."""

    names: Sequence[str] = ()
    form: Form = Form.ONE_COLUMN


def is_column_name(cell: str, options: ReadOptions) -> bool:
    """Tells whether a cell is one that a header would have."""
    known = [*_WEAK_KEY_NAMES, *LABEL_NAMES, "split", options.key_column or "id", *given_labels(options)]
    return meaning_of(cell) in map(meaning_of, known) or bool(KEY_NAMES.fullmatch(meaning_of(cell)))


def given_labels(options: ReadOptions) -> Sequence[str]:
    if isinstance(options.label_column, str):
        return [options.label_column]
    return options.label_column or ()


# The column of images


def key_column(table: Table, knows: Knows, options: ReadOptions) -> str:
    """Returns the column that names each row's image."""
    if options.key_column:
        return table.require(options.key_column, "key_column")
    if _has_key_and_path(table):
        return "key"
    scores = _key_scores(table, knows, options)
    best = max(scores.values())
    tied = [name for name, score in scores.items() if score == best]
    tied = [tied[0], *(name for name in tied[1:] if not _name_the_same_files(table, tied[0], name))]
    # An image and its mask are in the same split, so for that either column will do.
    if best.names_images and len(tied) > 1 and options.reads_labels:
        raise _several_images(table, tied[0], tied[1:], [{"key_column": name} for name in tied])
    return tied[0]


def _key_scores(table: Table, knows: Knows, options: ReadOptions) -> dict[str, "_KeyScore"]:
    scores = {name: _key_score(table, name, knows) for name in _without_other_roles(table, options)}
    # Row numbers fit files named 0.jpg and 1.jpg by chance, so any column that looks like ids wins over them.
    if any(score.has_suffix or score.name_rank > 0 for score in scores.values()):
        return {name: score for name, score in scores.items() if not is_row_numbers(table, name)} or scores
    return scores


def _without_other_roles(table: Table, options: ReadOptions) -> list[str]:
    """Returns the columns that hold neither labels nor masks nor pairs, or all where that leaves none."""
    companions = [name for name in (options.masks, options.pairs) if isinstance(name, str)]
    taken = set(map(table.find, [*given_labels(options), *companions]))
    free = [name for name in table.columns if name not in taken] or list(table.columns)
    return [name for name in free if meaning_of(name) not in LABEL_NAMES] or free


class _KeyScore(NamedTuple):
    """How much a column looks like the one of images. The earlier a field, the more it counts."""

    names_images: bool
    has_suffix: bool
    name_rank: int
    images_named: int
    has_folders: bool


def _key_score(table: Table, name: str, knows: Knows) -> _KeyScore:
    texts = {cell for cell in table.sample[name] if isinstance(cell, str)}
    if table.is_unnamed(name):
        name_rank = -1
    elif KEY_NAMES.fullmatch(meaning_of(name)):
        name_rank = 2
    else:
        name_rank = int(meaning_of(name) in _WEAK_KEY_NAMES)
    images_named = sum(map(knows, texts))
    has_folders = any("/" in text or "\\" in text for text in texts)
    return _KeyScore(
        images_named > 0, any(map(has_image_suffix, texts)), name_rank, images_named, has_folders
    )


def _has_key_and_path(table: Table) -> bool:
    """Tells whether two columns name the same files, as the key and the path of to_pandas() do."""
    if not {"key", "path"} <= table.columns.keys():
        return False
    pairs = zip(map(str, table.sample["key"]), map(str, table.sample["path"]), strict=True)
    return all("." in key and path.endswith(key.partition("/")[2] or key) for key, path in pairs)


def _name_the_same_files(table: Table, one: str, other: str) -> bool:
    """Tells whether one column repeats another, perhaps with more of each file's path."""
    pairs = zip(map(str, table.sample[one]), map(str, table.sample[other]), strict=True)
    return all(
        f"/{first}".endswith(f"/{second}") or f"/{second}".endswith(f"/{first}") for first, second in pairs
    )


def is_row_numbers(table: Table, name: str) -> bool:
    """Tells whether a column is an index of pandas: whole numbers under no name."""
    return table.is_unnamed(name) and all(str(cell).isdecimal() for cell in table.sample[name])


def _several_images(table: Table, key: str, others: Sequence[str], more: Sequence[Keywords]) -> SourceError:
    companions = [{"key_column": key, option: others[0]} for option in ("pairs", "masks")]
    if "mask" in meaning_of(others[0]):
        companions.reverse()
    return SourceError(
        f"{table.title} has several columns that name images: {some_of([key, *others])}.",
        code="several-image-columns",
        choices=[*companions, *more[:_MOST_CHOICES]],
    )


# The columns of labels


@dataclass(frozen=True)
class _Choosing:
    """A table whose label columns are being chosen."""

    table: Table
    key: str
    split: str | None
    knows: Knows
    options: ReadOptions
    strays: Sequence[int]  # the rows that are about no image, such as a total

    @cached_property
    def others(self) -> list[str]:
        """Holds every column that has no role yet and is not empty."""
        rest = [name for name in self.table.columns if name not in (self.key, self.split)]
        return [name for name in rest if any(self.table.sample[name]) or meaning_of(name) in LABEL_NAMES]

    @cached_property
    def free(self) -> list[str]:
        """Holds those of them that no option names, and that are neither row numbers nor files."""
        points = self.options.keypoints if isinstance(self.options.keypoints, tuple) else ()
        in_use = {self.table.find(name) for name in (*self.options.columns_in_use, *points)}
        free = [name for name in self.others if name not in in_use and not self._numbers_the_rows(name)]
        return [name for name in free if not any(has_image_suffix(str(cell)) for cell in self._sample(name))]

    @cached_property
    def flat(self) -> list[str]:
        """Holds the free columns that could be a label: all but the nested ones."""
        return [name for name in self.free if NESTED not in self._sample(name)]

    @cached_property
    def possible(self) -> list[str]:
        """Holds the free columns but for those that are never a label, such as a checksum."""
        meanings = {meaning_of(name) for name in self.flat}
        sizes = {"width", "height"} if meanings >= {"width", "height"} else set()
        names = [name for name in self.free if meaning_of(name) not in sizes]
        return [name for name in names if not _NEVER_LABELS.fullmatch(meaning_of(name))]

    @cached_property
    def telling(self) -> list[str]:
        """Holds those that say more than where a file came from, or how large it is."""
        names = [name for name in self.flat if name in self.possible]
        columns = set(map(meaning_of, self.table.columns))
        if "author" in columns and not columns.isdisjoint(("license", "licence")):
            names = [name for name in names if not _CREDIT_NAMES.fullmatch(meaning_of(name))]
        return [name for name in names if not _SELDOM_LABELS.fullmatch(meaning_of(name))]

    @cached_property
    def binary(self) -> list[str]:
        """Holds the free columns that have only 0 and 1."""
        return [name for name in self.flat if self._is_binary(name)]

    def cells_of_images(self, name: str) -> list[str]:
        """Returns the sampled cells of a column that are filled, in the rows that name an image."""
        cells = compress(self.table.sample[name], self._names_an_image)
        return [str(cell) for cell in cells if cell]

    @cached_property
    def _names_an_image(self) -> list[bool]:
        return [self.knows(str(id)) for id in self.table.sample[self.key]]

    def _sample(self, name: str) -> set[object]:
        return set(self.table.sample[name])

    def _numbers_the_rows(self, name: str) -> bool:
        if not (self.table.is_unnamed(name) or meaning_of(name) in _ROW_NUMBER_NAMES):
            return False
        is_before_key = list(self.table.columns).index(name) < list(self.table.columns).index(self.key)
        if self.table.is_unnamed(name):
            return is_before_key
        # A column "Id" that follows the image and repeats its values names an individual, such as a whale.
        return is_before_key or len(self._sample(name)) >= len(self._sample(self.key))

    def _is_binary(self, name: str) -> bool:
        odd = [cell for cell in self.table.sample[name] if not _is_zero_or_one(cell)]
        if len(odd) > len(self.strays):
            return False
        cells = self.table.cells(name)
        for row in self.strays:
            cells[row] = ""
        return any(cells) and all(map(_is_zero_or_one, set(cells)))


def _is_zero_or_one(cell: object) -> bool:
    return bool(ONE.fullmatch(str(cell)) or _ZERO.fullmatch(str(cell)))


def label_columns(
    table: Table, key: str, split: str | None, strays: Sequence[int], knows: Knows, options: ReadOptions
) -> LabelColumns:
    """Returns the columns that hold the labels, by the first rule that fits. A rule may also refuse."""
    choosing = _Choosing(table, key, split, knows, options, strays)
    for rule in _RULES:
        if (chosen := rule(choosing)) is not None:
            return chosen
    raise _several_labels(choosing, choosing.flat)


def _given(choosing: _Choosing) -> LabelColumns | None:
    names = [choosing.table.require(name, "label_column") for name in given_labels(choosing.options)]
    if not names:
        return None
    if isinstance(choosing.options.label_column, str):
        return LabelColumns(names)
    return LabelColumns(names, Form.VECTOR)


def _columns_of_keypoints(choosing: _Choosing) -> None:
    columns = box_tables.keypoint_columns(choosing.flat)
    if columns and not choosing.options.keypoints:
        named = [name for name in choosing.flat if meaning_of(name) in LABEL_NAMES]
        raise SourceError(
            f"{choosing.table.title} has columns of points: {some_of(columns)}. They may be keypoints, which "
            "follow the image when it is cropped or flipped, or plain numbers.",
            code="keypoint-columns",
            choices=[{"keypoints": list(columns)}, {"label_column": named[0] if named else list(columns)}],
        )


def verdict_column(table: Table) -> str | None:
    """Returns the column that says with 1 or 0 whether a row's label applies, as Open Images has one."""
    for name in table.columns:
        if meaning_of(name) == "confidence" and set(table.cells(name)) == {"0", "1"}:
            return name
    return None


def _named_as_the_label(choosing: _Choosing) -> LabelColumns | None:
    return _one_of(choosing, [name for name in choosing.others if meaning_of(name) in LABEL_NAMES])


def _not_needed(choosing: _Choosing) -> LabelColumns | None:
    """No label is looked for under other names where the batch takes columns in its place."""
    in_use = [name for name in choosing.options.columns_in_use if name not in FIELDS]
    if choosing.options.needs_labels or not in_use:
        return None
    return LabelColumns()


def _one_hot(choosing: _Choosing) -> LabelColumns | None:
    if len(choosing.flat) < 2 or not (choosing.binary == choosing.flat or _are_signs(choosing)):
        return None
    if len(set(map(meaning_of, choosing.flat))) < len(choosing.flat):
        return None
    return LabelColumns(choosing.flat, Form.ONE_HOT)


def _one_hot_and_its_names(choosing: _Choosing) -> LabelColumns | None:
    """A table may give its tags twice: in a column for each, and by their names in one more."""
    rest = [name for name in choosing.flat if name not in choosing.binary]
    if len(rest) != 1 or len(choosing.binary) < 2:
        return None
    sample = choosing.table.sample
    for row, cell in enumerate(sample[rest[0]]):
        ticked = [name for name in choosing.binary if ONE.fullmatch(str(sample[name][row]))]
        if _sorted_words(ticked) != _sorted_words([str(cell)]):
            return None
    return LabelColumns(choosing.binary, Form.ONE_HOT)


def _sorted_words(texts: Sequence[str]) -> list[str]:
    return sorted(re.findall(r"[^\W_]+", " ".join(texts).casefold()))


def _are_signs(choosing: _Choosing) -> bool:
    """Tells whether every column says yes with 1 and no with -1. Beside a 0, -1 means something else."""
    table, signs = choosing.table, {"1", "-1"}
    if any(set(table.sample[name]) - signs for name in choosing.flat):
        return False
    return set().union(*map(table.cells, choosing.flat)) == signs


def _named_like_a_label(choosing: _Choosing) -> LabelColumns | None:
    return _one_of(
        choosing, [name for name in choosing.free if LIKE_A_LABEL_NAME.fullmatch(meaning_of(name))]
    )


def _the_only_one(choosing: _Choosing) -> LabelColumns | None:
    if len(choosing.telling) != 1:
        return None
    meaning = meaning_of(choosing.telling[0])
    if len(choosing.possible) == 1 or meaning == "tags" or CAPTION_NAMES.fullmatch(meaning):
        return LabelColumns(choosing.telling)
    return None


def _nested_points(choosing: _Choosing) -> None:
    """Refuses a table of poses, as MPII's is, whose other columns only say where each person stands."""
    nested = [name for name in choosing.free if name not in choosing.flat]
    if points := [name for name in nested if _POINTS_NAMES.search(meaning_of(name))]:
        cause = f"{choosing.table.title} has lists of points in {some_of(points)}."
        raise unreadable_labels(cause, {"fields": ["image", points[0]]})


def _unnamed_objects(choosing: _Choosing) -> None:
    """Refuses a table with no header that has several rows of numbers for an image, as boxes take."""
    table = choosing.table
    if not all(map(str.isdecimal, table.columns)):
        return
    ids = table.first_values[choosing.key]
    numbers = [name for name in choosing.flat if box_tables.holds_numbers(table.first_values[name])]
    if len(numbers) >= 4 and len(set(ids)) < len(ids):
        raise unreadable_labels(
            f"{table.title} has rows of numbers for each image, and no header names them."
        )


def _only_a_list(choosing: _Choosing) -> LabelColumns | None:
    """With no column left that could be a label, the table lists images, unless it holds something more."""
    if choosing.telling:
        return None
    table, options = choosing.table, choosing.options
    if nested := [name for name in choosing.free if name not in choosing.flat]:
        cause = f"{table.title} has nested values in {some_of(nested)}."
        raise unreadable_labels(cause, {"fields": ["image", *nested[:_MOST_CHOICES]]})
    if not (options.masks or options.pairs or options.key_column):
        if second_images := [name for name in choosing.others if _names_other_images(choosing, name)]:
            raise _several_images(table, choosing.key, second_images, [{"key_column": choosing.key}])
    return LabelColumns()


def _names_other_images(choosing: _Choosing, name: str) -> bool:
    """Tells a column of second images from one that gives the same image's path or address again."""
    sample = choosing.table.sample
    for key, cell in zip(map(str, sample[choosing.key]), map(str, sample[name]), strict=True):
        is_same = cell.endswith(key) or key.endswith(cell) or cell.startswith("http")
        if has_image_suffix(cell) and not is_same and choosing.knows(cell):
            return not KEY_NAMES.fullmatch(meaning_of(name))
    return False


_RULES: tuple[Callable[[_Choosing], LabelColumns | None], ...] = (
    _given,
    _columns_of_keypoints,
    _named_as_the_label,
    _not_needed,
    _one_hot,
    _named_like_a_label,
    _one_hot_and_its_names,
    _the_only_one,
    _nested_points,
    _unnamed_objects,
    _only_a_list,
)


def _one_of(choosing: _Choosing, names: list[str]) -> LabelColumns | None:
    """Takes the one label that these columns give, and refuses where they give several."""
    table = choosing.table
    if not names:
        return None
    if len(names) == 1:
        return LabelColumns(names)
    if names == ["label", "class"] and not any(table.cells("class")):  # as to_pandas() gives targets
        return LabelColumns([] if set(table.cells("label")) == {str(UNLABELLED)} else ["label"])
    if len(names) == 2:
        for pair in (names, names[::-1]):
            if _names_the_indices(table, *pair):
                return LabelColumns(pair, Form.INDEX_AND_NAME)
    raise _several_labels(choosing, names)


def _names_the_indices(table: Table, indices: str, names: str) -> bool:
    """Tells whether one column holds class indices, and the other one name for each and no name twice."""
    pairs = set(zip(table.cells(indices), table.cells(names), strict=True))
    pairs -= {(str(UNLABELLED), ""), ("", "")}
    for index, name in pairs:
        if not (name and isinstance(name, str) and re.fullmatch("[0-9]{1,6}", str(index))):
            return False
    are_renumbered = all(str(name).isdecimal() for _, name in pairs) and any(a != b for a, b in pairs)
    if are_renumbered and [indices, names] != ["label", "class"]:
        return False
    return len(pairs) == len({index for index, _ in pairs}) == len({name for _, name in pairs})


def _several_labels(choosing: _Choosing, names: list[str]) -> SourceError:
    def unlikeliness(name: str) -> tuple[bool, ...]:
        is_like_a_label = re.search("label|class|categ|target|caption|finding|diagnos", meaning_of(name))
        return not is_like_a_label, name not in choosing.telling, name in choosing.binary

    cells = {name: choosing.cells_of_images(name) for name in names}
    likeliest = sorted(names, key=unlikeliness)[:_MOST_CHOICES]
    choices = label_choices(cells, likeliest, choosing.options)
    if len(binary := [name for name in names if name in choosing.binary]) > 1:
        choices.append({"label_column": binary})
    return SourceError(
        f"{choosing.table.title} has several columns that could be the label: {some_of(names, 20)}.",
        code="several-label-columns",
        choices=choices,
    )
