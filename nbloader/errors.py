"""Our errors and warnings. Each message gives the cause and the fix."""

import difflib
import warnings
from collections.abc import Iterable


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


class TransformError(NbloaderError):
    """The user's own code failed on a sample."""


class BatchError(NbloaderError):
    """Samples cannot be made into a batch, or a batch does not hold what was asked for."""


class StateError(NbloaderError):
    """A saved state is damaged or belongs to other data."""


class NbloaderWarning(UserWarning):
    """Something that the user should know, though the work goes on."""


def warn(message: str) -> None:
    warnings.warn(message, NbloaderWarning, stacklevel=2)


def did_you_mean(typed: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that names the nearest known name; empty if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = difflib.get_close_matches(typed.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""
