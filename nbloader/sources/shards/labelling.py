"""Labels the samples of WebDataset shards or Parquet files, and makes an index of each split."""

from collections import ChainMap
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbloader.errors import OptionError, SourceError, did_you_mean
from nbloader.formatting import counted
from nbloader.options.spec import FIELDS, SPLITS, LoaderSpec
from nbloader.sources.boxes import Boxes
from nbloader.sources.columns import TableColumns, field_names
from nbloader.sources.files import Files, composed
from nbloader.sources.index import (
    BACKGROUND,
    UNLABELLED,
    Index,
    Labelled,
    Note,
    columns_at,
    labels_at,
    with_classes,
)
from nbloader.sources.labelling.values import MOST_CLASSES, gaps_warning
from nbloader.sources.masks.files import MaskFiles
from nbloader.sources.masks.values import choose_values
from nbloader.sources.notes import left_out, some_of
from nbloader.sources.shards.index import ABSENT, ShardIndex, Spans
from nbloader.sources.split_names import NO_SPLIT, TEST, splits_of_shards
from nbloader.storage.listing import Listing, PackedStrings
from nbloader.storage.store import Store

_SHARD_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".parquet")

#: Labels files as the options say, as for any folder.
Labeller = Callable[[Files, LoaderSpec], Labelled]
#: Labels some of the samples, or with None all of them, as if each were a file.
_RowLabeller = Callable[[LoaderSpec, np.ndarray | None], Labelled]


@dataclass(frozen=True, eq=False)
class ShardContents:
    """Holds what a format's reader has found, with a row for each sample."""

    store: Store
    shard_files: Listing
    keys: PackedStrings
    shards: np.ndarray  # for each sample, a row of shard_files
    #: int64 (n, files, 2): the start within the shard, or ABSENT, and the size. The image is the first.
    files: np.ndarray
    file_fields: Mapping[str, int]  # the position in `files` for each name of a field
    image_fields: Collection[str]  # those of them that hold images
    columns: TableColumns
    label_column: str | None  # where the options name none
    notes: Sequence[Note]
    class_names: Mapping[str, Sequence[str]] = field(default_factory=dict)  # for columns of class indices
    image_suffix: str = ""

    def spans(self, positions: Sequence[int]) -> Spans:
        """Lists, for each sample, the stretch of its shard that holds these of its files."""
        starts, sizes = self.files[:, positions, 0], self.files[:, positions, 1]
        stops = np.where(starts == ABSENT, 0, starts + sizes).max(axis=1)
        firsts = np.where(starts == ABSENT, stops[:, None], starts).min(axis=1)
        return Spans.within(self.shard_files, self.keys, self.shards, firsts, stops - firsts)


def shard_indexes(
    contents: ShardContents, beside: Listing, said: Sequence[Note], spec: LoaderSpec, label: Labeller
) -> dict[str | None, Index]:
    """Labels the samples and splits them. `beside` lists the other files, of which `labels` may name one."""
    contents, masks = _without_masks(contents, spec)
    objects = contents.spans(list(range(contents.files.shape[1])))

    def label_rows(options: LoaderSpec, rows: np.ndarray | None) -> Labelled:
        files, count = Files.of(contents.store, Listing.join([objects, beside])), len(objects)
        images = np.arange(count) if rows is None else rows
        return label(replace(files, images=images, others=files.others[files.others >= count]), options)

    labelled, label_columns = _labelled(contents, spec, label_rows)
    if masks:
        labelled, masks = _with_masks(labelled, masks, spec)
    rows, notes = labelled.rows, [*said, *contents.notes, *labelled.notes]
    splits = labelled.splits
    if splits is None:
        splits, split_notes = _splits_by_name(contents, rows)
        notes += split_notes

    files = contents.files.copy()
    files[:, :, 0] = np.where(files[:, :, 0] == ABSENT, ABSENT, files[:, :, 0] - objects.starts[:, None])
    own_columns = tuple(name for name in contents.columns if name not in label_columns)
    notes += _image_field_notes(contents, spec)
    if fields := [name for name in (*contents.file_fields, *own_columns) if name not in FIELDS]:
        notes.append(Note(f"fields= can also name {some_of(fields)}.", fields))

    def index_of(split: str | None, chosen: np.ndarray) -> Index:
        columns = contents.columns.take(rows[chosen])
        if labelled.columns:  # A label table's column wins over the shards' own of that name.
            both: Any = ChainMap(columns_at(labelled.columns, chosen), columns)  # type: ignore[arg-type]
            columns = TableColumns.join([both], [len(chosen)])
        return ShardIndex(
            contents.store,
            objects.take(rows[chosen]),
            labels_at(labelled.labels, chosen),
            labelled.classes,
            split,
            tuple(notes),
            tuple(contents.file_fields),
            columns,
            masks=masks and masks.take(rows[chosen]),
            files=files[rows[chosen]],
            file_fields=contents.file_fields,
            own_columns=own_columns,
            image_suffix=contents.image_suffix,
        )

    if splits is None:
        return {None: index_of(None, np.arange(len(rows)))}
    members = {split: np.flatnonzero(splits == number) for number, split in enumerate(SPLITS)}
    return {split: index_of(split, chosen) for split, chosen in members.items() if len(chosen)}


def _without_masks(contents: ShardContents, spec: LoaderSpec) -> tuple[ShardContents, MaskFiles | None]:
    """Takes the member or column that `masks` names out of the fields, and lists it as the samples' masks."""
    if not spec.masks or spec.masks is True:
        return contents, None
    name = spec.masks.removeprefix("*.") if isinstance(spec.masks, str) else ""
    if name not in contents.file_fields:
        raise OptionError(
            "On shards and Parquet, masks= names a member's ending or an image column, not "
            f"{spec.masks!r:.60}. {contents.store.root} has {some_of(contents.file_fields) or 'no such'} "
            "beside its images."
        )
    position = contents.file_fields[name]
    fields = {each: at - (at > position) for each, at in contents.file_fields.items() if at != position}
    fields.pop("mask", None)
    rest = replace(contents, files=np.delete(contents.files, position, axis=1), file_fields=fields)
    masks = contents.spans([position])
    keys = PackedStrings.of([f"{key}.{name}" for key in masks.keys])
    return rest, MaskFiles(contents.store, replace(masks, keys=keys))


def _with_masks(labelled: Labelled, masks: MaskFiles, spec: LoaderSpec) -> tuple[Labelled, MaskFiles]:
    """Leaves out the samples that have no mask, and decides how the masks are read."""
    has_mask = masks.objects.sizes[labelled.rows] > 0
    if not has_mask.any():
        raise SourceError("No sample has both a mask and a label. Check masks= and labels=.")
    missing = [
        key.removesuffix(f".{spec.masks}") for key in masks.objects.keys.take(labelled.rows[~has_mask])
    ]
    labelled = labelled.take(np.flatnonzero(has_mask))
    # As with files, `classes` names the masks' indices unless it names classes that the samples have.
    given = tuple(map(composed, spec.classes or ()))
    classes = () if set(given) <= set(labelled.classes) else given
    values, notes = choose_values(masks.store, masks.objects.take(labelled.rows), spec, classes)
    labelled = labelled.with_notes([*left_out("sample", "without a mask", missing), *notes])
    is_unlabelled = (
        not labelled.classes and isinstance(labelled.labels, np.ndarray) and labelled.labels.dtype.kind == "i"
    )
    return replace(labelled, classes=classes) if is_unlabelled else labelled, replace(
        masks, values=values, classes=classes, missing=missing
    )


def _image_field_notes(contents: ShardContents, spec: LoaderSpec) -> list[Note]:
    """Warns where a further image is a field that stays as it is stored, while the image is transformed."""
    asked = field_names(spec)
    notes = []
    if "label" in contents.image_fields and "label" in contents.file_fields:
        notes.append(
            Note("The column 'label' holds images. If they are masks, give masks='label'.", warning=True)
        )
    for name in asked:
        if (
            name in contents.image_fields
            and name in contents.file_fields
            and name not in ("mask", "label")
            and "image" in asked
        ):
            text = f"The field {name!r} comes as it is stored, and does not follow the image's transform."
            notes.append(Note(f"{text} If it is a mask, give masks={name!r}.", warning=True))
    return notes


def _splits_by_name(contents: ShardContents, rows: np.ndarray) -> tuple[np.ndarray | None, list[Note]]:
    names = list(contents.shard_files.keys)
    numbers = np.array(splits_of_shards(names))
    if (numbers == NO_SPLIT).all():
        return None, []
    unnamed = [name for name, number in zip(names, numbers, strict=True) if number == NO_SPLIT]
    why = "whose name gives no split, beside others whose names do. To load such shards, name them alone"
    return numbers[contents.shards[rows]], left_out("shard", why, unnamed)


def _labelled(
    contents: ShardContents, spec: LoaderSpec, label: _RowLabeller
) -> tuple[Labelled, tuple[str, ...]]:
    """Returns the labels, and the shards' own columns that they come from."""
    word = spec.labels if isinstance(spec.labels, str) else None
    if word not in ("auto", "folders", "none"):
        labelled = label(spec, None)
        if not _lacks_labels(labelled):
            return labelled, ()
        # The table only chooses samples, which keep the labels that they have.
        own, names = _labelled(
            contents, spec.replace(labels="auto", key_column=None, label_column=None), label
        )
        labelled = labelled.take(np.flatnonzero(np.isin(labelled.rows, own.rows)))
        labels = labels_at(own.labels, np.searchsorted(own.rows, labelled.rows))
        return replace(labelled, labels=labels, classes=own.classes).with_notes(own.notes), names
    if spec.key_column or (spec.label_column and word != "auto"):
        given = "key_column" if spec.key_column else "label_column"
        raise OptionError(
            f"{given} does not combine with labels={word!r}. Name a label file, or leave it out."
        )
    if word == "folders":
        return label(spec.replace(labels=_folder_of), None), ()

    column = spec.label_column or contents.label_column
    if word == "none" or column is None:
        if spec.label_separator:
            raise OptionError("label_separator splits a column of labels. Name one in label_column.")
        notes = _unlabelled_notes(contents) if word == "auto" and not spec.masks else []
        return _unlabelled(contents).with_notes(notes), ()
    names = (column,) if isinstance(column, str) else column
    for name in names:
        if name not in contents.columns:
            raise OptionError(
                f"label_column names {name!r}, which {contents.store.root} lacks. It has "
                f"{some_of(contents.columns) or 'no columns'}.{did_you_mean(name, contents.columns)}"
            )
    indices = (
        None
        if spec.label_separator or not isinstance(column, str)
        else _class_indices(contents, column, spec)
    )
    labelled = indices or _as_from_a_table(contents, column, spec, label)
    return replace(labelled, notes=[Note(f"The labels are from {some_of(names)}."), *labelled.notes]), names


def _unlabelled(contents: ShardContents) -> Labelled:
    return Labelled(np.arange(len(contents.keys)), np.full(len(contents.keys), UNLABELLED))


def _as_from_a_table(
    contents: ShardContents, column: str | tuple[str, ...], spec: LoaderSpec, label: _RowLabeller
) -> Labelled:
    """Reads names, floats, tags, vectors and boxes by the rules that hold for a label table."""
    classes = tuple(contents.class_names.get(column, ())) if isinstance(column, str) else ()
    names = (column,) if isinstance(column, str) else column
    cells = {name: _with_names(contents.columns[name], classes) for name in names}
    is_given = np.array([any(map(_is_given, row)) for row in zip(*cells.values(), strict=True)], bool)
    if not len(rows := np.flatnonzero(is_given)):
        return _unlabelled(contents)
    keys = list(contents.keys.take(rows))
    cells = {name: [values[row] for row in rows.tolist()] for name, values in cells.items()}
    if isinstance(column, str) and column != "objects":
        table = spec.replace(labels=dict(zip(keys, cells[column], strict=True)), label_column=None)
    else:
        import pandas

        table = spec.replace(
            labels=pandas.DataFrame(cells | {"key": keys}), key_column="key", label_column=column
        )
    labelled = label(table, rows)
    return _with_missing(_in_order(labelled, classes) if classes else labelled, ~is_given, contents)


def _in_order(labelled: Labelled, classes: tuple[str, ...]) -> Labelled:
    """Gives tags or boxes the class indices that the metadata has, in place of those of the sorted names."""
    labels = labelled.labels
    if not set(labelled.classes) <= {BACKGROUND, *classes} or not labelled.classes:
        return labelled
    if not isinstance(labels, Boxes):
        return replace(labelled, labels=with_classes(labels, labelled.classes, classes), classes=classes)
    classes = (BACKGROUND, *classes)
    boxes = labels.renumbered(
        with_classes(np.arange(len(labelled.classes)), labelled.classes, classes), len(classes)
    )
    return replace(
        labelled, labels=replace(boxes, file_ids=(None, *range(len(classes) - 1))), classes=classes
    )


def _lacks_labels(labelled: Labelled) -> bool:
    """Tells whether a table had no labels, so that it gave none, or took the shards for class folders."""
    labels = labelled.labels
    if not isinstance(labels, np.ndarray) or labels.dtype.kind != "i":
        return False
    return all(name.lower().endswith(_SHARD_SUFFIXES) for name in labelled.classes)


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
    if not contents.columns and len(contents.shard_files) > 1:
        return [Note('The samples have no labels. If each shard holds one class, give labels="folders".')]
    return [Note("The samples have no labels. label_column= or labels= can give them some.")]


def _class_indices(contents: ShardContents, name: str, spec: LoaderSpec) -> Labelled | None:
    """Returns the labels of a column of whole numbers, in which -1 or nothing means no label."""
    column, names = contents.columns[name], contents.class_names.get(name)
    if column.dtype.kind == "f" and (names or name == "cls"):  # NaN stands for a missing value
        whole = np.nan_to_num(column, nan=UNLABELLED).clip(-2, MOST_CLASSES)
        column = whole.astype(np.int64) if (whole % 1 == 0).all() else column
    if column.dtype.kind not in "iu" or column.min() < UNLABELLED or column.max() >= MOST_CLASSES:
        return None
    labels, names = column.astype(np.int64), names or ()
    classes = (*names, *map(str, range(len(names), labels.max() + 1)))
    notes = [] if names or spec.classes else gaps_warning(labels, classes)
    notes += _missing_note(contents, np.flatnonzero(labels == UNLABELLED))
    return Labelled(np.arange(len(labels)), labels, classes, notes=notes)


def _missing_note(contents: ShardContents, rows: np.ndarray) -> list[Note]:
    if not len(rows):
        return []
    # A test split often has no labels. Anywhere else, -1 would reach the loss.
    splits = np.array(splits_of_shards(list(contents.shard_files.keys)))[contents.shards[rows]]
    text = f"The label is -1 for {counted(len(rows), 'sample')}."
    return [Note(text, contents.keys.take(rows), warning=bool((splits != TEST).any()))]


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


def _with_missing(labelled: Labelled, is_missing: np.ndarray, contents: ShardContents) -> Labelled:
    """Puts samples in the shards' order. Those with no label get -1 among classes, and are else left out."""
    rows, labels, missing = labelled.rows, labelled.labels, np.flatnonzero(is_missing)
    if isinstance(labels, np.ndarray) and labels.dtype.kind == "i":
        rows, labels = (
            np.concatenate([rows, missing]),
            np.concatenate([labels, np.full(len(missing), UNLABELLED)]),
        )
        notes = _missing_note(contents, missing)
    else:
        notes = left_out("sample", "with no label", contents.keys.take(missing))
    order = np.argsort(rows, kind="stable")
    return Labelled(rows[order], labels_at(labels, order), labelled.classes, notes=[*labelled.notes, *notes])
