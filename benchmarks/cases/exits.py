"""Scripts that leave their loop while connector reads are slow, and interrupts at random moments."""

import random
import signal
import statistics
import tempfile
import threading
import time
from pathlib import Path

import nbloader
from benchmarks.harness import Figure
from tests.support.exits import EXIT_CODE, run_scripts
from tests.support.images import encoded, textured, write_classes
from tests.support.made_up_s3 import MadeUpS3

RUNS = 100
AT_ONCE = 4
TIMED_RUNS = 3
INTERRUPTS = 140


def exits():
    photo, chance, runs = encoded(textured(0)), random.Random(0), []
    delays = [lambda: chance.uniform(1, 2.5) * (chance.random() < 0.01), lambda: chance.uniform(1, 2.5)]
    with MadeUpS3({f"cat/{number}.jpg": photo for number in range(400)}) as server:
        for delay in delays:
            server.gate = lambda request, delay=delay: request.key and time.sleep(delay())
            runs += run_scripts("s3://bucket", server.endpoint, RUNS // len(delays), AT_ONCE)[0]
        # Runs that share the cores slow one another, so these are timed one by one.
        timed = run_scripts("s3://bucket", server.endpoint, TIMED_RUNS)[0]
    torchs_own = statistics.median(run["seconds"] for run in run_scripts(None, None, TIMED_RUNS)[0])
    detail = f"of {len(runs)}"
    yield Figure(
        "aborts and other wrong exit codes",
        sum(run["code"] != EXIT_CODE for run in runs),
        "runs",
        at_most=0,
        detail=detail,
    )
    yield Figure(
        "exit handlers left out", sum(not run["handled"] for run in runs), "runs", at_most=0, detail=detail
    )
    slowest = max(run["seconds"] for run in timed)
    yield Figure(
        "slowest exit beyond torch's own",
        slowest - torchs_own,
        "s",
        at_most=2,
        detail=f"torch's is {torchs_own:.2f} s",
    )


def is_swallowed(loader, seconds):
    stop = threading.Timer(seconds, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    try:
        stop.start()
        deadline = time.monotonic() + seconds + 2
        while time.monotonic() < deadline:  # Passes are short, since finalizers run where one ends.
            for _ in loader:
                pass
    except KeyboardInterrupt:
        return False
    return True


def run():
    yield from exits()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.
    chance = random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        loader = nbloader.load(write_classes(Path(folder), {"cat": 4, "dog": 4}), size=16, batch_size=2)
        list(loader)
        swallowed = sum(is_swallowed(loader, chance.uniform(0.005, 0.05)) for _ in range(INTERRUPTS))
    yield Figure("interrupts swallowed", swallowed, "", at_most=0, detail=f"of {INTERRUPTS}")
