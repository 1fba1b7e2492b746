"""Finds the loop that is asking for a batch, on the call stack, and the source that it was compiled from."""

import dis
import functools
import inspect
import linecache
import warnings
from collections import ChainMap
from collections.abc import Iterator
from types import CodeType, FrameType

from nbloader.delivery.adapting import LoopUsage
from nbloader.notebook.loops import syntax
from nbloader.notebook.loops.reading import BatchOrigin, PassThrough, read_loop
from nbloader.notebook.loops.values import Names, codes_in

_TAKING_AN_ITEM = ("FOR_ITER", "SEND", "YIELD_FROM")
_COMPREHENSIONS = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def consuming_loop(caller: FrameType, origin: BatchOrigin) -> tuple[LoopUsage, FrameType] | None:
    """Follows a batch from the frame that called `next()`, up through the generators that pass it on."""
    for frame in _stack(caller):
        is_generator = frame.f_code.co_flags & inspect.CO_GENERATOR
        if package_of(frame) == "nbloader" and frame.f_code.co_name == "__next__":
            continue
        if _running_instruction(frame) not in _TAKING_AN_ITEM:
            return None
        reading = read_loop(source_of(frame), frame.f_lineno, names_in(frame), origin)
        if not (isinstance(reading, PassThrough) and is_generator):
            return (reading, frame) if isinstance(reading, LoopUsage) else None
        origin = BatchOrigin(generator=frame, path=reading.path)
    return None


def _running_instruction(frame: FrameType) -> str:
    code, at = frame.f_code.co_code, frame.f_lasti
    while dis.opname[code[at]] == "CACHE":  # where Python 3.12 points while it runs a generator inline
        at -= 2
    while dis.opname[code[at]] == "EXTENDED_ARG":  # where Python 3.10 points in a long loop
        at += 2
    return dis.opname[code[at]]


def catches_failure(loop: FrameType) -> bool:
    """Tells whether any code from the loop up to its cell would go on after the loop failed."""
    for frame in _stack(loop):
        if syntax.catches_failure(source_of(frame), frame.f_lineno):
            return True
        if frame.f_code.co_name == "<module>":
            break
    return False


def package_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def names_in(frame: FrameType) -> Names:
    code, outer = frame.f_code, frame.f_back
    # A comprehension's iterable was evaluated in the code around it.
    if code.co_name in _COMPREHENSIONS and outer and any(code is each for each in outer.f_code.co_consts):
        return ChainMap(frame.f_locals, names_in(outer))  # type: ignore[arg-type]
    return ChainMap(frame.f_locals, frame.f_globals, frame.f_builtins)


def source_of(frame: FrameType) -> str:
    """Returns the frame's source, or nothing where it has none or has been edited since it was imported."""
    code = frame.f_code
    if code.co_filename.startswith("<timed "):  # %%time keeps its source nowhere but in its own frame
        timers = (each for each in _stack(frame) if package_of(each) == "IPython")
        source = next((str(each.f_locals.get("expr", "")) for each in timers), "")
        return source if code.co_name in ("<module>", *_COMPREHENSIONS) or code in _compiled(source) else ""
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, frame.f_globals))
    is_cell = source and linecache.cache[code.co_filename][1] is None  # type: ignore[misc]
    return source if is_cell or code in _compiled(source) else ""


@functools.lru_cache(maxsize=32)
def _compiled(source: str) -> list[CodeType]:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return codes_in(compile(source, "", "exec", dont_inherit=True))
    except SyntaxError:
        return []


def _stack(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back
