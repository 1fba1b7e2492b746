"""One sample in a shard: neighbouring tar members that share a name, of which the image is the first."""

import io
import json
import re
import tarfile
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from nbloader.errors import DecodeError

BLOCK = tarfile.BLOCKSIZE
END_OF_SHARD = bytes(2 * BLOCK)

_NAME, _SIZE, _CHECKSUM, _MAGIC = slice(0, 100), slice(124, 135), slice(148, 154), slice(257, 262)
_BLANK = tarfile.TarInfo().tobuf(tarfile.USTAR_FORMAT)
_BLANK_SUM = int(_BLANK[_CHECKSUM], 8) - sum(_BLANK[_SIZE])
_LONGEST_FIELD_NAME = 60  # so that a member's name fits a plain header


def record(name: str, suffix: str, image: bytes, key: str, label: Any, fields: Mapping[str, Any]) -> bytes:
    """`label` is plain JSON. So is a field, except that it may hold NumPy arrays and bfloat16 tensors."""
    arrays: dict[str, bytes] = {}
    about: dict[str, Any] = {"key": key, "label": label, "fields": {}, "arrays": []}

    def without_arrays(value: Any, path: list[Any]) -> Any:
        if isinstance(value, list):
            return [without_arrays(each, [*path, at]) for at, each in enumerate(value)]
        if isinstance(value, Mapping):
            return {at: without_arrays(each, [*path, at]) for at, each in value.items()}
        if not isinstance(value, np.ndarray | torch.Tensor):
            return value
        stem = re.sub(r"[^a-z0-9]+", "_", "_".join(map(str, path)).lower())[:_LONGEST_FIELD_NAME]
        member = f"{stem}-{len(arrays)}.npy" if f"{stem}.npy" in arrays else f"{stem}.npy"
        arrays[member] = npy_bytes(value.float().numpy() if isinstance(value, torch.Tensor) else value)
        about["arrays"].append({"path": path, "member": member, "bfloat16": isinstance(value, torch.Tensor)})
        return None

    about["fields"] = without_arrays(fields, [])
    members = {suffix: image, "json": json.dumps(about).encode()}
    if isinstance(label, int):
        members["cls"] = b"%d" % label
    return b"".join(_member(f"{name}.{ending}", data) for ending, data in (members | arrays).items())


def npy_bytes(array: np.ndarray) -> bytes:
    file = io.BytesIO()
    np.save(file, array, allow_pickle=False)
    return file.getvalue()


def _member(name: str, data: bytes) -> bytes:
    """`tarfile` would take a twentieth of a resizing job's time for the same header."""
    header, ascii_name, size = bytearray(_BLANK), name.encode("ascii"), b"%011o" % len(data)
    header[: len(ascii_name)], header[_SIZE] = ascii_name, size
    header[_CHECKSUM] = b"%06o" % (_BLANK_SUM + sum(ascii_name) + sum(size))
    return b"".join([header, data, bytes(-len(data) % BLOCK)])


def _members(data: bytes) -> Iterator[tuple[str, bytes, int]]:
    """Each member's ending, its content and where the next starts. `tarfile` takes ten times as long."""
    at = 0
    while at < len(data):
        header = data[at : at + BLOCK]
        if header[_MAGIC] != b"ustar":
            raise ValueError("no tar header is where one should be")
        start, size = at + BLOCK, int(header[_SIZE], 8)
        at = start + size + -size % BLOCK
        yield header[_NAME].rstrip(b"\0").decode().partition(".")[2], data[start : start + size], at


def split_record(data: bytes) -> tuple[bytes, "StoredFields"]:
    try:
        _, image, end = next(_members(data))
    except ValueError:
        image, end = b"damaged", 0  # which fails to decode, with the sample's name, as any bad file does
    return image, StoredFields(data[end:])


class StoredFields(Mapping[str, Any]):
    """Read when asked for: most loaders ask for none, and no epoch can change the next one's arrays."""

    def __init__(self, data: bytes) -> None:
        self._data = data
        self.nbytes = len(data)

    def __getitem__(self, name: str) -> Any:
        members, about = self._opened()
        fields = about["fields"]
        for array in about["arrays"]:
            *path, last = array["path"]
            if array["path"][0] == name:
                holder = fields
                for step in path:
                    holder = holder[step]
                value = torch.from_numpy(np.load(io.BytesIO(members[array["member"]]), allow_pickle=False))
                holder[last] = value.bfloat16() if array["bfloat16"] else value
        return fields[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._opened()[1]["fields"])

    def __len__(self) -> int:
        return len(self._opened()[1]["fields"])

    def _opened(self) -> tuple[dict[str, bytes], Any]:
        try:
            members = {ending: content for ending, content, _ in _members(self._data)}
            return members, json.loads(members["json"])
        except (ValueError, KeyError) as error:
            raise DecodeError(f"A sample's fields in a shard are damaged: {error}. Copy it again.") from None
