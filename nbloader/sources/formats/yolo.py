"""Ultralytics' YOLO: a data.yaml that names the splits and classes, and a .txt of boxes for each image."""

import posixpath
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbloader.errors import SourceError
from nbloader.formatting import counted
from nbloader.options.spec import LoaderSpec
from nbloader.progress import progress
from nbloader.sources.boxes import Boxes
from nbloader.sources.files import Files
from nbloader.sources.formats import BY_CONTENT, NO
from nbloader.sources.index import Note
from nbloader.sources.labelled import NO_SPLIT, split_number
from nbloader.sources.labelling.entries import NO_FILE, Entries
from nbloader.sources.labelling.label_file import LabelFile, expecting
from nbloader.sources.labelling.matching import Matcher
from nbloader.sources.labelling.values import class_id
from nbloader.sources.notes import left_out, some_of

NAME = "YOLO's data.yaml"
_MOST_LENGTH = 2**20  # PyYAML takes seconds for that much
_READ_AT_ONCE = 512
_WHOLE_FOLDER = "As the source, name the folder that holds both images/ and labels/."
_SLACK = 0.01  # by which Ultralytics lets a coordinate leave the image


def fit(file: LabelFile) -> int:
    return BY_CONTENT if file.suffix in (".yaml", ".yml") else NO


def read(file: LabelFile, matcher: Matcher, spec: LoaderSpec) -> Entries:
    files, settings, name = matcher.files, _settings(file), file.name
    others = dict(zip(files.keys(files.others), files.others.tolist(), strict=True))
    entries = Entries([], lambda entry: name, None)
    with expecting(name, "names, as a list or a mapping from whole numbers"):
        names = settings.get("names") or [str(number) for number in range(class_id(settings["nc"]))]
        pairs = enumerate(names) if isinstance(names, list) else names.items()
        entries.names = {class_id(number): each.strip() for number, each in pairs}
    with expecting(name, "a folder, a .txt file or a list of them for each split"):
        splits = _splits(file, settings, matcher, others, entries)
    entries.rows = np.flatnonzero(splits != NO_SPLIT)
    entries.ids, entries.splits = files.keys(entries.rows), splits[entries.rows]
    entries.labels = _boxes(files, entries, others, has_keypoints="kpt_shape" in settings)
    return entries


def _settings(file: LabelFile) -> dict[str, Any]:
    import yaml

    if len(file.text) > _MOST_LENGTH:
        raise SourceError(f"{file.name} is over 1 MB, the limit for YAML. Check that it is YOLO's data.yaml.")
    try:
        # This loader builds only text, lists and mappings, so a class named no, null or 007 keeps its name.
        settings = yaml.load(file.text, yaml.BaseLoader)
    except RecursionError:
        raise file.too_deep() from None
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        mark = getattr(error, "problem_mark", None)
        place, why = (
            file.line(mark.line + 1) if mark else file.name,
            getattr(error, "problem", "a bad character"),
        )
        raise SourceError(f"{place} is not valid YAML ({why}). Mend it.") from None
    if not isinstance(settings, dict) or not {"names", "nc"} & settings.keys():
        raise SourceError(f"{file.name} lacks names. YOLO's data.yaml needs names, and a folder for train.")
    return settings


def _splits(
    file: LabelFile, settings: dict[str, Any], matcher: Matcher, others: dict[str, int], entries: Entries
) -> np.ndarray:
    """The split of each row of the listing."""
    files = matcher.files
    splits = np.full(len(files.listing), NO_SPLIT)
    folders = {""} | {
        folder[: at + 1] for folder in files.folders_holding(files.images) for at in _slashes(folder)
    }
    missing = []
    for split in sorted((name for name in settings if split_number(name) != NO_SPLIT), key=split_number):
        paths = settings[split] if isinstance(settings[split], list) else [settings[split]]
        for path in dict.fromkeys(path for path in paths if path not in ("", "null", "~")):
            is_list = path.lower().endswith(".txt")
            found = _located(file.folder, settings.get("path", ""), path, set(others) if is_list else folders)
            if found is None:
                missing.append(f"{split}: {path}")
                continue
            rows = _listed(others[found], matcher, entries) if is_list else _below(found, files)
            taken = ~np.isin(splits[rows], (NO_SPLIT, split_number(split)))
            entries.notes += left_out(
                "image", f"from {split}, as an earlier split has them", files.keys(rows[taken])
            )
            splits[rows[~taken]] = split_number(split)
    if (splits == NO_SPLIT).all():
        raise SourceError(
            f"{file.name} names no images in {files.store.root}: it has {some_of(missing) or 'no train'}, "
            f"and keys look like {files.listing.keys[int(files.images[0])]!r}. {_WHOLE_FOLDER}"
        )
    entries.notes += left_out("path", f"that {file.name} names and the source lacks", missing)
    return splits


def _slashes(folder: str) -> Iterator[int]:
    return (at for at, letter in enumerate(folder) if letter == "/")


def _located(beside: str, root: str, path: str, known: set[str]) -> str | None:
    """The folder or file that a path means. It is often another machine's, so only its end need fit."""
    whole = posixpath.normpath(posixpath.join(root.replace("\\", "/"), path.replace("\\", "/")))
    parts = [part for part in whole.split("/") if part not in ("", ".", "..")]
    slash = "" if whole.lower().endswith(".txt") else "/"
    if not parts:
        return beside if beside in known else None
    # images/ alone is no match for test/images: it would be some other split's.
    last = next((at for at in reversed(range(len(parts))) if parts[at].lower() != "images"), 0)
    for start in range(len(parts) if split_number(parts[last]) == NO_SPLIT else last + 1):
        ending = "/".join(parts[start:]) + slash
        for each in (beside + ending, ending):
            if each in known:
                return each
        if len(deeper := [each for each in known if each.endswith("/" + ending)]) == 1 and start <= last:
            return deeper[0]
    return None


def _below(top: str, files: Files) -> np.ndarray:
    return files.images[files.by_folder(files.images, lambda folder: folder.startswith(top)) == 1]


def _listed(row: int, matcher: Matcher, entries: Entries) -> np.ndarray:
    ref = matcher.files.listing.ref(row)
    file = LabelFile.read(matcher.files.store, ref, ref.key)
    lines = dict(file.filled_lines())
    listed = Entries(list(lines.values()), file.places(list(lines)), None)
    rows = matcher.match(listed, file)
    lost = [listed.describe(entry) for entry in np.flatnonzero(rows == NO_FILE).tolist()]
    entries.notes += listed.notes + left_out("row", "without a file", lost)
    entries.read.append(row)
    return rows[rows != NO_FILE]


def _label_key(key: str, others: dict[str, int]) -> str | None:
    """In labels/ in place of the last images/, or else beside the image."""
    beside = key.rpartition(".")[0] + ".txt"
    moved = "/labels/".join(f"/{beside}".rsplit("/images/", 1))[1:]
    return next((each for each in (moved, beside) if each in others), None)


def _boxes(files: Files, entries: Entries, others: dict[str, int], has_keypoints: bool) -> Boxes:
    wanted = [
        (entry, others[found]) for entry, key in enumerate(entries.ids) if (found := _label_key(key, others))
    ]
    if not wanted:
        raise SourceError(
            f"{files.store.root} has no YOLO labels: {entries.ids[0]} needs a .txt of its name in labels/. "
            + _WHOLE_FOLDER
        )
    if bare := len(entries.ids) - len(wanted):
        labelled = {entry for entry, _ in wanted}
        keys = [key for entry, key in enumerate(entries.ids) if entry not in labelled]
        entries.notes.append(
            Note(f"Found no .txt for {counted(bare, 'image')}, which YOLO takes as background.", keys)
        )
    owners, corners, labels = [], [], []
    with progress("Reading labels", len(wanted)) as advance:
        for first in range(0, len(wanted), _READ_AT_ONCE):
            some = wanted[first : first + _READ_AT_ONCE]
            refs = [files.listing.ref(row) for _, row in some]
            for (entry, _), file in zip(some, LabelFile.read_all(files.store, refs), strict=True):
                for number, line in file.filled_lines():
                    label, box = _box(line, file.line(number), has_keypoints, entries.names)
                    owners.append(entry)
                    labels.append(label)
                    corners.append(box)
            advance(len(some))
    entries.read += [row for _, row in wanted]
    # Ultralytics applies the EXIF orientation before it places boxes.
    return Boxes.gathered(len(entries.ids), owners, corners, labels, relative=True)


def _box(line: str, place: str, has_keypoints: bool, names: dict[int, str]) -> tuple[int, tuple[float, ...]]:
    with expecting(place, "a class, and then the centre, width and height or the points of an outline"):
        first, *rest = line.split()
        label, numbers = class_id(first), [float(word) for word in rest[: 4 if has_keypoints else None]]
        if len(numbers) > 4 and len(numbers) % 2 == 0:
            xs, ys = numbers[::2], numbers[1::2]
            box = min(xs), min(ys), max(xs), max(ys)
        else:
            x, y, width, height = numbers
            box = x - width / 2, y - height / 2, x + width / 2, y + height / 2
    if not all(-_SLACK <= number <= 1 + _SLACK for number in numbers):
        raise SourceError(
            f"{place} has a number outside 0 to 1. Divide pixels by the image's width and height."
        )
    if label not in names:
        raise SourceError(
            f"{place} has the class {label}, but names runs from 0 to {max(names, default=0)}. Add its name."
        )
    return label, box
