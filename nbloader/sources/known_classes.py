"""Keeps a class at its index from one load to the next: by its sibling, by `like`, or by refusing."""

import gc
import posixpath
import weakref
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from nbloader.errors import NbloaderError, Note, SourceError
from nbloader.formatting import composed
from nbloader.options.kinds import is_data_frame
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.class_folders import folded
from nbloader.sources.keys.false_classes import are_unknown_to_like
from nbloader.sources.keys.files import Files, OpenedSource, is_hidden
from nbloader.sources.keys.listing import ListedSource, names_no_file
from nbloader.sources.keys.match import has_image_suffix
from nbloader.sources.keys.split_names import TRAIN, is_trainval, parse_name
from nbloader.sources.keys.splits import own_name
from nbloader.sources.model.companion_files import MaskFiles
from nbloader.sources.model.index import Index, index_of
from nbloader.sources.model.joined import JoinedStore, places_of
from nbloader.sources.model.labels import (
    BACKGROUND,
    Classes,
    Labels,
    NoLabels,
    Tags,
    Targets,
    are_positions,
    with_named_numbers,
)
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.samples import Samples
from nbloader.sources.one_reading import SourceContents
from nbloader.sources.one_source import open_source, read_source
from nbloader.storage.opening import open_store
from nbloader.storage.store import Store

#: The loads from DataFrames that are still in use.
_FROM_FRAMES: "weakref.WeakSet[Index]" = weakref.WeakSet()


# The training sibling


def names_beside(root: str, spec: LoaderSpec) -> list[str] | None:
    """Returns the names that lie beside a source's own, or None where its parent may not be listed."""
    parent = _around_own_name(root)[0]
    if parent.endswith(":/") or not parent:
        return None
    try:
        return _names_in(open_store(parent, spec))
    except NbloaderError:
        return None


def _around_own_name(root: str) -> tuple[str, str, list[str]]:
    """Returns the parent of the part of a path that names its split, that part, and the parts below it."""
    parts, name = root.replace("\\", "/").split("/"), own_name(root)
    at = max(at for at, part in enumerate(parts) if part.partition(".")[0] == name)
    while at and parts[at - 1] == parts[at]:  # as in seg_test/seg_test
        at -= 1
    return "/".join(parts[:at]), parts[at], parts[at + 1 :]


def _names_in(store: Store) -> list[str]:
    page = store.browse()
    return [*page.folders, *page.files]


def _training_name(name: str, names: Sequence[str]) -> str | None:
    """Returns train.csv for val.csv, and seg_train for seg_test, if it is among the names."""
    stem, dot, suffix = name.partition(".")
    fitting = [
        each
        for each in names
        if each.partition(".")[1:] == (dot, suffix)
        and parse_name(each.partition(".")[0]) == (TRAIN, parse_name(stem)[1])
    ]
    return min(fitting, key=lambda each: (is_trainval(each), len(each), each), default=None)


class _Sibling(NamedTuple):
    """The training split that lies beside a held-out source."""

    name: str  # its path, or its label file where the images are the same
    labels: Labels
    masks: MaskFiles | None


def with_training_classes(contents: SourceContents, opened: OpenedSource, spec: LoaderSpec) -> Samples:
    """Gives a held-out source the classes, the kind of label and the mask values of its training sibling."""
    samples = contents.samples
    if spec.classes is not None or not (samples.labels.classes or samples.masks):
        return samples
    if opened.holds_shards and are_positions(samples.labels.classes):
        return samples  # Numbers cannot move, and the sibling's shards would all have to be scanned.
    try:
        sibling = _sibling_of(contents, opened, spec)
    except NbloaderError as error:
        text = (
            "The classes are this source's own, since its training split could not be looked at: "
            f"{error.message}"
        )
        return samples.with_notes([Note(text, code="own-classes")])
    if sibling is None:
        return samples
    return _with_classes_of(sibling, _with_mask_values_of(sibling.masks, samples, spec))


def _with_mask_values_of(masks: MaskFiles | None, samples: Samples, spec: LoaderSpec) -> Samples:
    """Reads the samples' masks as those of training were read, unless an option says how."""
    if samples.masks is None or masks is None or spec.mask_values != "auto":
        return samples
    return replace(samples, masks=replace(samples.masks, values=masks.values, classes=masks.classes))


def _with_classes_of(sibling: _Sibling, samples: Samples) -> Samples:
    own, classes = _as_kind_of(samples.labels, sibling.labels), sibling.labels.classes
    if not (own.classes and classes):
        return replace(samples, labels=own)
    own = _spelt_as(own, classes)
    if own.classes == classes:
        return replace(samples, labels=own)
    if unknown := sorted(set(own.classes) - set(classes)):
        text = (
            f"{sibling.name} lacks {some_of(unknown)}, so the classes are this source's own and their "
            "indices may differ."
        )
        shared = set(own.classes) & set(classes) - {BACKGROUND}
        choices = [{"classes": [*classes, *unknown]}] if len(classes) < 20 else []
        return samples.with_notes([Note(text, unknown, bool(shared), "own-classes", choices=choices)])
    text = f"The classes are those of {sibling.name}, so that each has its index from training."
    return replace(samples, labels=own.with_classes(classes)).with_notes([Note(text, code="sibling")])


def _sibling_of(contents: SourceContents, opened: OpenedSource, spec: LoaderSpec) -> _Sibling | None:
    """Reads no more of the training sibling than it must. It returns None where there is none."""
    if not isinstance(spec.labels, str):  # A DataFrame or a function says nothing about another folder.
        return None
    training = _in_training_folder(opened.store.root, spec.replace(split=None, include=None))
    if not names_no_file(spec.labels):
        training = training.replace(labels=_training_file(spec.labels, opened, spec) or spec.labels)
    if training.source == spec.source:
        if training.labels == spec.labels:
            return None
        samples = read_source(opened, training).samples
        return _Sibling(training.labels, samples.labels, samples.masks)

    has_only_folders = names_no_file(spec.labels) and not contents.found and contents.samples.masks is None
    if has_only_folders and not opened.holds_shards:
        if classes := _class_folders_of(contents.samples, training):
            return _Sibling(training.source, Classes(np.zeros(0, np.int64), classes), None)
    samples = read_source(open_source(training.source, training), training).samples
    return _Sibling(training.source, samples.labels, samples.masks)


def _in_training_folder(root: str, spec: LoaderSpec) -> LoaderSpec:
    """Returns the options for data/train where these are for data/val, and otherwise these."""
    parent, part, below = _around_own_name(root)
    if parse_name(part.partition(".")[0])[0] <= TRAIN or parent.endswith(":/"):
        return spec
    training = _training_name(part, _names_in(open_store(parent, spec)))
    if training is None:
        return spec
    below = [training if each == part else each for each in below]
    spec = spec.replace(source="/".join([parent, training, *below]))
    if isinstance(spec.masks, str):
        return spec.replace(masks=spec.masks.replace(part, training))
    return spec


def _training_file(typed: str, opened: OpenedSource, spec: LoaderSpec) -> str | None:
    """Returns what to type for train.csv, where that lies beside the val.csv that was typed."""
    folder, name = posixpath.split(typed.replace("\\", "/"))
    if parse_name(name.partition(".")[0])[0] <= TRAIN:
        return None
    source = ListedSource(Files.of(opened.store, opened.listing), spec)
    found = source.find(typed)
    if found.is_inside:
        beside = posixpath.dirname(found.keys[0])
        names = [posixpath.basename(key) for key in source.others.keys if posixpath.dirname(key) == beside]
    else:
        names = _names_in(found.files.store)
    training = _training_name(name, names)
    return training and posixpath.join(folder, training)


def _class_folders_of(own: Samples, spec: LoaderSpec) -> tuple[str, ...]:
    """Returns a sibling's class folders without listing its images, or none if it is laid out otherwise."""
    store = open_store(spec.source, spec)
    page = store.browse()
    known = set(map(folded, own.labels.classes))
    if page.next_cursor is not None and page.files:
        return ()
    folders = list(page.folders)
    while page.next_cursor is not None:
        page = store.browse(page.next_cursor)
        folders += page.folders
    if known.isdisjoint(map(folded, folders)):
        return ()
    names = [
        name for name in sorted(folders) if folded(name) in known or _holds_an_image(store.url(name), spec)
    ]
    return tuple(dict.fromkeys(map(composed, names)))


def _holds_an_image(location: str, spec: LoaderSpec) -> bool:
    if is_hidden(location.rpartition("/")[2] + "/"):
        return False
    page = open_store(location, spec).browse()
    if any(has_image_suffix(name) and not name.startswith(".") for name in page.files):
        return True
    return any(_holds_an_image(f"{location}/{name}", spec) for name in page.folders)


def _as_kind_of(labels: Labels, training: Labels) -> Labels:
    """A few held-out rows may lack the fractions, or the cells with several tags, that show the kind."""
    if isinstance(labels, Classes) and isinstance(training, Tags):
        return labels.as_tags()
    if isinstance(labels, Classes) and isinstance(training, Targets) and are_positions(labels.classes):
        values = labels.values.astype(training.values.dtype)
        values[labels.missing()] = Targets.BLANK
        return Targets(values)
    return labels


def _spelt_as(labels: Labels, classes: Sequence[str]) -> Labels:
    spelling = {folded(name): name for name in classes}
    known = set(classes)
    names = [name if name in known else spelling.get(folded(name), name) for name in labels.classes]
    return labels.renamed(names) if len(set(names)) == len(names) else labels


# like


def has_no_known_folder(contents: SourceContents, spec: LoaderSpec) -> bool:
    """Tells whether the labels are folders, such as dates, of which `like` knows none as a class."""
    samples = contents.samples
    if spec.labels_text != "auto" or "labels" in contents.found:
        return False
    if not isinstance(samples.labels, Classes) or samples.packing is not None or len(samples.columns):
        return False
    return are_unknown_to_like(samples.labels.classes, spec)


def with_class_of_own_folder(samples: Samples, spec: LoaderSpec) -> Samples:
    """Labels an unlabelled source that is itself a class folder, as pets/cat is where `like` knows cat."""
    known = index_of(spec.like).labels
    if spec.labels_text != "auto" or not (
        isinstance(samples.labels, NoLabels) and isinstance(known, Classes)
    ):
        return samples
    stores, places = [samples.store], np.zeros(len(samples), np.int64)
    if isinstance(samples.store, JoinedStore):
        stores, places = list(samples.store.parts), places_of(samples.keys)
    names = [own_name(store.root) for store in stores]
    positions = {folded(name): number for number, name in enumerate(known.classes)}
    named = [name for name in names if folded(name) in positions]
    if not named:
        return samples
    if len(named) < len(names) or any(map(str.isdecimal, named)):  # A number may as well count batches.
        text = (
            f"The images are unlabelled, though the loader in like has the class {some_of(named)}. If that "
            "folder is a class, give the folder above it as the source, and choose it with include."
        )
        return samples.with_notes([Note(text, code="own-folder")])
    indices = np.array([positions[folded(name)] for name in names])
    text = f"The source's own name, {some_of(named)}, is the class of its images."
    note = Note(text, code="own-folder", choices=[{"labels": "none"}])
    return replace(samples, labels=Classes(indices[places], known.classes)).with_notes([note])


def with_classes_of_like(samples: Samples, spec: LoaderSpec) -> Samples:
    """Gives the labels the indices that they had in the loader that `like` names."""
    old = index_of(spec.like)
    samples = _with_mask_values_of(old.masks, samples, spec)
    labels, classes = _as_kind_of(samples.labels, old.labels), old.labels.classes
    if spec.classes is not None or not (labels.classes and classes):
        return replace(samples, labels=labels)
    labels = _spelt_as(with_named_numbers(labels, classes), classes)
    pairs = zip(labels.classes, labels.counts().tolist(), strict=True)
    if unseen := [name for name, count in pairs if count and name not in classes]:
        choices: list[dict[str, Any]] = [{"labels": "none"}]
        if not set(labels.classes).isdisjoint(set(classes) - {BACKGROUND}):
            choices.append({"classes": list(classes)})
        raise SourceError(
            f"{samples.store.root} has {some_of(unseen)}, and the loader in like has no such class, so a "
            "model that was trained with it has no index for that.",
            code="unseen-class",
            choices=choices,
        )
    return replace(samples, labels=labels.with_classes(classes))


# Two DataFrames


def require_indices_as_before(splits: dict[str | None, Index], spec: LoaderSpec) -> None:
    """Refuses val_df after train_df, where it lacks a class and so would give another a new index."""
    if not (is_data_frame(spec.labels) or is_data_frame(spec.source)):
        return
    if spec.classes is None and spec.like is None and _conflict(splits) is not None:
        gc.collect()  # A loader that was deleted may still be held by a cycle.
        if (classes := _conflict(splits)) is not None:
            own = next(iter(splits.values())).classes
            moved = next(name for number, name in enumerate(own) if classes[number] != name)
            raise SourceError(
                "These rows lack some classes of a loader over other rows that is still in use, so "
                f"{moved!r} would be {own.index(moved)} here and {classes.index(moved)} there.",
                code="classes-would-move",
                choices=[{"classes": list(classes)}],
            )
    _FROM_FRAMES.update(splits.values())


def _conflict(splits: dict[str | None, Index]) -> tuple[str, ...] | None:
    """Returns the classes of an earlier load of other rows, among which this one's have other indices."""
    own = next(iter(splits.values())).classes
    for earlier in list(_FROM_FRAMES):
        if set(own) < set(earlier.classes) and earlier.classes[: len(own)] != own:
            urls = {index.url(row) for index in splits.values() for row in range(len(index))}
            same_load = [each for each in _FROM_FRAMES if each.store is earlier.store]
            if urls.isdisjoint(each.url(row) for each in same_load for row in range(len(each))):
                return earlier.classes
    return None
