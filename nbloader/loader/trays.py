"""The tensors that threads write a batch's images into, so that nothing is stacked afterwards."""

import math
import threading
from dataclasses import dataclass

import torch

from nbloader.loader.spares import Spares
from nbloader.transforms.compiler import CompiledTransform, Made


@dataclass(frozen=True)
class Shelf:
    """One pass's supply of empty batches."""

    spares: Spares
    channels_last: bool
    pin_for: int | None  # a GPU's index

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if self.pin_for is None:
            flat = torch.from_numpy(self.spares.lend(math.prod(shape) * dtype.itemsize)).view(dtype)
        else:
            with torch.cuda.device(self.pin_for):  # torch's pinned allocator does its own reuse
                flat = torch.empty(math.prod(shape), dtype=dtype, device="cpu", pin_memory=True)
        if self.channels_last and len(shape) == 4:
            return flat.view(shape[0], *shape[2:], shape[1]).permute(0, 3, 1, 2).detach()
        return flat.view(shape).detach()


class Tray:
    """One batch's images. It takes the shape of the first to arrive; any other is left for collation."""

    def __init__(self, count: int, shelf: Shelf, pipeline: CompiledTransform, keep_uint8: bool) -> None:
        self.images: torch.Tensor | None = None
        self.pending = False  # the images are `uint8`, and the tail is to be applied on the device
        self.is_complete = True
        self._count = count
        self._shelf = shelf
        self._pipeline = pipeline
        self._keep_uint8 = keep_uint8
        self._lock = threading.Lock()

    def put(self, slot: int, made: Made) -> Made:
        image, pending = made.image, made.pending and self._keep_uint8
        if isinstance(image, torch.Tensor) and image.is_cpu and image.ndim >= 3 and image.numel():
            dtype = self._pipeline.dtype if made.pending and not pending else image.dtype
            with self._lock:
                if self.images is None:
                    self.images, self.pending = self._shelf.empty((self._count, *image.shape), dtype), pending
            if (self.images.shape[1:], self.images.dtype, self.pending) == (image.shape, dtype, pending):
                place = self.images[slot]
                return Made(
                    place.copy_(image) if pending else self._pipeline.finish(made, place),
                    made.target,
                    pending,
                )
        self.is_complete = False
        return Made(self._pipeline.finish(made), made.target, pending=False)
