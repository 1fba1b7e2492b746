import platform

import psutil
import pytest

from nbloader.machine import return_freed_memory


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is asked")
def test_memory_freed_between_blocks_in_use_goes_back_to_the_system():
    blocks = [bytes([1]) * 100_000 for _ in range(1000)]
    del blocks[::2]
    before = psutil.Process().memory_info().rss
    return_freed_memory()
    assert before - psutil.Process().memory_info().rss > 30e6
