"""The manifest and the index files of a written data set, as docs/stored-formats.md has their format.

Version 1 must stay readable.
"""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from nbloader.errors import SourceError
from nbloader.options.spec import SPLITS
from nbloader.sources.model.boxes import Boxes
from nbloader.storage.listing import Listing, ObjectRef, PackedStrings
from nbloader.storage.store import Store

FORMAT = "nbloader-shards"
VERSION = 1
MANIFEST = "nbloader-manifest.json"
#: This file is written before any data. Without a manifest beside it, the data set is unfinished.
JOB = "nbloader-job.json"
#: A damaged .npz file raises one of these. Its own checksums show a flipped bit.
UNREADABLE = (ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError, zipfile.BadZipFile)


@dataclass(frozen=True)
class ManifestEntry:
    """Describes one shard, or one file of the index."""

    name: str
    bytes: int
    samples: int
    split: str | None


@dataclass(frozen=True)
class Manifest:
    """Says what a written data set holds. It is written last, and so marks the data set as whole."""

    classes: list[str]
    fields: dict[str, str | None]  # the kind of each: of the label, and of all beyond image and key
    shards: list[ManifestEntry]
    index: list[ManifestEntry]
    counts: dict[str, int]  # of the source's samples: read, dropped and failed
    file_ids: list[int | None]  # for boxes, the label file's own id of each class
    keypoints: dict[str, Any] | None = None  # their names, skeleton and flip pairs

    def encoded(self) -> bytes:
        entries = {name: value for name, value in asdict(self).items() if value is not None}
        return json.dumps({"format": FORMAT, "version": VERSION, **entries}, indent=1).encode()

    @classmethod
    def read(cls, store: Store, ref: ObjectRef) -> "Manifest":
        """Reads a manifest. Entries that it does not know are passed over, so version 1 can gain some."""
        try:
            content = json.loads(store.read(ref))
            if content["format"] != FORMAT:
                raise ValueError(f"its format is not {FORMAT}")
            if content["version"] != VERSION:
                raise SourceError(
                    f"{store.root} has format version {content['version']!r:.20}, and this nbloader reads "
                    f"{VERSION}. Upgrade nbloader."
                )
            shards, index = ([_entry(each) for each in content[name]] for name in ("shards", "index"))
            classes, file_ids = list(map(str, content["classes"])), list(content["file_ids"])
            fields, counts = dict(content["fields"]), dict(content["counts"])
            return cls(classes, fields, shards, index, counts, file_ids, content.get("keypoints"))
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise damaged(store, f"{MANIFEST} cannot be understood ({error!r:.100})") from None


def _entry(content: dict[str, Any]) -> ManifestEntry:
    if content["split"] not in (None, *SPLITS):
        raise ValueError(f"there is no split {content['split']}")
    return ManifestEntry(
        str(content["name"]), int(content["bytes"]), int(content["samples"]), content["split"]
    )


@dataclass(frozen=True, eq=False)
class SampleTable:
    """Holds each sample's key, label and position in a shard. It is stored as .npz, with no pickle."""

    keys: PackedStrings
    shards: np.ndarray  # int32: a position in the list of shards
    starts: np.ndarray  # int64: where the sample's first tar header starts
    sizes: np.ndarray  # int64: of all its members, with their headers and padding
    labels: np.ndarray | Boxes
    captions: PackedStrings | None = None  # where those are the labels
    origins: PackedStrings | None = None  # the source's key, where the function chose other keys

    def __len__(self) -> int:
        return len(self.sizes)

    @classmethod
    def join(cls, parts: Sequence["SampleTable"]) -> "SampleTable":
        if len(parts) == 1:
            return parts[0]
        boxes = [part.labels for part in parts if isinstance(part.labels, Boxes)]
        captions = origins = None
        if parts[0].captions is not None:
            captions = PackedStrings.join([part.captions for part in parts if part.captions is not None])
        if any(part.origins is not None for part in parts):
            origins = PackedStrings.join(
                [part.keys if part.origins is None else part.origins for part in parts]
            )
        return cls(
            PackedStrings.join([part.keys for part in parts]),
            np.concatenate([part.shards for part in parts]),
            np.concatenate([part.starts for part in parts]),
            np.concatenate([part.sizes for part in parts]),
            Boxes.join(boxes) if boxes else np.concatenate([np.asarray(part.labels) for part in parts]),
            captions,
            origins,
        )

    def encoded(self, **more: np.ndarray) -> bytes:
        arrays: dict[str, np.ndarray] = {}
        for name, texts in (("key", self.keys), ("caption", self.captions), ("origin", self.origins)):
            if texts is not None:
                arrays |= {
                    f"{name}_text": np.frombuffer(texts.text, np.uint8),
                    f"{name}_offsets": texts.offsets,
                }
        arrays |= {"shards": self.shards, "starts": self.starts, "sizes": self.sizes}
        if isinstance(boxes := self.labels, Boxes):
            arrays |= {"box_offsets": boxes.offsets, "boxes": boxes.corners, "box_labels": boxes.labels}
        else:
            arrays["labels"] = boxes
        file = io.BytesIO()
        np.savez(file, **arrays, **more)  # type: ignore[arg-type]
        return file.getvalue()

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "SampleTable":
        def texts(name: str) -> PackedStrings:
            return PackedStrings(arrays[f"{name}_text"].tobytes(), arrays[f"{name}_offsets"])

        captions = texts("caption") if "caption_text" in arrays else None
        origins = texts("origin") if "origin_text" in arrays else None
        labels = (
            Boxes(arrays["box_offsets"], arrays["boxes"], arrays["box_labels"])
            if "boxes" in arrays
            else arrays["labels"]
        )
        table = cls(
            texts("key"), arrays["shards"], arrays["starts"], arrays["sizes"], labels, captions, origins
        )
        if len({len(column) for column in vars(table).values() if column is not None}) > 1:
            raise ValueError("its arrays differ in length")
        return table


def arrays_in(data: bytes) -> Mapping[str, np.ndarray]:
    return np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False)


def listed(listing: Listing, key: str) -> ObjectRef | None:
    """Looks a key up in a listing that is in order of key."""
    row = listing.keys.row_of(key)
    return None if row is None else listing.ref(row)


def damaged(store: Store, how: str) -> SourceError:
    return SourceError(
        f"The data set in {store.root} is damaged: {how}. Copy all of it again, or write it anew with "
        "transform_dataset and overwrite=True."
    )
