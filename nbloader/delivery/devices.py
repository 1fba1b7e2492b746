"""Which devices there are."""

import torch

from nbloader.errors import OptionError

#: Where `device="auto"` follows a loop to: the devices that can be copied to beside the loop's own work.
FOLLOWED_TYPES = ("cuda",)


def check_device(name: str) -> None:
    """Raises if a named device is not there. Counting devices does not initialise CUDA."""
    if name == "auto":
        return
    device = torch.device(name)
    if device.type in ("cpu", "meta"):
        return
    backend = getattr(torch, device.type, None)
    count = backend.device_count() if hasattr(backend, "device_count") else 0  # type: ignore[union-attr]
    if (device.index or 0) >= count:
        there = ", ".join(f"{device.type}:{index}" for index in range(count)) or f"no {device.type} device"
        raise OptionError(
            f"There is no device {name!r}: PyTorch sees {there} here. "
            "Name one that is there, or leave device out to keep batches on the host."
        )


def with_index(device: torch.device) -> torch.device:
    """The device with its index, since a bare "cuda" means another GPU on another thread."""
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def followed(name: str) -> torch.device | None:
    """The device that a loop names, if copying ahead to it pays. A wrong name is left to the loop."""
    try:
        check_device(name)
    except (OptionError, RuntimeError):
        return None
    device = torch.device(name)
    return with_index(device) if device.type in FOLLOWED_TYPES else None
