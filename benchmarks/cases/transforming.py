"""transform_dataset: the local engine's speed, and how its time and memory grow."""

import shutil
import tempfile
import tracemalloc
from pathlib import Path

from PIL import Image

from benchmarks.harness import Figure, heavy_photos, seconds
from nbloader import transform_dataset  # here, so that no timing holds this process's import of torch
from nbloader.machine import usable_cores

SIDE, QUALITY = 256, 95
SAMPLES_A_CORE = 7500  # a worker takes seconds to start, and the local figure includes them


def resizing():
    """Made here, so that it goes to the workers by value, as a cell's function does."""
    return lambda sample: {"image": sample["image"].resize((SIDE, SIDE))}


def linked(photos, folder, count):
    """`count` files, as links to the photos in turn."""
    for number in range(count):
        photo = photos[number % len(photos)]
        (folder / photo.parent.name).mkdir(parents=True, exist_ok=True)
        (folder / photo.parent.name / f"{number:07}.jpg").symlink_to(photo)
    return folder


def pillow_rate(photos, dest):
    def loop():
        for number, path in enumerate(photos):
            Image.open(path).convert("RGB").resize((SIDE, SIDE)).save(dest / f"{number}.jpg", quality=QUALITY)

    dest.mkdir(exist_ok=True)
    return len(photos) / seconds(loop)


def job_seconds(source, dest, **options):
    shutil.rmtree(dest, ignore_errors=True)
    return seconds(lambda: transform_dataset(source, resizing(), dest, quality=QUALITY, **options))


def local_figures(photos, folder):
    cores = usable_cores()
    count = SAMPLES_A_CORE * cores
    many, few = linked(photos, folder / "many", count), linked(photos, folder / "few", count // 10)
    before = pillow_rate(photos[::2], folder / "plain")
    long, short = job_seconds(many, folder / "out"), job_seconds(few, folder / "out")
    plain = (before + pillow_rate(photos[::2], folder / "plain")) / 2
    detail = f"{count / long:,.0f} img/s with start-up, against {plain:,.0f}, on {cores} cores"
    yield Figure("local engine against a Pillow loop", count / long / plain, "x", 0.85 * cores, detail=detail)
    detail = f"{long:.1f} s for {count:,}, {short:.1f} s for {count // 10:,}"
    yield Figure("time for ten times the samples", long / short, "x", at_most=11, detail=detail)


def memory_figure(photos, folder):
    def peak(source):
        tracemalloc.start()  # it follows NumPy's arrays too
        result = transform_dataset(source, lambda sample: sample, folder / "kept", overwrite=True)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, result.read

    (small, few), (large, many) = (peak(linked(photos, folder / str(n), n)) for n in (1000, 10000))
    detail = (
        f"peaks of {small / 1e6:.1f} and {large / 1e6:.1f} MB; a photo has {photos[0].stat().st_size:,} bytes"
    )
    return Figure(
        "driver's memory for each further sample",
        (large - small) / (many - few),
        "B",
        at_most=500,
        detail=detail,
    )


def run():
    photos = sorted(heavy_photos().glob("*/*.jpg"))
    with tempfile.TemporaryDirectory() as folder:
        yield from local_figures(photos, Path(folder))
        yield memory_figure(photos, Path(folder))
