"""A stand-in for torchvision's ImageFolder over any source."""

import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, Subset

from nbloader.decode.image import DecodeOptions, EncodedImage
from nbloader.errors import DecodeError, OptionError, did_you_mean, warn
from nbloader.loader.collation import Collate, Fields, Samples, names_in
from nbloader.loader.memory import PictureCache
from nbloader.loader.read_ahead import read_in_order
from nbloader.loader.splits import one_split, transform_for
from nbloader.options.spec import DEFAULT_FIELDS, FIELDS, OPTIONS, LoaderSpec
from nbloader.randomness import mix
from nbloader.resources import one_torch_thread
from nbloader.sources.boxes import Boxes
from nbloader.sources.finding import find_samples
from nbloader.sources.index import UNLABELLED, Index
from nbloader.storage.opening import open_file
from nbloader.transforms.adapters import Sample
from nbloader.transforms.compiler import CompiledTransform
from nbloader.transforms.presets import preset
from nbloader.transforms.targets import Target, target_on

_LOADERS_OWN = ("batch_size", "drop_last", "shuffle", "collate_fn", "num_workers")


class ImageDataset(Dataset[Any]):
    """The images of a folder or an S3 prefix, with ImageFolder's order, class indices and attributes.

    It takes the options of `nbloader.load`, but for those of DataLoader's constructor.
    """

    def __init__(
        self,
        source: str | os.PathLike[str],
        transform: Any = None,
        target_transform: Callable[[Any], Any] | None = None,
        **options: Any,
    ) -> None:
        for name in set(_LOADERS_OWN) & set(options):
            raise OptionError(f"{name} is an option of the loader. Pass it to Loader or to nbloader.load.")
        spec = LoaderSpec.of(source, options | {"transform": transform})
        self._open(one_split(find_samples(spec), spec), spec, transform)
        self.target_transform = target_transform

    @classmethod
    def of(cls, index: Index, spec: LoaderSpec, transform: Any) -> "ImageDataset":
        dataset = cls.__new__(cls)
        dataset._open(index, spec, transform)
        return dataset

    def _open(self, index: Index, spec: LoaderSpec, transform: Any) -> None:
        self.index = index
        self.spec = spec
        self.root = index.store.root
        self.classes = list(index.classes)
        self.class_to_idx = {name: number for number, name in enumerate(self.classes)}
        self.fields: Fields = spec.fields or DEFAULT_FIELDS
        self.transform = transform
        self.target_transform = None
        self.skipped: dict[str, str] = {}  # the reason for each key
        self.memory = PictureCache(spec.cache in ("auto", "memory"))
        known = (*FIELDS, *index.extra_fields)
        for name in set(names_in(self.fields)) - set(known):
            raise OptionError(
                f"There is no field {name!r}, only {', '.join(known)}.{did_you_mean(name, known)}"
            )

    @property
    def transform(self) -> Any:
        """A preset's name may be assigned too. A pass takes the transform as it stands at its start."""
        return self._transform

    @transform.setter
    def transform(self, value: Any) -> None:
        self.assigned_transform = (
            value if value is None else OPTIONS["transform"].kind.checked("transform", value)
        )
        if isinstance(value, str):
            value = transform_for(self.index.split, self.spec.replace(transform=value))
        self._transform = preset(value, self.spec, boxes=self.has_boxes) if isinstance(value, str) else value

    @property
    def pipeline(self) -> CompiledTransform:
        return CompiledTransform(self.transform, self.spec.exact, self.spec.dtype)

    @property
    def has_boxes(self) -> bool:
        return isinstance(self.index.labels, Boxes)

    @property
    def is_unlabelled(self) -> bool:
        labels = self.index.labels
        return (
            isinstance(labels, np.ndarray) and labels.dtype.kind == "i" and bool((labels == UNLABELLED).all())
        )

    def collation(self) -> Collate:
        return Collate(self.fields, self.has_boxes, self.spec.channels_last, None, self.spec.batch_transform)

    # What ImageFolder has. The lists are made on first use, since they take 200 bytes a sample.

    @cached_property
    def _samples(self) -> list[tuple[str, Any]]:
        return list(zip(map(self.index.store.url, self.index.objects.keys), self.targets, strict=True))

    @cached_property
    def _targets(self) -> list[Any]:
        labels = self.index.labels
        if isinstance(labels, Boxes):
            return [labels.of(row)[1].tolist() for row in range(len(labels))]
        return labels.tolist()  # type: ignore[no-any-return]

    def _refuse_assignment(self, value: object) -> None:
        raise OptionError(
            "samples and targets cannot be assigned. Choose samples with Subset, include= or limit=, "
            "and change labels with target_transform or labels=."
        )

    samples = imgs = property(operator.attrgetter("_samples"), _refuse_assignment)
    targets = property(operator.attrgetter("_targets"), _refuse_assignment)

    @cached_property
    def _rows_by_path(self) -> dict[str, int]:
        return {path: row for row, (path, _) in enumerate(self.samples)}

    def loader(self, path: str | os.PathLike[str]) -> Any:
        """The upright RGB image at a path or URI."""
        path = os.fspath(path)
        if path in self._rows_by_path:
            return self.pictures([self._rows_by_path[path]])[0].upright()
        store, ref = open_file(path, self.spec)
        return EncodedImage(path, store.read(ref), DecodeOptions.of(self.spec)).upright()

    def __len__(self) -> int:
        return len(self.index)

    def __repr__(self) -> str:
        split = f" ({self.index.split})" if self.index.split else ""
        return (
            f"<ImageDataset of {len(self):,} images in {len(self.classes)} classes from {self.root}{split}>"
        )

    def __getitem__(self, index: Any) -> Any:
        row = self.row_of(index)
        return self._drawn(self.pipeline, row, self.pictures([row])[0])

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        """A batch's samples, fetched concurrently. Under on_error="skip" it may be short, but never empty."""
        rows = [self.row_of(index) for index in indices]
        samples = self._good_samples(rows)
        return samples if samples or not rows else self.stand_in()

    def stand_in(self) -> Samples:
        """One good sample, for a batch that skipping has emptied and that cannot be dropped."""
        for row in range(len(self)):
            if self.index.key(row) not in self.skipped and (samples := self._good_samples([row])):
                return samples
        raise DecodeError(f"No file of {self.root} decodes. The first: {next(iter(self.skipped.values()))}")

    def _good_samples(self, rows: list[int]) -> Samples:
        samples, keys, pipeline = Samples(), [], self.pipeline
        pictures = self.pictures(rows) if self.is_plain else [None] * len(rows)
        for row, picture in zip(rows, pictures, strict=True):
            try:
                samples.append(self._drawn(pipeline, row, picture) if picture else self[row])
                keys.append(self.index.key(row))
            except DecodeError as error:
                self.skip(row, error)
        samples.keys = keys
        return samples

    def _drawn(self, pipeline: CompiledTransform, row: int, picture: EncodedImage) -> Any:
        self.memory.prepare(picture)
        image, target = pipeline.run(picture, None, self.target(row, picture))
        self.memory.settle(row, picture)
        return self.sample(row, image, target, picture.fields)

    # The parts from which loaders, previews and checks make their samples.

    @property
    def is_plain(self) -> bool:
        """Whether samples are made our way, and not by a subclass's own `__getitem__`."""
        return type(self).__getitem__ is ImageDataset.__getitem__

    def row_of(self, index: Any) -> int:
        number, count = operator.index(index), len(self.index)
        if not -count <= number < count:
            raise IndexError(f"There is no sample {number}: the data set has {count:,}.")
        return number % count

    def picture(self, row: int, data: bytes) -> EncodedImage:
        image_bytes, fields = self.index.unpack(row, data)
        picture = EncodedImage(self.index.url(row), image_bytes, DecodeOptions.of(self.spec))
        picture.fields = fields
        return picture

    def each_picture(self, rows: Iterable[int]) -> Iterator[EncodedImage]:
        """In order, fetched ahead within a bounded number of bytes."""
        rows = [int(row) for row in rows]
        cached = [self.memory.get(row) for row in rows]
        missing = (self.index.ref(row) for row, picture in zip(rows, cached, strict=True) if picture is None)
        with closing(read_in_order(self.index.store, missing)) as reads:
            for row, picture in zip(rows, cached, strict=True):
                yield picture or self.picture(row, next(reads))

    def pictures(self, rows: Iterable[int]) -> list[EncodedImage]:
        return list(self.each_picture(rows))

    def target(self, row: int, picture: EncodedImage) -> Target | None:
        """The boxes on the upright picture, where the data have boxes."""
        boxes = self.index.labels
        if not isinstance(boxes, Boxes):
            return None
        upright = boxes.lie_upright(row, picture.size, picture.orientation.transposed)
        return target_on(picture, *boxes.of(row), relative=boxes.relative, upright=upright)

    def samples_at(self, rows: Sequence[int], seed: int) -> list[Sample]:
        """Images and boxes as training makes them, with no effect on any global generator."""
        pipeline = self.pipeline
        with one_torch_thread():
            return [
                pipeline.run(picture, mix(seed, place, int(row)), self.target(int(row), picture))
                for place, (row, picture) in enumerate(zip(rows, self.pictures(rows), strict=True))
            ]

    def sample(self, row: int, image: Any, target: Target | None, extra_fields: Mapping[str, Any]) -> Any:
        """One sample in the shape that `fields` asks for."""

        def value(name: str) -> Any:
            if name == "label":
                label = self._label(row) if target is None else target
                return label if self.target_transform is None else self.target_transform(label)
            if name == "key":
                return self.index.key(row)
            return image if name == "image" else row if name == "index" else extra_fields[name]

        if isinstance(self.fields, tuple):
            return tuple(map(value, self.fields))
        if isinstance(self.fields, str):
            return value(self.fields)
        return {key: value(name) for key, name in self.fields.items()}

    def _label(self, row: int) -> Any:
        label = self.index.labels[row]  # type: ignore[index]
        return torch.tensor(label) if label.ndim else label if label.dtype.kind == "f" else int(label)

    def skip(self, row: int, error: DecodeError) -> None:
        """Notes a file that does not decode, or raises its error where files are not to be skipped."""
        if self.spec.on_error != "skip":
            raise error
        if not self.skipped:
            warn(
                f"Skipping {self.index.url(row)}, which does not decode. loader.skipped lists all such files."
            )
        self.skipped[self.index.key(row)] = str(error)


def ours(source: Any) -> tuple[ImageDataset, np.ndarray] | None:
    """Our data set behind a loader or Subsets, and each index's row. None if other code makes samples."""
    if isinstance(source, DataLoader):
        return ours(source.dataset)
    if type(source) is Subset and (found := ours(source.dataset)):
        return found[0], found[1][np.asarray(source.indices, np.int64)]
    if isinstance(source, ImageDataset) and source.is_plain:
        return source, np.arange(len(source))
    return None
