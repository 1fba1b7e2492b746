"""COCO's instances JSON: images, categories, and annotations with a bbox of x, y, width and height."""

from array import array
from typing import Any

import numpy as np

from nbloader.errors import SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.boxes import Boxes
from nbloader.sources.formats import BY_CONTENT, NO
from nbloader.sources.labelling.entries import Entries
from nbloader.sources.labelling.label_file import MISSHAPEN, LabelFile, expecting, misshapen
from nbloader.sources.labelling.matching import Matcher
from nbloader.sources.notes import left_out
from nbloader.storage.packed import PackedStrings

NAME = "COCO"


def fit(file: LabelFile) -> int:
    if not file.head.startswith("{") or '"source-ref"' in file.head or file.suffix == ".jsonl":
        return NO
    has_lists = '"images"' in file.text and ('"annotations"' in file.text or '"categories"' in file.text)
    return BY_CONTENT if has_lists else NO


class _Annotations:
    """Takes each annotation as it is parsed, so that the outlines, most of the file, never pile up."""

    def __init__(self, name: str) -> None:
        self._name = name
        self.images: list[str] = []
        self.numbers, self.categories, self.crowds = array("d"), array("q"), array("b")

    def take(self, item: dict[str, Any]) -> dict[str, Any] | None:
        if "image_id" not in item or ("file_name" in item and "bbox" not in item):
            return item
        try:
            x, y, width, height = map(float, item["bbox"])
            self.numbers.extend((x, y, x + width, y + height))
            self.categories.append(int(item["category_id"]))
            self.crowds.append(item.get("iscrowd") in (1, "1"))
            self.images.append(str(item["image_id"]))
        except MISSHAPEN as error:
            place = f"{self._name} annotation {len(self.images) + 1}"
            raise misshapen(place, "a category_id and a bbox of four numbers", error) from None
        return None


def read(file: LabelFile, matcher: Matcher, spec: LoaderSpec) -> Entries:
    name, found = file.name, _Annotations(file.name)
    whole = file.json(object_hook=found.take)
    with expecting(name, "images, each with an id and a file_name"):
        images = whole["images"]
        # LVIS, which is COCO's format too, has only the URL.
        ids = [(image.get("file_name") or image["coco_url"]).strip() for image in images]
        positions = {str(image["id"]): at for at, image in enumerate(images)}
        sizes = np.array([(image.get("width") or 0, image.get("height") or 0) for image in images], float)
        if any(whole.get("annotations", ())):
            raise KeyError("an annotation's image_id")
    if len(positions) < len(images):
        twice = next(image["id"] for at, image in enumerate(images) if positions[str(image["id"])] != at)
        raise SourceError(f"{name} gives the id {twice!r:.80} to two images. Give each its own.")

    entries = Entries(ids, lambda entry: f"{name} image {entry + 1}", None, ids_are_positions=False)
    with expecting(name, "categories, each with a whole number as its id, and a name"):
        for category in whole["categories"]:
            entries.learn(int(np.int64(category["id"])), str(category["name"]).strip(), name)
    labels = np.array(found.categories, np.int64)
    if len(unknown := np.flatnonzero(~np.isin(labels, list(entries.names)))):
        raise SourceError(
            f"{name} annotation {unknown[0] + 1} has the category_id {labels[unknown[0]]}, "
            "which is not among the categories. Add it there."
        )

    owners = np.array([positions.get(image, -1) for image in found.images], np.int64)
    is_crowd = np.array(found.crowds, bool)
    # torchvision's own training scripts leave crowds out too: such a box holds many objects.
    for lost, why in (
        (owners < 0, "of an image that is not listed"),
        (is_crowd & (owners >= 0), "around a crowd"),
    ):
        items = PackedStrings.of(f"{name} annotation {at + 1}" for at in np.flatnonzero(lost).tolist())
        entries.notes += left_out("box", why, items, warning="crowd" not in why)
    kept = (owners >= 0) & ~is_crowd
    corners = np.array(found.numbers).reshape(-1, 4)[kept]
    entries.labels = Boxes.gathered(len(ids), owners[kept], corners, labels[kept], sizes=sizes)
    return entries
