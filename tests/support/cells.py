"""Runs source as a notebook's cell would be, in this process, on small loaders of someone else's."""

import contextlib
import io
import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import torch
from IPython.core.compilerop import CachingCompiler
from torch.utils.data import DataLoader
from tqdm import tqdm

from nbloader.delivery import adapting
from nbloader.notebook.autowrap import KernelWatcher

_COMPILER = CachingCompiler()


def samples(form, count=6):
    """Samples with the parts that `form` names, such as "key,image". In braces, they are dicts."""
    made = []
    for number in range(count):
        values = {
            "image": torch.full((3, 2, 2), float(number)),
            "mask": torch.full((1, 2, 2), -float(number)),
            "views": [torch.full((3, 2, 2), float(number))] * 2,
            "label": number % 2,
            "index": number,
            "key": f"{number}.jpg",
        }
        parts = {name: values[name] for name in form.strip("{}").split(",")}
        made.append(parts if "{" in form else tuple(parts.values()) if "," in form else parts[form])
    return made


def loader_of(form, count=6, **options):
    return DataLoader(samples(form, count), **{"batch_size": 3} | options)


class Logger:
    """Logs between batches, as the metric loggers of training scripts do."""

    def log_every(self, iterable, every):
        for count, item in enumerate(iterable):
            yield item
            if count % every == 0:
                self.total = len(iterable)


@contextlib.contextmanager
def watching(autowrap=True, **options):
    adapting.watcher = watcher = KernelWatcher(SimpleNamespace(compile=_COMPILER))
    try:
        if autowrap:
            watcher.turn_on(**options)
        yield watcher
    finally:
        watcher.turn_off()
        adapting.watcher = None


@dataclass
class Outcome:
    names: dict
    printed: str
    error: Exception | None


def run_cells(*cells, **names):
    """`see(...)` appends to the variable `seen`."""
    seen = []
    names = {
        "__name__": "__main__",
        "torch": torch,
        "itertools": itertools,
        "contextlib": contextlib,
        "tqdm": tqdm,
        "logger": Logger(),
        "device": "cpu",
        "seen": seen,
        "see": lambda *values: seen.extend(values),
    } | names
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.redirect_stderr(io.StringIO()):
        try:
            for cell in cells:
                exec(compile(cell, _COMPILER.cache(cell), "exec"), names)
        except Exception as error:
            return Outcome(names, printed.getvalue(), error)
    return Outcome(names, printed.getvalue(), None)


def plain(value):
    """Comparable with ==, and different for containers of different types."""
    if isinstance(value, torch.Tensor):
        return "tensor", value.tolist()
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    return (type(value), [plain(item) for item in value]) if isinstance(value, list | tuple) else value
