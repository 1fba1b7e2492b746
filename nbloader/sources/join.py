"""Makes samples of a source's images: labelled by their folders, or joined to annotations."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from nbloader.errors import Keywords, Note, SourceError
from nbloader.formatting import composed
from nbloader.options.spec import SPLITS, LoaderSpec
from nbloader.sources.entries import Entries, is_trainval_file, without_repeats
from nbloader.sources.keys.class_folders import image_order, labels_by_folders
from nbloader.sources.keys.false_classes import are_unknown_to_like, beside_the_data, doubt_about
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.split_names import NO_SPLIT, TEST, TRAIN, VAL
from nbloader.sources.keys.splits import NO_LAYOUT, SplitLayout, combined, layout_of, splits_of_label_files
from nbloader.sources.model.columns import NO_ROW
from nbloader.sources.model.labels import Classes, Labels, NoLabels, are_positions, concat
from nbloader.sources.model.notes import left_out, some_of
from nbloader.sources.model.reading import NO_FILE, Annotations
from nbloader.sources.model.samples import Samples


@dataclass(frozen=True, eq=False)
class Images:
    """The images that are to be labelled.

    Attributes:
        files: Their keys, and the other files beside them.
        packed: The samples with their own labels and splits, where they lie in shards or in several sources.
            Their rows are the first rows of `files`.
    """

    files: Files
    packed: Samples | None = None

    def samples(self, rows: np.ndarray, labels: Labels, splits: np.ndarray | None) -> Samples:
        if self.packed is not None:
            return replace(self.packed.take(rows), labels=labels, splits=splits)
        listing = self.files.listing
        is_whole = len(rows) == len(listing) and (np.diff(rows) == 1).all()
        return Samples(self.files.store, listing if is_whole else listing.take(rows), labels, splits)


def by_folders(files: Files, spec: LoaderSpec, lists: Sequence[Annotations] = ()) -> Samples:
    """Takes every image with the label and the split of its folder. `lists` may give the splits instead."""
    rows, notes = files.images, list[Note]()
    listed = _listed_splits(files, lists, notes)
    layout = layout_of(files, rows, spec, folders_label=spec.labels_text != "none")
    splits = _folder_splits(files, rows, layout)
    if listed is not None:
        splits = _with_listed(listed[rows], splits)
    if splits is not None:
        why = "outside the split folders" if listed is None else "that no list of splits names"
        notes += layout.notes() + files.left_out("image", why, rows[splits == NO_SPLIT], spec)
        rows, splits = rows[splits != NO_SPLIT], splits[splits != NO_SPLIT]
    labels: Labels
    if spec.labels_text == "none":
        ordered, labels = rows[image_order(files, rows, layout, {})], NoLabels.of(len(rows))
    else:
        ordered, labels, about_classes, classes = labels_by_folders(files, rows, layout, spec)
        notes += about_classes
        if not _are_asked_for(spec) and (doubt := doubt_about(files, classes)):
            return _by_fewer_folders(files, labels.classes, spec, lists, doubt)
    if splits is not None:
        splits = _by_row(files, rows, splits)[ordered]
    samples = Images(files).samples(ordered, labels, splits).with_notes(notes)
    return replace(samples, split_column=_split_column(lists))


def _are_asked_for(spec: LoaderSpec) -> bool:
    """Tells whether the options have settled what the folders are, so that none is doubted as a class."""
    if spec.labels_text != "auto" or spec.classes or spec.masks or spec.pairs:
        return True
    return spec.like is not None  # Its classes say whether these folders are some.


def _by_fewer_folders(
    files: Files, classes: Sequence[str], spec: LoaderSpec, lists: Sequence[Annotations], doubt: SourceError
) -> Samples:
    """Takes the images that `include` chooses, or else all but those beside the data, or raises the doubt."""
    wanted = files.wanted(files.images, spec.replace(split=None))
    if 0 < len(wanted) < len(files.images):
        return by_folders(replace(files, images=wanted), spec, lists)
    shown = beside_the_data(files, classes)
    if not len(shown):
        raise doubt
    samples = by_folders(replace(files, images=np.setdiff1d(files.images, shown)), spec, lists)
    return samples.with_notes(files.left_out("image", "beside the data", shown, spec, "illustrations"))


def join(
    images: Images, parts: Sequence[Annotations], spec: LoaderSpec, lists: Sequence[Annotations] = ()
) -> Samples:
    """Joins matched annotations to the images, with a note on whatever is left out."""
    files = images.files
    notes = [note for part in parts for note in part.notes]
    parts = _with_images(files, parts, notes)
    parts, named_lists = _without_lists(files, parts)
    table = Entries(parts)
    listed = _listed_splits(files, [*named_lists, *lists], notes)

    entries = np.delete(np.arange(len(table.rows)), table.dropped)
    entries = table.keep(entries, table.rows[entries] != NO_FILE, "without a file", notes)
    layout, splits = _entry_splits(images, table, entries, listed, spec)
    if splits is not None:
        why = "outside the splits" if table.splits is None else "whose split is empty or unknown"
        entries, splits = table.keep(entries, splits != NO_SPLIT, why, notes), splits[splits != NO_SPLIT]
    if not len(entries):
        raise SourceError(f"The split is empty in {table.place(0)} and in all other rows.", code="no-samples")
    entries, splits = without_repeats(files, table, entries, splits, notes)

    if isinstance(table.labels, NoLabels):
        kept, labels = _own_labels(images, table.rows[entries], layout, spec, notes)
    else:
        kept = np.argsort(table.rows[entries], kind="stable")
        kept = kept[image_order(files, table.rows[entries[kept]], NO_LAYOUT, {})]
        labels = table.labels.take(entries[kept])
    if table.keeps_order:
        labels, kept = labels.take(np.argsort(kept)), np.sort(kept)
    entries, splits = entries[kept], None if splits is None else splits[kept]
    notes += layout.notes() + _order_note(table, entries, splits)

    unnamed = _unnamed(files, table.rows)
    found = _Rows(table.rows[entries], labels, splits, entries)
    if splits is not None and layout.of and not isinstance(table.labels, NoLabels):
        found = _with_unnamed_splits(files, found, unnamed, layout, spec, notes)
    notes += files.left_out("image", "without a row", _unnamed(files, table.rows, found.rows), spec, "no-row")
    samples = images.samples(found.rows, found.labels, found.splits)
    samples = replace(samples, split_column=_split_column([*parts, *lists]) or samples.split_column)
    return table.with_columns(samples, found.entries).with_notes(notes)


@dataclass(frozen=True, eq=False)
class _Rows:
    """The samples so far: each one's row of the listing, its label, its split, and its entry or NO_ROW."""

    rows: np.ndarray
    labels: Labels
    splits: np.ndarray | None
    entries: np.ndarray

    def followed_by(self, rows: np.ndarray, labels: Labels, split: int) -> "_Rows":
        assert self.splits is not None
        return _Rows(
            np.concatenate([self.rows, rows]),
            concat([self.labels, labels]),
            np.concatenate([self.splits, np.full(len(rows), split)]),
            np.concatenate([self.entries, np.full(len(rows), NO_ROW)]),
        )


def _with_images(files: Files, parts: Sequence[Annotations], notes: list[Note]) -> list[Annotations]:
    """Drops the label files that name no image of the source, and refuses a source where none does."""
    used = [part for part in parts if (np.asarray(part.rows) != NO_FILE).any()]
    if not used:
        raise _no_match(files, parts[0])
    idle = [part for part in parts if part not in used]
    has_labels = any(len(part.ids) and not isinstance(part.labels, NoLabels) for part in idle)
    notes += left_out("label file", "whose images the source lacks", [part.name for part in idle], has_labels)
    return _without_needless_trainval(used)


def _no_match(files: Files, part: Annotations) -> SourceError:
    if not len(part.ids):
        text = f"{part.name or 'labels'} names no images. Check that it is the label file."
    else:
        text = (
            f"No row of {part.name or 'labels='} matches an image. {part.describe(0)} was looked for in "
            f"{files.store.root}, where keys look like {files.listing.keys[int(files.images[0])]!r}. Check "
            "the source, and key_column."
        )
    return SourceError(text, code="no-match")


def _without_needless_trainval(parts: list[Annotations]) -> list[Annotations]:
    """Drops trainval.txt beside train.txt and val.txt, to which it adds nothing."""
    others = [part for part in parts if not is_trainval_file(part)]
    numbers = splits_of_label_files([part.name for part in others])
    if TRAIN in numbers and VAL in numbers:
        return others
    return parts


def _by_row(files: Files, rows: np.ndarray, splits: np.ndarray) -> np.ndarray:
    by_row = np.full(len(files.listing), NO_SPLIT, np.int8)
    by_row[rows] = splits
    return by_row


def _unnamed(files: Files, *named: np.ndarray) -> np.ndarray:
    is_named = np.zeros(len(files.listing) + 1, bool)  # The last one is for NO_FILE.
    for rows in named:
        is_named[rows] = True
    return files.images[~is_named[files.images]]


def _split_column(parts: Sequence[Annotations]) -> str | None:
    return next((part.split_column for part in parts if part.split_column), None)


# Splits


def _without_lists(files: Files, parts: list[Annotations]) -> tuple[list[Annotations], list[Annotations]]:
    """Sets apart the lists of images that another file labels, as train.txt beside labels.csv."""
    labelled = [np.asarray(part.rows) for part in parts if not isinstance(part.labels, NoLabels)]
    if len(labelled) in (0, len(parts)):
        return parts, []
    rows = np.concatenate(labelled)
    lists = [
        part
        for part in parts
        if isinstance(part.labels, NoLabels)
        and np.isin(np.asarray(part.rows), rows[rows != NO_FILE]).mean() > 0.5
    ]
    return [part for part in parts if part not in lists], lists


def _listed_splits(files: Files, lists: Sequence[Annotations], notes: list[Note]) -> np.ndarray | None:
    """Returns the split that the lists give to each row of the listing, or NO_SPLIT."""
    if not lists:
        return None
    table = Entries(
        _with_images(files, [replace(each, labels=NoLabels.of(len(each.ids))) for each in lists], notes)
    )
    splits = table.file_splits if table.splits is None else table.splits
    entries = np.flatnonzero((table.rows != NO_FILE) & (splits != NO_SPLIT))
    # A table of boxes or captions names an image many times.
    entries = entries[
        np.sort(np.unique(table.rows[entries] * len(SPLITS) + splits[entries], return_index=True)[1])
    ]
    entries, kept = without_repeats(files, table, entries, splits[entries], notes)
    assert kept is not None
    names = dict.fromkeys(part.name for part in table.parts)
    notes.append(Note(f"The splits are from {', '.join(names)}.", code="split-lists"))
    listed = _by_row(files, table.rows[entries], kept)
    if TRAIN not in splits:  # Only the held-out images are listed.
        listed[listed == NO_SPLIT] = TRAIN
    return listed


def _folder_splits(files: Files, rows: np.ndarray, layout: SplitLayout) -> np.ndarray | None:
    return files.by_folder(rows, layout.number_of) if layout.of else None


def _with_listed(listed: np.ndarray, others: np.ndarray | None) -> np.ndarray:
    splits = None if others is None else combined(listed, others)
    return listed if splits is None else splits


def _entry_splits(
    images: Images, table: Entries, entries: np.ndarray, listed: np.ndarray | None, spec: LoaderSpec
) -> tuple[SplitLayout, np.ndarray | None]:
    """Returns the split folders and each entry's split, by the order of rules in `splits`."""
    if table.splits is not None:
        return NO_LAYOUT, table.splits[entries]
    rows, by_file, layout = table.rows[entries], table.file_splits[entries], NO_LAYOUT
    if images.packed is not None:
        by_folder = None if images.packed.splits is None else images.packed.splits[rows]
    else:
        # Folders cannot be unclear where the files have said which images are held out.
        is_settled = listed is not None or combined(by_file, None) is not None
        layout = layout_of(
            images.files, rows, spec.replace(split="train") if is_settled else spec, folders_label=False
        )
        by_folder = _folder_splits(images.files, rows, layout)
    splits = combined(by_file, by_folder)
    return layout, splits if listed is None else _with_listed(listed[rows], splits)


# Labels that the annotations do not give


def _own_labels(
    images: Images, rows: np.ndarray, layout: SplitLayout, spec: LoaderSpec, notes: list[Note]
) -> tuple[np.ndarray, Labels]:
    """Labels images that a file only lists. Returns the positions in `rows` that are kept, in order."""
    if images.packed is not None:
        kept = np.argsort(rows, kind="stable")
        return kept, images.packed.labels.take(rows[kept])
    files = images.files
    spec = spec.replace(labels="auto")
    layout = layout if layout.of else layout_of(files, rows, spec.replace(split="train"), folders_label=False)
    ordered, labels, about_classes, _ = labels_by_folders(files, np.unique(rows), layout, spec)
    if labels.classes and are_unknown_to_like(labels.classes, spec):
        return np.argsort(rows, kind="stable"), NoLabels.of(len(rows))
    if labels.classes:
        notes.append(Note("The label file or table lists images without labels, so class folders are used."))
    notes += about_classes
    places = np.full(len(files.listing), NO_ROW)
    places[ordered] = np.arange(len(ordered))
    kept = np.argsort(places[rows], kind="stable")
    kept = kept[places[rows[kept]] != NO_ROW]
    return kept, labels.take(places[rows[kept]])


def _with_unnamed_splits(
    files: Files, found: _Rows, unnamed: np.ndarray, layout: SplitLayout, spec: LoaderSpec, notes: list[Note]
) -> _Rows:
    """Adds the splits that no entry names: one in class folders, or an unlabelled test split."""
    assert found.splits is not None
    splits = files.by_folder(unnamed, layout.number_of)
    for split in np.setdiff1d(splits, [NO_SPLIT, *np.unique(found.splits)]).tolist():
        rows, labels, *_ = labels_by_folders(
            files, unnamed[splits == split], layout, spec.replace(labels="auto")
        )
        if (
            isinstance(found.labels, Classes)
            and (named := _named_by_folders(found.labels, labels, spec)) is not None
        ):
            text = f"No row names an image of {SPLITS[split]}, so its class folders label it."
            if named.classes != found.labels.classes:
                text += f" The file's numbers count through the classes: 0 is {named.classes[0]!r}."
                notes[:] = [note for note in notes if note.code != "classes-without-images"]
            found = replace(found, labels=named).followed_by(rows, labels, split)
            notes.append(Note(text, files.keys(rows)))
        elif split == TEST:
            rows = unnamed[splits == split]
            rows = rows[image_order(files, rows, layout, {})]
            found = found.followed_by(rows, NoLabels.of(len(rows)), split)
    return found


def _named_by_folders(in_file: Classes, in_folders: Labels, spec: LoaderSpec) -> Classes | None:
    """Returns a file's labels under the folders' names, or None where the folders are no such classes."""
    folders = in_folders.classes
    if not set(in_file.classes).isdisjoint(folders):
        return in_file
    if len(folders) < 2 or not are_positions(in_file.classes):
        return None
    if spec.classes and len(spec.classes) >= len(in_file.classes):
        return in_file.renamed([composed(name) for name in spec.classes[: len(in_file.classes)]])
    if len(in_file.classes) == len(folders) and in_file.counts().all():
        return in_file.renamed(folders)
    choices: list[Keywords] = [{"labels": "folders", "split": "train"}]
    if len(in_file.classes) <= len(folders):
        choices.insert(0, {"classes": list(folders)})
    used = np.flatnonzero(in_file.counts())
    raise SourceError(
        f"The label file has the numbers {some_of(list(map(str, used)), 4)}, and other images lie in "
        f"{len(folders):,} class folders ({some_of(folders, 4)}). It is unknown which number means which "
        "folder.",
        code="numbers-and-folders",
        choices=choices,
    )


def _order_note(table: Entries, entries: np.ndarray, splits: np.ndarray | None) -> list[Note]:
    if table.keeps_order or not table.parts[0].name or table.parts[0].columns is None:
        return []
    is_back = np.diff(entries) < 0
    if not (is_back if splits is None else is_back & (np.diff(splits) == 0)).any():
        return []
    text = (
        "The samples are in order of key, and the label file's rows are not. For positions, as for a "
        "Subset or for predictions, use dataset.to_pandas(), or give a DataFrame as labels=."
    )
    return [Note(text, code="order-of-keys")]
