"""The end of a transform, from `uint8` to normalised floats, in a form that can write into a batch."""

from collections.abc import Sequence
from typing import Any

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
        if left and type(left[-1]) in (v1.ToTensor, v2.ToTensor):
            left.pop()
        elif left and _scales_to_float(left[-1]):
            left.pop()
        elif self._gain is None:
            left = list(steps)
        while 0 < len(left) < len(steps) and type(left[-1]) in TO_UINT8_TENSOR:
            left.pop()
        self.length = len(steps) - len(left)

    def apply(
        self, pixels: torch.Tensor, dtype: torch.dtype, out: torch.Tensor | None = None
    ) -> torch.Tensor:
        """For one image or a batch, on any device. The arithmetic is in float32 whatever the dtype."""
        if out is not None and dtype == torch.float32:
            floats = out.copy_(pixels)
        else:
            layout = torch.contiguous_format if pixels.ndim == 3 else torch.preserve_format
            floats = pixels.to(torch.float32, memory_format=layout)
        if self._gain is None:
            floats.div_(255)
        elif floats.is_cpu:
            floats.mul_(self._gain).add_(self._offset)
        else:
            gain, offset = (each.to(floats.device, non_blocking=True) for each in (self._gain, self._offset))
            floats.mul_(gain).add_(offset)
        if dtype == torch.float32:
            return floats
        return floats.to(dtype) if out is None else out.copy_(floats)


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
    if type(step) is v2.ToDtype:
        return step.dtype is torch.float32 and step.scale is True
    return type(step) in (v1.ConvertImageDtype, v2.ConvertImageDtype) and step.dtype is torch.float32
