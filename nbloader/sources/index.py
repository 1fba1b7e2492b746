"""An Index holds the samples of one split. The loader, the card and the check work from it."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from nbloader.errors import OptionError
from nbloader.sources.boxes import Boxes
from nbloader.sources.columns import TableColumns
from nbloader.sources.mask_files import MaskFiles
from nbloader.sources.notes import Note as Note
from nbloader.storage.listing import Listing, ObjectRef
from nbloader.storage.store import Store

if TYPE_CHECKING:
    import pandas

UNLABELLED = -1


@dataclass(frozen=True, eq=False)
class Index:
    """The samples of one split, in packed arrays with a row for each."""

    store: Store
    objects: Listing  # a row for each sample, in ImageFolder's order or a DataFrame's
    labels: np.ndarray | Boxes  # int64 (n,) for classes; float32 (n,) or (n, k) for targets and tags
    classes: tuple[str, ...] = ()
    split: str | None = None
    notes: tuple[Note, ...] = ()
    extra_fields: tuple[str, ...] = ()  # beyond image, label, key and index; `unpack` gives their values
    columns: Mapping[str, np.ndarray] = field(default_factory=dict)  # the label table's, a value a sample
    weights: np.ndarray | None = None  # float64 (n,): how often each sample is drawn; None for once an epoch
    masks: MaskFiles | None = None
    eight_bit_tiffs: bool = False  # whether its float and 32-bit TIFFs hold levels of 0 to 255
    is_corrected: bool = False  # whether the first release read other samples here, so that its states differ

    def __len__(self) -> int:
        return len(self.objects)

    def key(self, row: int) -> str:
        return self.objects.keys[row]

    def url(self, row: int) -> str:
        return self.store.url(self.key(row))

    def ref(self, row: int) -> ObjectRef:
        return self.objects.ref(row)

    def unpack(self, row: int, data: bytes) -> tuple[bytes, Mapping[str, Any]]:
        """Returns the image's bytes and the extra fields, from what the store read for a sample."""
        return data, {}

    def take(self, rows: np.ndarray) -> "Index":
        return replace(
            self,
            objects=self.objects.take(rows),
            labels=labels_at(self.labels, rows),
            columns=columns_at(self.columns, rows),
            weights=None if self.weights is None else self.weights[rows],
            masks=None if self.masks is None else self.masks.take(rows),
        )

    def with_notes(self, notes: Sequence[Note]) -> "Index":
        return replace(self, notes=(*self.notes, *notes)) if notes else self

    def to_pandas(self) -> "pandas.DataFrame":
        """Returns a row for each sample: key, path, label, class, and then the table's other columns."""
        try:
            import pandas
        except ImportError:
            raise OptionError("to_pandas needs pandas. Run: pip install pandas") from None
        labels, names = self._labels_and_names()
        paths = [self.url(row) for row in range(len(self))]
        frame: dict[str, Any] = {
            "key": list(self.objects.keys),
            "path": paths,
            "label": labels,
            "class": names,
        }
        for name, column in self.columns.items():
            if name not in frame:
                frame[name] = column
            elif not any(column.tolist() == frame[own] for own in ("key", "path", "label", "class")):
                frame[f"table_{name}"] = column
        return pandas.DataFrame(frame)

    def _labels_and_names(self) -> tuple[list[Any], list[Any]]:
        """Returns each sample's label and class name. Boxes and tags give a list of each."""
        if isinstance(self.labels, Boxes):
            boxes = [self.labels.of(row)[1].tolist() for row in range(len(self))]
            return boxes, [[self.classes[number] for number in numbers] for numbers in boxes]
        labels = self.labels.tolist()
        if not self.classes:
            return labels, [None] * len(self)
        if self.labels.ndim > 1:
            return labels, [[self.classes[at] for at in np.flatnonzero(tags > 0)] for tags in self.labels]
        return labels, [None if number == UNLABELLED else self.classes[number] for number in labels]

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the files and their order, wherever they lie. States hold it, so it never changes."""
        digest = hashlib.sha256(self.objects.keys.text)
        digest.update(self.objects.sizes.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


#: The Index of each split. A source without splits has one, under None.
Splits = dict[str | None, Index]


def columns_at(columns: Mapping[str, np.ndarray], rows: np.ndarray) -> Mapping[str, np.ndarray]:
    # Columns that are parsed on first use have a `take` of their own, which parses nothing.
    if hasattr(columns, "take"):
        return cast(TableColumns, columns).take(rows)
    return {name: column[rows] for name, column in columns.items()}


def labels_at(labels: np.ndarray | Boxes, rows: np.ndarray) -> np.ndarray | Boxes:
    return labels.take(rows) if isinstance(labels, Boxes) else labels[rows]
