"""The function on a few samples before the job, so that a mistake shows in seconds."""

import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbloader.decode.image import EncodedImage
from nbloader.errors import NbloaderError
from nbloader.export.outputs import Input, Output, inputs, outputs_of
from nbloader.export.tasks import SKIPPABLE, Entering, Work, portable, reason_of
from nbloader.export.values import Agreement, plain_label
from nbloader.sources.index import Index
from nbloader.sources.shards.records import split_record

_ENOUGH, _MOST = 8, 32  # it goes on beyond enough while nothing has come out
_PATIENCE_SECONDS = 5.0
_MOST_SHOWN = 7
_THUMBNAIL_SIDE = 232


class Shown(NamedTuple):
    pixels: np.ndarray  # a thumbnail, HWC uint8
    label: Any  # plain JSON, with boxes in the thumbnail's pixels
    size: tuple[int, int]  # of the image itself


class Tried(NamedTuple):
    key: str
    seconds: float
    outputs: int
    bytes: int
    failure: str = ""
    shown: tuple[Shown, ...] = ()  # in a dry run: the input, then the first of its outputs


@dataclass
class Findings:
    tried: list[Tried] = field(default_factory=list)
    agreement: Agreement = field(default_factory=Agreement)


@dataclass(frozen=True)
class Trial:
    samples: list[Index]  # of one sample each

    @classmethod
    def of(cls, indexes: list[Index]) -> "Trial":
        """Spread over the whole source, the first few too, since sources are sorted by split and class."""
        ends = np.cumsum([len(index) for index in indexes])
        count = min(int(ends[-1]), _MOST)
        places = np.linspace(0, ends[-1] - 1, count).round().astype(np.int64)
        samples = []
        for at in sorted(range(count), key=lambda at: at % max(count // _ENOUGH, 1)):
            split = int(np.searchsorted(ends, places[at], "right"))
            samples.append(portable(indexes[split], places[[at]] - ends[split] + len(indexes[split])))
        return cls(samples)

    def key_at(self, position: int) -> str:
        return self.samples[position].key(0)

    def run(self, work: Work, entering: Entering) -> Findings:
        findings, errors = Findings(), list[NbloaderError]()
        for position, index in enumerate(self.samples):
            entering(position)
            (source,) = inputs(index)
            began = time.perf_counter()  # a job reads ahead, so it does not wait for each read as this does
            try:
                outputs = outputs_of(work.function, source, position, work.settings)
            except SKIPPABLE as error:
                if not work.skips:
                    raise
                errors.append(error)
                findings.tried.append(Tried(source.key, time.perf_counter() - began, 0, 0, reason_of(error)))
                continue
            seconds, size = time.perf_counter() - began, sum(len(output.record) for output in outputs)
            shown = _shown(source, outputs) if work.settings.dry_run else ()
            findings.tried.append(Tried(source.key, seconds, len(outputs), size, shown=shown))
            for output in outputs:
                findings.agreement.admit(output.kinds, dict.fromkeys(output.kinds, output.key))
            is_late = sum(each.seconds for each in findings.tried) > _PATIENCE_SECONDS
            if is_late or (position + 1 >= _ENOUGH and findings.agreement.kinds):
                break
        if len(errors) == len(self.samples):  # that is a mistake, and skipping would hide it for hours
            raise errors[0]
        return findings


def _shown(source: Input, outputs: list[Output]) -> tuple[Shown, ...]:
    pictures = [(source.picture, plain_label(source.label())[0])] + [
        (EncodedImage(output.key, split_record(output.record)[0]), output.label)
        for output in outputs[:_MOST_SHOWN]
    ]
    shown = []
    for picture, label in pictures:
        thumbnail = picture.thumbnail(_THUMBNAIL_SIDE)
        if isinstance(label, dict):
            label = label | {"boxes": np.array(label["boxes"]) * thumbnail.width / picture.size[0]}
        shown.append(Shown(np.array(thumbnail), label, picture.size))
    return tuple(shown)
