"""Writes the choices for a table in which several columns could be the label."""

import re
from collections.abc import Mapping, Sequence

import numpy as np

from nbloader.errors import Keywords
from nbloader.options.spec import FIELDS
from nbloader.sources.model.columns import parse_numbers
from nbloader.sources.model.reading import ReadOptions
from nbloader.sources.readers.label_kinds import may_be_a_quantity
from nbloader.sources.readers.table import meaning_of
from nbloader.sources.readers.wording import are_sentences

_LEAST_IN_A_SERIES = 4
#: Among fewer rows, true classes may be all different by chance.
_ENOUGH_TO_REPEAT = 100


def label_choices(
    cells: Mapping[str, Sequence[str]], likeliest: Sequence[str], options: ReadOptions
) -> list[Keywords]:
    """Returns a choice for each of the likeliest columns, after those for a series of numbered ones.

    Args:
        cells: Some filled cells of each column that could be the label, in the table's order.
        likeliest: The columns to offer by themselves.
        options: The user's options.
    """
    series = _series_of_numbers(cells)
    choices: list[Keywords] = []
    if series and len(series) % 2 == 0:
        choices.append({"keypoints": series})
    if series:
        choices.append({"label_column": series})
    if len(series) > len(likeliest):  # None of so many is a label by itself.
        likeliest = [name for name in likeliest if name not in series]
    return choices + [_choice_of(name, cells[name], options) for name in likeliest]


def _series_of_numbers(cells: Mapping[str, Sequence[str]]) -> list[str]:
    """Returns the columns of numbers, if they are alike in name, as p0, p1, p2 and p3 are."""
    names = []
    for name, own in cells.items():
        numbers = parse_numbers(own, decimal_comma=False)
        if not np.isnan(numbers).any() and not np.isin(numbers, (0, 1)).all():
            names.append(name)
    are_alike = len({re.sub(r"\d+", "", meaning_of(name)) for name in names}) == 1
    return names if are_alike and len(names) >= _LEAST_IN_A_SERIES else []


def _choice_of(name: str, cells: Sequence[str], options: ReadOptions) -> Keywords:
    """Offers measurements as float targets, and a text that differs in nearly every row as a field."""
    numbers = parse_numbers(cells, decimal_comma=False)
    if not np.isnan(numbers).any():
        return {"label_column": [name] if _are_whole_measurements(name, numbers) else name}
    is_own_text = len(cells) >= _ENOUGH_TO_REPEAT and len(set(cells)) > 0.9 * len(cells)
    can_be_a_field = name not in FIELDS and not options.options_use_labels
    if is_own_text and can_be_a_field and not are_sentences(cells):
        return {"fields": ["image", name]}
    return {"label_column": name}


def _are_whole_measurements(name: str, numbers: np.ndarray) -> bool:
    """Tells whether the column's name alone would make class indices of numbers that are none."""
    if not len(numbers) or not np.isfinite(numbers).all() or (numbers % 1).any():
        return False
    if numbers.min() < -1:
        return True
    classes = int(numbers.max()) + 1
    return may_be_a_quantity(name, classes - len(np.unique(numbers)), classes)
