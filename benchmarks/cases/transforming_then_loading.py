"""The first epoch from written shards in S3, against the raw objects."""

import tempfile
import time
from pathlib import Path

import nbloader
from benchmarks.cases.transforming import linked
from benchmarks.harness import Figure, epoch_rate, heavy_photos, interleaved
from tests.support.fault_proxy import delaying_proxy
from tests.support.s3_server import S3Server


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
    with tempfile.TemporaryDirectory() as folder:
        yield from epoch_figures(sorted(heavy_photos().glob("*/*.jpg")), Path(folder))
