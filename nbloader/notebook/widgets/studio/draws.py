"""Makes the draws of unfused steps hold still while a slider moves, and spares the global generators.

torchvision draws from torch's global generator. A function mode, which is its own thread's alone, hands each
draw a private one. A draw is known by its line of code, so one that a setting skips shifts no other.
"""

import sys
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from nbloader.notebook.widgets.studio.catalogue import STEP_TYPES, torchvision_name
from nbloader.randomness import mix

_DRAWING = {torch.rand, torch.randint, torch.randperm, torch.Tensor.uniform_, torch.Tensor.normal_}
#: The steps that make no other kind of draw.
_CONTAINED = {
    *STEP_TYPES,
    *("ToTensor", "PILToTensor", "ToImage", "ToPILImage", "ToPureTensor", "ToDtype", "ConvertImageDtype"),
    *(
        "Normalize",
        "Pad",
        "Grayscale",
        "RGB",
        "Identity",
        "ClampBoundingBoxes",
        "AutoAugment",
        "RandomInvert",
    ),
    *("RandomPosterize", "RandomEqualize", "RandomAutocontrast", "RandomAdjustSharpness", "RandomZoomOut"),
}


def is_contained(transform: Any) -> bool:
    """Returns whether `SteadyDraws` serves all of a step's draws. Any other needs the global generators."""
    name = torchvision_name(transform)
    return all(map(is_contained, transform.transforms)) if name == "RandomApply" else name in _CONTAINED


class SteadyDraws(TorchFunctionMode):
    """Gives each of torchvision's draws on this thread a seed of its own."""

    def __init__(self) -> None:
        super().__init__()
        self._generator = torch.Generator()
        self.reseed(0)

    def reseed(self, seed: int) -> None:
        self._seed = seed
        self._made: Counter[tuple[int, int]] = Counter()

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        caller = sys._getframe(1) if func in _DRAWING and not kwargs.get("generator") else None
        if not (caller and caller.f_back and caller.f_globals.get("__name__", "").startswith("torchvision.")):
            return func(*args, **kwargs)
        site = caller.f_lineno, caller.f_back.f_lineno
        self._made[site] += 1
        self._generator.manual_seed(mix(self._seed, *site, self._made[site]))
        if func is torch.randint:
            return self._whole_numbers(*args, **kwargs)
        return func(*args, **kwargs | {"generator": self._generator})

    def _whole_numbers(self, *args: Any, size: Any = None, **kwargs: Any) -> torch.Tensor:
        """Replaces `torch.randint`, which takes a remainder and so jumps about as the bound changes."""
        *bounds, size = args if size is None else (*args, size)
        *_, low, high = 0, *bounds, *(kwargs[name] for name in ("low", "high") if name in kwargs)
        shares = torch.rand(size, dtype=torch.float64, generator=self._generator)
        return (low + (shares * (high - low)).floor()).to(kwargs.get("dtype") or torch.int64)
