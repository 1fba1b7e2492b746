"""The one function for a shard, which both engines run: a stretch of the source, from reading to writing."""

import math
import traceback
from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from nbloader.errors import DecodeError, NbloaderError, TransformError
from nbloader.export.options import Settings
from nbloader.export.outputs import Function, Output, inputs, outputs_of
from nbloader.export.receipts import Receipt, receipt_name
from nbloader.export.values import Agreement
from nbloader.sources.index import Index
from nbloader.sources.shards.manifest import Part
from nbloader.sources.shards.places import Places
from nbloader.sources.shards.records import END_OF_SHARD
from nbloader.storage.packed import PackedStrings
from nbloader.storage.store import Store
from nbloader.transforms.failures import UserCodeError

MOST_SAMPLES_A_TASK = 4096
SKIPPABLE = (DecodeError, UserCodeError)

#: Is told the position of each sample that is begun, so that a crash can be put down to it.
Entering = Callable[[int], object]


class Order(Protocol):
    """What an engine hands to a worker."""

    def key_at(self, position: int) -> str: ...

    def run(self, work: "Work", entering: Entering) -> Any: ...


@dataclass(frozen=True)
class Work:
    """What all the tasks of a job share. It goes to each worker once."""

    function: Function
    destination: Store
    settings: Settings
    skips: bool

    def __call__(self, order: Order, entering: Entering = lambda position: None) -> Any:
        try:
            return order.run(self, entering)
        except NbloaderError:
            raise
        except Exception:  # not every exception survives the way back from a worker
            raise TransformError(f"A task of the job failed.\n{traceback.format_exc()}") from None


@dataclass(frozen=True)
class Task:
    number: int
    first: int  # the place of its first sample in the whole source
    index: Index
    agreement: Agreement  # as far as the trial has shown it

    def key_at(self, position: int) -> str:
        return self.index.key(position)

    def run(self, work: Work, entering: Entering) -> bytes:
        """Returns its receipt. Names and bytes depend on the task alone, so it is safe to run it twice."""
        receipt = Receipt(self.number, read=len(self.index), agreement=deepcopy(self.agreement))
        writer = _ShardWriter(work, receipt, self.index.split)
        for source in inputs(self.index):
            entering(source.row)
            try:
                outputs = outputs_of(work.function, source, self.first + source.row, work.settings)
            except SKIPPABLE as error:
                if not work.skips:
                    raise
                receipt.failures[source.key] = reason_of(error)
                continue
            receipt.dropped += not outputs
            for output in outputs:
                writer.add(output)
        entering(-1)
        data = receipt.encoded(writer.close())
        work.destination.write(receipt_name(self.number), data)
        return data


def reason_of(error: NbloaderError) -> str:
    return (error.args[-1] if isinstance(error, UserCodeError) else str(error).partition(". Mend")[0])[:500]


class _ShardWriter:
    def __init__(self, work: Work, receipt: Receipt, split: str | None) -> None:
        self._work, self._receipt, self._split = work, receipt, split
        self._records: list[bytes] = []
        self._size = 0
        self._keys: list[str] = []
        self._labels: list[Any] = []
        self._spans: list[tuple[int, int, int]] = []

    def add(self, output: Output) -> None:
        self._receipt.agreement.admit(output.kinds, dict.fromkeys(output.kinds, output.key))
        self._receipt.chose_keys |= output.chose_key
        size = len(output.record)
        if self._size + size + len(END_OF_SHARD) > self._work.settings.shard_size:
            self._write()
        self._spans.append((len(self._receipt.shards), self._size, size))
        self._keys.append(output.key)
        self._labels.append(output.label)
        self._records.append(output.record)
        self._size += size

    def close(self) -> Places:
        self._write()
        shards, starts, sizes = np.array(self._spans, np.int64).reshape(-1, 3).T.copy()
        labels = self._receipt.packed_labels(self._labels)
        return Places(PackedStrings.of(self._keys), shards.astype(np.int32), starts, sizes, labels)

    def _write(self) -> None:
        if self._records:
            shards, count = self._receipt.shards, len(self._records)
            name = f"{self._split or 'shard'}-{self._receipt.task:06}-{len(shards):03}.tar"
            data = b"".join([*self._records, END_OF_SHARD])
            self._records, self._size = [], 0
            self._work.destination.write(name, data)
            shards.append(Part(name, len(data), count, self._split))


def samples_a_task(total: int, workers: int) -> int:
    """Both the tasks' length and their number grow with the data: few small shards, and no idle core."""
    return min(math.ceil(2 * math.sqrt(total)), math.ceil(total / workers), MOST_SAMPLES_A_TASK)


def task_count(indexes: list[Index], length: int) -> int:
    return sum(math.ceil(len(index) / length) for index in indexes)


def tasks(indexes: list[Index], length: int, done: set[int], agreement: Agreement) -> Iterator[Task]:
    """Those that are not done. None spans two splits."""
    number = before = 0
    for index in indexes:
        for start in range(0, len(index), length):
            if number not in done:
                rows = np.arange(start, min(start + length, len(index)))
                yield Task(number, before + start, portable(index, rows), agreement)
            number += 1
        before += len(index)


def portable(index: Index, rows: np.ndarray) -> Index:
    """Some samples, without what is long and of no use to a worker."""
    return replace(index.take(rows), notes=(), classes=())
