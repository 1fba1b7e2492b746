from pathlib import Path

import pytest

from tests.sources.sources import write


@pytest.fixture
def disk(tmp_path):
    """Writes a source in a folder."""
    return lambda keys, files=None: str(write(tmp_path / "data", keys, files))


@pytest.fixture(params=["disk", "s3"])
def source(request, disk):
    """Writes a source, once in a folder and once in S3."""
    if request.param == "disk":
        return disk
    s3 = request.getfixturevalue("s3")
    return lambda keys, files=None: s3.upload(Path(disk(keys, files)))
