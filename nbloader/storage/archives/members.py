"""The members of an archive as a listing, and the limits on them.

A member's version says where its bytes lie. So reading one needs no table, and a worker is sent none.
"""

import struct
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from enum import IntEnum
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from nbloader.errors import SourceError
from nbloader.storage.listing import VERSION_BYTES, Listing, PackedStrings

MOST_MEMBERS = 10_000_000
LARGEST_MEMBER = 2 * 10**9
#: Blank masks shrink a thousandfold, so the ratio counts only for what is also large.
MOST_EXPANSION, FREE_EXPANSION_BYTES = 200, 256 * 10**6

COPY_AGAIN = "Download or copy it again."
UNPACK = "Unpack it, and name the folder that it makes."

_VERSION = struct.Struct("<QII")
_VERSIONS = np.dtype([("start_and_storage", "<u8"), ("length", "<u4"), ("checksum", "<u4")])


class Storage(IntEnum):
    """How a member's bytes are kept. From ENCRYPTED on, they cannot be read."""

    PLAIN = 0  # in a tar, with no header or checksum
    STORED = 1
    DEFLATED = 2
    BZIP2 = 3
    LZMA = 4
    ENCRYPTED = 16
    UNKNOWN_COMPRESSION = 17
    TOO_LARGE = 18
    EXPANDS_TOO_FAR = 19
    SPARSE = 20


#: The cause and the fix for each kind of member that cannot be read.
FAULTS = {
    Storage.ENCRYPTED: ("it is encrypted", "Unpack the archive with its password, and name that folder."),
    Storage.UNKNOWN_COMPRESSION: (
        "its compression, such as Deflate64 or Zstandard, is not supported",
        "Unpack the archive with 7-Zip and name that folder, or zip it again with deflate.",
    ),
    Storage.TOO_LARGE: (
        f"it is larger than {LARGEST_MEMBER // 10**9}GB, the limit for a member",
        "Unpack the archive, and name that folder.",
    ),
    Storage.EXPANDS_TOO_FAR: (
        f"it expands more than {MOST_EXPANSION} times to over {FREE_EXPANSION_BYTES // 10**6}MB, the limit "
        "for a member",
        "If you trust the archive, unpack it and name that folder.",
    ),
    Storage.SPARSE: ("it is a sparse file", "Make the archive again without tar's --sparse."),
}


class Member(NamedTuple):
    """One file in an archive."""

    key: str
    size: int  # once it is unpacked
    start: int
    length: int  # of its bytes in the archive, with a zip's header
    storage: int
    checksum: int  # a zip's CRC-32; in a tar, one of the archive's version

    @property
    def version(self) -> bytes:
        return _VERSION.pack(self.start << 8 | self.storage, min(self.length, 2**32 - 1), self.checksum)

    @classmethod
    def of(cls, key: str, size: int, version: bytes) -> "Member":
        both, length, checksum = _VERSION.unpack(version)
        return cls(key, size, both >> 8, length, both & 0xFF, checksum)


@dataclass(frozen=True, eq=False)
class Members:
    """All that an archive holds."""

    listing: Listing  # in order of key
    links: PackedStrings  # the names of links, which are not followed
    repeated: PackedStrings  # the names that several members have; the listing has the last of each

    #: The arrays that `of` takes.
    ARRAYS = (
        *("keys_text", "keys_offsets", "sizes", "versions"),
        *("links_text", "links_offsets", "repeated_text", "repeated_offsets"),
    )

    @classmethod
    def of(cls, arrays: Mapping[str, np.ndarray]) -> "Members":
        listing = Listing(strings_in(arrays, "keys"), arrays["sizes"], arrays["versions"])
        return cls(listing, strings_in(arrays, "links"), strings_in(arrays, "repeated"))


def member_arrays(members: list[Member], links: list[str]) -> tuple[dict[str, np.ndarray], list[int]]:
    """Returns the arrays of `Members`, and for each of its rows the position in `members`."""
    order = sorted(range(len(members)), key=lambda at: members[at].key)
    replaced = {at for at, after in pairwise(order) if members[at].key == members[after].key}
    order = [at for at in order if at not in replaced]
    versions = np.frombuffer(b"".join([members[at].version for at in order]), np.uint8)
    arrays = {
        **string_arrays("keys", [members[at].key for at in order]),
        **string_arrays("links", sorted(links)),
        **string_arrays("repeated", sorted({members[at].key for at in replaced})),
        "sizes": np.array([min(members[at].size, 2**62) for at in order], np.int64),
        "versions": versions.reshape(-1, VERSION_BYTES),
    }
    return arrays, order


def starts_of(listing: Listing) -> np.ndarray:
    return (_fields_of(listing)["start_and_storage"] >> np.uint64(8)).astype(np.int64)


def storage_of(listing: Listing) -> np.ndarray:
    return _fields_of(listing)["start_and_storage"].astype(np.uint8)


def _fields_of(listing: Listing) -> np.ndarray:
    return np.ascontiguousarray(listing.versions).view(_VERSIONS)[:, 0]


def string_arrays(name: str, strings: Iterable[str]) -> dict[str, np.ndarray]:
    packed = PackedStrings.of(strings)
    return {f"{name}_text": np.frombuffer(packed.text, np.uint8), f"{name}_offsets": packed.offsets}


def strings_in(arrays: Mapping[str, np.ndarray], name: str) -> PackedStrings:
    return PackedStrings(arrays[f"{name}_text"].tobytes(), arrays[f"{name}_offsets"])


def key_for(name: str) -> str:
    """Returns a member's key. It has no `.` or `..`, as after unpacking, so it never leads outside."""
    if name.startswith((".", "/")) or "/." in name or "//" in name:
        return "/".join(part for part in name.split("/") if part not in ("", ".", ".."))
    return name


def expands_too_far(packed: int, unpacked: int) -> bool:
    return unpacked > max(FREE_EXPANSION_BYTES, MOST_EXPANSION * packed)


def too_many_members(url: str) -> SourceError:
    return SourceError(
        f"{url} has more than {MOST_MEMBERS:,} members, the limit for one archive. Split it into shards."
    )
