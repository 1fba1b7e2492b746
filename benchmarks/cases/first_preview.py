"""From the magic to its first preview, on 2,000 objects in S3 at 30 ms, in a real kernel."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import ROUNDS, Figure, heavy_photos, seconds
from tests.support.fault_proxy import FaultProxy
from tests.support.kernel import Kernel
from tests.support.s3_server import S3Server

IMPORTS = "import boto3, s3torchconnector, simplejpeg, torchvision.transforms.v2\n%load_ext nbloader"


def first_preview(source, endpoint, folder):
    """In a new kernel with an empty cache, so that nothing but the imports is warm."""
    folder.mkdir()
    with Kernel(folder, AWS_ENDPOINT_URL=endpoint, NBLOADER_CACHE_DIR=str(folder)) as kernel:
        kernel.run(IMPORTS)

        def load():
            assert kernel.run(f"%load_s3_dataset {source}").shown("image/png")

        return seconds(load)


def run():
    with tempfile.TemporaryDirectory() as work, S3Server(Path(work, "s3")) as server:
        source = server.upload(heavy_photos())
        with FaultProxy(server.endpoint, delay=0.03) as proxy:
            times = [first_preview(source, proxy.endpoint, Path(work, str(turn))) for turn in range(ROUNDS)]
    detail = "rounds: " + ", ".join(f"{each:.2f}" for each in times)
    yield Figure(
        "magic to first preview, 2,048 objects", statistics.median(times), "s", at_most=3, detail=detail
    )
