"""Shows what a model gets, in true colours."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from nbloader.errors import BatchError, OptionError
from nbloader.formatting import counted, printable
from nbloader.options import kinds
from nbloader.options.spec import Option
from nbloader.reports import markup, scaling, tiles
from nbloader.reports.gathering import Gathered, gather
from nbloader.reports.labelling import LegibleNames, labelled_tile
from nbloader.transforms.presets import IMAGENET

OPTIONS = tuple(
    Option(name, default, kind, help, group="Preview", common=True)
    for name, default, kind, help in [
        ("count", 16, kinds.Whole(least=1), "How many samples to show."),
        ("variants", 1, kinds.Whole(least=1), "Above 1, each original beside this many augmentations."),
        ("channels", "rgb", kinds.Choice(("rgb", "bgr")), "The data's channel order. OpenCV's is bgr."),
        (
            "normalize",
            "auto",
            kinds.Normalization(("auto", "imagenet", "none")),
            "What to undo: imagenet, none or (mean, std). auto reads it from the dataset's transform.",
        ),
    ]
)
MOST_TILES = 1024
_WIDTH = 950
_COLUMNS = 8
_LARGEST_SIDE = 232


class Preview:
    """A sheet of images. `images` are its tiles, HWC uint8 RGB, and `titles` the text below each."""

    def __init__(
        self, shown: Sequence[tiles.Tile], columns: int, side: int, caption: str, legend: dict[str, str]
    ) -> None:
        self._legend = [f"{number}: {name}" for number, name in legend.items()]
        self.images = [tile.image for tile in shown]
        self.titles = [tile.title for tile in shown]
        self.caption = caption
        self._sheet = tiles.sheet(shown, columns, side, caption)
        self.png = tiles.png(self._sheet)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the sheet in the format that the path's extension names."""
        try:
            self._sheet.save(Path(path).expanduser())
        except (ValueError, OSError) as error:
            fix = "Name a .png or .jpg file in a folder that exists."
            raise OptionError(f"The preview cannot be saved as {os.fspath(path)!r}: {error}. {fix}") from None

    def _repr_png_(self) -> bytes:
        return self.png

    def _repr_html_(self) -> str | None:
        """Only where the picture could not spell a class's name, as a browser has fonts of its own."""
        names = markup.tag("div", " · ".join(self._legend))
        return str(markup.block(markup.picture(self.png), names)) if self._legend else None

    def __repr__(self) -> str:
        titles = ", ".join(dict.fromkeys(filter(None, self.titles)))
        about = counted(len(self.images), "image") + (f" ({titles:.300})" if titles else "")
        return printable(" ".join([f"Preview of {about}.", self.caption, *self._legend]).strip())


def preview(
    obj: Any, *, count: int = 16, variants: int = 1, channels: str = "rgb", normalize: Any = "auto"
) -> Preview:
    """Draws a loader, dataset, batch, tensor or array, ours or anyone's, with its normalisation undone.

    `variants=n` shows each original beside n augmentations. `channels="bgr"` is for data in OpenCV's order.
    `normalize` is "auto", "imagenet", "none" or (mean, std). No epoch, position or random state moves.
    """
    given = zip(OPTIONS, (count, variants, channels, normalize), strict=True)
    count, variants, channels, normalize = (
        option.kind.checked(option.name, value) for option, value in given
    )
    if count * variants > MOST_TILES:
        raise OptionError(f"A preview holds at most {MOST_TILES:,} images. Lower count or variants.")
    gathered = gather(obj, count, variants)
    entries = [entry for group in gathered.groups for entry in group][:MOST_TILES]
    if not entries:
        raise BatchError(" ".join(["There is no sample to preview.", *gathered.remarks[:1]]))

    values = [scaling.hwc(entry.image) for entry in entries]
    augmented = [each for each, entry in zip(values, entries, strict=True) if not entry.is_original]
    scale = _scaling(normalize, gathered, augmented)
    columns, side = _layout(gathered, has_boxes=any(isinstance(entry.label, dict) for entry in entries))
    shown, classes = [], LegibleNames(gathered.classes)
    for entry, each in zip(entries, values, strict=True):
        pixels = (scaling.guessed([each]) if entry.is_original else scale).colours(each)
        is_bgr = channels == "bgr" and not (entry.is_original and isinstance(entry.image, Image.Image))
        pixels = np.array(pixels[:, :, ::-1] if is_bgr else pixels, order="C")
        tile = labelled_tile(pixels, entry.label, classes, side, entry.key, entry.zoom)
        shown.append(
            tile._replace(title=f"original: {tile.title}".rstrip(": ")) if entry.is_original else tile
        )
    remarks = [scale.caption, "Read as BGR." * (channels == "bgr"), *gathered.remarks[:3]]
    return Preview(shown, columns, side, " ".join(filter(None, remarks)), classes.legend)


def _scaling(normalize: Any, gathered: Gathered, images: list[np.ndarray]) -> scaling.Scaling:
    if normalize == "none" or all(image.dtype == np.uint8 for image in images):
        return scaling.AS_THEY_ARE
    known = {"auto": gathered.normalization, "imagenet": IMAGENET}.get(normalize, normalize)
    return scaling.undoing(known) if known else scaling.guessed(images)


def _layout(gathered: Gathered, has_boxes: bool) -> tuple[int, int]:
    """The number of columns, which keeps each group in one row, and the side of a tile."""
    group = min(len(gathered.groups[0]), 2 * _COLUMNS)
    across = _COLUMNS // 2 if has_boxes else _COLUMNS
    columns = group * min(max(across // group, 1), len(gathered.groups))
    return columns, min(_WIDTH // columns - tiles.GAP, _LARGEST_SIDE)
