import pytest

from tests.support.fault_proxy import FaultProxy


@pytest.fixture(autouse=True)
def cache_dir(tmp_path, monkeypatch):
    """An empty cache for each test."""
    monkeypatch.setenv("NBLOADER_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def data(tmp_path):
    """The folder in which a test writes its source."""
    return tmp_path / "data"


@pytest.fixture(params=["disk", "s3"])
def published(request):
    """Gives a folder's location as a source: once as it lies, and once as a copy in S3."""
    return str if request.param == "disk" else request.getfixturevalue("s3").upload


@pytest.fixture
def proxy(s3):
    with FaultProxy(s3.endpoint) as proxy:
        yield proxy
