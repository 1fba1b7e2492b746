"""Making the grid's samples on several cores, as a loader's own threads do."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

from nbloader.machine import usable_cores
from nbloader.resources import start_threads

_MOST_THREADS = 8


def in_parallel(work: Callable[[Any], Any], items: Sequence[Any]) -> list[Any]:
    """The results in order, or the error of the first item that failed."""
    waiting = enumerate(items)
    results: list[Any] = [None] * len(items)
    failures: dict[int, BaseException] = {}

    def run() -> None:
        for place, item in waiting:
            try:
                results[place] = work(item)
            except BaseException as error:
                failures[place] = error
            if failures:
                return

    threads: list[threading.Thread] = []
    count = min(usable_cores(), len(items), _MOST_THREADS)
    # A new thread has torch's default count as it is now, so that is what start_threads puts back.
    starter = threading.Thread(target=start_threads, args=(run, count, threads), daemon=True)
    starter.start()
    starter.join()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[min(failures)]
    return results
