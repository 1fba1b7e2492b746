"""Finds VOC's and YOLO's boxes, which come as a file for each image, and points to unnamed ones."""

import re
from contextlib import suppress

import numpy as np

from nbloader.errors import ReadError, SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.sources import sidecars
from nbloader.sources.files import Files, glob_matcher
from nbloader.sources.formats import voc, yolo
from nbloader.sources.labelling.entries import Entries
from nbloader.sources.notes import Note
from nbloader.sources.probing import spread
from nbloader.sources.sidecars import SidecarFolder, stem_of

LABEL_FILE = re.compile(r"\.(csv|tsv|lst|manifest|jsonl?|ya?ml|parquet)$", re.IGNORECASE)


def read_folder(files: Files, typed: str, spec: LoaderSpec) -> Entries | None:
    """Reads labels that come as a file for each image. Returns None where `labels` names any other kind."""
    if LABEL_FILE.search(typed):
        return None
    if (entries := yolo.read_with_class_list(files, typed, spec)) is not None:
        return entries
    if (folder := _named_files(files, typed, spec)) is None:
        return None
    if len(xml := _ending_in(folder, ".xml").rows):
        return voc.read_folder(files, folder._replace(rows=xml), spec)
    texts = _ending_in(folder, ".txt")
    if "*" in typed.rpartition("/")[2] and not _looks_like_yolo(files, texts):
        return None  # Such a glob also names lists of images, as train.txt and val.txt.
    if not len(texts.rows):
        raise SourceError(
            f"labels={typed!r} is a folder with no Pascal VOC .xml or YOLO .txt files. Name a label file in "
            "it, or give masks= if it holds masks."
        )
    return yolo.read_folder(files, texts, spec)


def _named_files(files: Files, typed: str, spec: LoaderSpec) -> SidecarFolder | None:
    """Finds the files of a folder, or of a glob that ends in .xml or .txt."""
    path, _, name = typed.replace("\\", "/").rpartition("/")
    is_glob = "*" in name and name.lower().endswith((".xml", ".txt"))
    if not is_glob and (name.lower().endswith((".xml", ".txt")) or typed in files.keys(files.others)):
        return None
    try:
        folder = (
            sidecars.find_folder(files, path if is_glob else typed, spec) if path or not is_glob else None
        )
    except SourceError:  # It is a file, or nothing at all, which the reader of label files will say.
        return None
    if not is_glob:
        return folder
    if folder is None and not path:
        folder = SidecarFolder(
            files, files.others, [each for each in files.folders_holding(files.others) if each]
        )
    if folder is None:
        return None
    matches, keys = glob_matcher(name), folder.files.keys(folder.rows)
    return folder._replace(
        rows=folder.rows[np.array([matches(key.rpartition("/")[2]) for key in keys], bool)]
    )


def _ending_in(folder: SidecarFolder, suffix: str) -> SidecarFolder:
    keys = folder.files.keys(folder.rows)
    return folder._replace(rows=folder.rows[np.array([key.lower().endswith(suffix) for key in keys], bool)])


def _named_as_images(files: Files, folder: SidecarFolder) -> list[int]:
    """Returns the rows of the files that have an image's name, or none unless most have."""
    # Searching the packed keys for a few names spares a large source with one README a pass over them all.
    probes = [stem_of(folder.files.listing.keys[int(folder.rows[at])]) for at in spread(len(folder.rows), 5)]
    text = files.listing.keys.text
    least = 1 + (folder.files.store is files.store)
    if not any(text.count(f"{stem}.".encode(errors="surrogateescape")) >= least for stem in probes):
        return []
    stems = set(map(stem_of, files.keys(files.images)))
    pairs = zip(folder.rows.tolist(), folder.files.keys(folder.rows), strict=True)
    rows = [row for row, key in pairs if stem_of(key) in stems]
    return rows if 2 * len(rows) >= min(len(folder.rows), len(stems)) else []


def _looks_like_yolo(files: Files, texts: SidecarFolder) -> bool:
    """Captions also lie in a text file beside each image, so one file is read."""
    rows = [row for row in _named_as_images(files, texts) if texts.files.listing.sizes[row] > 2]
    return any(map(yolo.has_boxes, sidecars.read_texts(texts.files, rows[:1])))


def hints(files: Files, spec: LoaderSpec) -> list[Note]:
    """Points to VOC and YOLO files beside the images, since labels are read only where they are named."""
    keys = files.keys(files.others)
    others, notes = SidecarFolder(files, files.others, []), []
    with suppress(SourceError, ReadError):
        rows = _named_as_images(files, _ending_in(others, ".xml"))
        if any(map(voc.fit, sidecars.read_texts(files, rows[:1]))):
            notes.append(_hint(files, rows, "Pascal VOC", _option_for(files, rows, "*.xml")))
        texts = _ending_in(others, ".txt")
        if not any(key.endswith("data.yaml") for key in keys) and _looks_like_yolo(files, texts):
            rows = _named_as_images(files, texts)
            lists = [name for key in keys if (name := key.rpartition("/")[2]) in yolo.CLASS_LISTS]
            notes.append(_hint(files, rows, "YOLO", lists[0] if lists else _option_for(files, rows, "*.txt")))
    return notes


def _option_for(files: Files, rows: list[int], glob: str) -> str:
    """Returns the name of the one folder that holds these files and no images, or else the glob."""
    folders = [set(folder.split("/")) for folder in files.folders_holding(np.array(rows))]
    with_images = {name for folder in files.folders_holding(files.images) for name in folder.split("/")}
    return min(set.intersection(*folders) - with_images, default=glob)


def _hint(files: Files, rows: list[int], format: str, typed: str) -> Note:
    keys = files.keys(np.array(rows))
    count = counted(len(keys), f"{format} file")
    text = f"Found {count}, such as {keys[0]}. For the boxes, give labels={typed!r}."
    return Note(text, keys, warning=True)
