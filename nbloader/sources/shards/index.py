"""What all formats of shards share: a sample is a span of a large file, and has fields beside its image."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from nbloader.errors import DecodeError
from nbloader.sources.columns import TableColumns, object_array
from nbloader.sources.index import Index
from nbloader.storage.listing import Listing, ObjectRef, PackedStrings

ABSENT = -1


@dataclass(frozen=True, eq=False, kw_only=True)
class Spans(Listing):
    """Lists samples by their own keys and sizes. The `ref` of each is its span of a shard."""

    shard_files: Listing
    shards: np.ndarray = field(repr=False)  # for each sample, a row of shard_files
    starts: np.ndarray = field(repr=False)

    @classmethod
    def within(
        cls, files: Listing, keys: PackedStrings, shards: np.ndarray, starts: np.ndarray, sizes: np.ndarray
    ) -> "Spans":
        return cls(keys, sizes, files.versions[shards], shard_files=files, shards=shards, starts=starts)

    def ref(self, row: int) -> ObjectRef:
        start = int(self.starts[row])
        shard = self.shard_files.ref(int(self.shards[row]))
        return shard._replace(span=(start, start + int(self.sizes[row])))

    def take(self, rows: np.ndarray) -> "Spans":
        used, shards = np.unique(self.shards[rows], return_inverse=True)
        return replace(
            cast(Spans, super().take(rows)),
            shard_files=self.shard_files.take(used),
            shards=shards.astype(np.int32),
            starts=self.starts[rows],
        )


class _ColumnReader(Mapping[str, np.ndarray]):
    """Reads a whole column from the shards each time that it is asked for."""

    def __init__(self, names: Sequence[str], read: Callable[[str], np.ndarray]) -> None:
        self._names, self._read = dict.fromkeys(names), read

    def __getitem__(self, name: str) -> np.ndarray:
        return self._read(name)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)


def lazy_columns(names: Sequence[str], read: Callable[[str], np.ndarray], count: int) -> TableColumns:
    """Returns columns that are each read when first named, since a large set's captions fill gigabytes."""
    return TableColumns.join([_ColumnReader(names, read)], [count])


def column_of(values: Sequence[Any]) -> np.ndarray:
    """Returns an array of numbers where all are numbers, with NaN for None, and else one of objects."""
    types = set(map(type, values))
    if types <= {bool} or (types == {int} and max(map(abs, values)) < 2**63):
        return np.array(values)
    if types <= {int, float, type(None)} and types not in ({int}, {type(None)}):
        return np.array(values, np.float64)
    return object_array(values)


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardIndex(Index):
    """The samples of WebDataset shards or Parquet. A sample's span holds its image and its other files."""

    #: int64 (n, files, 2): the start within the span, or ABSENT, and the size. The image is the first.
    files: np.ndarray = field(repr=False)
    file_fields: Mapping[str, int]  # the position in `files` for each of the extra fields
    own_columns: tuple[str, ...] = ()  # the columns that the shards hold, as against a label table's
    image_suffix: str = ""  # such as .jpg, where all the images have it; their keys have none

    def unpack(self, row: int, data: bytes) -> tuple[bytes, Mapping[str, Any]]:
        if self.files.shape[1] == 1:
            return data, {}
        image, *others = [
            None if at == ABSENT else data[at : at + size] for at, size in self.files[row].tolist()
        ]
        return image or b"", FileFields(self.url(row), self.file_fields, others)

    def take(self, rows: np.ndarray) -> Index:
        return replace(cast(ShardIndex, super().take(rows)), files=self.files[rows])


class FileFields(Mapping[str, Any]):
    """Decodes a sample's other files when they are asked for.

    An array or an image becomes a tensor of its stored values, HW or CHW. Any other file stays bytes, so
    nothing is ever unpickled.
    """

    def __init__(self, url: str, positions: Mapping[str, int], files: list[bytes | None]) -> None:
        self._url, self._positions, self._files = url, positions, files
        self.nbytes = sum(len(each or b"") for each in files)

    def __getitem__(self, name: str) -> Any:
        data = self._files[self._positions[name] - 1]
        if data is None:
            return None
        try:
            if data.startswith(np.lib.format.MAGIC_PREFIX):
                array = np.load(io.BytesIO(data), allow_pickle=False)
            else:
                array = np.asarray(Image.open(io.BytesIO(data)))
                array = array.transpose(2, 0, 1) if array.ndim == 3 else array
        except Image.UnidentifiedImageError:
            return data
        except (OSError, ValueError, EOFError, SyntaxError, Image.DecompressionBombError) as error:
            message = f"The field {name!r} of {self._url} does not decode: {error}. Mend it."
            raise DecodeError(message, f"its field {name!r} does not decode: {error}") from None
        if array.dtype.kind not in "biufc":
            return array.tolist()
        # Torch has few operations for wider unsigned integers.
        wider = {"uint16": np.int32, "uint32": np.int64}.get(array.dtype.name, array.dtype.newbyteorder("="))
        return torch.from_numpy(np.array(array, wider, order="C"))

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def __iter__(self) -> Iterator[str]:
        """Yields each file once, by its shortest name."""
        return iter({position: name for name, position in self._positions.items()}.values())

    def __len__(self) -> int:
        return len(set(self._positions.values()))
