"""What a reader of labels is given, and what it returns. `readers/__init__.py` says how to write one."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from enum import IntEnum
from typing import Any

import numpy as np

from nbloader.errors import Keywords, Note, SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.model.columns import TableColumns, field_names
from nbloader.sources.model.keypoints import KeypointLayout
from nbloader.sources.model.labels import Labels
from nbloader.sources.model.notes import some_of

#: Stands in `Annotations.rows` for an id that names no image of the source.
NO_FILE = -1


class Fit(IntEnum):
    """How surely a file is of a format. The reader with the best fit reads it."""

    COULD_BE = 1
    BY_SYNTAX = 2
    BY_CONTENT = 3
    BY_HEADER = 4  # It is one tool's own table, which would otherwise pass for any table.


class Holds(IntEnum):
    """What a file says about the images of a source."""

    NOTHING = 0  # It names none of them, as a README or a table of classes does.
    UNREADABLE = 1  # It seems to label them, in a way that the reader refuses.
    IDS = 2  # It lists them, with no labels.
    CAPTIONS = 3
    KEYPOINTS = 4  # It has boxes with keypoints. A file of plain boxes beside it comes first.
    LABELS = 5  # classes, tags or targets
    BOXES = 6
    MASKS = 7  # It is to be named in `masks`, and not in `labels`.


@dataclass(frozen=True)
class Recognition:
    """What a reader makes of the start of a file.

    Attributes:
        fit: How surely the file is of the reader's format.
        holds: What it says about the source's images.
        options: What a user would have to type beside `labels`, if anything.
        also_reads: The endings of other files that reading it explains, as data.yaml explains ".txt".
        gives_splits: Whether its content puts the images into splits, whatever the file is named.
    """

    fit: Fit
    holds: Holds
    options: Keywords = field(default_factory=dict)
    also_reads: tuple[str, ...] = ()
    gives_splits: bool = False


@dataclass(frozen=True, eq=False)
class Reading:
    """One way to read a source: the options that a user could have typed, and the files that they explain.

    Attributes:
        options: Such as {"labels": "train.csv"} or {"masks": "masks"}.
        holds: What those files say about the images.
        rows: The rows of the listing that hold the labels or masks.
        fit: How surely their format was recognised.
    """

    options: Keywords
    holds: Holds
    rows: np.ndarray
    fit: Fit = Fit.COULD_BE


@dataclass(frozen=True)
class ReadOptions:
    """The options that say how labels are read. Each is as the user gave it, under the same name."""

    key_column: str | None = None
    label_column: str | tuple[str, ...] | None = None
    label_separator: str | bool | None = None
    classes: tuple[str, ...] | None = None
    include: str | tuple[str, ...] | None = None
    masks: Any = None
    pairs: Any = None
    box_format: str = "auto"
    keypoints: bool | tuple[str, ...] | None = None
    flip_pairs: tuple[tuple[int, int], ...] | None = None
    coco_targets: bool = False
    #: The names in `fields`, `group_column` and `sampling`, which may be columns that have another use.
    columns_in_use: tuple[str, ...] = ()
    #: False where neither a batch nor an option needs a label, so that a table need not have one.
    needs_labels: bool = True
    #: Whether an option such as `val_fraction` needs a label, whatever the batch holds.
    options_use_labels: bool = False
    #: False under split="all", so that a column of splits is neither read nor refused.
    needs_splits: bool = True
    #: False where only the ids and the splits are wanted, so that the labels are neither read nor refused.
    reads_labels: bool = True

    @classmethod
    def of(cls, spec: LoaderSpec) -> "ReadOptions":
        given = {each.name: getattr(spec, each.name) for each in fields(cls) if hasattr(spec, each.name)}
        in_batch = field_names(spec)
        if not in_batch and isinstance(spec.keypoints, tuple):
            in_batch = ["image", "keypoints"]
        in_use = list(in_batch)
        if isinstance(spec.group_column, str):
            in_use.append(spec.group_column)
        if spec.sampling not in ("uniform", "balanced"):
            in_use.append(spec.sampling)
        uses = (spec.folds, spec.val_fraction, spec.classes, spec.relabel, spec.label_separator)
        options_use_labels = any(uses) or spec.sampling == "balanced"
        return cls(
            **given,
            columns_in_use=tuple(in_use),
            needs_labels=not in_batch or "label" in in_batch or options_use_labels,
            options_use_labels=options_use_labels,
            needs_splits=spec.split != "all",
        )


@dataclass(frozen=True, eq=False)
class Annotations:
    """What one label file or table says, with an entry for each image that it names.

    Attributes:
        ids: The images, as the file names them. Only captions and a DataFrame repeat one on purpose.
        labels: A row for each entry, with its final classes. `NoLabels` where the file only lists images.
        place: Says where an entry stands, such as "labels.csv line 7".
        name: The label file's key, or its name if it lies outside the source. The name may give a split, and
            ids are looked for from its folder. It is empty for a table in memory, or a file for each image.
        rows: Each entry's row of the listing, or NO_FILE. Where it is None, the ids are matched afterwards.
        splits: Each entry's position in SPLITS, where the format or a column says. NO_SPLIT leaves it out.
        split_column: The column that gave the splits, where `val_fraction` may draw its validation anew.
        columns: The table's columns, with a row for each entry.
        keypoints: float32 (n, K, 2), from a table's columns.
        keypoint_layout: Names those keypoints.
        dropped: The entries that the reader has left out, with a note of its own.
        keeps_order: Whether the samples follow the entries' order and repeats, as for a DataFrame.
        read: The listing's rows that were read for these labels, beyond those that `labels` names.
        found: Options that the reader chose by itself, such as `label_column`, for `to_code()` to spell out.
        notes: What was left out or decided.
    """

    ids: Sequence[str]
    labels: Labels
    place: Callable[[int], str]
    name: str = ""
    rows: np.ndarray | None = None
    splits: np.ndarray | None = None
    split_column: str | None = None
    columns: TableColumns | None = None
    keypoints: np.ndarray | None = None
    keypoint_layout: KeypointLayout | None = None
    dropped: Sequence[int] = ()
    keeps_order: bool = False
    read: Sequence[int] = ()
    found: Keywords = field(default_factory=dict)
    notes: Sequence[Note] = ()

    def describe(self, entry: int) -> str:
        return f"{self.place(entry)}: {self.ids[entry]!r:.200}"


def unreadable_labels(cause: str, *other_choices: Keywords) -> SourceError:
    """Returns the refusal of labels that no reader takes. `cause` is a sentence that names the files."""
    return SourceError(
        f"{cause} nbloader cannot read such labels. "
        "Boxes of any format load from a table or DataFrame with a "
        "row for each box, and the columns file, class, xmin, ymin, xmax and ymax.",
        code="unreadable-labels",
        choices=[*other_choices, {"labels": "none"}],
    )


def unreadable(names: Sequence[str], what: str) -> SourceError:
    """Returns the same refusal for several files. `what` goes on from "The labels in a.txt"."""
    return unreadable_labels(f"The labels in {some_of(dict.fromkeys(names), 3)} {what}.")
