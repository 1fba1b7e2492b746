"""Finds folders that divide the same images in several ways, as fold0/ and fold1/ or trainval/ do.

Joining those would train on the held-out images. Where a split has one folder, nothing is compared: an image
that is in train/ and in val/ is then a fault of the data, which the check reports.
"""

import re

import numpy as np

from nbloader.errors import Note, SourceError
from nbloader.options.spec import LoaderSpec
from nbloader.sources.keys.copies import are_copies, have_same_bytes, twins_among
from nbloader.sources.keys.files import Files, all_below
from nbloader.sources.keys.probing import spread
from nbloader.sources.keys.split_names import TRAIN, is_trainval, parse_name
from nbloader.sources.keys.splits import SplitFolder, split_folders_of
from nbloader.sources.model.notes import left_out

#: More training folders than this are classes, as cat/train/ is.
_MOST_DIVISIONS = 24
_NAMES_COMPARED, _PICTURES_COMPARED = 64, 8
#: So much of a held-out folder lies in the training folder of another division, and in one of everything.
_SHARE_IN_A_RIVAL, _SHARE_IN_A_WHOLE = 0.25, 0.75

_RowsByFolder = dict[SplitFolder, np.ndarray]
_Leaks = dict[SplitFolder, list[SplitFolder]]


def with_one_division(files: Files, spec: LoaderSpec) -> tuple[Files, list[Note]]:
    """Leaves out further training folders that hold held-out images, or refuses where each has its own."""
    layout = split_folders_of(files)
    if spec.split == "all" or not 1 < sum(top.number == TRAIN for top in layout.tops) <= _MOST_DIVISIONS:
        return files, []
    rows = {top: files.images[files.lie_in(files.images, top.path)] for top in layout.tops}
    leaks = _leaks(files, rows, _SHARE_IN_A_RIVAL)
    if not leaks or _are_all_one_picture(files):
        return files, []
    wanted = files.wanted(files.images, spec.replace(split=None))
    unwanted = [top for top in rows if not np.isin(rows[top], wanted).any()]
    if 0 < len(unwanted) < len(rows):  # `include` has chosen, and the other folders must not become classes.
        return with_one_division(files.without_folders(_paths_of(unwanted)), spec)
    _refuse_rival_divisions(files, rows, leaks)
    return _without_needless_training(files, rows)


def _refuse_rival_divisions(files: Files, rows: _RowsByFolder, leaks: _Leaks) -> None:
    """Refuses a source in which one division trains on what another holds out."""
    divisions = _divisions(rows, leaks)
    if set(_leaking(leaks)).isdisjoint(training for training, *_ in divisions):
        return
    held_out, others = next(iter(leaks.items()))
    raise SourceError(
        f"{files.store.root} divides its images in several ways: those in {held_out.path} are also in "
        f"{others[0].path}.",
        code="several-divisions",
        choices=[{"include": [all_below(top.path) for top in each]} for each in divisions],
    )


def _without_needless_training(files: Files, rows: _RowsByFolder) -> tuple[Files, list[Note]]:
    """Leaves out the training folders that hold most of a held-out one, as trainval/ does."""
    # A few held-out images in a folder of others are a fault of the data, and no reason to lose those.
    needless = _leaking(_leaks(files, rows, _SHARE_IN_A_WHOLE))
    if not needless:
        return files, []
    keys, paths = files.keys(np.concatenate([rows[top] for top in needless])), _paths_of(needless)
    why = f"in {', '.join(paths)}, where held-out images lie too"
    is_expected = all(is_trainval(top.name) for top in needless)
    return files.without_folders(paths), left_out("image", why, keys, warning=not is_expected, code="copy")


def _paths_of(folders: list[SplitFolder]) -> tuple[str, ...]:
    return tuple(top.path for top in folders)


def _leaks(files: Files, rows: _RowsByFolder, share: float) -> _Leaks:
    """Maps each held-out folder to the training folders that have this share of it, where its own has not."""
    training = [top for top in rows if top.number == TRAIN]
    held_out_rows = {top: own for top, own in rows.items() if top not in training}
    sampled = {top: own[spread(len(own), _NAMES_COMPARED)] for top, own in held_out_rows.items()}
    if len(training) < 2 or not sampled:
        return {}
    all_sampled = np.concatenate(list(sampled.values()))
    twins_in = {top: twins_among(files, all_sampled, rows[top]) for top in training}
    leaks = {}
    for held_out, some in sampled.items():
        own = _counterpart(held_out, training)
        others = [top for top in training if top != own and _share_in(twins_in[top], some) > share]
        if not others or _share_in(twins_in[own], some) > _SHARE_IN_A_RIVAL:
            continue
        twins = twins_in[others[0]]
        if have_same_bytes(files, {row: twins[row] for row in some.tolist() if row in twins}):
            leaks[held_out] = others
    return leaks


def _counterpart(held_out: SplitFolder, training: list[SplitFolder]) -> SplitFolder:
    """Returns the training folder that goes with a held-out one, as fold1/train/ does with fold1/val/."""

    def likeness(top: SplitFolder) -> tuple[bool, ...]:
        has_its_words = parse_name(top.name)[1] == parse_name(held_out.name)[1]
        has_its_numbers = re.findall(r"\d+", top.name) == re.findall(r"\d+", held_out.name)
        return top.above == held_out.above, has_its_words, has_its_numbers, not is_trainval(top.name)

    return max(training, key=likeness)


def _share_in(twins: dict[int, int], held_out: np.ndarray) -> float:
    return sum(row in twins for row in held_out.tolist()) / len(held_out)


def _leaking(leaks: _Leaks) -> list[SplitFolder]:
    return sorted({top for others in leaks.values() for top in others})


def _are_all_one_picture(files: Files) -> bool:
    """Tells a set that was made for a smoke test, in which copies mean nothing."""
    first, *others = files.images[spread(len(files.images), _PICTURES_COMPARED)].tolist()
    return all(are_copies(files, first, other) for other in others)


def _divisions(rows: _RowsByFolder, leaks: _Leaks) -> list[list[SplitFolder]]:
    """Returns each training folder with the held-out ones that go with it, such as a test/ for all folds."""
    training = [top for top in rows if top.number == TRAIN]
    never_trained = [top for top in rows if top not in training and top not in leaks]
    divisions = []
    for top in training:
        own = [each for each in leaks if _counterpart(each, training) == top]
        if own:
            shared = [each for each in never_trained if top.above.startswith(each.above)]
            divisions.append([top, *own, *shared])
    return divisions
