"""Our errors and warnings. Each message gives the cause and the fix."""

import difflib
import sys
import warnings
from collections.abc import Iterable, Sequence
from typing import NamedTuple

_NOT_THE_USERS = ("nbloader", "torch", "contextlib", "tqdm")
_KEYS_SHOWN = 3


class NbloaderError(Exception):
    """The base of every error that nbloader raises."""


class OptionError(NbloaderError, ValueError):
    """An option is unknown, or its value is not one that it takes."""


class SourceError(NbloaderError):
    """A source cannot be listed, or its layout or labels cannot be understood."""


class ReadError(NbloaderError):
    """An object's bytes cannot be read or written. Never skipped."""


class DecodeError(NbloaderError):
    """A file's bytes are not an image. `on_error="skip"` leaves such files out."""

    def __init__(self, message: str, cause: str | None = None) -> None:
        super().__init__(message)
        self.cause = cause or message  # the reason alone, without the file's name and the advice


class TransformError(NbloaderError):
    """The user's own code failed on a sample."""


class BatchError(NbloaderError):
    """Samples cannot be made into a batch, or a batch does not hold what was asked for."""


class StateError(NbloaderError):
    """A saved state is damaged or belongs to other data."""


class NbloaderWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


class Note(NamedTuple):
    """Something that was left out or decided, which the card shows and `loader.notes` lists."""

    text: str  # a whole sentence, with its count
    keys: Sequence[str] = ()  # the keys or rows that it is about
    warning: bool = False


def warn(message: str) -> None:
    """Warns at the user's own line, so that Python's filters tell one call from another."""
    level, frame = 1, sys._getframe()
    while frame.f_back and frame.f_globals.get("__name__", "").partition(".")[0] in _NOT_THE_USERS:
        level, frame = level + 1, frame.f_back
    warnings.warn(message, NbloaderWarning, stacklevel=level)


def warn_of(notes: Iterable[Note]) -> None:
    """Issues each warning among the notes once, with the first few keys that it is about."""
    for note in {note.text: note for note in notes if note.warning}.values():
        first = [repr(note.keys[at]) for at in range(min(len(note.keys), _KEYS_SHOWN))]
        more = ", ..." * (len(note.keys) > len(first))
        warn(f"{note.text} ({', '.join(first):.300}{more})" if first else note.text)


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known name; empty if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(typed.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
