"""Shows a user's mistake as one short message, in place of a traceback through our code."""

import functools
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import ParamSpec, TypeVar

from nbloader.errors import NbloaderError, TransformError
from nbloader.transforms.failures import UserCodeError

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_PACKAGE = Path(__file__).parents[1]


def short_errors(magic: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Our errors and interrupts are still raised, so that Run All stops, but IPython shows them briefly."""

    @functools.wraps(magic)
    def run(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            return magic(*args, **kwargs)
        except (NbloaderError, KeyboardInterrupt) as error:
            lines = [*users_traceback(error), f"\x1b[31m{type(error).__name__}\x1b[0m: {error}".rstrip(": ")]
            error._render_traceback_ = lambda: lines  # type: ignore[union-attr]
            raise

    return run


def users_traceback(error: BaseException) -> list[str]:
    """Where the user's own code failed, without our frames. Empty for any other error."""
    cause = error.__cause__
    # A UserCodeError's message holds its traceback already.
    if not isinstance(error, TransformError) or isinstance(error, UserCodeError) or cause is None:
        return []
    frames = traceback.extract_tb(cause.__traceback__)
    theirs = [frame for frame in frames if not Path(frame.filename).is_relative_to(_PACKAGE)]
    heading = ["Traceback (most recent call last):"] if theirs else []
    parts = [*heading, *traceback.format_list(theirs), *traceback.format_exception_only(cause)]
    return [part.rstrip("\n") for part in parts]
