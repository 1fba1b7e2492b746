import pytest

from nbloader.notebook.widgets.studio import open_studio
from tests.support.fault_proxy import FaultProxy
from tests.support.widgets import shell_in_this_process


@pytest.fixture
def shell():
    with shell_in_this_process() as shell:
        yield shell


@pytest.fixture
def studio_on(shell):
    return lambda loader: open_studio(shell, loader, "loader")


@pytest.fixture
def proxy(s3):
    with FaultProxy(s3.endpoint) as proxy:
        yield proxy
