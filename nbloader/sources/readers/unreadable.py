"""Recognises well-known formats of labels that nbloader does not read, so that none passes for another.

KITTI's lines would be captions, and a list of `a.jpg 10,12,40,30,0` would have a class for each image.
"""

import re

from nbloader.sources.keys.label_file import LabelFile
from nbloader.sources.keys.listing import ListedSource, NamedFiles
from nbloader.sources.keys.namesakes import stem_of
from nbloader.sources.model.reading import Annotations, Fit, Holds, ReadOptions, Recognition, unreadable

NAME = ""  # It is no format to convert labels to.
SUFFIXES = (".txt", ".json", ".mat")

_NUMBER = r"-?\d+(?:\.\d*)?(?:e[-+]?\d+)?"
_IMAGE = r"[^\s,\"]+\.(?:jpe?g|png|bmp|tiff?|webp)"
#: What the start of a file looks like in each format.
_FORMATS = {
    "KITTI's format": rf"\A[A-Za-z_]\w*(?: +{_NUMBER}){{14,15}} *\r?$",
    "DOTA's format": rf"\A(?:(?:imagesource|gsd):.*\s+)*(?:{_NUMBER} +){{8}}[A-Za-z]",
    "lines of boxes": rf"\A(?:{_IMAGE}\s+)*{_IMAGE}(?:[ \t]+{_NUMBER}(?:,{_NUMBER}){{4}})+ *\r?$",
    "WIDER FACE's format": rf"\A{_IMAGE}\r?\n\d+\r?\n(?:{_NUMBER} +){{3}}",
    "rows of numbers": rf"\A(?:[A-Za-z_][\w-]* +)?{_NUMBER}(?:[, ] *{_NUMBER}){{3}}",
    "PaddleOCR's format": r'\A[^\t\n]+\t\[\{"(transcription|points)"',
    "CreateML's format": r'\A\[\s*\{[\s\S]*"coordinates"\s*:\s*\{',
    "Label Studio's format": r'\A\[\s*\{[\s\S]*"from_name"\s*:',
}
_NAMED_AS_LABELS = re.compile("label|anno|truth|joints|(?<![a-z])(gt|pose)(?![a-z])", re.IGNORECASE)


def recognise(file: LabelFile, source: ListedSource) -> Recognition | None:
    format = _format_of(file)
    if format is None:
        return None
    # The files of many sets add a word to their image's name, as in GT_IMG_1.mat or gt_img_1.txt.
    stem = stem_of(file.name)
    names = [
        stem,
        stem.partition("_")[2],
        stem.rpartition("_")[0],
        *re.findall(_IMAGE, file.head, re.I)[:100],
    ]
    if any(name and source.matcher.knows(name) for name in names):
        # Numbers alone are as likely YOLO's or a table's, whose readers then come first.
        fit = Fit.COULD_BE if format == "rows of numbers" else Fit.BY_CONTENT
        return Recognition(fit, Holds.UNREADABLE)
    if file.suffix == ".mat" and _NAMED_AS_LABELS.search(stem):
        return Recognition(Fit.BY_CONTENT, Holds.UNREADABLE)
    if format == "rows of numbers" and _NAMED_AS_LABELS.fullmatch(stem):  # as the tracks in gt.txt are
        return Recognition(Fit.COULD_BE, Holds.UNREADABLE)
    return Recognition(Fit.COULD_BE, Holds.NOTHING)


def read(named: NamedFiles, source: ListedSource, options: ReadOptions) -> list[Annotations]:
    formats = filter(None, (_format_of(named.start(at)) for at in range(min(len(named), 8))))
    raise unreadable(named.keys[:4], f"are in {next(formats, 'an unknown format')}")


def _format_of(file: LabelFile) -> str | None:
    if file.suffix == ".mat":
        return "MATLAB's format"
    for name, start in _FORMATS.items():
        if re.search(start, file.head, re.IGNORECASE | re.MULTILINE):
            return name
    return None
