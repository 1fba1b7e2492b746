"""Reads the lists or the table that give the splits of a source, where its labels and folders do not."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbloader.errors import Keywords, SourceError
from nbloader.sources.annotating import read_named
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource, NamedFiles, names_no_file
from nbloader.sources.keys.split_names import NO_SPLIT, TRAIN, VAL
from nbloader.sources.keys.splits import (
    split_folders_of,
    splits_of_label_files,
)
from nbloader.sources.model.reading import NO_FILE, Annotations, ReadOptions
from nbloader.sources.survey import split_lists, typed_for

_MOST_COMPARED = 4


def lists_of_splits(source: ListedSource, parts: Sequence[Annotations]) -> list[Annotations]:
    """Returns the one set of lists that holds images out, if any. `parts` are the labels that were read."""
    if not len(source.files.others) or source.spec.split == "all" or _are_splits_known(source.files, parts):
        return []
    groups = _unread_groups(source, parts)
    divisions: dict[frozenset[int], list[Annotations]] = {}
    for group in groups[:_MOST_COMPARED]:
        lists = _read_lists(source, group)
        held_out = _held_out_rows(lists)
        if held_out and not _are_about_other_images(lists, parts):
            divisions.setdefault(held_out, lists)
    if len(divisions) > 1:
        raise _several_divisions(source, groups)
    return [replace(each, notes=()) for lists in divisions.values() for each in lists]


def _unread_groups(source: ListedSource, parts: Sequence[Annotations]) -> list[NamedFiles]:
    """Returns the sets of lists that were not read as labels. One that the user has named stands alone."""
    # A glob for each image's own file, such as *.txt, also fits the lists.
    read = {row for part in parts if part.name for row in part.read}
    groups = [group for group in split_lists(source) if read.isdisjoint(group.rows.tolist())]
    return [group for group in groups if _is_named(group, source)] or groups


def _is_named(group: NamedFiles, source: ListedSource) -> bool:
    """Tells whether `labels` names these very lists, beside a glob that fits all lists."""
    labels = source.spec.labels
    return isinstance(labels, tuple) and set(group.keys) <= set(labels)


def _are_about_other_images(lists: Sequence[Annotations], parts: Sequence[Annotations]) -> bool:
    """Tells whether the lists name none of the labelled images, as those of augmented copies do."""
    if not parts:
        return False
    listed = np.concatenate([np.asarray(each.rows) for each in lists])
    labelled = np.concatenate([np.asarray(each.rows) for each in parts])
    return not np.isin(listed[listed != NO_FILE], labelled).any()


def _are_splits_known(files: Files, parts: Sequence[Annotations]) -> bool:
    """Tells whether the labels give splits, or a folder gives the validation split."""
    if any(part.splits is not None for part in parts):
        return True
    if set(splits_of_label_files([part.name for part in parts])) - {NO_SPLIT}:
        return True
    return any(top.number == VAL for top in split_folders_of(files).tops)


def _read_lists(source: ListedSource, group: NamedFiles) -> list[Annotations]:
    options = ReadOptions(include=source.spec.include, needs_labels=False, reads_labels=False)
    try:
        return read_named(source, [group], options)
    except SourceError as error:
        # The reader's own choices are for `labels`, which these are not, unless they may hold classes.
        if error.code != "numbered-splits" or source.spec.labels_text != "auto":
            error.choices = [{"split": "all"}]
        raise


def _held_out_rows(lists: Sequence[Annotations]) -> frozenset[int]:
    held_out = set()
    for each, number in zip(lists, splits_of_label_files([each.name for each in lists]), strict=True):
        splits = np.full(len(each.ids), number) if each.splits is None else each.splits
        held_out.update(np.asarray(each.rows)[splits > TRAIN].tolist())
    return frozenset(held_out - {NO_FILE})


def _several_divisions(source: ListedSource, groups: Sequence[NamedFiles]) -> SourceError:
    labels = source.spec.labels
    choices: list[Keywords] = []
    if names_no_file(labels) and labels == "auto":
        choices = [{"labels": typed_for(source, group)} for group in groups]
    elif isinstance(labels, str | tuple) and not names_no_file(labels):
        own = [labels] if isinstance(labels, str) else labels
        choices = [{"labels": [*own, *group.keys]} for group in groups]
    return SourceError(
        f"{source.files.store.root} has several lists of splits that differ, such as {groups[0].keys[0]} and "
        f"{groups[1].keys[0]}.",
        code="several-divisions",
        choices=[*choices[:12], {"split": "all"}],
    )
