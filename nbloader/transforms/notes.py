"""Says what a transform ignores, guesses or cannot do, and refuses what would be wrong."""

from collections.abc import Iterator
from typing import Any

from nbloader.errors import Note, OptionError
from nbloader.options.spec import HELD_OUT, OPTIONS, LoaderSpec
from nbloader.transforms import jit
from nbloader.transforms.adapters import takes_followers
from nbloader.transforms.operations import Fill
from nbloader.transforms.presets import IMAGENET_GRAY
from nbloader.transforms.steps import every_step, flatten, inner_steps, is_albumentations, library_of, name_of
from nbloader.transforms.table import Effect, known, leaves_followers_behind, moves_pixels, untested


def require_following(steps: list[Any], *, boxes: bool, mask: bool) -> None:
    """Refuses a step that is known to leave the boxes or the mask behind."""
    for step in every_step(steps):
        # Other libraries' steps have always run beside boxes, so `about_followers` only warns of them.
        is_torchvisions = library_of(step) in ("v1", "v2") and not hasattr(step, "resize_size")
        if leaves_followers_behind(step) and (mask or (boxes and is_torchvisions)):
            what = "boxes" if boxes else "mask"
            raise OptionError(
                f"{_whose(step)} would move the image and leave its {what} behind. {_instead(step)}"
            )


def about_followers(steps: list[Any], *, boxes: bool, mask_files: bool, stored_masks: bool) -> Iterator[Note]:
    what = "boxes" if boxes else "stored mask" if stored_masks else "mask"
    for step in every_step(steps):
        if leaves_followers_behind(step):
            if not mask_files:
                yield Note(f"{_whose(step)} can leave the {what} behind. {_instead(step)}", warning=True)
        elif type(step).__name__ == "ConvertBoundingBoxFormat" and boxes:
            yield Note("Boxes stay XYXY, whatever ConvertBoundingBoxFormat says. Convert them in "
                       "target_transform.", warning=True)  # fmt: skip
        elif moves_pixels(step) and library_of(step) == "v2" and (mask_files or stored_masks):
            fill = getattr(step, "fill", 0)
            if not isinstance(fill, dict) and Fill(fill).of_masks:
                yield Note(
                    f"{name_of(step)} fills the mask with {fill} too, as torchvision does. To choose its "
                    f'value, pass fill={{tv_tensors.Mask: 255, "others": {fill}}}.',
                    warning=True,
                )
    for step in steps:
        is_blind = not takes_followers(step) or (
            type(step).__name__ == "Lambda" and not is_albumentations(step)
        )
        if is_blind and not all(map(known, every_step([step, *flatten(inner_steps(step))]))):
            yield Note(
                f"{name_of(step)} is not given the {what}, so it must not move any pixels. If it does, make "
                f"it a function that takes and returns (image, {'target' if boxes else 'mask'}).",
                warning=mask_files or stored_masks,
            )


def _whose(step: Any) -> str:
    library = {"v1": "torchvision.transforms", "v2": "torchvision.transforms.v2"}.get(
        library_of(step) or "", "timm"
    )
    return f"{name_of(step)} of {library}"


def _instead(step: Any) -> str:
    row = known(step)
    if library_of(step) == "v1" and row and not (row.moves_only_the_image or hasattr(step, "resize_size")):
        return "Take it from torchvision.transforms.v2."
    return "Use steps of torchvision.transforms.v2 such as Resize, RandomAffine and ColorJitter."


def about_speed(unfused: list[Any]) -> Iterator[Note]:
    """Says why steps that we have operations for run as they are."""
    fusable = [step for step in unfused if (row := known(step)) and row.build]
    reason = jit.why_unavailable()
    if reason and (slow := [step for step in fusable if (row := known(step)) and row.needs_kernels]):
        yield Note(f"{reason}, so the libraries' own, slower code runs for {_names(slow)}.")
    for version in dict.fromkeys(filter(None, map(untested, fusable))):
        slow = [step for step in fusable if untested(step) == version]
        yield Note(
            f"The kernels are not tested with {version}, so its own, slower code runs for {_names(slow)}."
        )


def _names(steps: list[Any]) -> str:
    return ", ".join(dict.fromkeys(map(name_of, steps)))


def about_options(steps: list[Any], spec: LoaderSpec, split: str | None, *, boxes: bool) -> Iterator[Note]:
    """Says which of `size`, `normalize` and `views` have no effect, or not the usual one."""
    training = spec.views if isinstance(spec.views, list | tuple) else [spec.transform]
    presets = {each for each in training if isinstance(each, str)}
    if isinstance(spec.eval_transform, str) and spec.eval_transform != "auto":
        presets.add(spec.eval_transform)
    usual = presets - {"none", "letterbox"}
    has_size = not OPTIONS["size"].is_default(spec.size)
    if boxes and usual and "letterbox" not in presets:
        yield Note(
            "size has no effect: with boxes, the presets keep each image's own size, for models that resize "
            'by themselves. For stacked squares of that size, pass transform="letterbox".',
            warning=has_size,
        )
    elif has_size and not presets - {"none"}:
        yield Note(
            f"size={spec.size} has no effect, since only a preset such as train or letterbox reads it. "
            "Resize in the transform, or leave size out.",
            warning=True,
        )

    normalizes = bool(usual) and not boxes
    if not isinstance(spec.normalize, str) and not (normalizes or "letterbox" in presets):
        reason = (
            "with boxes only the preset letterbox reads it"
            if boxes
            else "only a preset such as train reads it"
        )
        yield Note(
            f"normalize has no effect, since {reason}. Put a Normalize in the transform.", warning=True
        )
    elif normalizes and spec.normalize == "imagenet" and spec.mode == "gray":
        (mean,), (std,) = IMAGENET_GRAY
        yield Note(f"Grey images are normalised with ImageNet's average, mean {mean} and std {std}.")
    elif normalizes and spec.normalize == "imagenet" and spec.mode == "unchanged":
        yield Note(
            'With mode="unchanged" the images are not normalised. Pass normalize=(mean, std), with one '
            "number for each band."
        )

    if spec.mode == "unchanged" and spec.value_range is None:
        rows = [(step, known(step)) for step in every_step(steps)]
        clipping = [
            step for step, row in rows if row and (row.effect is Effect.COLOURS or row.moves_only_the_image)
        ]
        if clipping:
            yield Note(
                f'mode="unchanged" keeps the stored values, but {_names(clipping)} takes them to lie between '
                "0 and 1, and may clip them. Pass value_range=(low, high).",
                warning=True,
            )
    if spec.views is not None and split in HELD_OUT:
        yield Note(f"The {split} split gives one view of each image, as a bare tensor.")
