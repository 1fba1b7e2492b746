"""Times the way from the magic to its first preview, on 2,000 objects in S3 at 30 ms, in a real kernel."""

import statistics
import tempfile
from pathlib import Path

from benchmarks.harness import ROUNDS, Figure, heavy_photos, seconds
from tests.support.fault_proxy import FaultProxy
from tests.support.kernel import Kernel
from tests.support.s3_server import S3Server

IMPORTS = "import boto3, s3torchconnector, simplejpeg, torchvision.transforms.v2\n%load_ext nbloader"


def first_preview(source, endpoint, folder, kernels):
    """Times the magic in a new kernel with an empty disk cache. `kernels` is the folder of Numba's cache."""
    folder.mkdir()
    places = {"NBLOADER_CACHE_DIR": str(folder), "NUMBA_CACHE_DIR": str(kernels)}
    with Kernel(folder, AWS_ENDPOINT_URL=endpoint, **places) as kernel:
        kernel.run(IMPORTS)

        def load():
            assert kernel.run(f"%load_s3_dataset {source}").shown("image/png")

        return seconds(load)


def run():
    with tempfile.TemporaryDirectory() as work, S3Server(Path(work, "s3")) as server:
        source, kernels = server.upload(heavy_photos()), Path(work, "kernels")
        with FaultProxy(server.endpoint, delay=0.03) as proxy:
            first, *later = (
                first_preview(source, proxy.endpoint, Path(work, str(turn)), kernels)
                for turn in range(1 + ROUNDS)
            )
        compiled = f"{len(list(kernels.rglob('*.nbc')))} kernels compiled"
    detail = "rounds: " + ", ".join(f"{each:.2f}" for each in later)
    yield Figure(
        "magic to first preview, 2,048 objects", statistics.median(later), "s", at_most=3, detail=detail
    )
    yield Figure("the very first time, with compiling", first, "s", at_most=8, detail=compiled)
