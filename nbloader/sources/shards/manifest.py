"""The manifest: the file that makes a written data set whole, and says what it holds."""

import json
from bisect import bisect_left
from dataclasses import asdict, dataclass
from typing import Any

from nbloader.errors import SourceError
from nbloader.options.spec import SPLITS
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.store import Store

FORMAT = "nbloader-shards"
VERSION = 1
MANIFEST = "nbloader-manifest.json"
#: Written before anything else. Without a manifest beside it, the data set is unfinished.
JOB = "nbloader-job.json"


@dataclass(frozen=True)
class Part:
    """A shard, or a file of the index."""

    name: str
    bytes: int
    samples: int
    split: str | None


@dataclass(frozen=True)
class Manifest:
    classes: list[str]
    fields: dict[str, str | None]  # the kind of each: of the label, and of all beyond image and key
    shards: list[Part]
    index: list[Part]
    counts: dict[str, int]  # of the source's samples: read, dropped and failed
    file_ids: list[int | None]  # for boxes, the label file's own id of each class

    def encoded(self) -> bytes:
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1).encode()

    @classmethod
    def read(cls, store: Store, ref: ObjectRef) -> "Manifest":
        """Entries that it does not know are passed over, so that version 1 can gain some."""
        try:
            content = json.loads(store.read(ref))
            if content["format"] != FORMAT:
                raise ValueError(f"its format is not {FORMAT}")
            if content["version"] != VERSION:
                raise SourceError(
                    f"{store.root} has format version {content['version']!r:.20}, and this nbloader reads "
                    f"{VERSION}. Upgrade nbloader."
                )
            shards, index = ([_part(each) for each in content[name]] for name in ("shards", "index"))
            classes, file_ids = list(map(str, content["classes"])), list(content["file_ids"])
            return cls(classes, dict(content["fields"]), shards, index, dict(content["counts"]), file_ids)
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise damaged(store, f"{MANIFEST} cannot be understood ({error!r:.100})") from None


def _part(content: dict[str, Any]) -> Part:
    if content["split"] not in (None, *SPLITS):
        raise ValueError(f"there is no split {content['split']}")
    return Part(str(content["name"]), int(content["bytes"]), int(content["samples"]), content["split"])


def listed(listing: Listing, key: str) -> ObjectRef | None:
    row = bisect_left(listing.keys, key)
    return listing.ref(row) if row < len(listing) and listing.keys[row] == key else None


def damaged(store: Store, how: str) -> SourceError:
    return SourceError(
        f"The data set in {store.root} is damaged: {how}. Copy all of it again, or write it anew with "
        "transform_dataset and overwrite=True."
    )
