"""Held-out images never train, and a class keeps its index."""

import re
from pathlib import Path

import pandas
import pandas as pd
import pytest
import torch
from PIL import Image

import nbloader
from nbloader.errors import SourceError
from nbloader.storage.cache import listings
from tests.sources.made_up import contents, masks, photos, stripes, voc, written
from tests.sources.sources import find, named, note, only, refusal, warnings_of, write
from tests.support.images import encoded, textured, write_files


def keys_by_split(source, **options):
    return {split: set(index.keys) for split, index in find(source, **options).items()}


def pets(*patterns):
    """Four images of each class for each pattern, such as "train/{}"."""
    return [f"{each.format(name)}/{n}.jpg" for each in patterns for name in ("cat", "dog") for n in range(4)]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"labels": "none"},
        {"labels": lambda key: "cat" in key},
        {"include": "*.jpg"},
        {"val_fraction": 0.25},
    ],
    ids=lambda options: "".join(options),
)
@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("training_set/{}", "test_set/{}"),
        ("{}/train", "{}/test"),
        ("seg_train/seg_train/{}", "seg_test/seg_test/{}"),
        ("site1/train/{}", "site1/test/{}"),
        ("images/{}", "test_images/{}"),
    ],
)
def test_folders_are_splits_with_any_options(disk, train, test, options):
    found = keys_by_split(disk(pets(train, test)), **options)
    assert found["test"] == set(pets(test))
    assert found["train"] | found.get("val", set()) == set(pets(train))


@pytest.mark.parametrize(
    "patterns",
    [
        ("seg_train/{}", "seg_test/{}", "seg_pred/{}"),
        ("train/{}", "test/{}", "extra/{}"),
        ("site1/train/{}", "site1/test/{}", "site2/train/{}", "site2/test/{}"),
    ],
)
def test_other_folders_are_never_merged_with_the_splits(disk, patterns):
    root = disk(pets(*patterns))
    try:
        results = [keys_by_split(root)]
    except SourceError:
        results = [keys_by_split(root, **choice) for choice in refusal(root).choices]
    for found in results:
        assert all("train/" in key for key in found["train"])
        assert all("test/" in key for key in found["test"])


@pytest.mark.parametrize(
    ("names", "places"),
    [
        (["train", "val"], {"train": "0", "val": "1"}),
        (["train", "val", "extra"], {"train": "02", "val": "1"}),
        (["extra", "test"], {"train": "0", "test": "1"}),
    ],
)
def test_a_listed_source_that_is_named_as_a_split_is_that_split(disk, names, places):
    root = disk(pets(*(name + "/{}" for name in names)))
    found = keys_by_split([f"{root}/{name}" for name in names])
    assert {split: "".join(sorted({key[0] for key in keys})) for split, keys in found.items()} == places


LABELS = "file,label\na.jpg,cat\nb.jpg,dog\nc.jpg,cat\n"
LISTS = {"train.txt": "a.jpg\nb.jpg\n", "test.txt": "c.jpg\n"}


@pytest.mark.parametrize(
    ("files", "options", "held_out"),
    [
        ({"x.csv": "file,label,subset\na.jpg,cat,train\nb.jpg,dog,train\nc.jpg,cat,test"}, {}, "test"),
        ({"x.csv": "file,label,is_valid\na.jpg,cat,False\nb.jpg,dog,False\nc.jpg,cat,True"}, {}, "val"),
        (
            {"x.csv": "file,label,part\na.jpg,cat,seg_train\nb.jpg,dog,seg_train\nc.jpg,cat,seg_test"},
            {},
            "test",
        ),
        (LISTS, {}, "test"),
        (LISTS, {"labels": list(LISTS)}, "test"),
        (LISTS | {"x.csv": LABELS}, {}, "test"),
        (LISTS | {"x.csv": LABELS}, {"labels": "x.csv"}, "test"),
        (LISTS | {"trainval.txt": "a.jpg\nb.jpg\n"}, {}, "test"),
        (LISTS, {"labels": lambda key: key[0]}, "test"),
    ],
)
def test_columns_and_lists_are_splits(disk, files, options, held_out):
    found = keys_by_split(disk("a.jpg b.jpg c.jpg", files), **options)
    assert found == {"train": {"a.jpg", "b.jpg"}, held_out: {"c.jpg"}}


@pytest.mark.parametrize("name", ["val", "seg_test"])
def test_a_source_named_as_held_out_trains_only_on_request(disk, name):
    source = f"{disk(pets(name + '/{}'))}/{name}"
    assert only(source).is_held_out
    assert not only(source, transform="train").is_held_out


def test_a_source_that_comes_twice_is_refused(disk):
    root = disk(pets("{}"))
    (choice,) = refusal([root, root]).choices
    assert len(only([root, root], **choice)) == 8


@pytest.mark.parametrize(
    "spellings", [(int, str), (lambda n: f"P{n} ", lambda n: f"P{n}"), (torch.tensor, int)]
)
def test_spellings_of_a_group_are_one_group(disk, spellings):
    root = disk([f"{n}_{at}.jpg" for n in range(100, 120) for at in range(2)])

    def group_of(key):
        return spellings[int(key[4])](int(key[:3]))

    found = keys_by_split(root, group_column=group_of, val_fraction=0.3)
    assert {key[:3] for key in found["train"]}.isdisjoint(key[:3] for key in found["val"])


def test_a_match_is_no_group(disk):
    with pytest.raises(nbloader.NbloaderError, match="Match"):
        find(disk(pets("{}")), group_column=lambda key: re.search(r"\d", key), val_fraction=0.3)


def test_a_group_on_both_sides_of_the_sources_own_splits_is_a_warning(disk):
    table = "file,label,split,patient\na.jpg,cat,train,P1\nb.jpg,dog,train,P2\nc.jpg,cat,val,P1"
    splits = find(disk("a.jpg b.jpg c.jpg", {"x.csv": table}), group_column="patient")
    assert any("group" in text for text in warnings_of(splits["val"]))


def share_that_trained(before, after):
    return len(after["val"] & before["train"]) / len(after["val"])


def test_a_grouped_split_survives_a_new_file_and_a_corrected_label(tmp_path):
    keys = [f"{n:03}_{at}.jpg" for n in range(150) for at in range(1 + n % 3)]
    labels = {key: "cat" if int(key[:3]) % 4 else "dog" for key in keys}
    root = str(write(tmp_path, [*keys, "new_0.jpg"]))
    options = {"group_column": lambda key: key[:3], "val_fraction": 0.2}
    before = keys_by_split(root, labels=labels, **options)
    for change in ({"new_0.jpg": "cat"}, {keys[0]: "cat"}):
        assert share_that_trained(before, keys_by_split(root, labels=labels | change, **options)) < 0.1


def test_the_split_of_a_list_survives_another_order_and_another_source(disk):
    root = disk([f"{site}/{name}/{n}.jpg" for site in "abc" for name in ("cat", "dog") for n in range(60)])

    def urls(sites):
        splits = find([f"{root}/{site}" for site in sites], val_fraction=0.2)
        return {split: set(map(index.url, range(len(index)))) for split, index in splits.items()}

    assert urls("ba") == urls("ab")
    assert share_that_trained(urls("ab"), urls("cab")) < 0.1


def test_the_tiles_of_an_image_stay_on_one_side(tmp_path):
    root, tiles = written(tmp_path, photos(pets("{}"))), str(tmp_path / "tiles")

    def cut(sample):
        return [sample | {"image": sample["image"].crop((x, 0, x + 16, 16))} for x in (0, 16, 32)]

    nbloader.transform_dataset(root, cut, tiles, num_workers=0)
    found = keys_by_split(tiles, val_fraction=0.25)
    train, val = ({re.match(r"\w+/\d", key)[0] for key in found[split]} for split in ("train", "val"))
    assert len(found["train"] | found["val"]) == 24
    assert train.isdisjoint(val)


# A class keeps its index


def test_a_held_out_folder_takes_the_classes_of_its_sibling(source):
    root = source("train/ant/1.jpg train/cat/2.jpg train/dog/3.jpg val/Cat/4.jpg val/dog/5.jpg")
    val = only(f"{root}/val")
    assert (val.classes, val.labels.to_list()) == (("ant", "cat", "dog"), [1, 2])


def test_a_training_folder_keeps_its_own_classes(disk):
    root = disk("train/cat/2.jpg train/dog/3.jpg val/ant/1.jpg val/cat/4.jpg")
    assert only(f"{root}/train").classes == ("cat", "dog")
    assert warnings_of(only(f"{root}/val"))


@pytest.mark.parametrize(
    ("train", "val", "expected"),
    [("ant", "cat", [1]), ("ant|cat", "cat", [[0, 1]]), ("0.5", "1", [1.0])],
)
def test_a_held_out_table_takes_the_classes_and_kind_of_its_sibling(disk, train, val, expected):
    files = {"train.csv": f"file,label\na.jpg,{train}\nb.jpg,{val}", "val.csv": f"file,label\nc.jpg,{val}"}
    root = disk("a.jpg b.jpg c.jpg", files)
    held_out = only(root, labels="val.csv")
    assert type(held_out.labels) is type(only(root, labels="train.csv").labels)
    assert held_out.labels.values.tolist() == expected
    assert held_out.is_held_out


def test_held_out_masks_are_read_as_those_of_the_sibling(tmp_path):
    files = photos("train/images/a.jpg val/images/b.jpg")
    root = written(tmp_path, files | masks("train/masks/a.png", 0, 1, 255) | masks("val/masks/b.png", 0, 255))
    assert only(f"{root}/val").masks.values == only(f"{root}/train").masks.values


def test_a_second_frame_is_refused_only_where_an_index_would_move(disk):
    root = disk("a.jpg b.jpg c.jpg d.jpg")
    frame = pandas.DataFrame({"file": ["a.jpg", "b.jpg", "c.jpg", "d.jpg"], "label": ["ant", "cat"] * 2})
    first = only(root, labels=frame[:2])
    assert only(root, labels=frame[2:3]).classes == ("ant",)
    assert only(root, labels=frame[1:2]).classes == ("cat",)
    assert refusal(root, labels=frame[3:]).choices == [{"classes": ["ant", "cat"]}]
    assert only(root, labels=frame.astype({"label": "category"})[3:]).classes == first.classes
    del first
    assert only(root, labels=frame[3:]).classes == ("cat",)


def test_classes_come_from_rows_whose_image_is_absent_too(disk):
    assert only(disk("b.jpg", {"x.csv": "file,label\na.jpg,ant\nb.jpg,cat"})).classes == ("ant", "cat")


def test_a_folder_of_all_test_images_is_no_class(disk):
    splits = find(disk([*pets("train/{}"), "test/all/1.jpg"]))
    assert named(splits["test"]) == {"test/all/1.jpg": None}
    assert splits["test"].classes == ("cat", "dog")


def test_numbers_in_one_source_and_names_in_another_are_refused(disk):
    root = disk("one/0/a.jpg one/1/b.jpg two/cat/c.jpg two/dog/d.jpg")
    sources = [f"{root}/one", f"{root}/two"]
    found = contents(sources, **refusal(sources).choices[0])
    assert list(found[None].values()) == ["cat", "dog", "cat", "dog"]


def test_a_val_split_with_no_labels_is_refused(disk):
    assert refusal(disk([*pets("train/{}"), "val/1.jpg"])).choices


def test_an_object_that_is_moved_to_test_no_longer_trains_from_the_cache(s3, tmp_path, monkeypatch):
    monkeypatch.setattr(listings, "SLOW_SECONDS", -1)  # Only a slow listing is saved.
    uri = s3.upload(Path(written(tmp_path, photos(pets("train/{}", "test/{}")))))
    options = {"cache": "disk", "cache_dir": tmp_path / "cache", "size": 8, "fields": ("image", "key")}

    def served(**more):
        loaders = nbloader.load_splits(uri, **options, **more)
        return {split: {key for _, keys in loader for key in keys} for split, loader in loaders.items()}

    old, new = "train/cat/0.jpg", "test/cat/moved.jpg"
    before = served(refresh=False)
    bucket = uri.split("/")[2]
    s3.client.copy_object(Bucket=bucket, Key=f"data/{new}", CopySource=f"{bucket}/data/{old}")
    s3.client.delete_object(Bucket=bucket, Key=f"data/{old}")
    # This shows that the listing was saved, and that the cache would still serve the object.
    with pytest.warns(nbloader.NbloaderWarning, match="listing saved"):
        assert served(refresh=False) == before
    assert served() == {"train": before["train"] - {old}, "test": before["test"] | {new}}


@pytest.fixture
def trained(tmp_path):
    """A source of class folders, and a loader over it."""
    root = written(tmp_path, photos("7/a.jpg cat/b.jpg dog/c.jpg dog/2020/d.jpg"))
    return root, nbloader.load(root)


def test_a_known_class_folder_that_is_loaded_alone_has_its_class(trained):
    root, like = trained
    index = only(f"{root}/dog", like=like)
    assert (index.classes, index.labels.values.tolist()) == (("7", "cat", "dog"), [2, 2])
    assert note(index, "is the class").choices == [{"labels": "none"}]
    assert only(f"{root}/dog", like=like, labels="none").labels.values.tolist() == [-1, -1]


def test_a_data_frame_of_ids_picks_the_new_images(trained, tmp_path):
    new = write_files(tmp_path / "new", {f"{name}.jpg": textured(0) for name in "abc"})
    index = only(str(new), like=trained[1], labels=pd.DataFrame({"id": ["c", "a", "b"]}))
    assert list(index.objects.keys) == ["c.jpg", "a.jpg", "b.jpg"]
    assert index.labels.values.tolist() == [-1, -1, -1]


def test_a_data_frame_of_ids_picks_new_images_from_folders_that_are_no_classes(trained, tmp_path):
    new = write_files(tmp_path / "new", photos("monday/a.jpg tuesday/b.jpg c.jpg"))
    index = only(str(new), like=trained[1], labels=pd.DataFrame({"id": ["c", "b", "a"]}))
    assert list(index.objects.keys) == ["c.jpg", "tuesday/b.jpg", "monday/a.jpg"]
    assert index.labels.values.tolist() == [-1, -1, -1]


def test_known_class_folders_in_a_list_have_their_classes(trained):
    root, like = trained
    assert only([f"{root}/dog", f"{root}/cat"], like=like).labels.values.tolist() == [2, 2, 1]


def test_a_numbered_folder_that_is_loaded_alone_is_unlabelled_with_a_note(trained):
    root, like = trained
    index = only(f"{root}/7", like=like)
    assert index.labels.values.tolist() == [-1]
    assert note(index, "has the class '7'").code == "own-folder"


UNDIVIDED = {
    "boxes": ({f"annotations/{name}.xml": voc() for name in "abc"}, [("cat", 10, 10, 30, 30)]),
    "boxes beside each copy": (
        {
            f"{stem}.xml": voc()
            for stem in ("images/a", "images/b", "images/c", "train/a", "train/b", "val/c")
        },
        [("cat", 10, 10, 30, 30)],
    ),
    "names": ({"x.csv": "file,label\na.jpg,cat\nb.jpg,cat\nc.jpg,cat\n"}, "cat"),
    "paths": ({"x.csv": "file,label\nimages/a.jpg,cat\nimages/b.jpg,cat\nimages/c.jpg,cat\n"}, "cat"),
}


@pytest.mark.parametrize("case", UNDIVIDED)
def test_images_that_were_copied_into_splits_are_divided_as_their_copies_are(tmp_path, case):
    files, label = UNDIVIDED[case]
    images = photos("images/a.jpg images/b.jpg images/c.jpg train/a.jpg train/b.jpg val/c.jpg")
    root = written(tmp_path, images | files)
    expected = {"train": {"train/a.jpg": label, "train/b.jpg": label}, "val": {"val/c.jpg": label}}
    assert contents(root) == contents(root, **find(root)["train"].found) == expected
    assert warnings_of(find(root)["train"]) == []


def test_uncompressed_masks_of_the_images_size_are_no_copies(tmp_path):
    mask = encoded(Image.fromarray(stripes(0, 255)).convert("RGB"), "BMP")
    files = photos("train/a.bmp val/b.bmp") | {"roads/a.bmp": mask, "roads/b.bmp": mask}
    assert len(mask) == len(files["train/a.bmp"])
    expected = {"train": {"train/a.bmp": "roads/a.bmp"}, "val": {"val/b.bmp": "roads/b.bmp"}}
    assert contents(written(tmp_path, files), masks="roads") == expected
