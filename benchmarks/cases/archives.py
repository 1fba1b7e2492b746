"""A local zip and tar against the same folder, and how opening one grows with its members."""

import tempfile
import tracemalloc
import zipfile
from functools import partial
from pathlib import Path

import nbloader
from benchmarks.harness import Figure, epoch_rate, heavy_photos, interleaved, seconds
from tests.support.archives import write_tar, write_zip
from tests.support.stores import files_in

FEW, MANY = 5_000, 50_000


def rates(work):
    folder = heavy_photos()
    files = files_in(folder)
    sources = {
        "folder": folder,
        "zip": write_zip(work / "stored.zip", files),
        "deflated zip": write_zip(work / "deflated.zip", files, zipfile.ZIP_DEFLATED),
        "tar": write_tar(work / "photos.tar", files),
    }
    loaders = {name: nbloader.load(source, cache="off") for name, source in sources.items()}
    measured = interleaved({name: partial(epoch_rate, loader) for name, loader in loaders.items()}, rounds=11)
    of_folder = measured.pop("folder")
    for name, rate in measured.items():
        detail = f"{rate:,.0f} against {of_folder:,.0f} images/s"
        yield Figure(f"a local {name}", 100 * rate / of_folder, "% of the folder's rate", 90, detail=detail)


def first_opening(source):
    """With no saved index."""
    with tempfile.TemporaryDirectory() as cache:
        return seconds(lambda: nbloader.load(source, cache_dir=cache))


def peak_memory(source):
    tracemalloc.start()
    first_opening(source)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def growth(work):
    for kind, write in {"zip": write_zip, "tar": write_tar}.items():
        few, many = (
            write(
                work / f"of{count}members.{kind}", {f"class{n % 100}/{n:07}.jpg": b"" for n in range(count)}
            )
            for count in (FEW, MANY)
        )
        times = interleaved({source: partial(first_opening, source) for source in (few, many)}, rounds=3)
        name, detail = f"ten times the members of a {kind}", f"{times[few]:.2f} s and {times[many]:.2f} s"
        yield Figure(name, times[many] / times[few], "times the time", at_most=12, detail=detail)
        small, large = peak_memory(few), peak_memory(many)
        detail = f"{small / 1e6:.0f} MB and {large / 1e6:.0f} MB at the peak"
        yield Figure(name, large / small, "times the memory", at_most=12, detail=detail)


def run():
    with tempfile.TemporaryDirectory() as work:
        yield from rates(Path(work))
        yield from growth(Path(work))
