"""transform_dataset: its speed on both engines, how it scales, and the first epoch from what it wrote."""

import os
import shutil
import tempfile
import time
import tracemalloc
from pathlib import Path

from PIL import Image

import nbloader
from benchmarks.harness import Figure, epoch_rate, heavy_photos, interleaved, seconds
from nbloader.machine import usable_cores
from tests.support.fault_proxy import delaying_proxy
from tests.support.s3_server import S3Server
from tests.transforming.local_ray import offline_environment

SIDE, QUALITY = 256, 95
SAMPLES_A_CORE = 5000  # a worker takes seconds to start, and the local figure includes them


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
    return seconds(lambda: nbloader.transform_dataset(source, resizing(), dest, quality=QUALITY, **options))


def local_figures(photos, folder):
    cores = usable_cores()
    count = SAMPLES_A_CORE * cores
    many, few = linked(photos, folder / "many", count), linked(photos, folder / "few", count // 10)
    before = pillow_rate(photos[::4], folder / "plain")
    long, short = job_seconds(many, folder / "out"), job_seconds(few, folder / "out")
    plain = (before + pillow_rate(photos[::4], folder / "plain")) / 2
    detail = f"{count / long:,.0f} img/s with start-up, against {plain:,.0f}, on {cores} cores"
    yield Figure("local engine against a Pillow loop", count / long / plain, "x", 0.85 * cores, detail=detail)
    detail = f"{long:.1f} s for {count:,}, {short:.1f} s for {count // 10:,}"
    yield Figure("time for ten times the samples", long / short, "x", at_most=11, detail=detail)
    return (count - count // 10) / (long - short)


def memory_figure(photos, folder):
    def peak(source):
        tracemalloc.start()  # it follows NumPy's arrays too
        result = nbloader.transform_dataset(source, lambda sample: sample, folder / "kept", overwrite=True)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most, result.read

    (small, few), (large, many) = peak(folder / "few"), peak(folder / "many")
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


def ray_figure(photos, folder, local_rate):
    os.environ.update(offline_environment(folder))
    import ray

    count = SAMPLES_A_CORE * usable_cores() // 3
    source = linked(photos, folder / "for-ray", count)
    ray.init(num_cpus=usable_cores(), include_dashboard=False, logging_level="ERROR")
    try:
        job_seconds(source, folder / "out", engine="ray", limit=100 * usable_cores())  # starts its workers
        rate = count / job_seconds(source, folder / "out", engine="ray")
    finally:
        ray.shutdown()
    detail = f"{rate:,.0f} img/s against {local_rate:,.0f}, both without start-up"
    return Figure("Ray engine against the local one", rate / local_rate, "x", at_least=0.7, detail=detail)


def epoch_figures(photos, folder):
    """The shards hold the very bytes of the raw objects, so only the reading differs."""
    with S3Server(folder / "s3") as server, delaying_proxy(server.endpoint, 0.03) as proxy:
        source = linked(photos, folder / "raw", 1024)
        sources = {"raw": server.upload(source), "shards": f"s3://{server.new_bucket()}/shards"}
        nbloader.transform_dataset(
            source, lambda sample: sample, sources["shards"], endpoint=server.endpoint, num_workers=0
        )
        requests = {}

        def first_epoch(name):
            before, cache = proxy.requests, folder / f"cache-{time.monotonic_ns()}"
            rate = epoch_rate(nbloader.load(sources[name], endpoint=proxy.endpoint, cache_dir=cache))
            requests[name] = proxy.requests - before
            return rate

        rates = interleaved({name: lambda name=name: first_epoch(name) for name in sources})
    detail = f"{rates['shards']:,.0f} img/s against {rates['raw']:,.0f}, at 30 ms"
    yield Figure(
        "first epoch, shards against raw", rates["shards"] / rates["raw"], "x", at_least=1, detail=detail
    )
    detail = f"{requests['shards']:,} against {requests['raw']:,}"
    yield Figure("its requests", requests["shards"] / requests["raw"], "x", at_most=0.1, detail=detail)


def run():
    photos = sorted(heavy_photos().glob("*/*.jpg"))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        local_rate = yield from local_figures(photos, folder)
        yield from epoch_figures(photos, folder)
        yield memory_figure(photos, folder)
        yield ray_figure(photos, folder, local_rate)
