"""Finds the samples of each split of a source.

    list -> detect -> read -> join -> split -> select -> an Index for each split

`one_source` goes through the first four. The sources of a list go through them one by one.
"""

from dataclasses import replace

import numpy as np

from nbloader.errors import Keywords, Note, OptionError
from nbloader.machine import return_freed_memory
from nbloader.options.spec import HELD_OUT, SPLITS, LoaderSpec
from nbloader.sources import known_classes
from nbloader.sources.annotating import MANY_FILES
from nbloader.sources.depth_survey import with_depth_notes
from nbloader.sources.finishing import with_coco_targets, with_options_applied
from nbloader.sources.keys.split_names import NO_SPLIT, TEST, TRAIN, loose_splits
from nbloader.sources.keys.splits import own_name, split_of_source, splits_of_label_files
from nbloader.sources.model.index import Index, Splits, index_of
from nbloader.sources.model.samples import Samples
from nbloader.sources.one_reading import SourceContents
from nbloader.sources.one_source import open_source, read_source
from nbloader.sources.selection.select import sampling_weights, select, splits_of
from nbloader.sources.several_sources import read_sources, require_each_once
from nbloader.sources.uris import names_images, read_uris


def find_samples(spec: LoaderSpec) -> Splits:
    """Returns every split of the source in the order of SPLITS, or `{None: index}` where it has none."""
    _require_options_fit(spec)
    contents, named = _read(spec)
    if known_classes.has_no_known_folder(contents, spec):
        contents, named = _read(spec.replace(labels="none"))
    samples = contents.samples
    if spec.like is not None:
        samples = known_classes.with_class_of_own_folder(samples, spec)
        samples = known_classes.with_classes_of_like(samples, spec)
    samples = _with_asked_split(samples, named, spec)
    samples = select(samples, contents.keys, spec, is_test=named == TEST)
    samples = with_options_applied(samples, spec)
    require_each_once(samples)
    splits = with_depth_notes(_indexes(samples, contents, named, spec), spec)
    known_classes.require_indices_as_before(splits, spec)
    if contents.label_files and len(contents.keys) > MANY_FILES:
        return_freed_memory()
    return splits


def one_split(splits: Splits, spec: LoaderSpec) -> Index:
    """Returns the split that `spec.split` names, or the only one."""
    if spec.split in splits:
        return splits[spec.split]
    first = next(iter(splits.values()))
    if spec.split == "all":
        return first
    if spec.split is not None or len(splits) > 1:
        raise _no_one_split(splits, spec)
    if first.split in HELD_OUT and first.held_out_by is None:
        first = first.with_notes([_held_out_note("All of the images are in", first.split)])
    return replace(first, split=None, held_out_by=first.held_out_by or "name")


def _no_one_split(splits: Splits, spec: LoaderSpec) -> OptionError:
    """Returns the refusal of a call that names a split which the source lacks, or none among several."""
    source = spec.source if isinstance(spec.source, str) else "The source"
    if None in splits:
        choices: list[Keywords] = [{"split": None}]
        if not splits[None].is_held_out:
            choices.append({"val_fraction": 0.2})
        text = f"{source} has no splits, so there is no {spec.split!r}."
        return OptionError(text, code="no-such-split", choices=choices)
    names = ", ".join(map(str, splits))
    choices = [{"split": split} for split in splits]
    if spec.split:
        text = f"{source} has no split {spec.split!r}, only {names}."
        return OptionError(text, code="no-such-split", choices=choices)
    if not (spec.folds or spec.val_fraction):
        choices.append({"split": "all"})
    text = f"{source} has the splits {names}. nbloader.load_splits gives them all."
    return OptionError(text, code="several-splits", choices=choices)


def _require_options_fit(spec: LoaderSpec) -> None:
    """Refuses options that do not combine, before a long listing."""
    if spec.folds and spec.val_fraction:
        raise OptionError("folds and val_fraction both hold out a validation split. Give only one of them.")
    if spec.fold and not spec.folds:
        raise OptionError(f"fold={spec.fold} needs the number of folds. Give folds= too, as in folds=5.")
    if spec.folds and spec.fold >= spec.folds:
        raise OptionError(
            f"fold counts from 0, so with folds={spec.folds} it is at most {spec.folds - 1}, not {spec.fold}."
        )


def _read(spec: LoaderSpec) -> tuple[SourceContents, int]:
    """Returns what the source holds, and the split that it is named for as a whole, or NO_SPLIT."""
    if names_images(spec.source):
        return read_uris(spec), NO_SPLIT
    if not isinstance(spec.source, str):
        return read_sources(spec), NO_SPLIT
    opened = open_source(spec.source, spec)
    contents = read_source(opened, spec)
    named = _split_by_own_name(contents, opened.store.root, spec)
    is_one_split = len(splits_of(contents.samples)) <= 1
    if is_one_split and max([named, *splits_of(contents.samples)]) > TRAIN and spec.like is None:
        contents = replace(contents, samples=known_classes.with_training_classes(contents, opened, spec))
    return contents, named


def _split_by_own_name(contents: SourceContents, root: str, spec: LoaderSpec) -> int:
    """Returns the split of a source that is itself one, such as data/val or what val.csv lists."""
    if contents.samples.splits is not None:
        return NO_SPLIT
    by_files = set(splits_of_label_files(contents.label_files))
    if len(by_files) == 1 and max(by_files) > TRAIN:
        return by_files.pop()
    name = own_name(root)
    number = split_of_source(name)
    if number == NO_SPLIT and loose_splits(name):
        number = split_of_source(
            name, [each.partition(".")[0] for each in known_classes.names_beside(root, spec) or ()]
        )
    return max([number, *by_files])


def _with_asked_split(samples: Samples, named: int, spec: LoaderSpec) -> Samples:
    """Makes all of a source that has no splits the one that `split` asks for."""
    if samples.splits is not None or spec.split not in SPLITS or spec.val_fraction or spec.folds:
        return samples
    if spec.split == "train" and named != TRAIN:
        return samples
    return replace(samples, splits=np.full(len(samples), SPLITS.index(spec.split)))


def _indexes(samples: Samples, contents: SourceContents, named: int, spec: LoaderSpec) -> Splits:
    """Makes an index of each split. `named` is the split that the source is named for as a whole."""
    parts = _by_split(samples, spec)
    held_out_by = None
    # transform="train" and split="all" say that the images are to be trained on, whatever they are named.
    if None in parts and named > TRAIN and spec.split != "all" and not _is_train_preset(spec):
        held_out_by = "name"
        parts[None] = samples.with_notes(
            [_held_out_note("The source or its label file is named as", SPLITS[named])]
        )
    if spec.like is not None:
        held_out_by = "like"

    splits = {}
    for split, part in parts.items():
        weights, notes = sampling_weights(part, spec.sampling, split in HELD_OUT or held_out_by is not None)
        index = Index.of(
            part.with_notes(notes),
            split=split,
            weights=weights,
            found=contents.found,
            held_out_by=held_out_by,
        )
        if spec.like is not None and not index.classes:
            index = replace(index, labels=index.labels.renamed(index_of(spec.like).classes))
        if spec.coco_targets:
            index = with_coco_targets(index)
        splits[split] = index
    return splits


def _by_split(samples: Samples, spec: LoaderSpec) -> dict[str | None, Samples]:
    """Divides the samples. A source with nothing but a training split has none, unless that is asked for."""
    numbers = splits_of(samples)
    if spec.group_column is not None and len(numbers) < 2 and spec.split is None:
        raise OptionError(
            "group_column keeps groups apart when samples are held out. Give folds= or val_fraction= too."
        )
    if not numbers or (numbers == [TRAIN] and spec.split != "train"):
        return {None: samples}
    return {SPLITS[number]: samples.take(np.flatnonzero(samples.splits == number)) for number in numbers}


def _held_out_note(reason: str, split: str | None) -> Note:
    text = f"{reason} a {split} split, so the loader is held out."
    return Note(text, code="held-out-by-name", choices=[{"split": "all"}])


def _is_train_preset(spec: LoaderSpec) -> bool:
    return isinstance(spec.transform, str) and spec.transform == "train"
