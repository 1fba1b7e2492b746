"""Decides for `detect` whether class folders are the labels, or give way to masks or label files."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nbloader.errors import Keywords, SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.choosing import (
    Detection,
    holding,
    offer,
    one_of,
)
from nbloader.sources.companions.pairing import is_one_name
from nbloader.sources.keys.class_folders import ClassLayout, class_layout, holds_only_files
from nbloader.sources.keys.false_classes import (
    are_bare_numbers,
    are_named_as_sources,
    beside_the_data,
    doubt_about,
    only_count,
)
from nbloader.sources.keys.files import Files
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.keys.match import has_image_suffix
from nbloader.sources.keys.namesakes import is_named_as_images, is_named_as_masks
from nbloader.sources.keys.split_names import NO_SPLIT, TEST, is_plain_split
from nbloader.sources.keys.splits import split_folders, split_folders_of
from nbloader.sources.model.notes import some_of
from nbloader.sources.model.reading import Holds, Reading
from nbloader.sources.survey import label_readings


def class_folders(files: Files, spec: LoaderSpec) -> ClassLayout | None:
    """Returns the class folders, where there are two or more."""
    splits = split_folders_of(files)
    rows = files.images
    if splits.has_pair:
        rows = rows[files.by_folder(rows, splits.number_of) != NO_SPLIT]
    elif len(splits.of) < len(files.folder_numbers(rows)):
        splits = split_folders([])
    try:
        layout = class_layout(files, rows, splits, spec)
    except SourceError:  # It is raised again, with its choices, unless a label file is found.
        return None
    classes = [name for name in layout.classes if not holds_only_files(name) and not is_plain_split(name)]
    return layout if len(classes) > 1 else None


def beside_class_folders(source: ListedSource, layout: ClassLayout, masks: list[Reading]) -> Detection | None:
    """Class folders stay the labels. It returns None where masks or boxes show that they are none."""
    if masks and (only_count(layout.classes) or is_one_name(masks[0].options["masks"])):
        return None
    if masks and _masks_mirror_the_folders(source.files, layout, masks):
        return None
    if for_bare_split := _labels_of_bare_splits(source, layout):
        return for_bare_split
    readings = label_readings(source)
    labels = [each for each in readings if each.holds > Holds.IDS]
    if _give_way(source.files, layout, masks, labels):
        return None
    if readings and are_named_as_sources(layout.classes):
        _refuse_a_file_for_each_image(source.files, layout, readings)
    mask_rows: np.ndarray | tuple[()] = ()
    if masks:
        labels = [each for each in labels if not lists_the_masks(source, each)]
        mask_rows = np.concatenate([each.rows for each in masks])
    unused = [*masks, *labels]
    return Detection({}, mask_rows, offer(source, unused), unused, _are_doubtful(layout))


def choices_for_folders(files: Files, layout: ClassLayout) -> list[Keywords]:
    """Returns the ways to read folders that gave way to label files, for when those are refused."""
    doubt = doubt_about(files, layout)
    if doubt is None:
        return [{"labels": "folders"}]
    # Under any other choice the label files would be found again.
    return [each for each in doubt.choices if "labels" in each or "masks" in each]


def _give_way(files: Files, layout: ClassLayout, masks: list[Reading], labels: list[Reading]) -> bool:
    """Tells whether the folders are no classes, so that the masks or the label files are to be used."""
    if holding(labels, Holds.MASKS):  # A manifest says that some folder holds masks.
        return True
    if _have_splits_and_labels(files, layout, holding(labels, Holds.BOXES)):
        return True
    for boxes in holding(labels, Holds.BOXES):
        if (
            only_count(layout.classes)
            or files.listing.keys[int(boxes.rows[0])].lower().endswith((".yaml", ".yml"))  # YOLO's own word
            or _are_data_sets(files, layout, boxes)
            or _are_batches(files, layout, boxes)
        ):
            return True
    if not masks and not labels:
        return False
    # A stray folder such as assets/ is only left out, and casts no doubt on the others.
    return not len(beside_the_data(files, layout.classes)) and doubt_about(files, layout) is not None


def _refuse_a_file_for_each_image(files: Files, layout: ClassLayout, readings: Sequence[Reading]) -> None:
    """Refuses folders whose names say nothing, where most images have a label file of their own."""
    for reading in readings:
        if reading.holds == Holds.IDS or 2 * len(reading.rows) <= len(files.images):
            continue
        choices = [] if reading.holds == Holds.UNREADABLE else [reading.options]
        raise SourceError(
            f"The folders {some_of(layout.classes, 4)} in {files.store.root} may be classes, but their "
            f"images have labels of their own, such as {files.listing.keys[int(reading.rows[0])]}.",
            code="folders-or-labels",
            choices=[*choices, {"labels": "none"}, {"labels": "folders"}],
        )


def _are_doubtful(layout: ClassLayout) -> bool:
    """Tells whether the folders say so little that a table which disagrees with them is as likely."""
    classes = layout.classes
    has_one_for_images = sum(map(is_named_as_images, classes)) == 1
    return only_count(classes) or _are_no_indices(classes) or has_one_for_images or layout.holds_only_folders


def _are_no_indices(classes: Sequence[str]) -> bool:
    """Tells whether folders are numbers, as 00 and 3f are, and do not count classes from 0 or from 1."""
    return are_bare_numbers(classes) and not set(classes) <= set(map(str, range(len(classes) + 1)))


def _masks_mirror_the_folders(files: Files, layout: ClassLayout, masks: list[Reading]) -> bool:
    """Tells whether the layout is images/city/ beside masks/city/. It refuses masks among the photos."""
    class_folders = tuple({f"{layout.bases[folder]}{name}/" for folder, name in layout.names.items() if name})
    bases = tuple(set(layout.bases.values()))
    for reading in masks:
        row = int(reading.rows[len(reading.rows) // 2])  # The first may be a cover that fits the pattern.
        folder = files.folders[files.folder_of[row]]
        if folder.startswith(class_folders):
            options = [each.options for each in masks]
            raise SourceError(
                f"{files.store.root} has class folders ({some_of(layout.classes, 4)}), with masks among "
                f"their images, such as {files.listing.keys[row]}.",
                code="classes-or-masks",
                choices=[{"labels": "folders", "exclude": globs_of(options)}, *options],
            )
        if not folder.startswith(bases):
            return True
    return False


def _labels_of_bare_splits(source: ListedSource, layout: ClassLayout) -> Detection | None:
    """Finds the label file of a split that has no class folders, as ImageNet has one for val/."""
    files = source.files
    splits = split_folders(list(layout.names))
    bare = {
        folder for folder, name in layout.names.items() if name is None and splits.number_of(folder) != TEST
    }
    if not bare:
        return None
    rows = files.images[files.by_folder(files.images, bare.__contains__) == 1]
    beside = files.by_folder(files.others, split_folders(files.folders).number_of)
    others = files.others[np.isin(beside, [NO_SPLIT, *map(splits.number_of, bare)])]
    only_bare = ListedSource(replace(files, images=rows, others=others), source.spec)
    if readings := holding(label_readings(only_bare), Holds.LABELS):
        return one_of(only_bare, readings)
    return None


def _are_data_sets(files: Files, layout: ClassLayout, reading: Reading) -> bool:
    """Tells whether each class folder holds a folder of images, and the boxes for those beside it."""
    with_boxes = files.folders_holding(reading.rows)
    for folder, name in layout.names.items():
        top = f"{layout.bases[folder]}{name}/"
        if not is_named_as_images(folder.removeprefix(top)) or not any(
            each.startswith(top) for each in with_boxes
        ):
            return False
    return True


def _have_splits_and_labels(files: Files, layout: ClassLayout, readings: Sequence[Reading]) -> bool:
    """Tells whether each class folder is a whole export, with splits and with boxes, as coco/ and yolo/ are.

    A file beside each image does not show that, since cat/train/ may have one too.
    """
    if not readings:
        return False
    tops = {f"{layout.bases[folder]}{name}/" for folder, name in layout.names.items()}
    above_splits = {top.above for top in split_folders(list(layout.names)).tops}
    with_boxes = []
    for reading in readings:
        folders = files.folders_holding(reading.rows)
        if len(reading.rows) == len(folders) or layout.names.keys().isdisjoint(folders):
            with_boxes += folders
    return tops <= above_splits and all(any(each.startswith(top) for each in with_boxes) for top in tops)


def _are_batches(files: Files, layout: ClassLayout, reading: Reading) -> bool:
    """Tells whether the folders are numbers that the boxes lie in too, as in Annotations/2/."""
    with_boxes = files.folders_holding(reading.rows)
    if not are_bare_numbers(layout.classes) or not set(with_boxes).isdisjoint(layout.names):
        return False
    return set(layout.classes) <= {name for folder in with_boxes for name in folder.split("/")}


def globs_of(masks: Sequence[Keywords]) -> list[str]:
    """Returns globs for the keys of the masks that these options name."""
    globs = []
    for options in masks:
        folder, _, name = str(options["masks"]).rpartition("/")
        if "." not in name:
            globs.append(f"**/{posixpath.join(folder, name)}/*")
        elif folder:
            globs.append(f"**/{folder}/*")
        else:
            globs.append("*".join(posixpath.splitext(name)))  # A second mask may be a_mask_1.png.
    return globs


def lists_the_masks(source: ListedSource, reading: Reading) -> bool:
    """Tells whether a table has the path of each image's mask, so that it is no rival to those masks."""
    if reading.holds != Holds.LABELS:
        return False
    # The last file is taken, since test.csv comes before train.csv and often has no masks.
    start = NamedFiles(source.files, reading.rows).start(len(reading.rows) - 1)
    for row in start.head.splitlines():
        paths = list(filter(has_image_suffix, re.split(r'[\s,;"]+', row)))
        if len(paths) > 1 and any(map(is_named_as_masks, paths)):
            return True
    return False
