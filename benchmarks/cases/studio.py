"""From a slider's change in the studio to its new picture, for 2-megapixel originals in S3."""

import contextlib
import io
import statistics
import tempfile
from pathlib import Path

import nbloader
from benchmarks.harness import Figure, made_photos, seconds
from nbloader.notebook.widgets.studio import open_studio
from tests.support.fault_proxy import FaultProxy
from tests.support.s3_server import S3Server
from tests.support.widgets import add, shell_in_this_process, slide

MOVES = 15
AREA = "Random resized crop", "area", lambda move: (0.1 + 0.05 * move, 1)
HUE = "Colour jitter", "hue", lambda move: 0.02 + 0.02 * move
DEGREES = "Rotation", "degrees ±", lambda move: 20 + move
#: The steps that are added to the preset, and the slider that moves.
CASES = {
    "the preset's crop": ([], AREA),
    "hue, with jitter added": (["ColorJitter"], HUE),
    "the crop, with jitter added": (["ColorJitter"], AREA),
    "degrees, with jitter, rotation and erasing added": (
        ["ColorJitter", "RandomRotation", "RandomErasing"],
        DEGREES,
    ),
}


def milliseconds(studio, step, label, position):
    """Until the picture, the histogram and the code are handed to the page."""
    before = studio.picture.value
    spent = seconds(lambda: slide(studio, step, label, position))
    assert studio.status.error is None and studio.picture.value != before
    return 1000 * spent


def run():
    photos = made_photos("2mp", 40, lambda photo, path: photo.resize((1224, 1632)).save(path, quality=92))
    with (
        tempfile.TemporaryDirectory() as work,
        S3Server(Path(work)) as server,
        FaultProxy(server.endpoint, delay=0.03) as proxy,
        shell_in_this_process() as shell,
    ):
        loader, requests = nbloader.load(server.upload(photos), endpoint=proxy.endpoint, cache="off"), 0
        for name, (added, (step, label, position)) in CASES.items():
            with contextlib.redirect_stdout(io.StringIO()):
                studio = open_studio(shell, loader, "loader")
            before = proxy.requests
            for each in added:
                add(studio, each)
            times = [milliseconds(studio, step, label, position(move)) for move in range(MOVES)]
            requests += proxy.requests - before
            detail = f"16 augmented tiles and 4 originals; slowest of {MOVES}: {max(times):.0f} ms"
            yield Figure(
                f"slider to picture: {name}", statistics.median(times), "ms", at_most=150, detail=detail
            )
    yield Figure("S3 requests while sliders moved", requests, "requests", at_most=0)
