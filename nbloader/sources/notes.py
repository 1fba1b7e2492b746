"""Wording that the notes and messages about a source share."""

from collections.abc import Iterable, Sequence
from itertools import islice

from nbloader.formatting import counted
from nbloader.sources.index import Note


def some_of(names: Iterable[str], most: int = 8) -> str:
    first = [f"{name!r:.80}" for name in islice(names, most + 1)]
    return ", ".join(first[:most]) + (" and more" if first[most:] else "")


def left_out(noun: str, why: str, items: Sequence[str], warning: bool = True) -> list[Note]:
    """A note on the items, or none if there are none."""
    return [Note(f"Left out {counted(len(items), noun)} {why}.", items, warning)] if len(items) else []
