"""What all formats of shards share: a sample is a span of a large file, and has fields beside its image."""

import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, cast

import numpy as np
import torch
from PIL import Image

from nbloader.errors import DecodeError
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


class LazyColumns(Mapping[str, np.ndarray]):
    """Reads a column when it is first asked for, since the captions of a large set fill gigabytes."""

    def __init__(
        self, names: Sequence[str], load: Callable[[str], np.ndarray], rows: np.ndarray | None = None
    ) -> None:
        self._names, self._load, self._rows = dict.fromkeys(names), load, rows
        self._loaded: dict[str, np.ndarray] = {}
        self._whole: dict[str, np.ndarray] = {}  # shared with the other splits, so that each is read once

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_whole": {}}

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self._loaded:
            if name not in self._names:
                raise KeyError(name)
            if name not in self._whole:
                self._whole[name] = self._load(name)
            self._loaded[name] = self._whole[name] if self._rows is None else self._whole[name][self._rows]
        return self._loaded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def take(self, rows: np.ndarray) -> "LazyColumns":
        taken = LazyColumns(list(self), self._load, rows if self._rows is None else self._rows[rows])
        taken._whole = self._whole
        taken._loaded = {name: column[rows] for name, column in self._loaded.items()}
        return taken

    def with_columns(self, columns: Mapping[str, np.ndarray], without: Sequence[str] = ()) -> "LazyColumns":
        """Returns these columns after some that are at hand, which win where a name is in both."""
        names = [*columns, *(name for name in self if name not in without)]
        joined = LazyColumns(names, self._load, self._rows)
        joined._whole, joined._loaded = self._whole, dict(columns)
        return joined


def column_of(values: Sequence[Any]) -> np.ndarray:
    """Returns an array of numbers where all are numbers, with NaN for None, and else one of objects."""
    types = set(map(type, values))
    if types <= {bool} or (types == {int} and max(map(abs, values)) < 2**63):
        return np.array(values)
    if types <= {int, float, type(None)} and types not in ({int}, {type(None)}):
        return np.array(values, np.float64)
    return np.fromiter(values, object, len(values))


@dataclass(frozen=True, eq=False, kw_only=True)
class ShardIndex(Index):
    """The samples of WebDataset shards or Parquet. A sample's span holds its image and its other files."""

    #: int64 (n, files, 2): the start within the span, or ABSENT, and the size. The image is the first.
    files: np.ndarray = field(repr=False)
    file_fields: Mapping[str, int]  # the position in `files` for each of the extra fields
    own_columns: tuple[str, ...] = ()  # the columns that the shards hold, as against a label table's

    def unpack(self, row: int, data: bytes) -> tuple[bytes, Mapping[str, Any]]:
        if not self.file_fields:
            return data, {}
        image, *others = [
            None if at == ABSENT else data[at : at + size] for at, size in self.files[row].tolist()
        ]
        return image or b"", FileFields(self.url(row), self.file_fields, others)

    def take(self, rows: np.ndarray) -> Index:
        if isinstance(self.columns, LazyColumns):
            taken = replace(Index.take(replace(self, columns={}), rows), columns=self.columns.take(rows))
        else:
            taken = super().take(rows)
        return replace(cast(ShardIndex, taken), files=self.files[rows])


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
        return len(self._files)
