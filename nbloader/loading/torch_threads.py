"""Keeping torch to one thread where we decode, with no effect on the threads that the user's model gets.

One image is too small to share between cores, and sums over several threads round differently.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# `set_num_threads` sets the calling thread's count, and also the count with which new threads start.
_changing_default = threading.RLock()


@contextmanager
def one_torch_thread() -> Iterator[None]:
    count = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(count)


def start_threads(work: Callable[[], None], count: int, started: list[threading.Thread]) -> None:
    """Adds each thread to `started` at once, so that an interrupt loses none."""
    ready = threading.Semaphore(0)

    def run() -> None:
        torch.get_num_threads()  # takes the default now, or it would be taken later, over ours
        torch.set_num_threads(1)
        ready.release()
        work()

    with _changing_default, one_torch_thread():
        for _ in range(count):
            started.append(threading.Thread(target=run, name="nbloader-decode", daemon=True))
            started[-1].start()
        for _ in range(count):
            ready.acquire()
