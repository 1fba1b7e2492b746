"""From the samples that WebDataset shards or Parquet files hold to an index for each split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbloader.errors import OptionError, did_you_mean
from nbloader.formatting import counted
from nbloader.options.spec import FIELDS, SPLITS, LoaderSpec
from nbloader.sources.files import Files
from nbloader.sources.index import UNLABELLED, Index, Note, labels_at
from nbloader.sources.labelled import NO_SPLIT, Labelled, composed, split_of_file
from nbloader.sources.labelling.values import MOST_CLASSES
from nbloader.sources.notes import left_out, some_of
from nbloader.sources.shards.index import ABSENT, LazyColumns, ShardIndex, Spans
from nbloader.storage.listing import Listing, PackedStrings
from nbloader.storage.store import Store

#: Labels files as the options say, as for any folder.
Labeller = Callable[[Files, LoaderSpec], Labelled]


@dataclass(frozen=True, eq=False)
class ShardContents:
    """What a format's reader has found, with a row for each sample."""

    store: Store
    shard_files: Listing
    keys: PackedStrings
    shards: np.ndarray  # for each sample, a row of shard_files
    #: int64 (n, files, 2): the start within the shard, or ABSENT, and the size. The image is the first.
    files: np.ndarray
    file_fields: Mapping[str, int]  # the position in `files` for each name of a field
    columns: LazyColumns
    label_column: str | None  # where the options name none
    notes: Sequence[Note]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for columns of class indices

    def spans(self, positions: Sequence[int]) -> Spans:
        """Lists, for each sample, the stretch of its shard that holds these of its files."""
        starts, sizes = self.files[:, positions, 0], self.files[:, positions, 1]
        stops = np.where(starts == ABSENT, 0, starts + sizes).max(axis=1)
        firsts = np.where(starts == ABSENT, stops[:, None], starts).min(axis=1)
        return Spans.within(self.shard_files, self.keys, self.shards, firsts, stops - firsts)


def shard_indexes(
    contents: ShardContents, beside: Listing, said: Sequence[Note], spec: LoaderSpec, label: Labeller
) -> dict[str | None, Index]:
    """`beside` lists the source's other files, among which `labels=` may name one."""
    if spec.masks:
        raise OptionError(
            "masks= does not combine with shards or Parquet. A member or an image column that is named mask "
            "follows its image where fields names it, as in fields=('image', 'mask')."
        )
    objects = contents.spans(range(contents.files.shape[1]))  # type: ignore[arg-type]
    labelled, label_columns = _labelled(contents, objects, beside, spec, label)
    rows, notes = labelled.rows, [*said, *contents.notes, *labelled.notes]
    splits = labelled.splits
    if splits is None:
        splits, split_notes = _splits_by_name(contents, rows)
        notes += split_notes

    files = contents.files.copy()
    files[:, :, 0] = np.where(files[:, :, 0] == ABSENT, ABSENT, files[:, :, 0] - objects.starts[:, None])
    own_columns = tuple(name for name in contents.columns if name not in label_columns)
    if fields := [name for name in (*contents.file_fields, *own_columns) if name not in FIELDS]:
        notes.append(Note(f"fields= can also name {some_of(fields)}.", fields))

    def index_of(split: str | None, chosen: np.ndarray) -> Index:
        given = {name: column[chosen] for name, column in getattr(labelled, "columns", {}).items()}
        return ShardIndex(
            contents.store,
            objects.take(rows[chosen]),
            labels_at(labelled.labels, chosen),
            labelled.classes,
            split,
            tuple(notes),
            tuple(contents.file_fields),
            contents.columns.take(rows[chosen]).with_columns(given),
            files=files[rows[chosen]],
            file_fields=contents.file_fields,
            own_columns=own_columns,
        )

    if splits is None:
        return {None: index_of(None, np.arange(len(rows)))}
    members = {split: np.flatnonzero(splits == number) for number, split in enumerate(SPLITS)}
    return {split: index_of(split, chosen) for split, chosen in members.items() if len(chosen)}


def _splits_by_name(contents: ShardContents, rows: np.ndarray) -> tuple[np.ndarray | None, list[Note]]:
    names = list(contents.shard_files.keys)
    numbers = np.array([split_of_file(name) for name in names])
    if (numbers == NO_SPLIT).all():
        return None, []
    unnamed = [name for name, number in zip(names, numbers, strict=True) if number == NO_SPLIT]
    why = "whose name gives no split, beside others whose names do. To load such shards, name them alone"
    return numbers[contents.shards[rows]], left_out("shard", why, unnamed)


def _labelled(
    contents: ShardContents, objects: Spans, beside: Listing, spec: LoaderSpec, label: Labeller
) -> tuple[Labelled, tuple[str, ...]]:
    """Returns the labels, and the shards' own columns that they come from."""
    count, word = len(objects), spec.labels if isinstance(spec.labels, str) else None

    def by(options: LoaderSpec, rows: np.ndarray | None = None) -> Labelled:
        files = Files.of(contents.store, Listing.join([objects, beside]))
        images = np.arange(count) if rows is None else rows
        return label(replace(files, images=images, others=files.others[files.others >= count]), options)

    if word not in ("auto", "folders", "none"):
        return by(spec), ()
    if spec.key_column or (spec.label_column and word != "auto"):
        given = "key_column" if spec.key_column else "label_column"
        raise OptionError(
            f"{given} does not combine with labels={word!r}. Name a label file, or leave it out."
        )
    if word == "folders":
        return by(spec.replace(labels=_folder_of)), ()

    name = spec.label_column or contents.label_column
    if word == "none" or name is None:
        if spec.label_separator:
            raise OptionError("label_separator splits a column of labels. Name one in label_column.")
        notes = _unlabelled_notes(contents) if word == "auto" else []
        return Labelled(np.arange(count), np.full(count, UNLABELLED), notes=notes), ()
    names = (name,) if isinstance(name, str) else name
    for each in names:
        if each not in contents.columns:
            raise OptionError(
                f"label_column names {each!r}, which {contents.store.root} lacks. It has "
                f"{some_of(contents.columns) or 'no columns'}.{did_you_mean(each, contents.columns)}"
            )
    said = [Note(f"The labels are from {some_of(names)}.")]
    if (
        isinstance(name, str)
        and not spec.label_separator
        and (indices := _class_indices(contents, name, spec))
    ):
        return replace(indices, notes=[*said, *indices.notes]), names

    # Names, floats, vectors and boxes are read as they are from a table.
    cells = {each: _with_names(contents.columns[each], contents.class_names.get(each)) for each in names}
    is_given = np.array([any(map(_is_given, row)) for row in zip(*cells.values(), strict=True)], bool)
    rows = np.flatnonzero(is_given)
    if not len(rows):
        return Labelled(np.arange(count), np.full(count, UNLABELLED)), names
    keys = list(objects.keys.take(rows))
    if isinstance(name, str) and not isinstance(cells[name][rows[0]], dict):
        by_key = {key: cells[name][row] for key, row in zip(keys, rows.tolist(), strict=True)}
        labelled = by(spec.replace(labels=by_key, label_column=None), rows)
    else:
        import pandas

        table = pandas.DataFrame({each: [cells[each][row] for row in rows] for each in names})
        labelled = by(spec.replace(labels=table.assign(key=keys), key_column="key", label_column=name), rows)
    return _with_missing(
        replace(labelled, splits=None, notes=[*said, *labelled.notes]), ~is_given, objects
    ), names


def _folder_of(key: str) -> str:
    """Returns the folder in which a sample lies within its shard, or else the shard's own name."""
    folder = key.rsplit("/", 2)[-2]
    return folder.removesuffix(".gz").removesuffix(".tar").removesuffix(".tgz").removesuffix(".parquet")


def _unlabelled_notes(contents: ShardContents) -> list[Note]:
    if likely := [name for name in contents.columns if "label" in name.lower() or "class" in name.lower()]:
        text = f"The samples have no labels. If {likely[0]!r} holds them, give label_column={likely[0]!r}."
        return [Note(text, likely, warning=True)]
    if "objects" in contents.columns:
        return [
            Note("The samples have no labels. For their boxes, give label_column='objects'.", warning=True)
        ]
    some = [contents.keys[row] for row in np.linspace(0, len(contents.keys) - 1, 200).astype(int).tolist()]
    inner = {_folder_of(key) for key in some} - {_folder_of(f"{key}/") for key in contents.shard_files.keys}
    if len(inner) > 1:
        text = 'The samples have no labels. If their folders are classes, give labels="folders".'
        return [Note(text, sorted(inner), warning=True)]
    return [Note("The samples have no labels. label_column= or labels= can give them some.")]


def _class_indices(contents: ShardContents, name: str, spec: LoaderSpec) -> Labelled | None:
    """Returns the labels of a column of whole numbers, in which -1 or nothing means no label."""
    column, names = contents.columns[name], contents.class_names.get(name)
    if column.dtype.kind == "f" and (names or name == "cls"):  # NaN stands for a missing value
        whole = np.nan_to_num(column, nan=UNLABELLED).clip(-2, MOST_CLASSES)
        column = whole.astype(np.int64) if (whole % 1 == 0).all() else column
    if column.dtype.kind not in "iu" or column.min() < UNLABELLED or column.max() >= MOST_CLASSES:
        return None
    labels, notes = column.astype(np.int64), list[Note]()
    names = [composed(each) for each in names or ()]
    classes = (*names, *map(str, range(len(names), labels.max() + 1)))
    if len(set(classes)) < len(classes):  # ImageNet has two classes that are called crane
        classes = tuple(
            each if classes.index(each) == at else f"{each} ({at})" for at, each in enumerate(classes)
        )
    gaps = [classes[at] for at in np.flatnonzero(np.bincount(labels[labels >= 0]) == 0)]
    if gaps and not names and not spec.classes:
        text = (
            f"The labels are used as they are, from 0 to {len(classes) - 1}, which leaves "
            f"{counted(len(gaps), 'class')} with no image: {some_of(gaps)}."
        )
        notes.append(Note(text, gaps, warning=True))
    notes += _missing_note(contents.keys, np.flatnonzero(labels == UNLABELLED))
    return Labelled(np.arange(len(labels)), labels, classes, notes=notes)


def _missing_note(keys: PackedStrings, rows: np.ndarray) -> list[Note]:
    missing = keys.take(rows)
    shards = {key.rpartition("/")[0] for key in missing}
    # A test split often has no labels. Anywhere else, -1 would reach the loss.
    is_expected = all(split_of_file(shard) == SPLITS.index("test") for shard in shards)
    return [Note(f"The label is -1 for {counted(len(rows), 'sample')}.", missing, not is_expected)] * bool(
        shards
    )


def _is_given(cell: Any) -> bool:
    return cell is not None and cell == cell


def _with_names(column: np.ndarray, names: Sequence[str] | None) -> list[Any]:
    """Returns the cells with a name in place of each class index, also in a list or among boxes."""

    def named(cell: Any) -> Any:
        if isinstance(cell, dict):
            return {at: named(each) if at in ("category", "label") else each for at, each in cell.items()}
        if isinstance(cell, list):
            return list(map(named, cell))
        return names[cell] if names and isinstance(cell, int) and 0 <= cell < len(names) else cell

    return list(map(named, column.tolist())) if names else column.tolist()  # type: ignore[no-any-return]


def _with_missing(labelled: Labelled, is_missing: np.ndarray, objects: Spans) -> Labelled:
    """Puts samples in the shards' order. Those with no label get -1 among classes, and are else left out."""
    rows, labels, missing = labelled.rows, labelled.labels, np.flatnonzero(is_missing)
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "i":
        rows, labels = (
            np.concatenate([rows, missing]),
            np.concatenate([labels, np.full(len(missing), UNLABELLED)]),
        )
        notes = _missing_note(objects.keys, missing)
    else:
        notes = left_out("sample", "with no label", objects.keys.take(missing))
    order = np.argsort(rows, kind="stable")
    return Labelled(rows[order], labels_at(labels, order), labelled.classes, notes=[*labelled.notes, *notes])
