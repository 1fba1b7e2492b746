"""Over generated layouts: entry points agree, no held-out image trains, and every choice works."""

import warnings
from dataclasses import dataclass
from typing import NamedTuple

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import nbloader
from nbloader.errors import NbloaderError
from nbloader.options.serialize import as_flags, source_words
from tests.sources.made_up import coco, distinct_photos, masks, photos, voc, written
from tests.sources.sources import find
from tests.support.widgets import shell_in_this_process

SPLIT_NAMES = [
    ("train", "val"),
    ("train", "valid", "test"),
    ("Training", "Testing"),
    ("training_set", "test_set"),
    ("seg_train", "seg_test"),
    ("train2017", "val2017"),
    ("train", "dev"),
    ("trn", "tst"),
]
#: Where an image lies, if its folder gives its split.
PLACES = ["{split}/{name}", "{split}/images/{name}", "images/{split}/{name}", "pets/{split}/{name}"]
CLASS_PLACES = [
    "{split}/{kind}/{name}",
    "{kind}/{split}/{name}",
    "{split}/{split}/{kind}/{name}",
    "{kind}/{split}_{name}",
]
LITTER = {
    "README.md": "# Pets",
    "LICENSE.txt": "MIT",
    "notes.json": '{"year": 2020}',
    "sample_submission.csv": "id,label\np10.jpg,0\n",
    "log.csv": "epoch,loss\n1,0.5\n",
    ".DS_Store": "x",
    **photos("cover.jpg docs/figure.png extra/x1.jpg"),
}


@dataclass(frozen=True)
class Picture:
    key: str
    split: str
    kind: str

    def beside(self, folder, suffix):
        """The key of its own file: in `folder` in place of images/, or else next to it."""
        return self.key.replace("images/", f"{folder}/").removesuffix(".jpg") + suffix


def by_split(pictures):
    return {each.split: [p for p in pictures if p.split == each.split] for each in pictures}


def table(pictures, header="file,label", row="{0.key},{0.kind}"):
    return "\n".join([header, *map(row.format, pictures)])


def yolo_files(pictures):
    return {each.beside("labels", ".txt"): "0 .5 .5 .2 .2" for each in pictures} | {"classes.txt": "cat"}


#: Label files that say nothing about splits.
PLAIN_LABELS = {
    "none": lambda pictures: {},
    "table": lambda pictures: {"labels.csv": table(pictures)},
    "coco": lambda pictures: {"boxes.json": coco({each.key: [9, 9, 5, 5] for each in pictures})},
    "voc": lambda pictures: {each.beside("annotations", ".xml"): voc(each.kind) for each in pictures},
    "yolo": yolo_files,
    "masks": lambda pictures: masks(" ".join(each.beside("masks", "_mask.png") for each in pictures)),
}
SPLIT_FILES = {
    "lists": lambda pictures: {
        f"{split}.txt": "\n".join(each.key for each in own) for split, own in by_split(pictures).items()
    },
    "tables": lambda pictures: {f"{split}.csv": table(own) for split, own in by_split(pictures).items()},
    "column": lambda pictures: {
        "all.csv": table(pictures, "file,label,subset", "{0.key},{0.kind},{0.split}")
    },
    "cocos": lambda pictures: {
        f"annotations/instances_{split}.json": coco({each.key: [9, 9, 5, 5] for each in own})
        for split, own in by_split(pictures).items()
    },
}


class Layout(NamedTuple):
    files: dict
    held_out: set

    def __repr__(self):
        return " ".join(self.files)


@st.composite
def layouts(draw):
    splits = draw(st.sampled_from(SPLIT_NAMES))
    split_files = draw(st.sampled_from([None, None, None, *SPLIT_FILES]))
    places = PLACES + CLASS_PLACES
    if split_files:
        places = ["{name}", "images/{name}", "{kind}/{name}", PLACES[0]]
    place = draw(st.sampled_from(places))
    pictures = [
        Picture(place.format(split=split, kind=kind, name=f"p{at}{n}.jpg"), split, kind)
        for at, split in enumerate(splits)
        for n, kind in enumerate(["cat", "cat", "dog", "dog"])
    ]
    files = photos([each.key for each in pictures])
    if split_files:
        files |= SPLIT_FILES[split_files](pictures)
    for name in draw(st.lists(st.sampled_from(list(PLAIN_LABELS)), max_size=2, unique=True)):
        files |= PLAIN_LABELS[name](pictures)
    files |= {key: LITTER[key] for key in draw(st.lists(st.sampled_from(list(LITTER)), max_size=2))}
    return Layout(files, {each.key for each in pictures if each.split != splits[0]})


def outcomes(root, options, depth=0):
    """Yields the options that load: these, or those that the choices of their refusals lead to."""
    try:
        find(root, **options)
    except NbloaderError as error:
        refused = error
    else:
        yield options
        return
    assert refused.choices, (options, refused)
    assert depth < 3, (options, refused)
    for choice in refused.choices:
        try:
            find(root, **options | choice)
        except NbloaderError as error:
            assert error.message != refused.message, choice
        yield from outcomes(root, options | choice, depth + 1)


def keys_of(dataset):
    return list(dataset.index.keys), tuple(dataset.classes)


@pytest.fixture(scope="module")
def shell():
    with shell_in_this_process() as shell:
        shell.extension_manager.load_extension("nbloader")
        yield shell
        shell.extension_manager.unload_extension("nbloader")


@settings(max_examples=60, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(layouts())
def test_any_layout(tmp_path_factory, shell, layout):
    files, held_out = layout
    root = written(tmp_path_factory.mktemp("layout"), files)
    require_magic_refuses_alike(shell, root)
    for options in outcomes(root, {}):
        if options.get("split") == "all" or options.get("labels") in ("none", "folders"):
            continue  # These say not to look.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", nbloader.NbloaderWarning)
            require_agreement(root, options, held_out)
            require_magic_agrees(shell, root, options)


def require_agreement(root, options, held_out):
    splits = find(root, **options)
    for split, index in splits.items():
        assert index.is_held_out or held_out.isdisjoint(index.keys), (options, split)
    if "split" in options:
        assert held_out.isdisjoint(nbloader.load(root, **options | {"split": "train"}).dataset.index.keys)
        return
    assert None not in splits, options
    loaders = nbloader.load_splits(root, **options)
    for split, index in splits.items():
        expected = list(index.keys), index.classes
        assert keys_of(loaders[split].dataset) == expected
        assert keys_of(nbloader.load(root, split=split, **options).dataset) == expected
        assert keys_of(nbloader.ImageDataset(root, split=split, **options)) == expected
    if len(splits) > 1:
        with pytest.raises(NbloaderError, match="has the splits"):
            nbloader.load(root, **options)


def bound_by_magic(shell, root, options):
    """{variable: its keys and classes}, after %load_dataset with these options as flags."""
    shell.run_line_magic("load_dataset", f"{source_words(root)} {as_flags(options)} --no-preview")
    names = [name for name in shell.user_ns if name.endswith("loader")]
    return {name: keys_of(shell.user_ns.pop(name).dataset) for name in names}


def require_magic_agrees(shell, root, options):
    if "split" in options:
        expected = {"loader": keys_of(nbloader.load(root, **options).dataset)}
    else:
        splits = find(root, **options)
        expected = {f"{split}_loader": (list(index.keys), index.classes) for split, index in splits.items()}
        expected["loader"] = expected["train_loader"]
    assert bound_by_magic(shell, root, options) == expected


def require_magic_refuses_alike(shell, root):
    try:
        find(root)
    except NbloaderError as error:
        with pytest.raises(NbloaderError) as raised:
            bound_by_magic(shell, root, {})
        assert (raised.value.code, raised.value.choices) == (error.code, error.choices)


#: Where a further copy of an image lies. `other` is its split in a division that swaps the two.
COPY_PLACES = [
    "all/{rest}",
    "trainval/{rest}",
    "train2/{rest}",
    "fold2/{other}/{rest}",
    "sample/{split}/{rest}",
]


@settings(max_examples=40, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(
    st.sampled_from(["{name}", "images/{name}", "{kind}/{name}"]),
    st.lists(st.sampled_from(COPY_PLACES), min_size=1, max_size=2, unique=True),
    st.sampled_from(["none", "voc", "yolo", "masks"]),
)
def test_no_copy_of_a_held_out_image_trains(tmp_path_factory, inner, copy_places, labels):
    pictures = []
    for split, other in (("train", "val"), ("val", "train")):
        for n, kind in enumerate(["cat", "cat", "dog", "dog"]):
            rest = inner.format(kind=kind, name=f"{split[0]}x{n}.jpg")
            for place in ["{split}/{rest}", *copy_places]:
                pictures.append(Picture(place.format(split=split, other=other, rest=rest), split, kind))
    files = distinct_photos([each.key for each in pictures]) | PLAIN_LABELS[labels](pictures)
    root = written(tmp_path_factory.mktemp("copies"), files)
    for options in outcomes(root, {}):
        if options.get("split") == "all" or options.get("labels") in ("none", "folders"):
            continue
        splits = find(root, **options)
        names = {split: [key.rpartition("/")[2] for key in splits[split].keys] for split in splits}
        assert len(names["train"]) == 4, options
        assert set(names["train"]).isdisjoint(names["val"]), options
