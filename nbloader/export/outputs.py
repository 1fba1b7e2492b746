"""One sample through the user's function, and what it returns made ready to store."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from nbloader.decode.forms import describe, size_of
from nbloader.decode.image import EncodedImage
from nbloader.errors import TransformError, did_you_mean
from nbloader.export.encoding import as_it_was, encoded, plain_image
from nbloader.export.options import Settings
from nbloader.export.values import BOXES, flattened, kind_of_field, plain_field, plain_label
from nbloader.loader.pipeline import Pipeline
from nbloader.randomness import mix, seed_globals
from nbloader.sources.boxes import Boxes
from nbloader.sources.index import Index
from nbloader.sources.shards.records import record
from nbloader.transforms.failures import UserCodeError

Function = Callable[[dict[str, Any]], Any]


class Output(NamedTuple):
    key: str
    label: Any  # plain JSON
    kinds: dict[str, str | None]  # of its label and its fields
    record: bytes
    chose_key: bool


@dataclass(frozen=True)
class Input:
    index: Index
    row: int
    picture: EncodedImage

    @property
    def key(self) -> str:
        return self.index.key(self.row)

    def label(self) -> Any:
        """A new one at each call, since the function may change its own."""
        if not isinstance(self.index.labels, Boxes):
            label = self.index.labels[self.row]
            return torch.tensor(label) if label.ndim else label.item()
        # Only boxes need torchvision, which would double the time that a worker takes to start.
        from nbloader.transforms.targets import tracked

        target = self.index.labels.target(self.row, self.picture)
        return target | {"boxes": tracked(target["boxes"], self.picture.size)}


def inputs(index: Index) -> Iterator[Input]:
    with closing(Pipeline(index).fetched(range(len(index)), private=True)) as samples:
        for sample in samples:
            if sample.files is None:
                raise sample.error or AssertionError
            yield Input(index, sample.row, sample.files["image"])


def outputs_of(function: Function, source: Input, number: int, settings: Settings) -> list[Output]:
    """`number` is the sample's place in the whole source. A DecodeError or a UserCodeError may be skipped."""
    key = source.key
    given = {"image": source.picture.upright(), "key": key, "label": source.label()}
    sample = {**source.picture.fields, **given}
    digest = hashlib.blake2b(key.encode(errors="surrogateescape"), digest_size=8).digest()
    seed_globals(mix(settings.seed, int.from_bytes(digest, "little")))
    made = _Maker(source, given["image"], given["label"], settings)
    outputs = []
    # Each is stored as it comes: a generator may go on to change what it has yielded.
    for place, values in _returned(function, sample, key):
        name = f"{number:09}" if place is None else f"{number:09}-{place}"
        try:
            outputs.append(made.output(values, name, key if place is None else f"{key}#{place}"))
        except (ValueError, TypeError) as error:
            raise TransformError(f"The output for {key!r} cannot be stored: {error}.") from None
    return outputs


def _returned(function: Function, sample: dict[str, Any], key: str) -> Iterator[tuple[int | None, Any]]:
    try:
        returned = function(sample)
        if isinstance(returned, list | tuple | Iterator):
            yield from ((place, each) for place, each in enumerate(returned) if each is not None)
        elif returned is not None:
            yield None, returned
    except (Exception, SystemExit) as error:
        raise UserCodeError.of(f"The function failed on {key!r}:", error) from None


class _Maker:
    """Makes one sample's outputs, knowing which objects the function was given."""

    def __init__(self, source: Input, image: Any, label: Any, settings: Settings) -> None:
        self._source, self._image, self._settings = source, image, settings
        self._boxes = label["boxes"] if isinstance(label, dict) else None

    def output(self, values: Any, name: str, key: str) -> Output:
        if not isinstance(values, Mapping):
            raise ValueError(
                f'the function returned {describe(values)}. Return a dict such as {{"image": image}}, a list '
                "of dicts, or None"
            )
        values = dict(values)
        if "image" not in values:
            _require_no_stray_image(values)
        suffix, image, size = self._stored_image(values.pop("image", self._image))
        given_label = values.pop("label") if "label" in values else self._sources_label(size)
        label, label_kind = plain_label(given_label)
        if label_kind == BOXES:
            self._require_moved(given_label["boxes"], size)
            values["label"] = {at: each for at, each in given_label.items() if at not in label}

        own_key = values.pop("key", self._source.key)
        if not isinstance(own_key, str) or not own_key:
            raise ValueError(f"its key is {own_key!r:.60}. Give a string, or leave the key out")
        chose_key = own_key != self._source.key
        key = own_key if chose_key else key

        fields: dict[str, Any] = {}
        for field, value in flattened(values):
            if field in fields or field == "index":
                taken = "twice" if field in fields else "already, for a sample's position"
                raise ValueError(f"the name {field!r} is used {taken}. Give that field another name")
            fields[field] = plain_field(field, value)
        kinds = {"label": label_kind, **{field: kind_of_field(value) for field, value in fields.items()}}
        return Output(key, label, kinds, record(name, suffix, image, key, label, fields), chose_key)

    def _stored_image(self, image: Any) -> tuple[str, bytes, tuple[int, int] | None]:
        picture, plain = self._source.picture, plain_image(image)
        size = size_of(plain)
        # It may have been changed in place, as thumbnail() and ImageDraw do.
        if image is self._image and size == picture.size and _are_equal(image, picture.upright()):
            return *as_it_was(picture), size
        return *encoded(plain, self._settings.image_format, self._settings.quality), size

    def _sources_label(self, size: tuple[int, int] | None) -> Any:
        if self._boxes is not None and size != self._source.picture.size:
            raise self._stale_boxes(size)
        return self._source.label()

    def _require_moved(self, boxes: Any, size: tuple[int, int] | None) -> None:
        is_passed_on = len(boxes) and boxes is self._boxes and size != self._source.picture.size
        if is_passed_on and _are_equal(boxes, self._source.label()["boxes"]):
            raise self._stale_boxes(size)

    def _stale_boxes(self, size: Any) -> ValueError:
        return ValueError(
            "its image went from {}×{} to {}×{}, so the source's boxes no longer fit. ".format(
                *self._source.picture.size, *size
            )
            + 'Give it a "label" of its own, with the boxes moved, or cloned if they stay where they are'
        )


def _are_equal(first: Any, second: Any) -> bool:
    if isinstance(first, Image.Image):
        return first.mode == second.mode and first.tobytes() == second.tobytes()
    return np.array_equal(first, second, equal_nan=True)


def _require_no_stray_image(values: dict[Any, Any]) -> None:
    """An output without an image keeps its source's, which would hide a misspelt name."""
    for name, value in values.items():
        is_pixels = getattr(value, "ndim", 0) >= 2 and did_you_mean(str(name), ["image", "img"])
        if is_pixels or isinstance(value, Image.Image):
            raise ValueError(f'it has {name!r} and no "image". Rename it, or give "image" as well')
