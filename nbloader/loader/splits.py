"""Finds the split that a call means."""

from nbloader.errors import OptionError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.index import Index


def one_split(splits: dict[str | None, Index], spec: LoaderSpec) -> Index:
    if spec.split in splits:
        return splits[spec.split]
    if None in splits:
        raise OptionError(
            f"{spec.source} has no splits, so there is no {spec.split!r}. "
            "Leave split out, or hold one out with val_fraction."
        )
    names = ", ".join(map(str, splits))
    if spec.split:
        raise OptionError(f"{spec.source} has no split {spec.split!r}, only {names}.")
    raise OptionError(
        f'{spec.source} has the splits {names}. Choose one with split="{next(iter(splits))}", '
        "or get them all from nbloader.load_splits."
    )
