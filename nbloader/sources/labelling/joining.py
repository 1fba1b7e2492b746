"""From matched entries to labelled samples, with a note on whatever is left out."""

from dataclasses import replace

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.options.spec import SPLITS, LoaderSpec
from nbloader.sources.boxes import Boxes
from nbloader.sources.files import Files
from nbloader.sources.folders import label_by_folders
from nbloader.sources.index import UNLABELLED, Note
from nbloader.sources.labelled import BACKGROUND, NO_SPLIT, Labelled, composed, split_of_folder
from nbloader.sources.labelling.entries import NO_FILE, Entries
from nbloader.sources.labelling.values import Values, values_of
from nbloader.sources.notes import left_out
from nbloader.storage.packed import PackedStrings

_TEST = SPLITS.index("test")


def join(files: Files, entries: Entries, spec: LoaderSpec, file_splits: np.ndarray | None = None) -> Labelled:
    """`file_splits` is the split that the name of each entry's label file gives."""
    assert entries.rows is not None
    rows, notes = entries.rows, list(entries.notes)

    def keep(among: np.ndarray, kept: np.ndarray, why: str) -> np.ndarray:
        notes.extend(left_out("row", why, PackedStrings.of(map(entries.describe, among[~kept].tolist()))))
        return among[kept]

    if not (rows != NO_FILE).any():
        raise SourceError(
            f"No row of the label file matches an image. {entries.describe(0)} was looked for in "
            f"{files.store.root}, where keys look like {files.listing.keys[int(files.images[0])]!r}. "
            "Check the source, and key_column."
        )
    chosen = np.delete(np.arange(len(rows)), entries.excused)
    chosen = keep(chosen, rows[chosen] != NO_FILE, "without a file")
    splits = entries.splits
    if splits is not None:
        chosen = keep(chosen, splits[chosen] != NO_SPLIT, "with an empty split")
    elif (splits := _folder_splits(files, rows, chosen, notes)) is None:
        splits = file_splits

    bare = chosen[:0]  # entries of an unlabelled test split
    if isinstance(cells := entries.labels, list):
        has_label = np.array([cells[entry] != "" for entry in chosen.tolist()], bool)
        if splits is not None and has_label.any() and not has_label[splits[chosen] == _TEST].any():
            is_test = splits[chosen] == _TEST
            bare, chosen, has_label = chosen[is_test], chosen[~is_test], has_label[~is_test]
        chosen = keep(chosen, has_label, "with an empty label")
    if not len(chosen):
        raise SourceError(
            f"No image has a label: the label or the split is empty in {entries.place(0)} and all others. "
            'Check label_column, or give labels="none".'
        )

    labelled = _labelled(files, entries, chosen, splits, spec)
    unnamed = files.images[~np.isin(files.images, rows)]
    tests = np.unique(rows[bare][~np.isin(rows[bare], labelled.rows)])
    if entries.splits is None and labelled.splits is not None and _TEST not in labelled.splits:
        is_test = files.by_folder(unnamed, split_of_folder) == _TEST
        tests, unnamed = np.union1d(tests, unnamed[is_test]), unnamed[~is_test]
    notes += left_out("image", "without a row", files.keys(unnamed))
    labelled = _with_unlabelled_tests(files, labelled, tests)
    return replace(labelled, notes=[*notes, *labelled.notes], read=np.array(entries.read, np.int64))


def _folder_splits(
    files: Files, rows: np.ndarray, chosen: np.ndarray, notes: list[Note]
) -> np.ndarray | None:
    """Each entry's split, if every image lies in a folder such as train/, images/val/ or test2017/."""
    splits = np.full(len(rows), NO_SPLIT)
    splits[chosen] = found = files.by_folder(rows[chosen], split_of_folder)
    if NO_SPLIT not in found:
        return splits
    if len(np.unique(found)) > 2:
        text = "Only some images lie in folders named as splits, so there are no splits. Add a split column."
        notes.append(Note(text, files.keys(rows[chosen][found == NO_SPLIT]), warning=True))
    return None


def _labelled(
    files: Files, entries: Entries, chosen: np.ndarray, splits: np.ndarray | None, spec: LoaderSpec
) -> Labelled:
    assert entries.rows is not None
    rows = entries.rows[chosen]
    by_row = np.argsort(rows, kind="stable")
    is_first = np.diff(rows[by_row], prepend=-1) != 0
    firsts, repeats = by_row[is_first], by_row[~is_first]
    originals = firsts[np.cumsum(is_first) - 1][~is_first]

    def require_same(what: str, differs: np.ndarray) -> None:
        if differs.any():
            first, second = (int(chosen[each[np.argmax(differs)]]) for each in (originals, repeats))
            key = files.listing.keys[int(rows[originals[np.argmax(differs)]])]
            raise SourceError(
                f"{key} has two different {what}, in {entries.place(first)} and {entries.place(second)}. "
                "Keep one row for each image."
            )

    if splits is not None:
        splits = splits[chosen]
        require_same("splits", splits[originals] != splits[repeats])
    again = left_out(
        "row", "that came twice", [entries.describe(each) for each in chosen[repeats].tolist()], False
    )
    if entries.labels is None:
        listed = replace(files, images=rows[firsts])
        found = label_by_folders(listed, spec.replace(labels="auto"))
        if splits is not None and entries.splits is not None:
            found = replace(found, splits=splits[firsts][np.searchsorted(listed.images, found.rows)])
        note = Note("The label file lists images without labels, so class folders are used, if any.")
        return replace(found, notes=[note, *found.notes, *again])

    order = firsts[files.order(rows[firsts], lambda folder: 0)]
    labels: np.ndarray | Boxes
    if isinstance(entries.labels, Boxes):
        of = entries.labels.of
        pairs = zip(chosen[originals].tolist(), chosen[repeats].tolist(), strict=True)
        require_same("labels", np.array([not all(map(np.array_equal, of(a), of(b))) for a, b in pairs], bool))
        labels, classes, notes = _boxes(entries, entries.labels.take(chosen[order]), chosen[order])
    else:
        values: Values = values_of(entries, chosen, spec.classes)
        flat = values.labels.reshape(len(chosen), -1)
        require_same("labels", (flat[originals] != flat[repeats]).any(axis=1))
        labels, classes, notes = values.labels[order], values.classes, list(values.notes)
    return Labelled(rows[order], labels, classes, None if splits is None else splits[order], [*notes, *again])


def _boxes(entries: Entries, boxes: Boxes, chosen: np.ndarray) -> tuple[Boxes, tuple[str, ...], list[Note]]:
    """Classes count from 1, in the order of the file's ids. Boxes that a model would refuse are left out."""
    known = sorted(entries.names)
    if entries.ids_are_positions:
        known = list(range(max([boxes.labels.max(initial=-1), *known]) + 1))
    names = {id: composed(entries.names.get(id, str(id))) for id in known}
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
    boxes = boxes.only(usable)
    if len(empty := np.flatnonzero(np.diff(boxes.offsets) == 0)):
        items = [entries.ids[entry] for entry in chosen[empty].tolist()]
        notes.append(Note(f"Kept {counted(len(empty), 'image')} with no boxes.", items))
    return boxes, classes, notes


def _with_unlabelled_tests(files: Files, labelled: Labelled, rows: np.ndarray) -> Labelled:
    """Test images come without labels in competitions. They load where there is a value for none."""
    labels = labelled.labels
    if not len(rows) or labelled.splits is None or isinstance(labels, Boxes) or not labelled.classes:
        notes = left_out("test image", "without a label", files.keys(rows))
        return replace(labelled, notes=[*labelled.notes, *notes])
    rows = rows[files.order(rows, lambda folder: 0)]
    note = Note(
        f"The test split has no labels: {counted(len(rows), 'image')} with label -1.", files.keys(rows)
    )
    return replace(
        labelled,
        rows=np.concatenate([labelled.rows, rows]),
        labels=np.concatenate([labels, np.full(len(rows), UNLABELLED)]),
        splits=np.concatenate([labelled.splits, np.full(len(rows), _TEST)]),
        notes=[*labelled.notes, note],
    )
