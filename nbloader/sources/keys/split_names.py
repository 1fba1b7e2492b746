"""The names of folders and files that stand for splits.

Exact names, such as train and valid, are always splits. Loose ones, such as seg_train and dev, are splits
only among siblings that all are, and only where the caller can take several splits.
"""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence

import numpy as np

from nbloader.errors import SourceError
from nbloader.options.spec import SPLITS

NO_SPLIT = -1
TRAIN, VAL, TEST = range(len(SPLITS))

#: A folder of such a name, with no other beside it, holds images and is no class.
CONTAINERS = ("images", "image", "imgs", "img", "jpegimages", "unknown", "unlabeled", "unlabelled", "all")
_EXACT = {"train": TRAIN, "training": TRAIN, "val": VAL, "valid": VAL, "validation": VAL}
_EXACT |= {"test": TEST, "testing": TEST}
_EVALUATION = len(SPLITS)  # test, unless another name is
_LOOSE = _EXACT | {"trainval": TRAIN, "dev": VAL, "development": VAL, "validate": VAL, "holdout": TEST}
_LOOSE |= {"eval": _EVALUATION, "evaluate": _EVALUATION, "evaluation": _EVALUATION}
_LOOSE |= dict.fromkeys(["trn", "entrenamiento", "treino", "treinamento", "训练集"], TRAIN)
_LOOSE |= dict.fromkeys(["validacion", "validación", "validacao", "validação", "验证集"], VAL)
_LOOSE |= dict.fromkeys(["tst", "prueba", "teste", "测试集"], TEST)
_LOOSE |= {"trainingsdaten": TRAIN, "validierungsdaten": VAL, "testdaten": TEST}
_LOOSE |= {"latih": TRAIN, "validasi": VAL, "uji": TEST}
_FILLERS = ("image", "images", "img", "imgs", "jpg", "jpeg", "png", "set", "data", "files", "v")
_LOOSE_FILLERS = (*_FILLERS, "dataset", "photos", "pictures", "split", "list", "dir", "folder")
_MAY_BE_SPLIT = re.compile(r"(?i:train|val|test|dev|holdout|trn|tst|entren|trein|prueba|latih|uji)|sT[rs]|集")
#: Columns of true and false, with the split that true stands for.
_FLAGS = {f"is{word}": number for word, number in _EXACT.items()}
_DIVISIONS = ("split", "splits", "partition", "partitions", "subset")
_WORDS_FOR_A_SPLIT = {*_DIVISIONS, "set", "dataset", "phase", "usage", "fold"}
_NOT_OF_A_DIVISION = re.compile(r"k?folds?|cv|labels?|class(es)?")
_SMALL_NUMBER = re.compile(r"(-1|[0-9])(\.0)?")
_MOST_NAMED_SPLITS = 8
_MOST_NUMBERED_SPLITS = 4  # More numbers than that are folds.
_TRUE = ("true", "t", "1", "1.0", "yes", "y")
_FALSE = ("false", "f", "0", "0.0", "no", "n")
_NNUNET_SPLIT = re.compile(r"(?<=images|labels)T[rs]\b")
_PLAIN_WORD = re.compile("train|(?<!e)val|test", re.IGNORECASE)
_SPLIT_WORD = re.compile("|".join(sorted(_LOOSE, key=len, reverse=True)), re.IGNORECASE)
_GLUED = re.compile(f"({'|'.join(_LOOSE)})({'|'.join(_LOOSE_FILLERS)})")


def split_number(name: str) -> int:
    """Returns the position in SPLITS that an exact name stands for, or NO_SPLIT."""
    return _EXACT.get(name.lower(), NO_SPLIT)


def split_of_folder(path: str) -> int:
    """Returns the first split among a path's folders, as in images/val/, train2017/ or test_images/."""
    for folder in path.split("/") if _MAY_BE_SPLIT.search(path) else ():
        words = [word for word in _words(folder) if word not in _FILLERS]
        if len(words) == 1 and words[0] in _EXACT:
            return _EXACT[words[0]]
    return NO_SPLIT


def split_of_file(key: str) -> int:
    """Returns the one split that a file's name has, as in instances_val2017.json, or its folder's."""
    folder, _, name = key.rpartition("/")
    numbers = set(map(split_number, _words(name))) - {NO_SPLIT}
    return numbers.pop() if len(numbers) == 1 else split_of_folder(folder)


def splits_of_shards(keys: Sequence[str]) -> list[int]:
    """Returns the split of each shard by its name or folder. Loose names count where all shards have one."""
    numbers = list(map(split_of_file, keys))
    if NO_SPLIT not in numbers:
        return numbers
    parts = [key.rpartition("/") for key in keys]
    stems = [re.split(r"[-_]?[0-9]{2}|\.", name)[0] for _, _, name in parts]
    for names in (stems, [folder for folder, _, _ in parts]):
        if loose := splits_of_siblings(set(names)):
            return [loose[name] for name in names]
    return numbers


def loose_splits(name: str) -> tuple[int, ...]:
    """Returns the splits that a name could stand for, whatever its other words are."""
    number = parse_name(name)[0]
    return () if number == NO_SPLIT else (VAL, TEST) if number == _EVALUATION else (number,)


def splits_of_siblings(names: Collection[str]) -> dict[str, int] | None:
    """Returns each name's split, if every name is one, one is for training and another is held out.

    Their other words must agree: train_station beside test_tube, or train_cat beside test_dog, are classes.
    """
    numbers, others = {}, set()
    for name in names:
        numbers[name], words = parse_name(name)
        if numbers[name] == NO_SPLIT:
            return None
        others.add(words)
    found = set(numbers.values())
    if TRAIN not in found or len(found) < 2 or len(others - {()}) > 1:
        return None
    return _with_evaluation(numbers)


def splits_among(names: Collection[str]) -> dict[str, int]:
    """Returns the split of those names that are one, wherever they lie.

    A name with no other word, such as val2017, always is. Any other needs its counterpart, as seg_test needs
    seg_train and dev needs train.
    """
    parsed = {name: parse_name(name) for name in names}
    training = {words for number, words in parsed.values() if number == TRAIN}
    paired = training & {words for number, words in parsed.values() if number > TRAIN}
    if any(map(_is_a_letter, paired)):  # as train_b beside train_a and test_a
        paired |= {words for _, words in parsed.values() if _is_a_letter(words)}
    numbers = {
        name: number
        for name, (number, words) in parsed.items()
        if number != NO_SPLIT and (words in paired or is_plain_split(name))
    }
    return _with_evaluation(numbers)


def _is_a_letter(words: Sequence[str]) -> bool:
    return len("".join(words)) == 1


def implied_training(names: Collection[str]) -> list[str]:
    """Returns the names that are for training because of a held-out one, as images is beside val_images."""
    held_out = [name for name in names if is_plain_split(name) and parse_name(name)[0] > TRAIN]
    rests = {without_split_word(name).lower() for name in held_out}
    return [name for name in names if name.lower() in rests and name.lower() in _LOOSE_FILLERS]


def splits_beside_plain_name(names: Collection[str]) -> dict[str, int]:
    """Returns the splits of faces and faces_test. Among other folders, blood and blood_test are classes."""
    numbers = {name: parse_name(name)[0] for name in names}
    held_out = [name for name in names if numbers[name] in (VAL, TEST) and _PLAIN_WORD.search(name)]
    plain = [name for name in names if numbers[name] == NO_SPLIT]
    if len(plain) != 1 or not held_out or len(held_out) + 1 < len(names):
        return {}
    if any(without_split_word(name) != plain[0] for name in held_out):
        return {}
    return numbers | {plain[0]: TRAIN}


def is_plain_split(name: str) -> bool:
    """Tells whether a name says train, val or test, and nothing but words such as set or images beside it."""
    return _is_only_a_split(name) and bool(_PLAIN_WORD.search(spaced(name)))


def is_trainval(name: str) -> bool:
    """Tells whether a name stands for the training and validation images together."""
    return bool(re.search(r"train[\W_]?val", name, re.IGNORECASE))


def without_split_word(name: str) -> str:
    """Returns cat for train_cat, and A for testA."""
    return _SPLIT_WORD.sub("", name, count=1).strip(" -_.")


def _with_evaluation(numbers: dict[str, int]) -> dict[str, int]:
    evaluation = VAL if TEST in numbers.values() else TEST
    return {name: evaluation if number == _EVALUATION else number for name, number in numbers.items()}


def is_named_as_division(name: str) -> bool:
    """Tells whether a name stands for all the splits, as train_test_split does and train_split does not."""
    words = _words(spaced(name))
    words = [word for word in words if word not in (*_LOOSE_FILLERS, "id", "index") or word in _DIVISIONS]
    splits = set(map(split_number, words)) - {NO_SPLIT}
    if not words or len(splits) == 1 or "trainval" in words:
        return False
    if any(map(_NOT_OF_A_DIVISION.fullmatch, words)):
        return False
    return words[-1] in _DIVISIONS or (TEST in splits and all(word in _EXACT for word in words))


def are_split_numbers(cells: Iterable[object]) -> bool:
    """Tells whether some cells hold nothing but a few small whole numbers."""
    values = {str(cell) for cell in cells if cell not in ("", None)}
    return 0 < len(values) <= _MOST_NUMBERED_SPLITS and all(map(_SMALL_NUMBER.fullmatch, values))


def flagged_split(name: str) -> int:
    """Returns the split that true stands for in a column such as is_valid or is_training_image."""
    return _FLAGS.get("".join(word for word in _words(name) if word not in _FILLERS), NO_SPLIT)


def is_numbered_column(name: str, cells: Iterable[object]) -> bool:
    """Tells whether a column of splits numbers them, and is no flag of 0 and 1."""
    return flagged_split(name) == NO_SPLIT and are_split_numbers(cells)


def is_split_column(name: str, cells: Collection[object]) -> bool:
    """Tells by its name and its first cells whether a table's column is one that gives splits."""
    if "".join(_words(name)) == "split" or flagged_split(name) != NO_SPLIT:
        return True
    values = {str(cell) for cell in cells if cell not in ("", None)}
    if are_split_numbers(values):
        return is_named_as_division(name)
    if values and all(map(_is_only_a_split, values)):
        return True
    if len(values) <= len(SPLITS) and splits_of_siblings(values) is not None:
        return True
    # Under any other name, training, evaluation and meeting may be classes.
    is_named = not _WORDS_FOR_A_SPLIT.isdisjoint(_words(spaced(name)))
    return is_named and _are_mostly_splits([str(cell) for cell in cells if cell not in ("", None)])


def _are_mostly_splits(cells: Sequence[str]) -> bool:
    """Tells whether most cells say train or that a row is held out. Others may say extra or unlabelled."""
    numbers = _splits_of_values(set(cells))
    found = set(numbers.values()) - {NO_SPLIT}
    if TRAIN not in found or len(found) < 2 or len(numbers) > _MOST_NAMED_SPLITS:
        return False
    return 2 * sum(numbers[cell] != NO_SPLIT for cell in cells) > len(cells)


def _splits_of_values(values: Collection[str]) -> dict[str, int]:
    """Returns the split of each value of a column, or NO_SPLIT. Beside train, test_unseen is test."""
    if loose := splits_of_siblings(values):
        return loose
    numbers = {value: split_number(value) for value in values}
    if TRAIN in numbers.values():
        loose = _with_evaluation({value: parse_name(value)[0] for value in values})
        numbers |= {value: number for value, number in loose.items() if number > TRAIN}
    return numbers


def splits_of_column(
    name: str, cells: Sequence[str], place: Callable[[int], str], file_name: str = ""
) -> np.ndarray | None:
    """Returns each row's split from the whole of a column for which `is_split_column` holds.

    An empty cell gives NO_SPLIT, and so does one such as extra. It returns None where the column turns out to
    hold something else, as one of vehicles may start with many trains. `place` says where a row stands.
    """
    plain_name, values = "".join(_words(name)), set(cells) - {""}
    if (flagged := flagged_split(name)) != NO_SPLIT:
        numbers = _flagged_splits(name, cells, flagged)
    elif are_split_numbers(values):
        numbers = _numbered_splits(name, cells, file_name)
    else:
        numbers = _splits_of_values(values)
    unknown = {value for value, number in numbers.items() if number == NO_SPLIT}
    if unknown and plain_name == "split":
        row = next(row for row, cell in enumerate(cells) if cell in unknown)
        raise SourceError(
            f"{place(row)} has the split {cells[row]!r:.80}. Write train, val or test there, or give the "
            "column another name.",
            code="unknown-split",
            choices=[{"split": "all"}],
        )
    if not values or (unknown and not _are_mostly_splits(list(filter(None, cells)))):
        return None
    numbers[""] = NO_SPLIT
    return np.fromiter(map(numbers.__getitem__, cells), np.int8, len(cells))


def _is_only_a_split(name: str) -> bool:
    number, other_words = parse_name(name)
    return number != NO_SPLIT and not other_words


def _numbered_splits(name: str, cells: Sequence[str], file_name: str) -> dict[str, int]:
    """Reads 0, 1 and 2 as train, val and test, where most are 0 or the file is named as CelebA's is.

    Other numbers are refused: of 0 and 1 either may train, and three equal parts may be folds.
    """
    counts = Counter(cell for cell in cells if cell)
    numbers = {cell: int(float(cell)) for cell in counts}
    used, in_order = set(numbers.values()), {TRAIN, VAL, TEST}
    zeros = sum(counts[cell] for cell in counts if numbers[cell] == TRAIN)
    if used <= in_order and "evalpartition" in "".join(_words(file_name)):
        return numbers
    if used == in_order and 2 * zeros > counts.total():
        return numbers
    if len(used) == 1:  # One number divides nothing.
        return dict.fromkeys(counts, NO_SPLIT)
    has_header = not name.isdecimal()
    where = f"The column {name!r:.80} of {file_name or 'the table'}" if has_header else file_name
    raise SourceError(
        f"{where} seems to give splits by the numbers {', '.join(map(str, sorted(used)))}, and it is unknown "
        "which of them trains. Write train, val or test in their place. If they are folds, name it fold.",
        code="numbered-splits",
        choices=[{"split": "all"}],
    )


def _flagged_splits(name: str, cells: Sequence[str], flagged: int) -> dict[str, int]:
    """Reads a column such as fastai's is_valid. One that is mostly true may mean that a row is usable."""
    counts = Counter(cell for cell in cells if cell)
    true = {cell for cell in counts if cell.lower() in _TRUE}
    are_truths = all(cell in true or cell.lower() in _FALSE for cell in counts)
    is_most = 2 * sum(counts[cell] for cell in true) > counts.total()
    if not are_truths or (flagged == VAL and is_most):
        raise SourceError(
            f"The column {name!r} may mark the {SPLITS[flagged]} split, or may mean something else: it is "
            f"{'mostly true' if are_truths else 'not all true or false'}. If it marks splits, write train, "
            "val or test in a column named split. If not, give it another name.",
            code="unclear-split-column",
            choices=[{"split": "all"}],
        )
    other = TEST if flagged == TRAIN else TRAIN
    return {cell: flagged if cell in true else other for cell in counts}


def spaced(name: str) -> str:
    """Puts a space between the words of gtFine, and spells out the splits in nnU-Net's imagesTr."""
    name = _NNUNET_SPLIT.sub(lambda mark: "Train" if mark[0] == "Tr" else "Test", name)
    return re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)


def _words(name: str) -> list[str]:
    return re.findall(r"[^\W\d_]+", name.lower())


def parse_name(name: str) -> tuple[int, tuple[str, ...]]:
    """Returns the one split among a name's words, as in TrainSet or seg_test, and its other words."""
    if not _MAY_BE_SPLIT.search(name):
        return NO_SPLIT, ()
    words = [glued[1] if (glued := _GLUED.fullmatch(word)) else word for word in _words(spaced(name))]
    numbers = {_LOOSE[word] for word in words if word in _LOOSE}
    if numbers == {TRAIN, VAL}:  # as in train_val
        numbers = {TRAIN}
    others = tuple(word for word in words if word not in _LOOSE and word not in _LOOSE_FILLERS)
    return numbers.pop() if len(numbers) == 1 else NO_SPLIT, others
