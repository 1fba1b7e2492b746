"""What passes between a loader and its workers."""

import importlib
import io
import marshal
import pickle
import sys
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import cloudpickle
import numpy as np
import torch

from nbloader.loader.user_modules import Settings


class Briefing(NamedTuple):
    """What a worker is to do, and what is needed to import the modules that it names."""

    path: list[str]
    folder: str
    work: bytes  # a function of a message and of a function that notes its place
    settings: Settings | None = None


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks need
            return marshal.loads, (marshal.dumps(value),)
        # cloudpickle takes torch.classes along with a function that uses torch and any `.classes`, and fails.
        if isinstance(value, ModuleType) and type(value) is not ModuleType and value.__name__ in sys.modules:
            return importlib.import_module, (value.__name__,)
        # As arrays, tensors pickle much faster, and without the rest of the storage that they view.
        is_simple = type(value) is torch.Tensor and value.is_cpu and not value.requires_grad
        if is_simple and value.dtype in (torch.uint8, torch.float32) and value.ndim == 3:
            is_interleaved = value.stride(0) == 1
            array = value.numpy().transpose(1, 2, 0) if is_interleaved else value.numpy()
            return _tensor, (np.ascontiguousarray(array), is_interleaved)
        return super().reducer_override(value)


def _tensor(array: np.ndarray, is_interleaved: bool) -> torch.Tensor:
    return torch.from_numpy(array.transpose(2, 0, 1) if is_interleaved else array)


def packed(message: Any, set_aside: Callable[[pickle.PickleBuffer], None] | None = None) -> memoryview:
    """Arrays go to `set_aside`, where that is given."""
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=5, buffer_callback=set_aside).dump(message)
    return buffer.getbuffer()
