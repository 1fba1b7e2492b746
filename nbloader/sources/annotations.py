"""Applies the options for masks, boxes and depth to the files and splits that were found."""

import posixpath
import re
from collections import Counter
from dataclasses import replace

import numpy as np

from nbloader.decode.outlines import pycocotools_mask
from nbloader.errors import OptionError, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources import sidecars
from nbloader.sources.box_files import LABEL_FILE
from nbloader.sources.boxes import Boxes
from nbloader.sources.columns import field_names
from nbloader.sources.depth_notes import with_depth_notes
from nbloader.sources.files import Files
from nbloader.sources.index import Index, Splits, with_notes
from nbloader.sources.masks.finding import is_by_folders
from nbloader.sources.notes import Note, left_out
from nbloader.sources.probing import spread

_NEEDS_DECODER = re.compile(r"\.(dcm|dicom|nii|nii\.gz|mha|nrrd|fits|exr|jp2|h5|npz|dng)$", re.IGNORECASE)


def with_decoder_files(files: Files, spec: LoaderSpec) -> Files:
    """With a `decoder`, makes images of the files that `include` matches, whatever their extension."""
    if spec.decoder is not None and spec.include:
        is_included = sidecars.include_matcher(spec)
        # include="train/*" is not meant to make a sample of train/labels.csv.
        keys = files.keys(files.others)
        taken = np.array([is_included(key) and not LABEL_FILE.search(key) for key in keys], bool)
        return replace(
            files, images=np.union1d(files.images, files.others[taken]), others=files.others[~taken]
        )
    if len(files.images) or not len(files.others):
        return files
    keys = files.keys(files.others[spread(len(files.others), 1000)])
    suffix = Counter(posixpath.splitext(key)[1] for key in keys).most_common(1)[0][0]
    if spec.decoder is None and not any(key.endswith(suffix) and _NEEDS_DECODER.search(key) for key in keys):
        return files
    raise SourceError(
        f"{files.store.root} holds no images that nbloader knows. For its {suffix or 'other'} files, "
        f"give include='*{suffix}'{', so that the decoder gets them' if spec.decoder else ' and a decoder'}."
    )


def finish(found: Splits, spec: LoaderSpec) -> Splits:
    """Does what needs the final splits, and refuses the options that this source gives nothing to act on."""
    first = next(iter(found.values()))
    if spec.masks not in (None, True) and first.masks is None:
        raise OptionError(
            "masks= pairs image files with mask files, but this source holds its samples in shards. Leave it "
            'out, and name a mask that they hold in fields, as in fields=("image", "mask").'
        )
    if spec.mask_values != "auto" and first.masks is None:
        raise OptionError("mask_values says how mask files are read. Name them with masks=, or leave it out.")
    if spec.masks is True and first.masks is None:
        found = with_notes(found, _outline_notes(found))
    if first.masks is not None:
        found = with_notes(found, _field_notes(spec))
    if spec.coco_targets:
        found = {split: _with_coco_targets(index) for split, index in found.items()}
    return with_depth_notes(found, spec)


def _field_notes(spec: LoaderSpec) -> list[Note]:
    """Says where `fields` leaves out the masks, or the labels that were named beside them."""
    if spec.fields is not None and "mask" not in field_names(spec):
        return [Note('fields does not name "mask", so masks= only chooses the images that have one.')]
    if spec.fields is None and not is_by_folders(spec):
        return [
            Note('Batches hold the masks and not the labels. fields=("image", "mask", "label") gives both.')
        ]
    return []


def _outline_notes(found: Splits) -> list[Note]:
    bare, count = list[str](), 0
    for index in found.values():
        if isinstance(boxes := index.labels, Boxes) and boxes.outlines is not None:
            bare += index.objects.keys.take(boxes.owners()[~boxes.outlines.astype(bool)])
            count += len(boxes.outlines)
    if len(bare) == count:
        raise OptionError(
            "masks=True takes the outlines of a COCO or YOLO file, and these labels have none. Name such a "
            "file in labels=, or name a folder of mask files in masks=."
        )
    labels = next(iter(found.values())).labels
    if isinstance(labels, Boxes) and labels.outlines is not None and labels.outlines.dtype == object:
        pycocotools_mask()  # A written data set holds its masks already drawn, and does without.
    text = f"The mask is the whole box for {counted(len(bare), 'object')} with no outline."
    return [Note(text, bare, warning=True)] if bare else []


def _with_coco_targets(index: Index) -> Index:
    if not isinstance(boxes := index.labels, Boxes):
        raise OptionError(
            "coco_targets adds to detection targets, and these labels are no boxes. Leave it out."
        )
    notes = []
    if index.split not in ("val", "test") and boxes.crowds is not None:
        keys = index.objects.keys.take(boxes.owners()[boxes.crowds])
        notes += left_out("box", "around a crowd from training. Only val and test keep those", keys, False)
        boxes = boxes.without_crowds()
    if boxes.image_ids is None or len(np.unique(boxes.image_ids)) < len(set(index.objects.keys)):
        text = (
            "The labels give no whole number of its own to each image, so image_id is its index in its split."
        )
        # Scores against the label file itself would be wrong, where it has ids that cannot be used.
        notes.append(Note(text, warning=boxes.crowds is not None))
        boxes = replace(boxes, image_ids=np.arange(len(boxes)))
    return replace(index, labels=replace(boxes, coco_targets=True), notes=(*index.notes, *notes))
