"""Finds the image that a file belongs to by its name, as for a mask, a pair, VOC's XML or YOLO's text."""

import os
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain

import numpy as np

from nbloader.errors import Keywords, SourceError
from nbloader.formatting import composed
from nbloader.sources.keys.files import Files, glob_matcher
from nbloader.sources.keys.split_names import NO_SPLIT, spaced, split_number

_IMAGE_WORD = re.compile(
    r"(jpe?g|png)?images?|imgs?|photos?|pictures|frames?|rgb|inputs?|orig(inals?)?|raw|sat"
)
_MASK_WORD = re.compile(
    r"\w*masks?|msks?|labels?|lbls?|annotations?|annot|ann|gts?|groundtruths?|truths?"
    r"|segs?|segmentations?|trimaps?"
)
#: A name such as with_mask or no_label says what the photos show.
_ABOUT_PHOTOS = frozenset(["with", "without", "no", "wearing"])
_DRAWING_WORD = re.compile(r"(?i)visuali[sz]|overlay|preview|collage|(?<![a-z])(vis|viz)(?![a-z])")
_GLUED_SPLIT = re.compile(
    r"(train(?:ing)?|val(?:id(?:ation)?)?|test(?:ing)?)(annot\w*|masks?|labels?|gt|im\w+)"
)

#: A folder as far as it tells files of one name apart: its split, and the names that both sides have.
Place = tuple[int | str, ...]


def stem_of(key: str) -> str:
    """Returns a file's name without its folder and extension."""
    name = composed(key.rpartition("/")[2])
    return name.rpartition(".")[0] or name


def words_of(name: str) -> list[str]:
    """Returns the words in a name, in lower case. Those of gtFine, train_2 and valannot come apart."""
    words: list[str] = []
    for word in re.findall(r"[^\W\d_]+", spaced(name).lower()):
        if glued := _GLUED_SPLIT.fullmatch(word):
            words += glued.groups()
        else:
            words.append(word)
    return words


def is_named_as_images(name: str) -> bool:
    """Tells whether a name or a path has a word such as images or rgb."""
    return any(map(_IMAGE_WORD.fullmatch, words_of(name)))


def is_named_as_masks(path: str) -> bool:
    """Tells whether a name or a path has a word such as masks or labels, and none such as images."""
    words = words_of(path)
    if re.search("(label|mask|segmentation)images?$", "".join(words)):
        return True
    if not _ABOUT_PHOTOS.isdisjoint(words[:1]):
        return False
    return any(map(_MASK_WORD.fullmatch, words)) and not is_named_as_images(path)


def is_named_as_drawings(name: str) -> bool:
    """Tells whether a folder is named for pictures that show the labels to people."""
    return bool(_DRAWING_WORD.search(name))


def split_in(name: str) -> int:
    """Returns the first split that a word of the name stands for, or NO_SPLIT."""
    return next((number for number in map(split_number, words_of(name)) if number != NO_SPLIT), NO_SPLIT)


def pair_by_name(
    files: Files,
    others: Files,
    stems: Mapping[int, str],
    include: str | Sequence[str] | None,
    image_stems: Mapping[int, str] | None = None,
    stated: Mapping[int, str] | None = None,
) -> dict[int, int]:
    """Returns the row of its own file for the row of each image that has one.

    Args:
        files: The images.
        others: Holds the files that belong to them. It may be `files` itself.
        stems: The name of the image that each of those files is for, by its row.
        include: The user's option, which decides between images of one name.
        image_stems: The name of each image by its row, where that is not simply its stem.
        stated: The image's whole name that each file states, by its row. It decides between a.jpg and a.png.
    """
    is_included = glob_matcher(include or "*")
    pairs = {}
    rival_folders, chosen_folders = set[int](), set[int]()
    for images, rows in namesakes(files, others, stems, image_stems):
        if len(images) > 1:
            rival_folders.update(files.folder_of[images].tolist())
            images = _likeliest(files, images, is_included)
            images = _nearest(files, images, others, rows[0])
            if stated:
                images = _of_that_name(files, images, stated[rows[0]])
            chosen_folders.add(int(files.folder_of[images[0]]))
        key = files.listing.keys[images[0]]
        if len(rows) > 1 and is_included(key):
            first, second = (others.store.url(others.listing.keys[row]) for row in rows[:2])
            raise SourceError(
                f"{key} fits both {first} and {second}. Name a folder or pattern with only one.",
                code="two-files-for-an-image",
            )
        if len(images) > 1:
            keys = [files.listing.keys[row] for row in images]
            raise SourceError(
                f"{others.listing.keys[rows[0]]} fits both {keys[0]} and {keys[1]}.",
                code="two-images-for-a-file",
                choices=includes_that_part(keys),
            )
        pairs[images[0]] = rows[0]
    # Where images/ lacks a photo, its namesake in infrared/ must not stand in for it.
    if passed_over := rival_folders - chosen_folders:
        return {image: row for image, row in pairs.items() if files.folder_of[image] not in passed_over}
    return pairs


def namesakes(
    files: Files, others: Files, stems: Mapping[int, str], image_stems: Mapping[int, str] | None = None
) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the rows of the images and the rows of the other files that share a name and a place.

    Folders must agree in the parts that occur on both sides: `masks/val/cat/` fits `val/images/cat/`, and
    not `train/images/cat/`.
    """
    if image_stems is None:
        image_stems = stems_at(files, files.images)
    image_parts, other_parts = _folder_parts(files, image_stems), _folder_parts(others, stems)
    shared = set(chain(*image_parts.values())) & set(chain(*other_parts.values()))
    # masks/right/ may count among the images while masks/left/ is named, and is still no place of theirs.
    shared = {part for part in shared if isinstance(part, int) or not is_named_as_masks(part)}
    images = _by_place_and_stem(files, image_stems, image_parts, shared)
    for name, rows in _by_place_and_stem(others, stems, other_parts, shared).items():
        if name in images:
            yield images[name], rows


def stems_at(files: Files, rows: np.ndarray) -> dict[int, str]:
    return dict(zip(rows.tolist(), map(stem_of, files.keys(rows)), strict=True))


def includes_that_part(keys: Sequence[str]) -> list[Keywords]:
    """Returns, for each of some images of one name, the `include` that leaves out the others and their like.

    It goes by a folder, by the end of the name, or by both.
    """
    choices: list[Keywords] = []
    for key in keys:
        folder, _, name = key.rpartition("/")
        elsewhere = [set(other.split("/")) for other in keys if other != key]
        own = [part for part in folder.split("/") if part and not all(part in each for each in elsewhere)]
        starts = [f"{part}/" if key.startswith(f"{part}/") else f"*/{part}/" for part in own]
        endings = [posixpath.splitext(name)[1], *re.findall(r"[-_ ][^\W\d_]+\.\w+$", name)]
        globs = [f"{start}*{ending}" for ending in ["", *endings] for start in ["", *starts]]
        for glob in [*globs, f"*/{name}"]:
            if sum(map(glob_matcher(glob), keys)) == 1:
                choices.append({"include": glob})
                break
    return choices


def _folder_parts(files: Files, stems: Mapping[int, str]) -> dict[int, Place]:
    """Splits each folder into its names. Its split comes first, as a number, however it is spelled."""
    own_split = split_number(files.store.root.replace("\\", "/").rpartition("/")[2])
    parts: dict[int, Place] = {}
    for number in files.folder_numbers(np.fromiter(stems, np.int64, len(stems))):
        folder = composed(files.folders[number])
        # A name such as train_station stays a part too, in case the other side has it.
        names = dict.fromkeys(folder.split("/")[:-1])  # An unpacked archive often has cat/cat/.
        parts[number] = tuple(name for name in names if split_number(name) == NO_SPLIT)
        split = split_in(folder)
        if split == NO_SPLIT:
            split = own_split
        if split != NO_SPLIT:
            parts[number] = (split, *parts[number])
    return parts


def _by_place_and_stem(
    files: Files, stems: Mapping[int, str], parts: Mapping[int, Place], shared: set[int | str]
) -> dict[tuple[Place, str], list[int]]:
    places = {number: tuple(part for part in each if part in shared) for number, each in parts.items()}
    grouped: dict[tuple[Place, str], list[int]] = {}
    for (row, stem), folder in zip(stems.items(), files.folder_of[list(stems)].tolist(), strict=True):
        grouped.setdefault((places[folder], stem), []).append(row)
    return grouped


def _likeliest(files: Files, images: list[int], is_included: Callable[[str], bool]) -> list[int]:
    """Chooses among images of one name, as in VOC's JPEGImages/ and SegmentationObject/."""
    keys = {row: files.listing.keys[row] for row in images}
    images = [row for row in images if is_included(keys[row])] or images[:1]
    own = dict(zip(images, _own_names([keys[row] for row in images]), strict=True))
    only_images = [row for row in images if own[row] and all(map(_says_only_images, own[row]))]
    also_images = [row for row in images if any(map(is_named_as_images, own[row]))]
    no_masks = [row for row in images if not any(map(is_named_as_masks, own[row]))]
    return only_images or also_images or no_masks or images


def _nearest(files: Files, images: list[int], others: Files, other_row: int) -> list[int]:
    """Prefers a folder of images that lies nearest to a file, as set/images/ does to set/labels/."""
    if others.store is not files.store:
        return images
    other = others.listing.keys[other_row]
    keys = {row: files.listing.keys[row] for row in images}
    depths = {row: os.path.commonprefix([key, other]).count("/") for row, key in keys.items()}  # noqa: RUF071
    nearest = [row for row in images if depths[row] == max(depths.values())]
    # Drawings of the labels often lie nearer to those than the photos do.
    if all(is_named_as_images(posixpath.dirname(keys[row])) for row in nearest):
        return nearest
    return images


def _of_that_name(files: Files, images: list[int], name: str) -> list[int]:
    """Prefers the images that have this whole name, with its ending."""
    return [row for row in images if posixpath.basename(files.listing.keys[row]) == name] or images


def _says_only_images(name: str) -> bool:
    return bool(_IMAGE_WORD.fullmatch("".join(words_of(name))))


def _own_names(keys: Sequence[str]) -> list[set[str]]:
    """Returns the folders, and the words in the file's name, that each key does not share with all others."""
    folders = [set(key.split("/")[:-1]) for key in keys]
    words = [set(words_of(stem_of(key))) for key in keys]
    common_folders, common_words = set.intersection(*folders), set.intersection(*words)
    return [
        (own_folders - common_folders) | (own_words - common_words)
        for own_folders, own_words in zip(folders, words, strict=True)
    ]


def without_annotations(keys: Sequence[str]) -> list[str]:
    """Of images of one name, leaves out those that their folders mark as masks or as drawings of labels."""
    photos = []
    for key, own in zip(keys, _own_names(keys), strict=True):
        if not any(is_named_as_masks(name) or is_named_as_drawings(name) for name in own):
            photos.append(key)
    # Without a folder that is named for images, mask/ beside no_mask/ are classes.
    if any(is_named_as_images(key.rpartition("/")[0]) for key in photos):
        return photos
    return list(keys)
