"""Measures the check's rate, growth and memory, how soon it stops, and what it finds among real photos."""

import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from PIL import Image

import nbloader
from benchmarks.harness import Figure, heavy_photos, interleaved, seconds
from benchmarks.rivals import best_stock, stock_measures
from nbloader.machine import usable_cores
from nbloader.reports.check.duplicates import SKETCH_BYTES, groups_of_copies
from tests.support.images import PHOTOS, encoded, textured, write_files

_EACH = 10  # of each kind of planted fault


def rates(folder):
    whole = nbloader.load(folder)
    count = len(whole.dataset)
    tenth = nbloader.load(folder, limit=count // 10)
    found = interleaved(
        stock_measures(folder)
        | {
            "whole": lambda: seconds(lambda: nbloader.check(whole)),
            "tenth": lambda: seconds(lambda: nbloader.check(tenth)),
        }
    )
    detail = f"{count / found['whole']:.0f} against {best_stock(found):.0f} images/s"
    yield Figure(
        "check, against the stock loader",
        count / found["whole"] / best_stock(found),
        "times",
        1,
        None,
        detail,
    )
    yield Figure("ten times the images", found["whole"] / found["tenth"], "times the time", at_most=12)
    yield Figure("stopping after an interrupt", seconds_to_stop(whole), "s", at_most=1)


def seconds_to_stop(loader, after=0.5):
    threading.Timer(after, os.kill, (os.getpid(), signal.SIGINT)).start()
    start = time.perf_counter()
    try:
        nbloader.check(loader)
        time.sleep(10)
    except KeyboardInterrupt:
        pass
    return time.perf_counter() - start - after


def search_growth():
    """Uses random sketches, since it needs more different images than there are photos to hand."""
    sketches = np.random.default_rng(0).integers(0, 256, (100_000, SKETCH_BYTES), np.uint8)

    def search(count):
        return lambda: seconds(lambda: groups_of_copies(np.arange(count), sketches, np.arange(count)))

    found = interleaved({"all": search(100_000), "tenth": search(10_000)})
    detail = f"{found['all']:.1f} s for 100,000"
    growth = found["all"] / found["tenth"]
    return Figure("near copies among ten times as many", growth, "times the time", at_most=12, detail=detail)


def plant(root):
    """Copies the photos into two splits, with faults. Gives the keys that should be found together."""
    keys = []
    for number, photo in enumerate(sorted(PHOTOS.glob("*/*.jpg"))):
        keys.append(f"{'train' if number % 5 else 'val'}/{photo.parent.name}/{photo.name}")
        (root / keys[-1]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(photo, root / keys[-1])
    originals = iter(np.random.default_rng(0).permutation([key for key in keys if key.startswith("train")]))

    def copy(source, path):
        shutil.copy(source, path)

    def shrink(source, path):
        photo = Image.open(source)
        photo.resize((photo.width * 2 // 5, photo.height * 2 // 5)).save(path, quality=60)

    def cut(source, path):
        path.write_bytes(source.read_bytes()[: source.stat().st_size // 2])

    planted = set()
    faults = [
        ("broken", cut),
        ("duplicate", copy),
        ("near_duplicate", shrink),
        ("leak", copy),
        ("leak", shrink),
    ]
    for kind, write in faults * _EACH:
        original = str(next(originals))
        key = original.replace(".jpg", "-2.jpg").replace("train", "val" if kind == "leak" else "train", 1)
        write(root / original, root / key)
        planted.add((kind, frozenset([key] if kind == "broken" else [key, original])))
    return planted


def recall():
    with tempfile.TemporaryDirectory() as root:
        planted = plant(Path(root))
        report = nbloader.check(nbloader.load_splits(root))
    kinds = ("broken", "duplicate", "near_duplicate", "leak", "conflict")
    found = {
        (finding.kind, frozenset(item.key for item in group))
        for finding in report.findings
        if finding.kind in kinds
        for group in finding.groups
    }
    yield Figure("planted faults found", len(found & planted), f"of {len(planted)}", at_least=len(planted))
    others = [sorted(keys) for _, keys in found - planted]
    yield Figure("other files or pairs flagged", len(others), "", detail=str(others or ""))


PEAK_MEMORY = """
import resource, sys, nbloader
loader = nbloader.load(sys.argv[1])
nbloader.preview(nbloader.load(sys.argv[2]))
before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
getattr(nbloader, sys.argv[3])(loader)
print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024)
"""


def memory():
    """Gives the growth of a new process's peak, after a preview of one small image has loaded the code."""
    with tempfile.TemporaryDirectory() as root:
        large = encoded(textured(0, (4000, 3000)), "PNG", compress_level=1)
        write_files(
            root, {f"large/{at}.png": large + bytes([at]) for at in range(16)} | {"small/a.png": textured(0)}
        )
        for name in ("preview", "check"):
            command = [sys.executable, "-c", PEAK_MEMORY, f"{root}/large", f"{root}/small", name]
            growth = float(subprocess.run(command, capture_output=True, check=True).stdout)
            most = 200 * (usable_cores() if name == "check" else 1)
            yield Figure(f"memory for a {name} of sixteen 12-megapixel PNGs", growth, "MB", at_most=most)


def run():
    yield from rates(heavy_photos())
    yield search_growth()
    yield from recall()
    yield from memory()
