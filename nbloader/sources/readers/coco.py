"""Reads COCO's JSON: images, and annotations that are boxes, with any outlines and keypoints, or captions."""

import math
import re
import sys
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from nbloader.decode.outlines import pack_outline, polygons_of, run_length_bounds
from nbloader.errors import Note, OptionError, ReadError, SourceError
from nbloader.sources.keys.label_file import MISSHAPEN, LabelFile, expecting, misshapen
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.model.boxes import bounds_of, rotated_outline
from nbloader.sources.model.columns import object_array
from nbloader.sources.model.keypoints import KeypointLayout
from nbloader.sources.model.labels import Texts
from nbloader.sources.model.reading import Annotations, Fit, Holds, ReadOptions, Recognition, unreadable
from nbloader.sources.readers.box_lists import BoxList, ClassId, annotations_of, tagged

NAME = "COCO"
SUFFIXES = (".json",)

_ENDING_BYTES = 65536
_LISTS = re.compile(r'"(images|annotations)"\s*:\s*\[\s*[{\]]')
_FIELDS = re.compile(r'"(file_name|coco_url|image_id|categories)"')
_FILE_NAME = re.compile(r'"file_name"\s*:\s*"([^"\\]+)"')
_KEYPOINTS = re.compile(r'"keypoints"\s*:\s*\[\s*[^\s\]]')


def recognise(file: LabelFile, source: ListedSource) -> Recognition | None:
    # A comment above the JSON is recognised too, so that reading the file says what is wrong.
    if not file.head.startswith(("{", "//", "/*", "#")) or file.suffix == ".jsonl":
        return None
    if '"source-ref"' in file.head:
        return None
    text = file.head + _ending(file, source)
    if not (_LISTS.search(text) and _FIELDS.search(text)) or (file.is_whole and '"images"' not in text):
        return None
    names = _FILE_NAME.findall(text)
    if file.is_whole and names and not any(map(source.matcher.knows, names)):
        return Recognition(Fit.BY_CONTENT, Holds.NOTHING)
    return Recognition(Fit.BY_CONTENT, _holds(text, file.is_whole))


def _ending(file: LabelFile, source: ListedSource) -> str:
    """Reads the end of a long file, since its start may hold nothing but the list of images."""
    if file.is_whole or file.key is None:
        return ""
    store = source.files.store
    with suppress(ReadError):
        if ref := store.stat(file.key):
            span = (max(ref.size - _ENDING_BYTES, 0), ref.size)
            return store.read(ref._replace(span=span)).decode(errors="replace")
    return ""


def _holds(text: str, is_whole: bool) -> Holds:
    if '"segments_info"' in text:
        return Holds.UNREADABLE
    if '"caption"' in text and '"bbox"' not in text:
        return Holds.CAPTIONS
    if is_whole and not re.search(r'"annotations?"\s*:\s*\[\s*\{', text):
        return Holds.IDS
    if _KEYPOINTS.search(text):
        return Holds.KEYPOINTS
    return Holds.BOXES


def read(named: NamedFiles, source: ListedSource, options: ReadOptions) -> list[Annotations]:
    files = [_CocoFile(file, options) for file in (named.ending_in(*SUFFIXES) or named).texts()]
    if with_captions := [file.url for file in files if file.captions]:
        _require_no_objects(files, with_captions)
        return [file.as_captions() for file in files]
    if any(file.objects for file in files) and not any(file.has_shapes for file in files):
        return [file.as_classes() for file in files]
    return annotations_of([file.as_boxes() for file in files], options)


def _require_no_objects(files: Sequence["_CocoFile"], with_captions: list[str]) -> None:
    if with_objects := [file.url for file in files if file.objects]:
        raise SourceError(
            "Some of the COCO files hold captions and others boxes.",
            code="unlike-labels",
            choices=[{"labels": with_objects}, {"labels": with_captions}],
        )


class _CocoObject(NamedTuple):
    image: str
    category: ClassId
    corners: Sequence[float] | None
    area: float
    is_crowd: bool
    outline: bytes | None
    keypoints: np.ndarray | None


class _CocoObjects:
    """Holds a file's objects in columns, since a tuple for each would take five times the memory."""

    def __init__(self) -> None:
        self._images: list[str] = []
        self.categories: list[ClassId] = []
        self._corners = array("d")
        self._has_corners = array("b")
        self._areas = array("d")
        self._crowds = array("b")
        self._outlines: list[bytes | None] = []
        self._keypoints: list[np.ndarray | None] = []

    def append(self, each: _CocoObject) -> None:
        self._images.append(sys.intern(each.image))
        self.categories.append(each.category)
        self._corners.extend(each.corners or (0, 0, 0, 0))
        self._has_corners.append(each.corners is not None)
        self._areas.append(each.area)
        self._crowds.append(each.is_crowd)
        self._outlines.append(each.outline)
        self._keypoints.append(each.keypoints)

    def __len__(self) -> int:
        return len(self._images)

    def __iter__(self) -> Iterator[_CocoObject]:
        for at, image in enumerate(self._images):
            corners = tuple(self._corners[4 * at : 4 * at + 4]) if self._has_corners[at] else None
            area, is_crowd = self._areas[at], bool(self._crowds[at])
            yield _CocoObject(
                image, self.categories[at], corners, area, is_crowd, self._outlines[at], self._keypoints[at]
            )


class _CocoFile:
    """One parsed file. Each annotation is taken as it is parsed, so that the outlines never pile up."""

    def __init__(self, file: LabelFile, options: ReadOptions) -> None:
        self.url, self._name, self._options = file.url, file.name, options
        self._found = BoxList(file.name, options.masks is True, box_format=options.box_format)
        self.objects = _CocoObjects()
        self.has_shapes = False  # False where the annotations only give their images a class
        self.captions: list[tuple[str, str]] = []
        self._keypoint_counts: Counter[int] = Counter()
        self._derived: dict[str, list[str]] = {}
        self._whole = file.json(object_hook=self._take)
        self._entry_of = self._read_images()

    def _place(self, number: int) -> str:
        return f"{self._name} annotation {number + 1}"

    def _take(self, item: dict[str, Any]) -> dict[str, Any] | None:
        if "segments_info" in item:
            raise unreadable([self._name], "are COCO's panoptic segments")
        if "image_id" not in item or ("file_name" in item and "bbox" not in item):
            return item
        if "caption" in item and "bbox" not in item:
            self.captions.append((str(_id(item["image_id"])), str(item["caption"] or "").strip()))
            return None
        needs = "a category_id and a bbox of four numbers"
        try:
            category = _id(item["category_id"])
            corners, outline = self._box_and_outline(item)
            needs = "a segmentation of polygons, or of run lengths that fill its size"
            packed = pack_outline(outline) if self._found.keeps_outlines else None
            needs = "an x, a y and a visibility for each keypoint"
            points = self._keypoints(item.get("keypoints"))
        except MISSHAPEN as error:
            raise misshapen(self._place(len(self.objects)), needs, error) from None
        self._found.has_outlines |= bool(item.get("segmentation"))
        image, area = str(_id(item["image_id"])), _area(item.get("area"))
        is_crowd = item.get("iscrowd") in (1, "1")
        self.has_shapes |= not item.keys().isdisjoint(("bbox", "segmentation", "keypoints"))
        self.objects.append(_CocoObject(image, category, corners, area, is_crowd, packed, points))
        return None

    def _keypoints(self, numbers: Any) -> np.ndarray | None:
        if not numbers or not isinstance(numbers, list):
            return None
        if self._options.keypoints is not True:
            self._keypoint_counts[len(numbers) // 3] += 1
            return None
        points = np.array(numbers, np.float32).reshape(-1, 3)
        self._keypoint_counts[len(points)] += 1
        return points

    def _box_and_outline(self, item: dict[str, Any]) -> tuple[Sequence[float] | None, Any]:
        bbox, outline = item.get("bbox"), item.get("segmentation")
        if not bbox or not any(bbox):
            corners = _bounds_of_outline(outline) or _bounds_of_keypoints(item.get("keypoints"))
            if corners is not None:
                self._derive("Took the bounds of the outline or keypoints for {count} with an empty bbox.")
            return corners, outline
        left, top, right, bottom = map(float, bbox)
        if self._options.box_format != "xyxy":
            right, bottom = left + right, top + bottom
        corners = left, top, right, bottom
        # CVAT writes a rotated box as it was before it was turned.
        attributes = item.get("attributes")
        degrees = attributes.get("rotation") if isinstance(attributes, dict) else None
        if isinstance(degrees, int | float) and degrees % 180 and right > left and bottom > top:
            self._derive("Took the upright bounds of {count} that were rotated.")
            points = rotated_outline(corners, degrees)
            return bounds_of(points), outline or [points]
        return corners, outline

    def _derive(self, message: str) -> None:
        """Notes that the box of the annotation in hand was worked out, and is not the file's four numbers."""
        self._derived.setdefault(message, []).append(self._place(len(self.objects)))

    def _read_images(self) -> dict[str, int]:
        """Adds an entry for each image file, and returns the entry of each id."""
        found, again = self._found, []
        found.image_ids = []
        by_path: dict[str, int] = {}
        entry_of: dict[str, int] = {}
        with expecting(self._name, "images, each with an id and a file_name, and numbers for any size"):
            for at, image in enumerate(self._whole["images"]):
                path, id = _path_of(image), _id(image["id"])
                place = f"{self._name} image {at + 1}"
                entry = by_path.setdefault(path.replace("\\", "/").removeprefix("./"), len(found.ids))
                if entry == len(found.ids):
                    found.add_image(
                        path, place, (float(image.get("width") or 0), float(image.get("height") or 0))
                    )
                    found.image_ids.append(id)
                elif str(id) not in entry_of:
                    again.append(f"{place}: {path!r:.200}")
                if entry_of.setdefault(str(id), entry) != entry:
                    raise SourceError(
                        f"{self._name} gives the id {id!r:.80} to two images. Give each its own.",
                        code="repeated-id",
                    )
            if any(self._whole.get("annotations") or ()):
                raise KeyError("an annotation's image_id")
        if "annotations" not in self._whole and not self.objects:
            found.is_unlabelled = [True] * len(found.ids)
        if again:
            text = f"{self._name} lists {{count}} again under another id. The boxes are put together."
            found.notes.append(Note(text, again, True, "second-id", len(again), "image"))
        return entry_of

    def _read_categories(self) -> dict[str, ClassId]:
        """Learns the classes. Returns each one's id by its text, as an annotation may write 3 as "3"."""
        with expecting(self._name, "categories, each with an id and a name"):
            for category in self._whole["categories"] if self.objects else self._whole.get("categories", ()):
                id, name = _id(category["id"]), category["name"]
                if name is None or not str(name).strip():
                    name = id
                self._found.learn(id, str(name).strip(), self._name)
        ids = {str(id): id for id in self._found.names}
        for number, category in enumerate(self.objects.categories):
            if str(category) not in ids:
                raise SourceError(
                    f"{self._place(number)} has the category_id {category!r:.80}, which is not among "
                    "the categories. Add it there.",
                    code="unknown-category",
                )
        return ids

    def as_boxes(self) -> BoxList:
        found, categories = self._found, self._read_categories()
        has_second_ids = len(self._entry_of) > len(found.ids)
        first_ids: dict[tuple[Any, ...], str] = {}
        for number, each in enumerate(self.objects):
            entry = self._entry_of.get(each.image)
            if entry is None:
                found.leave_out("of an image that is not listed", self._place(number))
            elif each.corners is None:
                found.leave_out("with an empty bbox and no outline", self._place(number))
            elif has_second_ids and first_ids.setdefault((entry, *each[1:3]), each.image) != each.image:
                found.leave_out("that an image has under both its ids", self._place(number), warning=False)
            else:
                found.add(
                    entry,
                    categories[str(each.category)],
                    each.corners,
                    each.outline,
                    keypoints=each.keypoints,
                    area=each.area,
                    is_crowd=each.is_crowd,
                )
        for message, places in self._derived.items():
            found.notes.append(Note(message, places, code="derived-boxes", count=len(places), noun="box"))
        found.layout = self._layout()
        found.take_small_numbers_as_shares()
        return found

    def _layout(self) -> KeypointLayout | None:
        """Names the keypoints as the first category does that has as many as most objects have."""
        declared = [each for each in self._whole.get("categories", ()) if each.get("keypoints")]
        if not self._keypoint_counts and not declared:
            return None
        with expecting(self._name, "a list of names as a category's keypoints, and pairs as its skeleton"):
            counts = self._keypoint_counts or Counter([len(declared[0]["keypoints"])])
            count = counts.most_common(1)[0][0]
            for category in declared:
                if len(category["keypoints"]) == count:
                    skeleton = _skeleton(category.get("skeleton") or (), count)
                    return KeypointLayout.named(map(str, category["keypoints"]), skeleton)
        return KeypointLayout.numbered(count)

    def as_captions(self) -> Annotations:
        """Returns an entry for each caption, and one with none for an image that has none."""
        found = self._found
        texts: list[list[str]] = [[] for _ in found.ids]
        for image, caption in self.captions:
            if image in self._entry_of:
                texts[self._entry_of[image]].append(caption)
        entries = [entry for entry, own in enumerate(texts) for _ in own or [""]]
        labels = Texts(object_array([caption for own in texts for caption in own or [""]]))
        places = [found.places[entry] for entry in entries]
        return Annotations([found.ids[entry] for entry in entries], labels, places.__getitem__, self._name)

    def as_classes(self) -> Annotations:
        """Reads annotations that give an image a category and no box, as those of camera traps do."""
        found, categories = self._found, self._read_categories()
        tags: list[list[str]] = [[] for _ in found.ids]
        for each in self.objects:
            if each.image in self._entry_of:
                tags[self._entry_of[each.image]].append(found.names[categories[str(each.category)]])
        return tagged(found, tags, list(dict.fromkeys(found.names.values())))


def _path_of(image: dict[str, Any]) -> str:
    """LVIS, which is COCO's format too, has only the URL. Some converters write filename."""
    path = image.get("file_name") or image.get("filename") or image.get("coco_url") or image["file_name"]
    return str(path.strip())


def _id(written: Any) -> int | str:
    """Returns an id as it was written, apart from the 7.0 that pandas writes for 7."""
    if isinstance(written, float) and written.is_integer():
        return int(written)
    if isinstance(written, int):
        return written
    return str(written)


def _area(stated: Any) -> float:
    """Returns the area that an annotation states, or NaN. Nothing but scoring needs it."""
    with suppress(*MISSHAPEN):
        if float(stated) > 0:
            return float(stated)
    return math.nan


def _bounds_of_outline(outline: Any) -> Sequence[float] | None:
    if isinstance(outline, dict):
        try:
            x, y, width, height = run_length_bounds(pack_outline(outline) or b"")
        except OptionError:  # Boxes alone do not need pycocotools.
            return None
        return x, y, x + width, y + height
    points = [number for polygon in polygons_of(outline) for number in polygon]
    return bounds_of(points) if points else None


def _bounds_of_keypoints(numbers: Any) -> Sequence[float] | None:
    points = np.array(numbers or (), float).reshape(-1, 3)
    labelled = points[points[:, 2] > 0, :2].ravel().tolist()
    return bounds_of(labelled) if labelled else None


def _skeleton(lines: Any, count: int) -> tuple[tuple[int, int], ...]:
    """COCO counts a skeleton's keypoints from 1. Some tools count from 0, and then a line has a 0."""
    try:
        ends = np.array(lines, int).reshape(-1, 2)
    except (TypeError, ValueError):  # Only drawings need it.
        return ()
    if not (ends == 0).any():
        ends -= 1
    return tuple(
        (first, second)
        for first, second in ends.tolist()
        if 0 <= min(first, second) <= max(first, second) < count
    )
