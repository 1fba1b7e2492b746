import gc
import os

import pytest
from hypothesis import HealthCheck, settings

from tests.support.images import PHOTOS, write_classes
from tests.support.kernel import Kernel
from tests.support.offline import go_offline
from tests.support.s3_server import S3Server

go_offline()
# Tests share the cores, and torch's threads would spin in one test's kernel while another test needs them.
os.environ["OMP_WAIT_POLICY"] = "PASSIVE"
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries that the tests import hold millions of objects, which the garbage collector can skip."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    os.environ["NBLOADER_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    """The S3 server, which is also the default endpoint from here on."""
    with S3Server(tmp_path_factory.mktemp("s3")) as server:
        os.environ["AWS_ENDPOINT_URL"] = server.endpoint
        yield server


@pytest.fixture(scope="session")
def pets(tmp_path_factory):
    """30 small JPEGs in three class folders. Read-only."""
    return write_classes(tmp_path_factory.mktemp("pets"), {"bird": 7, "cat": 13, "dog": 10})


@pytest.fixture(scope="session")
def pets_in_s3(s3, pets):
    return s3.upload(pets)


@pytest.fixture(scope="session")
def photos(tmp_path_factory):
    """341 JPEGs in ten class folders: real photos if NBLOADER_TEST_PHOTOS names them, else drawn ones."""
    counts = {f"class{number}": 34 + (number == 0) for number in range(10)}
    return PHOTOS or write_classes(tmp_path_factory.mktemp("photos"), counts, size=(300, 400))


@pytest.fixture(scope="session")
def photos_in_s3(s3, photos):
    return s3.upload(photos, "clothes")


@pytest.fixture(scope="session")
def _shared_kernel(s3, tmp_path_factory):
    with Kernel(tmp_path_factory.mktemp("kernel")) as kernel:
        yield kernel


@pytest.fixture
def kernel(_shared_kernel):
    """A real kernel with the extension loaded and no variables. Shared, since importing torch is slow."""
    _shared_kernel.run("%load_ext nbloader")
    yield _shared_kernel
    _shared_kernel.run("%unload_ext nbloader\n%reset -f")
