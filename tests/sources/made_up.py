"""Small made-up data sets with real pixels, and what a source turns out to be."""

import io
import json

import numpy as np
from PIL import Image

from nbloader.sources.model.labels import NoLabels, Texts
from tests.sources.sources import find, named
from tests.support.images import encoded, textured, write_files

SIZE = (64, 48)
_PHOTOS = {format: encoded(textured(0, SIZE), format) for format in ("JPEG", "PNG", "BMP")}


def photos(keys):
    """{key: bytes}, from names with spaces between them."""
    formats = {"png": "PNG", "bmp": "BMP"}
    keys = keys.split() if isinstance(keys, str) else keys
    return {key: _PHOTOS[formats.get(key[-3:], "JPEG")] for key in keys}


def stripes(*values):
    """An array with a vertical stripe of each value or colour."""
    row = np.repeat(np.array(values, np.uint8), SIZE[0] // len(values) + 1, axis=0)[: SIZE[0]]
    return np.repeat(row[None], SIZE[1], axis=0)


def masks(keys, *values):
    return dict.fromkeys(keys.split(), Image.fromarray(stripes(*values or (0, 1))))


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def coco(boxes, size=SIZE, **more):
    """`boxes` is {file name: bbox}, each a cat. `more` goes into every annotation."""
    return json.dumps(
        {
            "images": [
                {"id": n, "file_name": name, "width": size[0], "height": size[1]}
                for n, name in enumerate(boxes)
            ],
            "annotations": [
                {"id": n, "image_id": n, "category_id": 1, "bbox": box, **more}
                for n, box in enumerate(boxes.values())
            ],
            "categories": [{"id": 1, "name": "cat"}],
        }
    )


def coco_captions(captions, **more):
    """`captions` is {file name: its captions}."""
    return json.dumps(
        {
            "images": [{"id": n, "file_name": name} for n, name in enumerate(captions)],
            "annotations": [
                {"id": 10 * n + at, "image_id": n, "caption": text, **more}
                for n, texts in enumerate(captions.values())
                for at, text in enumerate(texts)
            ],
            "categories": [],
        }
    )


def voc(name="cat", box=(11, 11, 30, 30)):
    sides = ("xmin", "ymin", "xmax", "ymax")
    corners = "".join(f"<{side}>{value}</{side}>" for side, value in zip(sides, box, strict=True))
    return f"<annotation><object><name>{name}</name><bndbox>{corners}</bndbox></object></annotation>"


def written(tmp_path, files):
    return str(write_files(tmp_path / "data", files))


def contents(source, **options):
    """{split: {key: its label, or else its mask's key, or else None}}."""
    return {split: _contents(index) for split, index in find(source, **options).items()}


def _contents(index):
    keys = list(index.keys)
    if index.masks is not None and index.masks.are_files:
        return dict(zip(keys, index.masks.objects.keys, strict=True))
    if isinstance(index.labels, NoLabels):
        return dict.fromkeys(keys)
    if isinstance(index.labels, Texts):
        pairs = list(zip(keys, index.labels.to_list(), strict=True))
        return {key: [text for own, text in pairs if own == key] for key in keys}
    return named(index)


def distinct_photos(keys):
    """{key: bytes}, where only the keys that end in the same name are the same picture."""
    return {key: jpeg + key.rpartition("/")[2].encode() for key, jpeg in photos(keys).items()}
