"""The options of a job: its own, and those of a loader that say which samples to read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from nbloader.errors import OptionError, did_you_mean
from nbloader.options import kinds, spec
from nbloader.options.spec import LoaderSpec, Option

IMAGE_FORMATS = ("jpeg", "png", "webp", "npy")
_LARGEST_SHARD = 5 * 10**9  # what S3 takes in one request

_OWN = [
    ("engine", "local", kinds.Choice(("local", "ray")), "This machine's cores (local), or Ray Data (ray)."),
    ("image_format", "jpeg", kinds.Choice(IMAGE_FORMATS), "How changed images are stored."),
    ("quality", 95, kinds.Whole(least=1), "For jpeg and webp, up to 100."),
    ("shard_size", 128_000_000, kinds.ByteSize(), "The most that one shard holds, such as 500MB."),
    ("seed", 0, kinds.Whole(least=0), "With a sample's key, fixes the function's random draws."),
    ("dry_run", False, kinds.Switch(), "Write nothing: show a few samples, and estimate time and size."),
    ("overwrite", False, kinds.Switch(), "Start anew, and delete what an earlier job wrote there."),
]
_REWORDED = {
    "on_error": "What to do where a file does not decode or the function raises.",
    "num_workers": "How many processes run the function. 0 runs it in this one.",
}
_BORROWED = [
    replace(option, help=_REWORDED[name], group="Job") if name in _REWORDED else option
    for name, option in spec.OPTIONS.items()
    if option.group in ("Data", "S3") or name in _REWORDED
]
OPTIONS = {each.name: each for each in [*(Option(*own, "Job", common=True) for own in _OWN), *_BORROWED]}


@dataclass(frozen=True)
class Settings:
    engine: str
    image_format: str
    quality: int
    shard_size: int
    seed: int
    dry_run: bool
    overwrite: bool


def checked_options(
    source: str | os.PathLike[str], options: Mapping[str, Any]
) -> tuple[LoaderSpec, Settings]:
    for name in options:
        if name in spec.OPTIONS and name not in OPTIONS:
            raise OptionError(
                f"{name} is an option of a loader, and changes nothing that is written. Give it to "
                "nbloader.load, or do that work in the function."
            )
        if name not in OPTIONS:
            raise OptionError(f"There is no option {name!r}.{did_you_mean(name, OPTIONS)}")
    own = {
        name: default if options.get(name) is None else kind.checked(name, options[name])
        for name, default, kind, _ in _OWN
    }
    settings = Settings(**own)  # type: ignore[arg-type]
    if settings.quality > 100:
        raise OptionError(f"quality must be from 1 to 100, not {settings.quality}.")
    if options.get("quality") is not None and settings.image_format in ("png", "npy"):
        raise OptionError(f"{settings.image_format} loses nothing, so it has no quality. Leave quality out.")
    if settings.shard_size > _LARGEST_SHARD:
        raise OptionError("shard_size must be at most 5GB. A shard is built in memory and sent in one piece.")
    borrowed = {name: value for name, value in options.items() if name not in own}
    source_spec = LoaderSpec.of(source, borrowed | {"cache": "off"})  # each object is read once
    if settings.engine == "ray" and source_spec.num_workers == 0:
        raise OptionError('num_workers=0 runs the function in this process, so it needs engine="local".')
    return source_spec, settings
