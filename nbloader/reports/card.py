"""The summary that a load shows: what was found, what a batch holds, and how it is made."""

from collections.abc import Mapping
from typing import cast

import numpy as np

from nbloader.delivery.batches import apply_batch_transform
from nbloader.errors import BatchError
from nbloader.formatting import byte_size, counted, printable
from nbloader.loader.dataset import ImageDataset
from nbloader.loader.loader import Loader
from nbloader.options.serialize import variables_for
from nbloader.randomness import seeded_globals
from nbloader.reports import markup
from nbloader.reports.gathering import HOST_DEVICES
from nbloader.reports.shapes import shapes
from nbloader.sources.boxes import Boxes
from nbloader.sources.index import Index, Note

_CLASSES_IN_VIEW = 12
_CLASSES_FOLDED = 240
_ITEMS_IN_TEXT = 3
_TRIAL_SAMPLES = 2


class Card:
    """Reads the loaders once, when made, and does not keep them alive. `name` is their variable's."""

    def __init__(self, loaders: Mapping[str | None, Loader], name: str | None = None) -> None:
        indexes = [_dataset(loader).index for loader in loaders.values()]
        main = loaders.get("train", next(iter(loaders.values())))
        self.source = indexes[0].store.root
        self.count = sum(map(len, indexes))
        self.bytes = sum(int(index.objects.sizes.sum()) for index in indexes)
        self.classes = _class_counts(indexes)
        self.notes = list({note.text: note for index in indexes for note in index.notes}.values())
        self._labels = _about_labels(indexes[0], self.classes)
        self._facts = {
            "Splits" if len(loaders) > 1 else "Variable" if name else "Epoch": _about_splits(loaders, name)
        }
        try:
            self._facts["Batch"] = [_about_batch(main)]
        except BatchError as error:  # the dataset is still of use, and the transform can be changed
            self.notes.append(Note(str(error), warning=True))
        if not len(main):
            why = "drop_last leaves no batch, as there are fewer images than batch_size. Lower batch_size."
            self.notes.append(Note(why, warning=True))
        self._facts |= _about_steps(main) | {"Cache": main.describe_caches() or ["off"]}

    def __repr__(self) -> str:
        facts = dict(self._facts)
        if self.classes:
            first = [f"{name} {count:,}" for name, count in self.classes[:_CLASSES_IN_VIEW]]
            more = len(self.classes) - len(first)
            facts = {"Classes": [", ".join(first) + (f" and {more:,} more" if more else "")]} | facts
        lines = [f"{self.source}: {', '.join(self._totals())}"]
        for name, values in facts.items():
            lines += [f"  {name if at == 0 else '':<8} {value}" for at, value in enumerate(values)]
        for note in self.notes:
            items = [str(note.keys[at]) for at in range(min(len(note.keys), _ITEMS_IN_TEXT))]
            listed = f" ({', '.join(items)}{', ...' * (len(note.keys) > len(items))})" if items else ""
            lines.append(f"  {'Warning' if note.warning else 'Note':<8} {note.text}{listed}")
        return "\n".join(map(printable, lines))

    def _repr_html_(self) -> str:
        rows = [("Classes", self._class_bars())] if self.classes else []
        for name, values in self._facts.items():
            show = markup.code if name == "Batch" else str
            rows.append((name, markup.join(*(markup.tag("div", show(value)) for value in values))))
        notes = [
            markup.note(note.text, note.keys, markup.WARNING if note.warning else markup.NEUTRAL)
            for note in self.notes
        ]
        return str(markup.panel(markup.heading(self.source, *self._totals()), markup.facts(rows), *notes))

    def _totals(self) -> list[str]:
        return [counted(self.count, "image"), byte_size(self.bytes), self._labels]

    def _class_bars(self) -> markup.Html:
        rows = [(name, count, f"{count:,}") for name, count in self.classes[:_CLASSES_FOLDED]]
        most = max(count for _, count in self.classes)
        first, rest = markup.bars(rows[:_CLASSES_IN_VIEW], most), rows[_CLASSES_IN_VIEW:]
        if not rest:
            return first
        unlisted = len(self.classes) - len(rows)
        end = markup.muted(f"and {unlisted:,} more, in dataset.classes") if unlisted else ""
        summary = f"{len(self.classes) - _CLASSES_IN_VIEW:,} more"
        return markup.join(first, markup.folded(summary, markup.bars(rest, most), end))


def _class_counts(indexes: list[Index]) -> list[tuple[str, int]]:
    """Each class with its number of images, or of boxes, over all splits."""
    classes, has_boxes = indexes[0].classes, isinstance(indexes[0].labels, Boxes)
    counts = np.zeros(len(classes), np.int64)
    for index in indexes:
        labels = index.labels.labels if isinstance(index.labels, Boxes) else index.labels
        if labels.dtype.kind != "i":
            return []
        counts += np.bincount(labels[labels >= 0], minlength=len(classes))
    return list(zip(classes, counts.tolist(), strict=True))[has_boxes:]


def _about_labels(index: Index, classes: list[tuple[str, int]]) -> str:
    about = counted(len(classes), "class", "classes")
    if isinstance(index.labels, Boxes):
        return f"{counted(sum(count for _, count in classes), 'box', 'boxes')} in {about}"
    if index.labels.dtype.kind == "f":
        return counted(int(np.prod(index.labels.shape[1:])), "float target")
    return about if classes else "no labels"


def _about_splits(loaders: Mapping[str | None, Loader], name: str | None) -> list[str]:
    lines = []
    for split, loader in loaders.items():
        variables = (
            [each for each, its in variables_for(loaders, name).items() if its == split] if name else []
        )
        called = " = ".join(variables) or split
        sizes = f"{counted(len(_dataset(loader)), 'image')} in {counted(len(loader), 'batch', 'batches')}"
        lines.append(f"{called}: {sizes}" if called else sizes)
    return lines


def _about_batch(loader: Loader) -> str:
    spec = loader.spec
    size = min(spec.batch_size, len(_dataset(loader)))
    # A few samples tell the shapes, unless the user's own code makes the batch, or it may come out short.
    is_plain = not (spec.collate_fn or spec.batch_transform or spec.on_error == "skip")
    steps = " ".join(_dataset(loader).pipeline.transform.stages)
    may_differ = not (_dataset(loader).has_boxes or "Crop" in steps)  # then more are tried, to warn of that
    tried = min(size, _TRIAL_SAMPLES * (4 if may_differ else 1)) if is_plain else size
    batch, transform = loader.sample_batch(tried), loader.prefetcher.batch_transform
    if transform and spec.device not in HOST_DEVICES:
        return f"{shapes(batch, (tried, size))}, before batch_transform"
    if transform:
        with seeded_globals(0):
            batch = apply_batch_transform(transform, batch)
    return shapes(batch, (tried, size))


def _dataset(loader: Loader) -> ImageDataset:
    return cast(ImageDataset, loader.dataset)


def _about_steps(loader: Loader) -> dict[str, list[str]]:
    pipeline = _dataset(loader).pipeline.transform
    steps = {"Fused": pipeline.fused, "Unfused": pipeline.unfused}
    return {name: [" → ".join(names)] for name, names in steps.items() if names}
