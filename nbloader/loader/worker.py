"""A worker process: a fresh interpreter that does the work of its briefing, one message at a time."""

import faulthandler
import importlib
import os
import pickle
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any


def main(parent: int, channel: int, scratch: int) -> None:
    threading.Thread(target=_end_with, args=(parent,), daemon=True).start()
    faulthandler.enable(scratch, all_threads=False)
    with suppress(EOFError, ConnectionError):
        _serve(Connection(channel), scratch)
    os._exit(0)


def _end_with(parent: int) -> None:
    """Also in the middle of a step that never returns, or of importing torch."""
    while os.getppid() == parent:
        time.sleep(0.25)
    os._exit(0)


def _serve(channel: Connection, scratch: int) -> None:
    import torch

    from nbloader.errors import NbloaderError, TransformError
    from nbloader.loader.messages import Briefing, packed
    from nbloader.loader.scratch import write_arrays, write_place
    from nbloader.loader.user_modules import adopt

    entering = partial(write_place, scratch)
    torch.set_num_threads(1)
    work: Any = None
    while True:
        message = pickle.loads(channel.recv_bytes())
        arrays: list[pickle.PickleBuffer] = []
        try:
            if isinstance(message, Briefing):
                sys.path[:] = message.path
                os.chdir(message.folder)
                importlib.invalidate_caches()
                work, reply = pickle.loads(message.work), packed(None)
                adopt(message.settings or {})
            else:
                made = work(message, entering)
                entering(-1)
                reply = packed(made, arrays.append)
        except NbloaderError as error:
            reply = packed(error)
        except Exception as error:
            about = (
                "" if isinstance(message, Briefing) else f"The sample of {message.name} cannot be sent back: "
            )
            reply = packed(TransformError(f"{about}{type(error).__name__}: {error}"))
        channel.send((bytes(reply), write_arrays(scratch, arrays)))
