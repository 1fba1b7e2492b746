"""The end of a transform, from `uint8` to normalised floats, in a form that can write into a batch."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

TO_UINT8_TENSOR = (v1.PILToTensor, v2.PILToTensor, v2.ToImage)


class Tail:
    """Stands for the last `length` steps, wherever they are given RGB in `uint8`."""

    def __init__(self, steps: Sequence[Any]) -> None:
        left = list(steps)
        self._gain: torch.Tensor | None = None
        if left and type(left[-1]) is v2.ToPureTensor:
            left.pop()
        if left and _is_plain_normalize(left[-1]):
            normalize = left.pop()
            mean, std = (_channels(values) for values in (normalize.mean, normalize.std))
            self._gain, self._offset = (1 / (255 * std)).float(), (-mean / std).float()
        if left and _scales_to_float(left[-1]):
            left.pop()
        elif self._gain is None:
            left = list(steps)
        while 0 < len(left) < len(steps) and type(left[-1]) in TO_UINT8_TENSOR:
            left.pop()
        self.length = len(steps) - len(left)

    def apply(
        self, pixels: torch.Tensor, dtype: torch.dtype, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """For one image on the host, or a batch on any device. It always computes in float32."""
        if pixels.ndim == 3:  # NumPy separates interleaved channels twice as fast as torch
            pixels = torch.from_numpy(np.ascontiguousarray(pixels.numpy()))
        in_place = out is not None and out.dtype == torch.float32 and out.is_contiguous()
        floats = out.copy_(pixels) if out is not None and in_place else pixels.float()
        if self._gain is None:
            floats.div_(255)
        elif floats.is_cpu:
            floats.mul_(self._gain).add_(self._offset)
        else:
            gain, offset = (each.to(floats.device, non_blocking=True) for each in (self._gain, self._offset))
            floats.mul_(gain).add_(offset)
        return floats if in_place else floats.to(dtype) if out is None else out.copy_(floats)


def _channels(values: Any) -> torch.Tensor:
    return torch.as_tensor(values, dtype=torch.float64, device="cpu").reshape(-1, 1, 1)


def _is_plain_normalize(step: Any) -> bool:
    if type(step) not in (v1.Normalize, v2.Normalize):
        return False
    try:
        mean, std = _channels(step.mean), _channels(step.std)
    except (TypeError, ValueError):
        return False
    return len(mean) in (1, 3) and len(std) in (1, 3) and bool(std.all())


def _scales_to_float(step: Any) -> bool:
    if type(step) in (v1.ToTensor, v2.ToTensor):
        return True
    if type(step) is v2.ToDtype:
        return step.dtype is torch.float32 and step.scale is True
    return type(step) in (v1.ConvertImageDtype, v2.ConvertImageDtype) and step.dtype is torch.float32
