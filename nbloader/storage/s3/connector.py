"""Whole objects through s3torchconnector, at a fifth of boto3's CPU time and mostly without the GIL.

It is used through its native client. The wrapper above that adds two copies of each object, and prints a
traceback at every fork that finds a read in flight.
"""

import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nbloader.errors import warn
from nbloader.resources import around_fork
from nbloader.storage.s3.access import MOST_CONNECTIONS, SETTING_UP
from nbloader.storage.s3.troubles import THROTTLED, Trouble

#: The most that it gets with one request. S3's smallest part, too, so such an object has one part at most.
MOST_BYTES = 5 * 1024 * 1024

_CONNECTIONS_A_GBPS = 2.5
_STRIKES = 4
_BENCH_SECONDS = 300.0
#: At exit, reads are waited for while some still end, and never past the second figure.
_QUIET_SECONDS, _EXIT_SECONDS = 0.8, 5.0


class _Runtime:
    """The connector's native threads, which belong to the whole process."""

    def __init__(self) -> None:
        self.connectors: weakref.WeakSet[Connector] = weakref.WeakSet()
        self.reads: set[object] = set()
        self.module: Any = None
        self.is_usable = True
        self._was_stopped = True

    def load(self) -> Any:
        if self.module is None:
            # The wrapper's own fork handler waits for all native threads. Ours, added later, runs before it.
            import s3torchconnector  # noqa: F401
            from s3torchconnectorclient import _mountpoint_s3_client

            around_fork(before=self._before_fork, after_in_child=self._after_fork)
            self.module = _mountpoint_s3_client
        return self.module

    def _before_fork(self) -> None:
        self._was_stopped = False
        if self.is_usable and not self.reads:
            for connector in list(self.connectors):
                connector.rest()
            with suppress(RuntimeError):
                self.module.join_all_managed_threads(0.2)
                self._was_stopped = True

    def _after_fork(self) -> None:
        """A child inherits the locks of native threads that were running, so it must keep to boto3."""
        has_restarted = self.reads or any(connector.is_running for connector in self.connectors)
        self.is_usable &= self._was_stopped and not has_restarted
        self.reads = set()

    def before_exit(self) -> None:
        """A thread that comes back from native code while the interpreter ends aborts the process."""
        self.is_usable = False
        began = changed = time.monotonic()
        while (left := len(self.reads)) and time.monotonic() < min(
            changed + _QUIET_SECONDS, began + _EXIT_SECONDS
        ):
            time.sleep(0.01)
            if len(self.reads) != left:
                changed = time.monotonic()


_runtime = _Runtime()
before_exit = _runtime.before_exit


class Connector:
    """It may fail for any reason, since boto3 always has the last word."""

    def __init__(self, bucket: str, settings: Callable[[], dict[str, Any]]) -> None:
        self._bucket = bucket
        self._settings = settings
        self._native: Any = None
        self._strikes = 0
        self._last_strike = self._benched_until = 0.0
        self._has_warned = False
        _runtime.connectors.add(self)

    @property
    def is_usable(self) -> bool:
        return _runtime.is_usable and time.monotonic() >= self._benched_until

    @property
    def is_running(self) -> bool:
        return self._native is not None

    def get(self, key: str) -> bytes | None:
        """None if it failed."""
        mark = object()
        _runtime.reads.add(mark)
        try:
            data = b"".join((self._native or self._start()).get_object(self._bucket, key))
        except ImportError:
            self.give_up("it is not installed")
        except BaseException as error:  # a panic in native code is no Exception
            if "throttled" in str(error) or "response_status: 429" in str(error):
                raise Trouble(*THROTTLED) from None
        else:
            self._strikes = 0
            return data
        finally:
            _runtime.reads.discard(mark)
        return None

    def _start(self) -> Any:
        settings = self._settings()
        with SETTING_UP:
            self._native = native = self._native or _runtime.load().MountpointS3Client(
                throughput_target_gbps=MOST_CONNECTIONS / _CONNECTIONS_A_GBPS,
                part_size=MOST_BYTES,
                max_attempts=2,  # 1 would mean 4
                user_agent_prefix="nbloader",
                **settings,
            )
        return native

    def rest(self) -> None:
        """Lets go of threads, connections and credentials. The next read starts anew."""
        self._native = None

    def note_rescue(self, began: float) -> None:
        """boto3 has read what this could not. Reads that failed together count once."""
        if began < self._last_strike:
            return
        self._last_strike = time.monotonic()
        self._strikes += 1
        if self._strikes == _STRIKES // 2:
            self.rest()
        elif self._strikes == _STRIKES:
            self.give_up("its reads fail where boto3's do not")

    def give_up(self, reason: str) -> None:
        self._strikes, self._benched_until = 0, time.monotonic() + _BENCH_SECONDS
        self.rest()
        has_warned, self._has_warned = self._has_warned, True
        if not has_warned:
            warn(
                f"s3://{self._bucket} is read through boto3, which takes more CPU time. s3torchconnector "
                f"cannot read it: {reason}."
            )
