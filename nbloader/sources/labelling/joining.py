"""Makes labelled samples of matched entries, with a note on whatever is left out."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbloader.errors import OptionError, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import SPLITS, LoaderSpec
from nbloader.sources.boxes import Boxes
from nbloader.sources.columns import NO_ROW
from nbloader.sources.files import Files, composed
from nbloader.sources.folders import label_by_folders, loose_split_folders, split_folders_warning
from nbloader.sources.index import (
    BACKGROUND,
    UNLABELLED,
    Labelled,
    are_positions,
    join_classes,
    similar_classes_warning,
    with_classes,
)
from nbloader.sources.labelling.entries import NO_FILE, Entries
from nbloader.sources.labelling.values import values_of
from nbloader.sources.notes import Note, left_out, some_of
from nbloader.sources.split_names import (
    NO_SPLIT,
    TEST,
    merged_splits_warning,
    split_of_file,
    split_of_folder,
    split_pair,
    splits_of_siblings,
)
from nbloader.storage.listing import PackedStrings


class _EntrySplits(NamedTuple):
    """The split of each entry, and what told it."""

    numbers: np.ndarray | None
    are_listed: bool = False  # by a column or by the label files' names, and not by the images' folders
    of_folder: Callable[[str], int] = split_of_folder
    is_corrected: bool = False  # as in Index


def join(files: Files, entries: Entries, spec: LoaderSpec, loose: bool) -> Labelled:
    """Joins entries to the source's images. `loose` says whether loose names of splits count."""
    assert entries.rows is not None
    rows, notes = entries.rows, list(entries.notes)
    if spec.label_separator and not isinstance(entries.labels, list):
        raise OptionError("label_separator splits a column of labels, and there is none. Leave it out.")

    def keep(among: np.ndarray, kept: np.ndarray, why: str) -> np.ndarray:
        why += ", so later rows no longer have the table's positions" * entries.keeps_rows
        notes.extend(left_out("row", why, PackedStrings.of(map(entries.describe, among[~kept].tolist()))))
        return among[kept]

    if not (rows != NO_FILE).any():
        raise SourceError(
            f"No row of {'labels=' if entries.keeps_rows else 'the label file'} matches an image. "
            f"{entries.describe(0)} was looked for in {files.store.root}, where keys look like "
            f"{files.listing.keys[int(files.images[0])]!r}. Check the source, and key_column."
        )
    chosen = np.delete(np.arange(len(rows)), entries.excused)
    chosen = keep(chosen, rows[chosen] != NO_FILE, "without a file")
    if entries.splits is not None:
        chosen = keep(chosen, entries.splits[chosen] != NO_SPLIT, "with an empty split")
    splits = _entry_splits(files, entries, chosen, spec, loose, notes)

    bare = chosen[:0]  # the entries of an unlabelled test split
    if isinstance(cells := entries.labels, list) and "" in cells:
        has_label = np.array([cells[entry] != "" for entry in chosen.tolist()], bool)
        if splits.numbers is not None and has_label.any():
            is_test = splits.numbers[chosen] == TEST
            if not has_label[is_test].any():
                bare, chosen, has_label = chosen[is_test], chosen[~is_test], has_label[~is_test]
        if not (spec.label_separator and has_label.any()):
            chosen = keep(chosen, has_label, "with an empty label")
        elif empty := list(map(entries.describe, chosen[~has_label].tolist())):
            notes.append(
                Note(f"Took the empty label of {counted(len(empty), 'row')} as no tags.", empty, True)
            )
    if not len(chosen):
        raise SourceError(
            f"No image has a label: the label or the split is empty in {entries.place(0)} and all others. "
            'Check label_column, leave that column out of the table, or give labels="none".'
        )

    labelled = _labelled(files, entries, chosen, splits, spec, loose)
    is_named = np.zeros(len(files.listing) + 1, bool)
    is_named[rows] = True
    unnamed = files.images[~is_named[files.images]]
    bare = bare[~np.isin(rows[bare], labelled.rows)]
    tests = np.unique(rows[bare])
    if loose and len(unnamed) and entries.splits is None and entries.labels is not None:
        labelled = _with_class_folders(files, labelled, unnamed, splits.of_folder, spec)
        unnamed = unnamed[~np.isin(unnamed, labelled.rows)]
    if entries.splits is None and labelled.splits is not None and TEST not in labelled.splits:
        is_test = files.by_folder(unnamed, splits.of_folder) == TEST
        tests, unnamed = np.union1d(tests, unnamed[is_test]), unnamed[~is_test]
    notes += files.left_out("image", "without a row", unnamed, spec)
    labelled = _with_unlabelled_tests(files, labelled, tests, spec)
    labelled = _with_table(files, labelled, entries, np.sort(np.concatenate([chosen, bare])))
    named = {split_of_file(name) for name in entries.file_lengths}
    return replace(
        labelled,
        notes=[*notes, *labelled.notes],
        read=np.array(entries.read, np.int64),
        is_corrected=labelled.is_corrected or entries.is_corrected or splits.is_corrected,
        file_split=named.pop() if len(named) == 1 else NO_SPLIT,
    )


# Splits


def _entry_splits(
    files: Files, entries: Entries, chosen: np.ndarray, spec: LoaderSpec, loose: bool, notes: list[Note]
) -> _EntrySplits:
    """Takes the splits from a column, else from the images' folders, else from the label files' names."""
    if entries.splits is not None:
        return _EntrySplits(entries.splits, are_listed=True)
    assert entries.rows is not None
    rows = entries.rows[chosen]

    def by_folders(number_of: Callable[[str], int]) -> np.ndarray | None:
        numbers = np.full(len(entries.ids), NO_SPLIT)
        numbers[chosen] = files.by_folder(rows, number_of)
        return None if NO_SPLIT in numbers[chosen] else numbers

    of_folders = by_folders(split_of_folder)
    of_files, are_exact = _file_splits(
        entries, chosen, of_folders is None and entries.labels is not None, notes
    )
    if (
        of_folders is not None
        and of_files is not None
        and spec.split
        and SPLITS.index(spec.split) not in of_files
    ):
        of_files = None
    # train.csv and val.csv may both name images in train/.
    if of_files is not None and (of_folders is None or _divides(of_files[chosen], of_folders[chosen])):
        always_count = are_exact and of_folders is None and entries.labels is not None
        if loose or always_count:
            return _EntrySplits(of_files, are_listed=True, is_corrected=not always_count)
        names = list(entries.file_lengths)
        notes.append(merged_splits_warning(f"The files {some_of(names)}", names, spec, "name one in labels="))
    if of_folders is not None or entries.labels is None:
        return _EntrySplits(of_folders)

    layout = loose_split_folders(files.folders_holding(files.images)) if loose else None
    if layout and (of_layout := by_folders(layout.number_of)) is not None:
        notes.append(layout.note())
        return _EntrySplits(of_layout, of_folder=layout.number_of, is_corrected=True)
    warnings = split_folders_warning(files, rows, spec)
    found = files.by_folder(rows, split_of_folder)
    if not warnings and len(np.unique(found)) > 2:
        text = "Only some images lie in folders named as splits, so there are no splits. Add a split column."
        warnings = [Note(text, files.keys(rows[found == NO_SPLIT]), warning=True)]
    notes += warnings
    return _EntrySplits(None)


def _divides(finer: np.ndarray, coarser: np.ndarray) -> bool:
    return any(len(np.unique(finer[coarser == number])) > 1 for number in range(len(SPLITS)))


def _file_splits(
    entries: Entries, chosen: np.ndarray, are_needed: bool, notes: list[Note]
) -> tuple[np.ndarray | None, bool]:
    """Returns each entry's split by its file's name, if several have splits, and whether all are exact."""
    names, lengths = list(entries.file_lengths), list(entries.file_lengths.values())
    if len(names) < 2:
        return None, False
    assert entries.rows is not None
    file_of = np.repeat(np.arange(len(names)), lengths)
    numbers = [split_of_file(name) for name in names]
    are_exact = NO_SPLIT not in numbers
    if not are_exact:
        # A glob also fits files that name no image, such as classes.txt.
        stems = [name.rpartition("/")[2].rpartition(".")[0] for name in names]
        used = [stems[at] for at in np.unique(file_of[chosen]).tolist()]
        numbers = [(splits_of_siblings(used) or {}).get(stem, NO_SPLIT) for stem in stems]
    splits = np.array(numbers)[file_of]
    pairs = np.unique(entries.rows[chosen] * len(SPLITS) + splits[chosen])
    overlap = len(pairs) > len(np.unique(entries.rows[chosen]))
    # Where only these names can give the splits, an image in two of them is an error later on.
    if NO_SPLIT not in splits[chosen] and (not overlap or (are_exact and are_needed)):
        return splits, are_exact
    if split_pair(name.rpartition(".")[0] for name in names):
        why = "are not all named as splits" if NO_SPLIT in splits[chosen] else "share some images"
        text = (
            f"The files {some_of(names)} {why}, so their names give no splits. Name only one for each split, "
            "with a narrower glob, or add a split column."
        )
        notes.append(Note(text, names, warning=True))
    return None, False


# Labels


def _labelled(
    files: Files, entries: Entries, chosen: np.ndarray, found: _EntrySplits, spec: LoaderSpec, loose: bool
) -> Labelled:
    """Labels each image that the chosen entries name once, in order of key."""
    assert entries.rows is not None
    rows, splits = entries.rows[chosen], found.numbers
    by_row = np.argsort(rows, kind="stable")
    is_first = np.diff(rows[by_row], prepend=-1) != 0
    firsts, repeats = by_row[is_first], by_row[~is_first]
    originals = firsts[np.cumsum(is_first) - 1][~is_first]

    def require_same(what: str, differs: np.ndarray) -> None:
        if differs.any():
            first, second = (int(chosen[each[np.argmax(differs)]]) for each in (originals, repeats))
            key = files.listing.keys[int(rows[originals[np.argmax(differs)]])]
            tags = " For several classes, list them in one cell, and give label_separator." * (
                what == "labels" and entries.columns is not None
            )
            raise SourceError(
                f"{key} has two different {what}, in {entries.place(first)} and {entries.place(second)}. "
                f"Keep one row for each image.{entries.label_hint or tags}"
            )

    if splits is not None:
        splits = splits[chosen]
        require_same("splits", splits[originals] != splits[repeats])
    twice = chosen[repeats[:0] if entries.keeps_rows else repeats].tolist()
    again = left_out(
        "row", "that came twice. Only a DataFrame can repeat a sample", list(map(entries.describe, twice))
    )
    if entries.labels is None:
        listed = replace(files, images=rows[firsts])
        by_folders = label_by_folders(listed, spec.replace(labels="auto"), loose)
        if splits is not None and found.are_listed:
            by_folders = replace(
                by_folders, splits=splits[firsts][np.searchsorted(listed.images, by_folders.rows)]
            )
        note = Note("The label file or table lists images without labels, so class folders are used, if any.")
        return replace(by_folders, notes=[note, *by_folders.notes, *again])

    order = firsts[files.order(rows[firsts], lambda folder: 0)]
    labels: np.ndarray | Boxes
    if isinstance(entries.labels, Boxes):
        of = entries.labels.of
        pairs = zip(chosen[originals].tolist(), chosen[repeats].tolist(), strict=True)
        require_same("labels", np.array([not all(map(np.array_equal, of(a), of(b))) for a, b in pairs], bool))
        labels, classes, notes = _boxes(entries, entries.labels.take(chosen[order]), chosen[order])
    else:
        values = values_of(entries, chosen, spec)
        flat = values.labels.reshape(len(chosen), -1)
        require_same("labels", (flat[originals] != flat[repeats]).any(axis=1))
        labels, classes, notes = values.labels[order], values.classes, list(values.notes)
    return Labelled(rows[order], labels, classes, None if splits is None else splits[order], [*notes, *again])


def _boxes(entries: Entries, boxes: Boxes, chosen: np.ndarray) -> tuple[Boxes, tuple[str, ...], list[Note]]:
    """Numbers the classes from 1 in the order of the file's ids, and drops boxes that models refuse."""
    file_names = dict(enumerate(boxes.names)) if boxes.names else entries.names
    known = sorted(file_names)
    if entries.ids_are_positions:
        known = list(range(max([boxes.labels.max(initial=-1), *known]) + 1))
    names = {id: composed(file_names.get(id, str(id))) for id in known}
    classes = tuple(dict.fromkeys([BACKGROUND, *names.values()]))
    numbers = {name: number for number, name in enumerate(classes)}
    ids = {name: id for id, name in names.items()}
    labels = np.array([numbers[name] for name in names.values()], np.int64)[
        np.searchsorted(list(names), boxes.labels)
    ]
    boxes = replace(boxes, labels=labels, file_ids=tuple(map(ids.get, classes)))

    usable = boxes.have_area() & (labels > 0)
    items = [entries.describe(entry) for entry in chosen[boxes.owners()[~usable]].tolist()]
    notes = left_out("box", "with no area inside the image, or of the background class", items)
    notes += similar_classes_warning(classes)
    boxes = boxes.only(usable)
    if len(empty := np.flatnonzero(np.diff(boxes.offsets) == 0)):
        items = [entries.ids[entry] for entry in chosen[empty].tolist()]
        notes.append(Note(f"Kept {counted(len(empty), 'image')} with no boxes.", items))
    return boxes, classes, notes


# Images that the entries do not label


def _with_class_folders(
    files: Files, labelled: Labelled, rows: np.ndarray, split_of: Callable[[str], int], spec: LoaderSpec
) -> Labelled:
    """Adds the splits that no entry names and that lie in class folders, as ImageNet's train/ does."""
    labels = labelled.labels
    if labelled.splits is None or isinstance(labels, Boxes) or labels.dtype.kind != "i":
        return labelled
    splits = files.by_folder(rows, split_of)
    for split in np.setdiff1d(splits, [NO_SPLIT, *np.unique(labelled.splits)]).tolist():
        try:
            found = label_by_folders(
                replace(files, images=rows[splits == split]), spec.replace(labels="auto", split=None)
            )
        except SourceError:
            continue
        own, text = (
            labelled.classes,
            f"No row names an image of {SPLITS[split]}, so its class folders label it.",
        )
        is_guess = set(own).isdisjoint(found.classes)
        if is_guess and not (len(found.classes) >= max(len(own), 2) and are_positions(own)):
            continue
        if is_guess:
            own = found.classes[: len(own)]
            text += f" The file's numbers are taken to count through the sorted folders: 0 is {own[0]!r}."
        classes = join_classes([own, found.classes])
        assert (
            isinstance(labelled.labels, np.ndarray)
            and isinstance(found.labels, np.ndarray)
            and labelled.splits is not None
        )
        parts = [
            with_classes(labelled.labels, own, classes),
            with_classes(found.labels, found.classes, classes),
        ]
        labelled = Labelled(
            np.concatenate([labelled.rows, found.rows]),
            np.concatenate(parts),
            classes,
            np.concatenate([labelled.splits, np.full(len(found.rows), split)]),
            # The file alone left some classes without an image, which no longer holds.
            [
                *(note for note in labelled.notes if not _is_about(note, labelled.classes)),
                Note(text, files.keys(found.rows), is_guess),
            ],
            is_corrected=True,
        )
    return labelled


def _is_about(note: Note, classes: tuple[str, ...]) -> bool:
    return are_positions(classes) and len(note.keys) > 0 and set(classes).issuperset(note.keys)


def _with_unlabelled_tests(files: Files, labelled: Labelled, rows: np.ndarray, spec: LoaderSpec) -> Labelled:
    """Adds test images that have no labels, as in competitions, where there is a value for none."""
    labels = labelled.labels
    if not len(rows) or labelled.splits is None or isinstance(labels, Boxes) or not labelled.classes:
        return labelled.with_notes(files.left_out("test image", "without a label", rows, spec))
    rows = rows[files.order(rows, lambda folder: 0)]
    note = Note(
        f"The test split has no labels: {counted(len(rows), 'image')} with label -1.", files.keys(rows)
    )
    return replace(
        labelled,
        rows=np.concatenate([labelled.rows, rows]),
        labels=np.concatenate([labels, np.full((len(rows), *labels.shape[1:]), UNLABELLED, labels.dtype)]),
        splits=np.concatenate([labelled.splits, np.full(len(rows), TEST)]),
        notes=[*labelled.notes, note],
    )


# The table's order and columns


def _with_table(files: Files, labelled: Labelled, entries: Entries, used: np.ndarray) -> Labelled:
    """Gives the samples their columns and, for a DataFrame, its order and repeats. `used` are entries."""
    assert entries.rows is not None
    sample_of = np.full(len(files.listing), NO_ROW)
    sample_of[labelled.rows] = np.arange(len(labelled.rows))
    used = used[sample_of[entries.rows[used]] != NO_ROW]
    samples = sample_of[entries.rows[used]]
    entry_of = np.full(len(labelled.rows), NO_ROW)
    entry_of[samples[::-1]] = used[::-1]  # so that the first of several entries stands
    if entries.keeps_rows:
        unnamed = np.flatnonzero(entry_of == NO_ROW)
        labelled = labelled.take(np.concatenate([samples, unnamed]))
        entry_of = np.concatenate([used, entry_of[unnamed]])
    elif entries.file_lengths and not isinstance(entries.labels, Boxes):
        splits = np.zeros(len(entry_of)) if labelled.splits is None else labelled.splits
        if any(
            (np.diff(entry_of[(splits == each) & (entry_of != NO_ROW)]) < 0).any()
            for each in range(len(SPLITS))
        ):
            text = (
                "The samples are in order of key, and the label file's rows are not. For positions, as for a "
                "Subset or for predictions, use dataset.to_pandas(), or give a DataFrame as labels=."
            )
            labelled = labelled.with_notes([Note(text)])
    return labelled if entries.columns is None else replace(labelled, columns=entries.columns.only(entry_of))
