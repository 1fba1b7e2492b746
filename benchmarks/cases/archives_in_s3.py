"""Opening a large zip and scanned shards in MinIO at 30 ms, each with 100,000 images of 5 KB."""

import statistics
import tarfile
import tempfile
from pathlib import Path

import nbloader
from benchmarks.cases.first_preview import first_preview
from benchmarks.harness import Figure, seconds
from tests.support.archives import write_tar, write_zip
from tests.support.fault_proxy import delaying_proxy
from tests.support.images import encoded, textured
from tests.support.s3_server import S3Server

COUNT, SHARDS, IMAGE_BYTES = 100_000, 10, 5000


def small_images():
    """Decoders pass over the zeros that bring each JPEG to its size."""
    return [encoded(textured(seed, (128, 96))).ljust(IMAGE_BYTES, b"\0") for seed in range(100)]


def zip_preview(work, server, proxy):
    images = small_images()
    files = ((f"class{n % 100:02}/{n:06}.jpg", images[n % 97]) for n in range(COUNT))
    size = write_zip(work / "zip" / "images.zip", files).stat().st_size
    source, times, shares = f"{server.upload(work / 'zip')}/images.zip", [], []
    for turn in range(3):
        before = proxy.bytes_sent
        times.append(first_preview(source, proxy.endpoint, work / str(turn), work / "kernels"))
        shares.append(100 * (proxy.bytes_sent - before) / size)
    name, detail = (
        "magic to first preview of the zip",
        "rounds: " + ", ".join(f"{each:.2f}" for each in times),
    )
    yield Figure(name, statistics.median(times), "s", at_most=5, detail=detail)
    yield Figure("read by then", max(shares), f"% of {size / 1e6:,.0f} MB", at_most=10)


def shards_again(work, server, proxy):
    images, length = small_images(), COUNT // SHARDS
    for shard in range(SHARDS):
        numbers = range(shard * length, (shard + 1) * length)
        members = [
            each for n in numbers for each in ((f"{n}.cls", str(n % 100)), (f"{n}.jpg", images[n % 97]))
        ]
        write_tar(work / "shards" / f"train-{shard:03}.tar", members, tarfile.USTAR_FORMAT)
    source = server.upload(work / "shards")
    yield Figure("scanning the shards", seconds(lambda: nbloader.load(source, endpoint=proxy.endpoint)), "s")
    before = proxy.gets
    times = [seconds(lambda: nbloader.load(source, endpoint=proxy.endpoint, cache="off")) for _ in range(3)]
    yield Figure("opening them again", statistics.median(times), "s", at_most=2)
    yield Figure("reads of a shard for that", proxy.gets - before, "requests", at_most=0)


def run():
    with (
        tempfile.TemporaryDirectory() as work,
        S3Server(Path(work, "s3")) as server,
        delaying_proxy(server.endpoint, 0.030) as proxy,
    ):
        yield from zip_preview(Path(work), server, proxy)
        yield from shards_again(Path(work), server, proxy)
