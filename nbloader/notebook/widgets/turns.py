"""Taking turns with the notebook's cells.

The user's own steps draw from the global generators, which a thread can only borrow: it seeds them, and puts
them back afterwards. That would spoil the draws of a cell that runs meanwhile, so the two never overlap.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_POLL_SECONDS = 0.1
#: A step that never returns must not keep every later cell from starting.
_LONGEST_WAIT_OF_A_CELL = 10.0


class Turns:
    def __init__(self, shell: Any) -> None:
        self._shell = shell
        self._changed = threading.Condition()
        self._cells = int(shell.displayhook.exec_result is not None)  # running now; they can nest
        self._borrowers = 0
        self._hooks = {"pre_run_cell": self._cell_starts, "post_run_cell": self._cell_ends}
        for event, hook in self._hooks.items():
            shell.events.register(event, hook)

    def close(self) -> None:
        for event, hook in self._hooks.items():
            self._shell.events.unregister(event, hook)

    @contextmanager
    def between_cells(self, while_waiting: Callable[[], object]) -> Iterator[None]:
        """`while_waiting` is called again and again while a cell runs. It gives up by raising."""
        while not self._borrow(patience=_POLL_SECONDS):
            while_waiting()
        try:
            yield
        finally:
            with self._changed:
                self._borrowers -= 1
                self._changed.notify_all()

    @contextmanager
    def cell_is_waiting(self) -> Iterator[None]:
        """For a cell that does nothing but wait for the work."""
        with self._changed:
            cells, self._cells = self._cells, 0
            self._changed.notify_all()
        try:
            yield
        finally:
            self._cells = cells

    def _borrow(self, patience: float) -> bool:
        with self._changed:
            is_free = self._changed.wait_for(lambda: not self._cells, patience)
            self._borrowers += is_free
            return is_free

    def _cell_starts(self, info: object) -> None:
        with self._changed:
            self._cells += 1
            self._changed.wait_for(lambda: not self._borrowers, _LONGEST_WAIT_OF_A_CELL)

    def _cell_ends(self, result: object) -> None:
        with self._changed:
            self._cells = max(self._cells - 1, 0)  # an empty cell ends without having started
            self._changed.notify_all()
