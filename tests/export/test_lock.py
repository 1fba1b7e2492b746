"""One job at a time writes to a destination, in a folder and in S3."""

import json
import subprocess
import sys
import threading

import pytest

from nbloader.errors import StateError
from nbloader.export import lock
from nbloader.export.lock import DestinationLock
from nbloader.progress import reporting_to
from tests.export.jobs import column, halve, transform
from tests.support.stores import store_at


@pytest.fixture(params=["disk", "s3"])
def dest(request, tmp_path):
    if request.param == "disk":
        return str(tmp_path / "out")
    return f"s3://{request.getfixturevalue('s3').new_bucket()}/out"


def locks_in(dest):
    return [name for name in store_at(dest).browse().files if "lock" in name]


def midway(action):
    """Does something once, after a job's first task."""
    pending = [action]

    def listener(doing, done, total):
        if doing == "Transforming" and done and pending:
            pending.pop()()

    return reporting_to(listener)


def test_a_second_job_is_refused_while_one_runs(pets, dest):
    def intrude():
        for fn, options in [(dict, {}), (dict, {"overwrite": True}), (halve, {})]:
            with pytest.raises(StateError, match=r"Another job is writing to .*process \d+ on"):
                transform(pets, fn, dest, **options)

    with midway(intrude):
        transform(pets, halve, dest)
    assert {image.size for image in column(dest, "image")} == {(48, 36)}
    assert locks_in(dest) == []


@pytest.mark.parametrize("overwrite", [False, True])
def test_of_two_jobs_that_start_together_one_is_refused(pets, dest, monkeypatch, overwrite):
    both_have_looked, outcomes, one_has_ended = threading.Barrier(2, timeout=60), {}, threading.Event()
    content = DestinationLock._content

    def just_before_creating(self, renewals):
        if not renewals:
            both_have_looked.wait()
        return content(self, renewals)

    def run(name):
        try:
            with midway(lambda: one_has_ended.wait(60)):
                outcomes[name] = transform(
                    pets, lambda sample: {"by": name}, dest, overwrite=overwrite
                ).written
        except StateError as error:
            outcomes[name] = str(error)[:22]
        one_has_ended.set()

    monkeypatch.setattr(DestinationLock, "_content", just_before_creating)
    threads = [threading.Thread(target=run, args=(name,)) for name in "ab"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    winners = {outcome: name for name, outcome in outcomes.items()}
    assert set(winners) == {30, "Another job is writing"}
    assert column(dest, "by") == [winners[30]] * 30


def test_a_job_that_ends_during_anothers_trial_is_not_written_over(pets, dest):
    pending = [lambda: transform(pets, halve, dest)]

    def late(sample):
        if pending:
            pending.pop()()
        return sample

    with pytest.raises(StateError, match=r"finished data set.*the function has changed"):
        transform(pets, late, dest)
    assert {image.size for image in column(dest, "image")} == {(48, 36)}
    assert locks_in(dest) == []


def test_the_lock_of_a_process_here_holds_as_long_as_that_lives(pets, dest):
    import psutil

    with subprocess.Popen(
        [sys.executable, "-S", "-c", "import sys; sys.stdin.read()"], stdin=subprocess.PIPE
    ) as other:
        holder = lock._this_process() | {"pid": other.pid, "began": psutil.Process(other.pid).create_time()}
        store_at(dest).write("nbloader-lock-1.json", json.dumps(holder).encode())
        with pytest.raises(StateError, match=f"process {other.pid} on"):
            transform(pets, halve, dest)
    reported = []
    with reporting_to(lambda doing, done, total: reported.append(doing)):
        assert transform(pets, halve, dest).written == 30
    assert not any("another job" in doing for doing in reported)
    assert locks_in(dest) == []


def test_the_lock_of_another_machine_holds_as_long_as_it_is_renewed(pets, dest, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.02)
    theirs = DestinationLock(store_at(dest), list)
    theirs._holder |= {"machine": "elsewhere", "host": "elsewhere"}
    theirs.acquire()
    with pytest.raises(StateError, match="Another job is writing"):
        transform(pets, halve, dest)
    theirs._released.set()  # as if it were killed
    theirs._renewing.result()
    monkeypatch.setattr(lock, "ABANDONED_SECONDS", 0.2)
    assert transform(pets, halve, dest).written == 30
    assert locks_in(dest) == []


def test_a_job_that_was_taken_over_stops_and_finishes_nothing(pets, dest):
    store = store_at(dest)
    with (
        midway(lambda: store.write("nbloader-lock-2.json", b"{}")),
        pytest.raises(StateError, match="taken over"),
    ):
        transform(pets, halve, dest)
    assert store.stat("nbloader-manifest.json") is None
    assert store.stat("nbloader-lock-2.json")
