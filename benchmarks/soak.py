"""Counts what goes wrong through faults, interrupts and resumes: python -m benchmarks.soak [samples]

Samples come from MinIO at 30 ms with 10% of requests broken, and no cache. Each is compared with the same
epoch from the folder.
"""

import gc
import json
import math
import os
import random
import signal
import statistics
import sys
import tempfile
import threading
import time
import zlib
from collections import Counter
from pathlib import Path

import psutil

import nbloader
from benchmarks.harness import Figure, heavy_photos
from tests.support.fault_proxy import delaying_proxy
from tests.support.images import PHOTOS, write_classes
from tests.support.offline import go_offline
from tests.support.s3_server import S3Server

SAMPLES = 100_000
OBJECTS = 2048
FAULT_SHARE = 0.1
OPTIONS = {"seed": 0, "cache": "off", "fields": ("image", "key")}


def digests(batch):
    return [(key, zlib.crc32(image.contiguous().numpy())) for image, key in zip(*batch, strict=True)]


class Training:
    """A loop that saves a checkpoint with each step, and goes on from the last one after Ctrl-C."""

    def __init__(self, source, endpoint):
        self._load = lambda: nbloader.load(source, endpoint=endpoint, **OPTIONS)
        self._loader = self._load()
        self.interrupts = 0

    def epoch(self, interrupt_after=None):
        """What one epoch delivered, and the seconds that it took."""
        steps, began = [(json.dumps(self._loader.state_dict()), [])], time.perf_counter()
        if interrupt_after is None:
            self._train(steps)
        else:
            self._train_until_interrupted(steps, interrupt_after)
            if self.interrupts % 2:  # as after a restart; otherwise as a cell that is run again
                self._loader.close()
                self._loader = self._load()
            self._loader.load_state_dict(json.loads(steps[-1][0]))
            if len(steps) <= len(self._loader):
                self._train(steps)
        return [sample for _, samples in steps for sample in samples], time.perf_counter() - began

    def _train(self, steps):
        for batch in self._loader:
            steps.append((json.dumps(self._loader.state_dict()), digests(batch)))

    def _train_until_interrupted(self, steps, seconds):
        stop = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
        try:
            stop.start()
            self._train(steps)
            stop.join()
            time.sleep(60)
        except KeyboardInterrupt:
            self.interrupts += 1


def mistakes(seen, right):
    counts, right_digests = Counter(key for key, _ in seen), dict(right)
    return Counter(
        lost=len(right_digests.keys() - counts.keys()),
        repeated=len(seen) - len(counts),
        changed=sum(digest != right_digests[key] for key, digest in seen),
        moved=sum(one[0] != other[0] for one, other in zip(seen, right, strict=False)),
    )


def memory():
    gc.collect()
    return psutil.Process().memory_info().rss


def soak(folder, source, proxy, samples):
    training, chance = Training(source, proxy.endpoint), random.Random(0)
    delivered, times, memories = [], {"clean": [], "faulty": [], "interrupted": []}, []
    # Whole clean and faulty epochs give the rates, and take turns so that the machine's drift falls on both.
    turns = ("faulty", "clean", "interrupted", "faulty", "interrupted", "interrupted")
    while len(times["faulty"] + times["interrupted"]) < max(math.ceil(samples / OBJECTS), 3):
        kind = turns[len(delivered) % len(turns)]
        proxy.fault_share = 0 if kind == "clean" else FAULT_SHARE
        stop = chance.uniform(0, min(times["clean"])) if kind == "interrupted" else None
        seen, seconds = training.epoch(stop)
        # On disk, so that the record of the run is not taken for growth.
        delivered.append(tempfile.TemporaryFile("w+"))  # noqa: SIM115
        json.dump(seen, delivered[-1])
        times[kind].append(seconds)
        memories.append(memory())
        print(f"epoch {len(delivered)}, {kind}: {seconds:.1f} s, {memories[-1] / 1e6:.0f} MB", flush=True)

    wrong, reference = Counter(), nbloader.load(folder, **OPTIONS | {"cache": "memory"})
    for record in delivered:
        record.seek(0)
        wrong.update(mistakes(json.load(record), [each for batch in reference for each in digests(batch)]))
        record.close()
    count = OBJECTS * len(times["faulty"] + times["interrupted"])
    faults = sum(proxy.injected.values())
    print(f"{count:,} samples through {faults:,} faults and {training.interrupts} interrupts")
    for name, number in wrong.items():
        yield Figure(f"samples {name}", number, "", at_most=0)
    yield Figure(
        "memory growth after the first epoch", 100 * (memories[-1] / memories[0] - 1), "%", at_most=5
    )
    ratio = statistics.median(times["clean"]) / statistics.median(times["faulty"])
    yield Figure("rate against a clean run", 100 * ratio, "%", detail="(the aim is 70)")


def main(samples=SAMPLES):
    go_offline()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    with tempfile.TemporaryDirectory() as scratch, S3Server(Path(scratch, "s3")) as server:
        os.environ["NBLOADER_CACHE_DIR"] = scratch
        if PHOTOS:
            folder = heavy_photos(OBJECTS)
        else:
            folder = write_classes(Path(scratch, "drawn"), dict.fromkeys("abcd", OBJECTS // 4), (500, 375))
        with delaying_proxy(server.endpoint, 0.03) as proxy:
            figures = list(soak(folder, server.upload(folder), proxy, int(samples)))
    print(*figures, sep="\n")
    return int(not all(figure.met for figure in figures))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
