"""Fits one pass to the loop that takes it: the form of its batches, and where they go."""

from dataclasses import dataclass
from typing import Any

import torch

from nbloader.delivery import devices
from nbloader.delivery.adapting import mending, moved_images
from nbloader.delivery.needs import Loop
from nbloader.delivery.roles import roles_in
from nbloader.delivery.selection import Fields, Selection
from nbloader.delivery.transfer import HOST, Destination


@dataclass(frozen=True)
class Fitting:
    loop: Loop | None  # None in a script, and where the loop cannot be read
    fields: Fields | None
    adapt: bool
    device: str

    def selection(self, batch: Any) -> Selection | None:
        if self.fields is not None:
            return Selection.of(self.fields, batch)
        if not (self.loop and self.adapt):
            return None
        selection = mending(self.loop.need, batch)
        return None if selection is None or self.loop.catches_failure() else selection

    def destination(self, batch: Any) -> Destination:
        if self.device == "cpu":
            return HOST
        if self.device != "auto":
            return Destination(devices.with_index(torch.device(self.device)))
        if self.loop is None or batch is None:
            return HOST
        selection = self.selection(batch)
        moves = dict(moved_images(self.loop.need, selection(batch) if selection else batch))
        names = set(moves.values())
        device = devices.followed(names.pop()) if len(names) == 1 else None
        if device is None:
            return HOST
        return Destination(device, tuple(map(selection.origin, moves) if selection else moves))

    def forecast(self, layout: tuple[str, ...] | None) -> Destination:
        """The destination of batches that are not made yet, so that they can be made to suit it."""
        if layout is None or self.fields is not None:
            return self.destination(None)
        return self.destination([torch.empty((0,) * (4 if name == "image" else 1)) for name in layout])

    def announce(self, batch: Any, selection: Selection | None, destination: Destination) -> None:
        if self.loop and selection and self.fields is None:
            held = ", ".join(roles_in(batch).values())
            given = ", ".join(map(str, selection.fields)) if isinstance(selection.fields, tuple) else None
            self.loop.adapted(f"{f'({given})' if given else 'the image tensor'} in place of ({held})")
        if self.loop and destination.device and self.device == "auto":
            self.loop.placed(str(destination.device))
