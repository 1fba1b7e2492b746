"""What one task did. A receipt is stored once the task's shards are, so a job can go on after a kill."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from nbloader.export.values import BOXES, CLASS, Agreement
from nbloader.sources.boxes import Boxes
from nbloader.sources.shards.manifest import Part
from nbloader.sources.shards.places import Places, arrays_in


@dataclass
class Receipt:
    task: int
    read: int = 0
    dropped: int = 0
    failures: dict[str, str] = field(default_factory=dict)  # the reason for each key
    shards: list[Part] = field(default_factory=list)
    agreement: Agreement = field(default_factory=Agreement)
    chose_keys: bool = False
    #: The classes that outputs gave by name. Until all are known, the name at position n is the label -2 - n.
    names: list[str] = field(default_factory=list)

    def encoded(self, places: Places) -> bytes:
        return places.encoded(receipt=np.frombuffer(json.dumps(asdict(self)).encode(), np.uint8))

    def packed_labels(self, labels: list[Any]) -> np.ndarray | Boxes:
        """From the outputs' labels as plain JSON."""
        kind = self.agreement.kinds.get("label", CLASS)
        if kind == BOXES:
            owners = [row for row, label in enumerate(labels) for _ in label["labels"]]
            corners, classes = (
                [each for label in labels for each in label[at]] for at in ("boxes", "labels")
            )
            return Boxes.gathered(len(labels), owners, corners, classes)
        if kind != CLASS:
            return np.array(labels, np.float32)
        self.names = sorted({label for label in labels if isinstance(label, str)})
        codes = {name: -2 - at for at, name in enumerate(self.names)}
        return np.array([codes.get(label, label) for label in labels], np.int64)


def opened_receipt(data: bytes) -> tuple[Receipt, Places]:
    arrays = arrays_in(data)
    content = json.loads(arrays["receipt"].tobytes())
    content["shards"] = [Part(**each) for each in content["shards"]]
    content["agreement"] = Agreement(**content["agreement"])
    return Receipt(**content), Places.of(arrays)


def receipt_name(task: int) -> str:
    return f"receipt-{task:06}.npz"
