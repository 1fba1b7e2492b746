"""SageMaker Ground Truth's manifests: a JSON object a line, with source-ref, <attr> and <attr>-metadata."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from nbloader.errors import SourceError, did_you_mean
from nbloader.options.spec import LoaderSpec
from nbloader.sources.boxes import Boxes
from nbloader.sources.formats import BY_CONTENT, NO
from nbloader.sources.index import Note
from nbloader.sources.labelling.entries import Cell, Entries
from nbloader.sources.labelling.label_file import LabelFile, expecting
from nbloader.sources.labelling.matching import Matcher
from nbloader.sources.labelling.values import class_id
from nbloader.sources.notes import left_out, some_of

NAME = "a Ground Truth manifest"
_METADATA = "-metadata"
_Line = tuple[str, Any, dict[str, Any]]  # its place, the attribute's value and its metadata


def fit(file: LabelFile) -> int:
    return BY_CONTENT if file.head.startswith("{") and '"source-ref"' in file.head else NO


def read(file: LabelFile, matcher: Matcher, spec: LoaderSpec) -> Entries:
    attribute = _attribute(file, spec)
    ids, numbers, lines, failed = [], [], list[_Line](), {}
    for number, record in file.json_lines():
        place = file.line(number)
        with expecting(place, "a source-ref, and metadata that is an object"):
            ids.append(record[spec.key_column or "source-ref"].strip())
            metadata = record.get(f"{attribute}{_METADATA}") or {}
            if reason := metadata.get("failure-reason") or record.get("failure-reason"):
                failed[len(lines)] = f"{place}: {reason!r:.200}"
            # Only what is needed is kept: the rest of the metadata is most of the file.
            needed = {name: metadata[name] for name in ("class-name", "class-map") if name in metadata}
            lines.append((place, record.get(attribute or ""), needed) if not reason else (place, None, {}))
            numbers.append(number)
    entries = Entries(ids, file.places(numbers), None)
    entries.notes += left_out("line", "with a failure-reason", list(failed.values()))
    entries.excused = list(failed)
    if attribute is None:
        return entries
    for place, _, metadata in lines:
        with expecting(place, "a class-map from whole numbers to names"):
            for number, name in metadata.get("class-map", {}).items():
                entries.learn(class_id(number), name.strip(), place)
    if any(isinstance(value, dict) for _, value, _ in lines):
        _read_boxes(entries, lines)
    else:
        _read_classes(entries, lines)
    return entries


def _attribute(file: LabelFile, spec: LoaderSpec) -> str | None:
    """The name under which a labelling job wrote. A chain of jobs leaves several."""
    fields = dict.fromkeys(name for _, record in file.json_lines() for name in record)
    jobs = [name.removesuffix(_METADATA) for name in fields if name.endswith(_METADATA)]
    others = [name for name in fields if name not in ("source-ref", "failure-reason", spec.key_column)]
    if spec.label_column is not None:
        if spec.label_column not in (*jobs, *others):
            hint = (
                did_you_mean(str(spec.label_column), jobs or others) or f" It has {some_of(jobs or others)}."
            )
            raise SourceError(f"{file.name} has no attribute {spec.label_column!r}.{hint}")
        return str(spec.label_column)
    if len(found := jobs or others) > 1:
        raise SourceError(
            f"{file.name} has several attributes that could be the label: {some_of(found)}. "
            f"Choose one, as in label_column={found[-1]!r:.80}."
        )
    return found[0] if found else None


def _read_classes(entries: Entries, lines: Iterable[_Line]) -> None:
    cells, names = list[Cell](), list[Cell]()
    for place, value, metadata in lines:
        with expecting(place, "a class index or a list of them, and a class-name that is text"):
            names.append(metadata.get("class-name", "").strip())
            if isinstance(value, list):
                cells.append(tuple(str(class_id(each) if entries.names else float(each)) for each in value))
            else:
                cells.append("" if value is None else str(value).strip())
    entries.labels = cells
    if not any(names):
        return
    pairs = {(cell, name) for cell, name in zip(cells, names, strict=True) if name}
    try:
        by_index = {class_id(cell): str(name) for cell, name in pairs}
    except (TypeError, ValueError):
        by_index = {}
    if (
        len(by_index)
        == len(set(by_index.values()))
        == len({(class_id(c), n) for c, n in pairs if by_index})
        > 0
    ):
        entries.names = by_index
    else:  # Rekognition's manifests, and those of separate jobs put together
        entries.labels = names
        entries.notes.append(
            Note("The manifest's indices do not follow its class names, so the names are used.")
        )


def _read_boxes(entries: Entries, lines: list[_Line]) -> None:
    owners, corners, labels, sizes = [], [], [], np.zeros((len(lines), 2))
    shape = "annotations with class_id, left, top, width and height"
    for entry, (place, value, _) in enumerate(lines):
        if value is None:
            continue
        with expecting(place, shape):
            for size in value.get("image_size", ()):
                sizes[entry] = float(size["width"]), float(size["height"])
            for box in value["annotations"]:
                left, top, width, height = (float(box[name]) for name in ("left", "top", "width", "height"))
                corners.append((left, top, left + width, top + height))
                labels.append(class_id(box["class_id"]))
                owners.append(entry)
    excused = set(entries.excused)
    unlabelled = [entry for entry, line in enumerate(lines) if line[1] is None and entry not in excused]
    entries.notes += left_out(
        "line", "that the job has not labelled", list(map(entries.describe, unlabelled))
    )
    entries.excused += unlabelled
    # Ground Truth shows workers the pixels as stored, without the EXIF orientation.
    entries.labels = Boxes.gathered(len(lines), owners, corners, labels, sizes=sizes, upright=False)
