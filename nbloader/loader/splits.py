"""Which split a call means, and which transform a split gets."""

from typing import Any

from nbloader.errors import OptionError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.index import Index
from nbloader.transforms.evaluation import for_evaluation

HELD_OUT = ("val", "test")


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


def transform_for(split: str | None, spec: LoaderSpec, *, among_splits: bool = False) -> Any:
    """A preset's name or the user's own. Among splits, `transform` is the training one's alone."""
    given = "train" if _is_auto(spec.transform) else spec.transform
    if split not in HELD_OUT or not (among_splits or _is_auto(spec.transform)):
        return given
    return for_evaluation(given) if _is_auto(spec.eval_transform) else spec.eval_transform


def _is_auto(transform: Any) -> bool:
    return isinstance(transform, str) and transform == "auto"
