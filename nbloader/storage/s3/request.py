"""One thing asked of S3, through all its attempts."""

import random
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Generic, TypeVar

from nbloader.errors import NbloaderError, ReadError
from nbloader.resources import result_of
from nbloader.storage.s3.bucket import Bucket
from nbloader.storage.s3.troubles import CHECK_SERVER, Kind, Trouble, diagnose
from nbloader.storage.store import ReadStats

T = TypeVar("T")

_FIRST_PAUSE = 0.02
_LONGEST_PAUSE = 4.0
_TRIES_AT_A_STRANGER = 5
_TRIES_WITH_CREDENTIALS = 2

_jitter = random.SystemRandom()  # has no state to share with the user's code or a forked child


class Request(ABC, Generic[T]):
    """Its future stays pending until it is settled, so that cancelling it also ends the retries."""

    verb = "read"
    permission = "s3:GetObject"
    failure: type[NbloaderError] = ReadError
    may_be_hedged = True
    least_patience = 0.0

    trouble: Trouble | None = None  # the last
    hedges = failures = refusals = 0
    heard = progressed = 0.0  # on the dispatcher's clock: the last attempt or bytes; the start or last bytes

    def __init__(self, bucket: Bucket, url: str, stats: ReadStats) -> None:
        self.bucket = bucket
        self.url = url
        self.stats = stats
        self.future: Future[T] = Future()
        self._unsettled = [True]  # popped by the one thread that settles it

    @abstractmethod
    def attempt(self) -> T:
        """Asks once. Several attempts may run side by side."""

    def prepare(self) -> bool:
        """Whether the server must be asked. The time that this takes is not counted against it."""
        self.bucket.client  # noqa: B018 - importing boto3 and finding credentials take a while
        return True

    def keep(self, result: T) -> None:
        """Gets the result of the attempt that won, before anyone else does."""

    def start(self) -> Future[T]:
        return self.bucket.dispatcher.start(self)

    def wait(self) -> T:
        return result_of(self.start())

    @property
    def is_over(self) -> bool:
        return not self._unsettled or self.future.cancelled()

    def begin(self) -> bool:
        try:
            if not self.future.cancelled() and not self.prepare():
                return False
        except Exception as error:
            self.fail_with(self._diagnosed(error) or error)
        self.note_progress()
        if self.is_over:
            self._claim()
        return bool(self._unsettled)

    def note_progress(self) -> None:
        self.heard = self.progressed = self.bucket.dispatcher.clock

    def persist(self) -> None:
        while not self.is_over:
            began = time.monotonic()
            try:
                self.stats.requests += 1
                return self.succeed(self.attempt())
            except Exception as error:
                self.trouble = trouble = self._diagnosed(error)
                if trouble and self._is_worth_retrying(trouble, began):
                    self._pause()
                else:
                    self.fail_with(trouble or error)
        self._claim()

    def _diagnosed(self, error: Exception) -> Trouble | None:
        return diagnose(error, self.permission, self.bucket.access.endpoint)

    def _is_worth_retrying(self, trouble: Trouble, began: float) -> bool:
        self.failures += 1
        if trouble.kind is Kind.IDENTITY:
            self.refusals += 1
            if self.refusals < _TRIES_WITH_CREDENTIALS:
                self.bucket.renew(began)
                return True
            return False
        if trouble.kind is Kind.UNREACHABLE and not self.bucket.has_answered:
            return self.failures < _TRIES_AT_A_STRANGER
        if trouble.kind not in (Kind.PASSING, Kind.SLOW_DOWN, Kind.UNREACHABLE):
            return False
        dispatcher, timeout = self.bucket.dispatcher, self.bucket.access.read_timeout
        dispatcher.pace.note_fault()
        if trouble.kind is Kind.SLOW_DOWN:
            dispatcher.pace.note_slow_down()
        elif trouble.kind is Kind.UNREACHABLE:
            dispatcher.pace.note_outage()
        # Half a body is progress each time, so the attempts need a bound of their own.
        return self.failures < 10 + timeout / 2 and dispatcher.clock - self.progressed < timeout

    def _pause(self) -> None:
        longest = min(_FIRST_PAUSE * 2 ** min(self.failures, 10), _LONGEST_PAUSE)
        pause = _jitter.uniform(longest / 4, longest)
        self.heard = self.bucket.dispatcher.clock + pause
        time.sleep(pause)

    def succeed(self, result: T) -> None:
        if self._claim():
            try:
                self.keep(result)
            except Exception as error:  # a warning that the user has made an error
                self.future.set_exception(error)
            else:
                self.future.set_result(result)

    def time_out(self) -> None:
        silence = f"nothing came for {self.bucket.access.read_timeout:g} s"
        self.fail_with(self.trouble or Trouble(Kind.FINAL, silence, CHECK_SERVER))

    def fail_with(self, error: BaseException) -> None:
        if self._claim():
            self.future.set_exception(self.error_for(error) if isinstance(error, Trouble) else error)

    def error_for(self, trouble: Trouble) -> NbloaderError:
        return self.failure(f"{self.url} cannot be {self.verb}: {trouble.cause}. {trouble.fix}")

    def _claim(self) -> bool:
        try:
            self._unsettled.pop()
        except IndexError:
            return False
        return self.future.set_running_or_notify_cancel()
