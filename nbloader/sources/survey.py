"""Looks through a source's other files for labels and lists of splits, on behalf of `detect`.

A file looks like labels only if it names the images, or if files like it share the images' names.
"""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nbloader.errors import Keywords
from nbloader.sources.keys.files import Files, glob_for
from nbloader.sources.keys.label_file import LabelFile
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.keys.match import has_image_suffix
from nbloader.sources.keys.probing import spread
from nbloader.sources.keys.split_names import NO_SPLIT, TRAIN, is_plain_split, is_trainval, parse_name
from nbloader.sources.keys.splits import splits_of_label_files
from nbloader.sources.model.reading import Fit, Holds, Reading, Recognition
from nbloader.sources.readers import all_readers, reader_of

#: Files of these kinds may hold labels, even where no reader takes them.
_TEXT_SUFFIXES = (".txt", ".csv", ".json", ".xml", ".geojson", ".odgt", ".pts", ".cat", ".ann", ".idl")
_BINARY_SUFFIXES = (".mat", ".pkl", ".pickle", ".npy", ".npz", ".h5", ".xls")
_LIST_SUFFIXES = (".txt", ".csv", ".tsv", ".lst", ".jsonl", ".json", ".yaml", ".yml")
_DOCUMENT = re.compile(r"(?i)read.?me|licen[cs]e|changelog|citation|copyright|credits|checksum")
_LOG = re.compile(r"(?i)(\b|_)log\b")
_RESULTS = re.compile(r"(?i)submi|predict|(\b|_)preds?(\b|_)")
_LIKE_LABELS = re.compile(r"(?i)label|anno|truth|(\b|_)gt|metadata|instances|data\.ya?ml|manifest")
#: A file of any other kind counts only where it, or its folder, has just such a name.
_NAMED_AS_LABELS = re.compile(r"(?i)(^|/)([a-z]+_)?(labels?|annotations?|ground.?truth|gt)([/.]|$)")
#: Training tools keep their programs, caches and lists of classes under those names too.
_OF_A_TOOL = (".py", ".pyc", ".ipynb", ".md", ".cache", ".pbtxt", ".names", ".labels")
_ARRAY_OF_LABELS = re.compile(r"(?i)([a-z]+_)?(labels?|targets|annotations|y)(_[a-z]+)?\.npy")
_LIKE_SPLITS = re.compile(r"(?i)split|partition")
#: Open Images marks only the files that a release changed, as in oidv6-train-annotations-bbox.csv.
_RELEASE_MARK = re.compile(r"^[a-z]+v\d+-(?=train|val|test)")
_SPLIT_CELL = re.compile(
    r'(?im)(^|[,;\t"|]) ?(([a-z]+_)?(train|test|val)[a-z]*(_set|\d+)?|dev|is_\w+)([,;\t"|\r]|$)'
)
_EDITS_HEADER = re.compile(r"key,.*\bdrop\b")
_MOST_FAMILIES = 24
_MOST_AMONG_SIDECARS = 2000  # Among more files that are named for images, no other is looked for by its name.
_IMAGES_FOR_AN_ARRAY = 10
_PROBES = 5
_NAMES_TRIED = 40


class _Family(NamedTuple):
    """Files whose names differ only in their split or their folder, as train.csv and val.csv do."""

    files: NamedFiles
    start: LabelFile  # of the one that says most
    holds: Holds
    recognition: Recognition | None


def label_readings(source: ListedSource) -> list[Reading]:
    """Returns a reading for each set of files that names the source's images, or shares their names."""
    sidecars, single_files = _candidates(source)
    readings, explained = [], set[str]()
    for family in _families(source, single_files):
        option = "masks" if family.holds == Holds.MASKS else "labels"
        options = {option: typed_for(source, family.files)}
        fit = Fit.COULD_BE
        if family.recognition is not None:
            fit = family.recognition.fit
            options |= family.recognition.options
            explained.update(family.recognition.also_reads)
        readings.append(Reading(options, family.holds, family.files.rows, fit))
    for files in sidecars:
        if not files.files.listing.keys[int(files.rows[0])].lower().endswith(tuple(explained)):
            readings += _sidecar_readings(source, files)
    return [_told_apart(source, reading, readings) for reading in readings]


def without_arrays_of_labels(files: Files) -> Files:
    """Counts a file such as labels.npy among the other files, where far more images are no such arrays."""
    keys = files.listing.keys
    last_letters = np.frombuffer(keys.text, np.uint8)[keys.offsets[files.images + 1] - 1]
    arrays = files.images[last_letters == ord("y")]  # No other ending of images has that, and it is quick.
    names = map(posixpath.basename, files.keys(arrays))
    labels = arrays[np.array([bool(_ARRAY_OF_LABELS.fullmatch(name)) for name in names], bool)]
    if not 0 < _IMAGES_FOR_AN_ARRAY * len(labels) <= len(files.images):  # Many may be the images' masks.
        return files
    return replace(files, images=np.setdiff1d(files.images, labels), others=np.union1d(files.others, labels))


def _told_apart(source: ListedSource, reading: Reading, readings: Sequence[Reading]) -> Reading:
    """Adds the files' ending to the name of a folder that holds a.xml and a.json."""
    folder = reading.options.get("labels")
    if not isinstance(folder, str) or sum(each.options == reading.options for each in readings) < 2:
        return reading
    suffix = posixpath.splitext(source.files.listing.keys[int(reading.rows[0])])[1]
    return replace(reading, options={**reading.options, "labels": f"**/{folder}/*{suffix}"})


def split_lists(source: ListedSource) -> list[NamedFiles]:
    """Returns each set of files that may give splits: lists that are named for them, or a table's column."""
    families = _families(source, _candidates(source, _LIST_SUFFIXES)[1])
    return [family.files for family in families if _may_give_splits(family)]


def _may_give_splits(family: _Family) -> bool:
    if family.recognition is not None and family.recognition.gives_splits:
        return True
    if family.start.suffix in (".yaml", ".yml"):  # YOLO's gives its splits together with its boxes.
        return False
    numbers = splits_of_label_files([posixpath.basename(key) for key in family.files.keys])
    if family.holds == Holds.BOXES:  # A lone test.csv of boxes is as likely a converter's trial.
        return TRAIN in numbers and max(numbers) > TRAIN
    if not Holds.IDS <= family.holds <= Holds.LABELS:
        return False
    is_table = family.start.suffix != ".json" or family.start.head.startswith("[")
    return max(numbers) > TRAIN or bool(is_table and _SPLIT_CELL.search(family.start.head))


def typed_for(source: ListedSource, files: NamedFiles) -> str | list[str]:
    """Returns what a user would type for these files: a name, a glob, or else a list of them."""
    typed = _shortest_for(source, files)
    if isinstance(typed, str):
        return source.unmistakable(typed)
    return list(map(source.unmistakable, typed))


def _shortest_for(source: ListedSource, files: NamedFiles) -> str | list[str]:
    keys = list(files.keys)
    if len(keys) == 1:
        return keys[0]
    names = sorted({posixpath.basename(key) for key in keys})
    if len(names) > 1 and len(keys) <= _PROBES:
        return keys
    short = glob_for(names)
    found = source.find_inside(short)
    return short if found is not None and np.array_equal(found.rows, files.rows) else keys


def _candidates(
    source: ListedSource, suffixes: Sequence[str] = ()
) -> tuple[list[NamedFiles], list[NamedFiles]]:
    """Returns, for each kind of file, those that are named for images and those that are not."""
    by_suffix = defaultdict(list)
    for row, key in zip(source.files.others.tolist(), source.others.keys, strict=True):
        if not _DOCUMENT.match(key, key.rfind("/") + 1):
            by_suffix[posixpath.splitext(key)[1].lower()].append(row)
    takes_any_ending = not suffixes
    if by_suffix and takes_any_ending:
        suffixes = [*_TEXT_SUFFIXES, *_BINARY_SUFFIXES]
        suffixes += [suffix for reader in all_readers() for suffix in reader.SUFFIXES]
    sidecars, single_files = [], []
    for suffix in sorted(by_suffix):
        files = NamedFiles(source.files, np.array(by_suffix[suffix]))
        if suffix not in suffixes:
            if not takes_any_ending or suffix in _OF_A_TOOL:
                continue
            files = files.where([bool(_NAMED_AS_LABELS.search(key)) for key in files.keys])
        if not len(files):
            continue
        if is_one_for_each_image(source, files):
            sidecars.append(files)
            files = _not_named_for_images(source, files)
        single_files.append(files)
    return sidecars, single_files


def _name_of(key: str) -> str:
    return posixpath.splitext(posixpath.basename(key))[0]


# A file for each image


def _is_named_for_image(source: ListedSource, key: str) -> bool:
    """Tells whether a file is named for an image, as a.txt, a.jpg.json, gt_a.txt and a.gt.txt are."""
    name = _name_of(key).removesuffix(".gt").removesuffix(".nii")
    if source.matcher.knows(name) or source.views_of(name):
        return True
    for shorter in (re.sub(r"^[A-Za-z]+[-_]", "", name), re.sub(r"[-_][A-Za-z]+$", "", name)):
        is_count = shorter.isdecimal() and len(shorter) < 4  # labels_1.csv is not named for 1.jpg.
        if shorter != name and not is_count and source.matcher.knows(shorter):
            return True
    return False


def _spaced_keys(files: NamedFiles) -> dict[int, str]:
    return {at: files.files.listing.keys[int(files.rows[at])] for at in spread(len(files), _NAMES_TRIED)}


def is_one_for_each_image(source: ListedSource, files: NamedFiles) -> bool:
    """Tells whether many of these files are each named for an image."""
    keys = _spaced_keys(files).values()
    count = sum(_is_named_for_image(source, key) for key in keys)
    return count >= max(len(keys) / 8, 1) and (count > 1 or len(source.files.images) <= 4)


def _not_named_for_images(source: ListedSource, files: NamedFiles) -> NamedFiles:
    if len(files) > _MOST_AMONG_SIDECARS:
        files = files.where([parse_name(_name_of(key))[0] != NO_SPLIT for key in files.keys])
    if len(files) > _MOST_AMONG_SIDECARS:
        files = files.where([is_plain_split(_name_of(key)) and len(_name_of(key)) < 11 for key in files.keys])
    return files.where([not _is_named_for_image(source, key) for key in files.keys])


def probes_of(source: ListedSource, files: NamedFiles) -> list[LabelFile]:
    """Reads the start of a few of the files that are named for images. An empty one shows no format."""
    sizes = files.files.listing.sizes[files.rows]
    filled = files.where(sizes > len("[]")) or files.where(sizes > 0)
    named = [at for at, key in _spaced_keys(filled).items() if _is_named_for_image(source, key)]
    starts = [filled.start(named[at]) for at in spread(len(named), _PROBES)]
    return [start for start in starts if not (start.is_whole and start.text.strip() in ("", "[]", "{}"))]


def _sidecar_readings(source: ListedSource, candidates: NamedFiles) -> list[Reading]:
    """Returns a reading for each folder, such as labels/ and labels_v2/, that has a file for each image."""
    readings = []
    for names in _sidecar_folders(source.files, candidates)[:_MOST_FAMILIES]:
        group = candidates.where(np.isin(source.files.folder_of[candidates.rows], list(names)))
        folders = sorted(set(names.values()))
        if any(map(_RESULTS.search, folders)) or not is_one_for_each_image(source, group):
            continue
        if probes := probes_of(source, group):
            readings.append(_sidecar_reading(source, group, folders, probes))
    return readings


def _sidecar_folders(files: Files, candidates: NamedFiles) -> list[dict[int, str]]:
    """Groups the folders that differ only in their split. Each gives its own name, by its number."""
    by_words: dict[object, dict[int, str]] = defaultdict(dict)
    for number, name in _own_names(files, candidates).items():
        words = name if parse_name(name)[0] == NO_SPLIT else _other_words(name)
        by_words[words][number] = name
    for name in [each for each in by_words if isinstance(each, str)]:
        if _other_words(name) in by_words:  # as annotations/ beside val_annotations/
            by_words[_other_words(name)] |= by_words.pop(name)
    return list(by_words.values())


def _own_names(files: Files, candidates: NamedFiles) -> dict[int, str]:
    """Returns the name that sets each folder apart from the images' folders, or "" if it has none.

    That is the outermost such name, unless it holds several versions, as truth/v1/ and truth/v2/ are.
    """
    with_images = {name for folder in files.folders_holding(files.images) for name in folder.split("/")}
    paths = {}
    for number in files.folder_numbers(candidates.rows):
        own = [name for name in files.folders[number].split("/") if name not in with_images]
        paths[number] = tuple(name for name in own if not is_plain_split(name)) or ("",)
    with_versions = _holding_versions(candidates, paths)
    return {number: path[-1] if path[0] in with_versions else path[0] for number, path in paths.items()}


def _holding_versions(candidates: NamedFiles, paths: dict[int, tuple[str, ...]]) -> set[str]:
    """Returns the outermost names below which several folders have files of one name."""
    if len(set(paths.values())) == len({path[0] for path in paths.values()}):
        return set()
    holders = defaultdict(set)
    for number, key in zip(
        candidates.files.folder_of[candidates.rows].tolist(), candidates.keys, strict=True
    ):
        holders[paths[number][0], posixpath.basename(key)].add(paths[number])
    files = Counter(top for top, _ in holders)
    repeated = Counter(top for (top, _), own in holders.items() if len(own) > 1)
    return {top for top, count in repeated.items() if 2 * count > files[top]}


def _sidecar_reading(
    source: ListedSource, group: NamedFiles, folders: Sequence[str], probes: Sequence[LabelFile]
) -> Reading:
    typed = list(map(source.unmistakable, folders))
    options: Keywords = {"labels": typed}
    if len(typed) == 1:  # Files that lie beside their images have no folder of their own.
        options = {"labels": typed[0] or _glob_beside_images(source, group, probes[0].suffix)}
    answers = [found[1] for probe in probes if (found := reader_of(probe, source))]
    readable = [answer for answer in answers if answer.holds > Holds.IDS and not _is_any_table(answer)]
    if not readable:
        return Reading(options, Holds.UNREADABLE, group.rows)
    best = max(readable, key=lambda answer: (answer.fit, answer.holds))
    return Reading({**options, **best.options}, best.holds, group.rows)


def _glob_beside_images(source: ListedSource, group: NamedFiles, suffix: str) -> str:
    """Returns *.xml, or images/*.xml where that would also fit the files of another folder."""
    if len(source.others.ending_in(suffix)) < 1.5 * len(group):
        return f"*{suffix}"
    shared = posixpath.commonprefix(source.files.folders_holding(group.rows))
    return f"{shared[: shared.rfind('/') + 1]}*{suffix}"


def _is_any_table(answer: Recognition) -> bool:
    """A file for one image that merely parses as a table has a row for each object, and no class."""
    return answer.fit == Fit.COULD_BE and answer.holds == Holds.LABELS


# Files that name images


def _families(source: ListedSource, by_suffix: Iterable[NamedFiles]) -> list[_Family]:
    """Groups the files that belong together, and returns the groups that say something about the images."""
    groups, series = list[NamedFiles](), list[NamedFiles]()
    for candidates in by_suffix:
        by_words = defaultdict(list)
        for position, key in enumerate(candidates.keys):
            name = _name_of(key)
            if not (_DOCUMENT.search(name) or _RESULTS.search(name) or _is_plain_log(key)):
                by_words[_other_words(name)].append(position)
        for positions in by_words.values():
            folds = _by_fold(replace(candidates, rows=candidates.rows[positions]))
            # A long series of numbered files must not crowd out the one file that labels or divides them all.
            groups += folds[:_PROBES]
            series += folds[_PROBES:]
    likeliest = [*sorted(groups, key=_unlikeliness), *sorted(series, key=_unlikeliness)][:_MOST_FAMILIES]
    families = [_looked_into(source, group) for group in likeliest]
    return [family for family in families if family.holds != Holds.NOTHING]


def is_log(key: str) -> bool:
    """Tells whether a file is named as a log."""
    return bool(_LOG.search(_name_of(key)))


def _is_plain_log(key: str) -> bool:
    """A log that is a table may hold labels, as a simulator's driving_log.csv does."""
    return is_log(key) and not key.lower().endswith((".csv", ".tsv"))


def is_named_like_labels(key: str) -> bool:
    """Tells whether a file's name speaks of labels or of splits."""
    name = posixpath.basename(key)
    return bool(_LIKE_LABELS.search(name) or is_plain_split(_name_of(name)) or _LIKE_SPLITS.search(name))


def _unlikeliness(group: NamedFiles) -> tuple[bool, bool]:
    return not is_named_like_labels(group.keys[0]), group.keys[0].endswith(".txt")


def _other_words(name: str) -> tuple[str, ...]:
    number, words = parse_name(_RELEASE_MARK.sub("", name))
    return words if number != NO_SPLIT else tuple(re.findall(r"[^\W\d_]+", name.lower()))


def _by_fold(group: NamedFiles) -> list[NamedFiles]:
    """Divides train_0, val_0, train_1 and val_1 into two groups, and labels_v1 and labels_v2 too."""
    numbers = splits_of_label_files(group.keys)
    pairs = zip(group.keys, numbers, strict=True)
    places = [(posixpath.dirname(key), number, is_trainval(_name_of(key))) for key, number in pairs]
    if len(set(places)) == len(places):
        return [group]
    by_digits = defaultdict(list)
    for position, key in enumerate(group.keys):
        by_digits[tuple(re.findall(r"\d+", _name_of(key)))].append(position)
    return [replace(group, rows=group.rows[positions]) for positions in by_digits.values()]


def _looked_into(source: ListedSource, group: NamedFiles) -> _Family:
    """Looks into the files of a small group, and drops those that name no images. A large one is sampled."""
    looked = {}
    for position in spread(len(group), _PROBES):
        start = group.start(position)
        found = reader_of(start, source)
        recognition = found[1] if found else None
        looked[position] = _Family(group, start, _holds(source, start, recognition), recognition)
    best = max(looked.values(), key=lambda family: family.holds)
    least = min(best.holds, Holds.IDS)
    return best._replace(files=group.where([looked.get(at, best).holds >= least for at in range(len(group))]))


def _holds(source: ListedSource, start: LabelFile, recognition: Recognition | None) -> Holds:
    if _EDITS_HEADER.match(start.head):  # The check and the gallery write such files.
        return Holds.NOTHING
    if recognition is not None and recognition.holds != Holds.NOTHING:
        return recognition.holds
    is_no_text = not start.text and not start.is_whole
    if start.suffix in _BINARY_SUFFIXES or is_no_text:
        is_named = _LIKE_LABELS.search(start.name) or start.suffix == ".npy"  # Other arrays are images.
        return Holds.UNREADABLE if is_named else Holds.NOTHING
    words = set(re.findall(r"[^\s,:;|\"'<>=\[\]{}()]+", start.head)[:2000])
    named = [word for word in words if has_image_suffix(word) and source.matcher.knows(word)]
    named += [word for word in words if source.views_of(word)]  # as 7f2 is for 7f2_red.png and 7f2_blue.png
    return Holds.UNREADABLE if len(named) >= min(len(source.files.images), 2) else Holds.NOTHING
