"""In a folder of several archives, each is read as a folder of its name."""

import pytest
from PIL import Image

import nbloader
from nbloader.errors import SourceError
from tests.archives.loading import JPEGS, PETS, values
from tests.sources.made_up import coco, contents, photos, stripes
from tests.sources.sources import only, refusal
from tests.support.archives import write_tar, write_zip
from tests.support.batches import KEYED, by_key
from tests.support.images import encoded, write_files


def test_a_zip_for_each_class_gives_the_batches_of_the_folders(data, tmp_path, published):
    for name in ("cat", "dog"):
        write_zip(data / f"{name}.zip", {key[4:]: jpeg for key, jpeg in PETS.items() if key[:3] == name})
    options = {"fields": KEYED, "size": 8, "batch_size": 2, "seed": 1}
    loader = nbloader.load(published(data), num_workers=1, **options)
    assert list(loader.dataset.classes) == ["cat", "dog"]
    assert by_key(loader) == by_key(nbloader.load(write_files(tmp_path / "loose", PETS), **options))


def test_zips_are_splits_and_a_table_beside_them_labels_them(data, published):
    write_zip(data / "train.zip", photos("train/a.jpg train/b.jpg"))
    write_zip(data / "test.zip", photos("test/c.jpg"))
    write_files(data, {"labels.csv": "id,breed\na,pug\nb,husky\n"})
    expected = {"train/a.jpg": "pug", "train/b.jpg": "husky"}
    assert contents(published(data)) == {"train": expected, "test": {"test/c.jpg": None}}


def test_the_labels_may_lie_in_a_zip_of_their_own(data):
    boxes = {}
    for split, name in (("train", "a.jpg"), ("val", "b.jpg")):
        write_zip(data / f"{split}2017.zip", photos(f"{split}2017/{name}"))
        boxes[f"annotations/instances_{split}2017.json"] = coco({name: [10, 10, 20, 20]})
    write_zip(data / "annotations_trainval2017.zip", {key: text.encode() for key, text in boxes.items()})
    cat = [("cat", 10, 10, 30, 30)]
    assert contents(data) == {
        "train": {"train2017/a.jpg": cat},
        "val": {"val2017/b.jpg": cat},
    }


def test_a_tar_of_images_beside_one_of_masks_is_no_pair_of_shards(data):
    write_tar(data / "images.tar.gz", photos("a.jpg"))
    write_tar(data / "masks.tar.gz", {"a.png": encoded(Image.fromarray(stripes(0, 1)), "PNG")})
    assert contents(data) == {None: {"images/a.jpg": "masks/a.png"}}
    assert values(data, "mask")[0].unique().tolist() == [0, 1]


def test_parts_of_one_folder_are_refused_with_a_way_out_that_works(data):
    parts = [
        write_zip(data / f"pets-00{n}.zip", photos(f"pets/cat/{n}.jpg pets/dog/{n}.jpg")) for n in (1, 2)
    ]
    with pytest.raises(SourceError, match="give a list"):
        only(data)
    assert values(parts, "label") == [0, 1, 0, 1]


def test_a_folder_of_another_name_within_each_zip_does_not_join_the_classes(data):
    for name in ("cat", "dog"):
        write_zip(data / f"{name}.zip", photos(f"images/{name}.jpg"))
    assert contents(data) == {None: {"cat/images/cat.jpg": "cat", "dog/images/dog.jpg": "dog"}}


def test_a_data_yaml_finds_its_folders_in_zips(data):
    write_zip(data / "images.zip", photos("images/train/a.jpg __MACOSX/images/._a.jpg"))
    write_zip(data / "labels.zip", {"labels/train/a.txt": b"0 0.5 0.5 0.5 0.5"})
    write_files(data, {"data.yaml": "train: images/train\nnames: [cat]\n"})
    assert contents(data) == {None: {"images/train/a.jpg": [("cat", 0.25, 0.25, 0.75, 0.75)]}}


def test_a_damaged_archive_among_them_is_named(data):
    write_zip(data / "cat.zip", {"1.jpg": JPEGS[0]})
    write_files(data, {"dog.zip": b"<html>Please sign in</html>"})
    with pytest.raises(SourceError, match=r"dog\.zip.* not a zip"):
        only(data)


def test_zips_with_folders_of_their_own_are_not_taken_for_classes(data):
    write_zip(data / "flowers.zip", photos("rose/a.jpg tulip/b.jpg"))
    write_zip(data / "pets.zip", photos("cat/c.jpg dog/d.jpg"))
    classes = [only(data, **choice).classes for choice in refusal(data).choices]
    assert classes == [("cat", "dog", "rose", "tulip"), ("flowers", "pets"), ()]
