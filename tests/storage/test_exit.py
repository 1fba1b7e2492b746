"""A script ends with its own exit code whatever is in flight, and Ctrl-C is never lost."""

import platform
import random
import signal
import sys
import time

import pytest

from tests.support.exits import EXIT_CODE, run_scripts
from tests.support.images import encoded, textured
from tests.support.made_up_s3 import MadeUpS3

pytestmark = pytest.mark.interpreter


@pytest.fixture
def slow_server():
    """Half of the connector's reads take up to three seconds, so some end as a script does."""
    photo, chance = encoded(textured(0)), random.Random(0)

    def gate(request):
        if request.is_connector and chance.random() < 0.5:
            time.sleep(chance.uniform(0.5, 3))
            return server.late_refusal

    with MadeUpS3({f"cat/{number}.jpg": photo for number in range(400)}) as server:
        server.gate, server.late_refusal = gate, None
        yield server


def test_a_script_that_leaves_its_loop_during_slow_reads_ends_as_it_means_to(slow_server):
    runs, stderr = run_scripts("s3://bucket", slow_server.endpoint, runs=3, at_once=3, linger=1.0)
    assert [(run["code"], run["handled"]) for run in runs] == [(EXIT_CODE, True)] * 3
    assert "FATAL" not in stderr and "Exception" not in stderr
    assert slow_server.count("get", by_connector=True)


@pytest.mark.slow
def test_reads_that_fail_as_the_interpreter_ends_do_not_change_that(slow_server):
    slow_server.late_refusal = 403, "AccessDenied"
    runs, _ = run_scripts("s3://bucket", slow_server.endpoint, runs=4, at_once=4, linger=0.5)
    assert [(run["code"], run["handled"]) for run in runs] == [(EXIT_CODE, True)] * 4


@pytest.mark.slow
@pytest.mark.skipif(
    platform.libc_ver()[0] != "glibc" or sys.version_info >= (3, 13), reason="nothing unwinds"
)
def test_the_same_script_aborts_without_the_guard(slow_server):
    runs, _ = run_scripts("s3://bucket", slow_server.endpoint, runs=3, at_once=3, linger=1.0, guarded=False)
    assert -signal.SIGABRT in [run["code"] for run in runs]


PRESS_STOP = """
import os, signal, time, weakref, tqdm, nbloader
class Thing: pass
def press_stop(*_):
    signal.raise_signal(signal.SIGINT)
    time.sleep(5)
def in_callback():
    thing = Thing()
    reference = weakref.ref(thing, press_stop)
    del thing
def in_finalizer():
    weakref.finalize(Thing(), press_stop)
def in_progress_bar():
    tqdm.tqdm(disable=True).close = press_stop
"""


@pytest.mark.parametrize("place", ["in_callback", "in_finalizer", "in_progress_bar"])
def test_an_interrupt_that_lands_where_python_drops_it_still_stops_the_loop(kernel, pets, place):
    kernel.run(f"{PRESS_STOP}\nloader = nbloader.load({str(pets)!r}, size=8, batch_size=10)")
    cell = kernel.attempt(
        f"steps = 0\nfor batch in loader:\n    steps += 1\n    {place}()\n    time.sleep(10)"
    )
    assert cell.error["ename"] == "KeyboardInterrupt"
    assert kernel.value("steps") == 1
    assert "Exception ignored" not in str(vars(cell))


def test_other_errors_in_finalizers_are_still_shown(kernel):
    cell = kernel.run("import weakref, nbloader.resources\n_ = weakref.finalize(set(), lambda: 1 / 0)")
    assert "ZeroDivisionError" in str(vars(cell))
