"""Each sample's key, label and place in a shard, as arrays in an .npz file that is never unpickled."""

import io
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from nbloader.sources.boxes import Boxes
from nbloader.storage.listing import PackedStrings

#: What a damaged file raises. The archive's own checksums show a flipped bit.
UNREADABLE = (ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError, zipfile.BadZipFile)


@dataclass(frozen=True, eq=False)
class Places:
    keys: PackedStrings
    shards: np.ndarray  # int32: a position in the list of shards
    starts: np.ndarray  # int64: where the sample's first tar header starts
    sizes: np.ndarray  # int64: of all its members, with their headers and padding
    labels: np.ndarray | Boxes

    def __len__(self) -> int:
        return len(self.sizes)

    @classmethod
    def join(cls, parts: Sequence["Places"]) -> "Places":
        if len(parts) == 1:
            return parts[0]
        boxes = [part.labels for part in parts if isinstance(part.labels, Boxes)]
        return cls(
            PackedStrings.join([part.keys for part in parts]),
            np.concatenate([part.shards for part in parts]),
            np.concatenate([part.starts for part in parts]),
            np.concatenate([part.sizes for part in parts]),
            Boxes.join(boxes) if boxes else np.concatenate([np.asarray(part.labels) for part in parts]),
        )

    def encoded(self, **more: np.ndarray) -> bytes:
        arrays = {"key_text": np.frombuffer(self.keys.text, np.uint8), "key_offsets": self.keys.offsets}
        arrays |= {"shards": self.shards, "starts": self.starts, "sizes": self.sizes}
        if isinstance(boxes := self.labels, Boxes):
            arrays |= {"box_offsets": boxes.offsets, "boxes": boxes.corners, "box_labels": boxes.labels}
        else:
            arrays["labels"] = boxes
        file = io.BytesIO()
        np.savez(file, **arrays, **more)  # type: ignore[arg-type]
        return file.getvalue()

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "Places":
        keys = PackedStrings(arrays["key_text"].tobytes(), arrays["key_offsets"])
        labels = (
            Boxes(arrays["box_offsets"], arrays["boxes"], arrays["box_labels"])
            if "boxes" in arrays
            else arrays["labels"]
        )
        places = cls(keys, arrays["shards"], arrays["starts"], arrays["sizes"], labels)
        if len({len(column) for column in vars(places).values()}) > 1:
            raise ValueError("its arrays differ in length")
        return places


def arrays_in(data: bytes) -> Mapping[str, np.ndarray]:
    return np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False)
