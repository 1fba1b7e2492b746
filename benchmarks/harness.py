"""What the benchmarks share: photos, interleaved rounds, and figures with their targets."""

import shutil
import statistics
import time
from dataclasses import dataclass
from pathlib import Path

from PIL import Image

from tests.support.images import PHOTOS

WORK = Path(__file__).parents[1] / "build" / "bench"
ROUNDS = 5


@dataclass
class Figure:
    name: str
    value: float
    unit: str
    at_least: float | None = None
    at_most: float | None = None
    detail: str = ""

    @property
    def met(self):
        return (self.at_least is None or self.value >= self.at_least) and (
            self.at_most is None or self.value <= self.at_most
        )

    def __str__(self):
        bounds = [("at least", self.at_least), ("at most", self.at_most)]
        target = "".join(f" [{word} {bound:g}]" for word, bound in bounds if bound is not None)
        verdict = "" if self.met else " MISSED"
        return f"{self.name}: {self.value:,.2f} {self.unit}{target}{verdict}  {self.detail}".rstrip()


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def interleaved(measures, rounds=ROUNDS):
    """The median of each {name: function}, taking turns so that the machine's drift falls on all alike."""
    results = {name: [] for name in measures}
    for _ in range(rounds):
        for name, measure in measures.items():
            results[name].append(measure())
    return {name: statistics.median(values) for name, values in results.items()}


def epoch_rate(loader):
    """Images a second over one whole pass, its start included."""
    start = time.perf_counter()
    count = sum(len(batch[0]) for batch in loader)
    return count / (time.perf_counter() - start)


def made_photos(name, count, save):
    """A folder of `count` files in class folders, made once with `save(photo, path)`."""
    if PHOTOS is None:
        raise SystemExit("Name a folder of JPEG photos in class folders: make bench PHOTOS=...")
    folder, unfinished = WORK / f"{name}-{count}", WORK / "unfinished"
    if not folder.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        photos, paths = sorted(PHOTOS.glob("*/*.jpg")), []
        photos = photos[:: max(len(photos) // count, 1)]
        for number in range(count):
            photo = photos[number % len(photos)]
            paths.append(unfinished / photo.parent.name / f"{number:06}.jpg")
            paths[-1].parent.mkdir(parents=True, exist_ok=True)
            if number < len(photos):
                save(Image.open(photo).convert("RGB"), paths[-1])
            else:
                shutil.copy(paths[number % len(photos)], paths[-1])
        unfinished.rename(folder)
    return folder


def heavy_photos(count=2048):
    """The photos saved at quality 96 without chroma subsampling, which cost about what ImageNet's do."""
    return made_photos("heavy", count, lambda photo, path: photo.save(path, quality=96, subsampling=0))
