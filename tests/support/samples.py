"""Runs one encoded image through a compiled transform, as the pipeline does."""

from contextlib import nullcontext

from nbloader.randomness import seeded_globals
from nbloader.sample import FieldKind, Sample
from nbloader.sources.boxes import Boxes
from nbloader.timing import StageTimer
from nbloader.transforms import compiler


def target_on(image, corners, labels, **about):
    return Boxes.gathered(1, [0] * len(labels), corners, labels, **about).target(0, image)


class CompiledTransform(compiler.CompiledTransform):
    def run(self, image, seed, target=None):
        return transformed(self, image, seed, target)


def transformed(transform, image, seed, target=None):
    """Returns the finished image and its boxes."""
    fields, kinds = {"image": image}, {"image": FieldKind.IMAGE}
    if target is not None:
        fields["label"], kinds["label"] = target, FieldKind.BOXES
    sample, timer = Sample(0, image.name, seed, url=image.name, fields=fields, kinds=kinds), StageTimer()
    transform.apply_head(sample, timer)
    if transform.needs_workers:
        with nullcontext() if seed is None else seeded_globals(seed):
            transform.apply_unfused(sample, timer)
    transform.apply_tail(sample, timer)
    return sample.fields["image"], sample.fields.get("label")
