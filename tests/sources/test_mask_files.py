"""Each image gets its own mask, in the layouts that data sets are published in."""

import re
import shutil

import numpy as np
import pytest
from PIL import Image

from nbloader import ImageDataset, transform_dataset
from nbloader.decode.masks import TwoLevels
from nbloader.errors import SourceError, TransformError
from tests.sources.sources import choices_of, find, named, note, only, refusal
from tests.support.images import write_files


def paired(source, **options):
    """{split: {image key: mask key}}"""
    return {
        split: dict(zip(index.objects.keys, index.masks.objects.keys, strict=True))
        for split, index in find(source, **options).items()
    }


@pytest.mark.parametrize(
    ("image", "mask", "typed"),
    [
        ("{}/images/1.jpg", "{}/masks/1.png", "masks"),
        ("images/{}/1.jpg", "masks/{}/1.png", "masks/"),
        ("{}/images/1.tif", "labels/{}/1.GIF", "labels"),
        ("{}/1.jpg", "{}/1_mask.png", "*_mask.png"),
        ("{}/1.jpg", "{}/1.png", "*.png"),
        ("{}/1.png", "{}/mask-1.tif", "mask-*.*"),
        ("{}/img/1.jpg", "{}/gt/1_seg.png", "gt/*_seg.png"),
        ("{}/img/1.jpg", "{}/gt/1_seg.png", "../gt/*_seg.png"),
        ("{}/img/1.jpg", "{}/img/1/gt.png", "*/gt.png"),
        ("{}/1.jpg", "{}_labels/1.png", "*_labels"),
        (
            "left/{}/1_left.png",
            "gt/{}/1_ids.png",
            lambda key: key.replace("left/", "gt/").replace("_left", "_ids"),
        ),
    ],
)
def test_layouts_with_splits(disk, image, mask, typed):
    root = disk([each.format(split) for each in (image, mask) for split in ("train", "val")])
    assert paired(root, masks=typed) == {
        split: {image.format(split): mask.format(split)} for split in ("train", "val")
    }
    index = find(root, masks=typed)["train"]
    assert index.classes == () and not any(each.warning or "Ignored" in each.text for each in index.notes)


def test_masks_outside_the_source(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    root = source("images/a.jpg images/b.jpg images/c.jpg masks/a.png masks/c.png masks/d.png")
    for masks in (f"{root}/masks", "../masks", lambda key: f"{root}/masks/{key[0]}.png"):
        assert paired(f"{root}/images", masks=masks) == {None: {"a.jpg": "a.png", "c.jpg": "c.png"}}
    index = only(f"{root}/images", masks=f"{root}/masks")
    assert note(index, "1 image without a mask").warning and list(index.masks.missing) == ["b.jpg"]
    assert index.masks.encoded(1, b"").name == f"{root}/masks/c.png" and note(index, f"from {root}/masks.")
    with pytest.raises(SourceError, match="takes every image"):
        find(f"{root}/images", masks=root)


def test_a_relative_folder_is_looked_for_in_the_working_folder_first(disk, monkeypatch):
    monkeypatch.chdir(disk("scans/images/a.jpg scans/masks/a.png"))
    assert paired("scans/images", masks="scans/masks") == {None: {"a.jpg": "a.png"}}
    assert paired("scans", masks="scans/masks") == {None: {"images/a.jpg": "masks/a.png"}}


def test_an_image_never_takes_the_mask_of_its_namesake(disk):
    root = disk("images/cat/1.jpg images/cat/2.jpg images/dog/2.jpg masks/dog/1.png masks/cat/2.png")
    assert paired(root, masks="masks") == {None: {"images/cat/2.jpg": "masks/cat/2.png"}}


def test_test_images_without_masks_do_not_take_those_for_training(disk):
    root = disk("train/1.jpg test/1.jpg train_masks/1.png")
    assert list(paired(root, masks="train_masks").values()) == [{"train/1.jpg": "train_masks/1.png"}]


def test_voc_is_split_by_its_lists(source):
    folders = ("JPEGImages/{}.jpg", "SegmentationClass/{}.png", "SegmentationObject/{}.png")
    lists = {"train": "a\n", "val": "b\n", "trainval": "a\nb\n"}
    root = source(
        [each.format(name) for each in folders for name in "ab"] + ["JPEGImages/c.jpg"],
        {f"ImageSets/Segmentation/{name}.txt": text for name, text in lists.items()},
    )
    assert paired(root, masks="SegmentationClass") == {
        "train": {"JPEGImages/a.jpg": "SegmentationClass/a.png"},
        "val": {"JPEGImages/b.jpg": "SegmentationClass/b.png"},
    }


def test_masks_follow_a_label_file_and_the_choice_of_samples(disk):
    keys = [f"{folder}/{at}.png" for folder in ("images", "masks") for at in range(9)]
    table = "file,label\n" + "".join(f"{at}.png,{'ab'[at % 2]}\n" for at in range(9))
    found = paired(disk(keys[:-1], {"l.csv": table}), masks="masks", labels="l.csv", val_fraction=0.25)
    assert [len(pairs) for pairs in found.values()] == [6, 2]
    assert all(
        mask == key.replace("images", "masks") for each in found.values() for key, mask in each.items()
    )


def test_classes_names_the_indices_unless_it_names_class_folders(disk):
    root = disk("benign/1.png benign/1_mask.png other/1.png other/1_mask.png")
    index = only(root, masks="*_mask.png", classes=["tissue", "tumour"])
    assert (len(index), index.classes, index.masks.classes) == (2, ("tissue", "tumour"), ("tissue", "tumour"))
    index = only(root, masks="*_mask.png", classes=["other"])
    assert (list(index.masks.objects.keys), index.masks.classes) == (["other/1_mask.png"], ())


@pytest.mark.parametrize(
    ("keys", "typed", "cause"),
    [
        ("images/a.jpg masks/a.png", "maks", "no file or folder 'maks' for masks.*Did you mean 'masks'"),
        ("images/a.jpg masks/a_gt.png", "masks", r'masks="masks/\*_gt.png"'),
        ("images/a.jpg masks/0.png", "masks", "function"),
        ("images/a.jpg masks/a.png masks/a.tif", "masks", "fits both .*a.png and .*a.tif"),
        ("left/a.jpg right/a.jpg masks/a.png", "masks", "fits both left/a.jpg and right/a.jpg"),
        ("a.png", "*.png", "takes every image"),
        ("a.png", lambda key: "b.png", "For 'a.png' it gives 'b.png'"),
    ],
)
def test_what_cannot_be_paired_says_why(disk, keys, typed, cause):
    with pytest.raises(SourceError, match=cause):
        find(disk(keys), masks=typed)


def test_a_function_may_fail_on_the_masks_own_keys_but_not_on_images(disk):
    lookup = {"images/a.jpg": "masks/a.png"}.__getitem__
    assert len(only(disk("images/a.jpg masks/a.png masks/z.png"), masks=lookup)) == 1
    with pytest.raises(TransformError, match=r"images/b\.jpg"):
        find(disk("images/b.jpg"), masks=lookup)


@pytest.mark.parametrize(
    "keys",
    [
        *(
            f"images/a.jpg images/b.jpg {name}/a.png {name}/b.png"
            for name in ("masks", "label", "annotations", "gt")
        ),
        "train/images/a.jpg train/masks/a.png val/images/a.jpg val/masks/a.png",
        "JPEGImages/a.jpg SegmentationClass/a.png",
    ],
)
def test_masks_are_found_with_no_options(disk, keys):
    found = find(disk(keys)).values()
    masks = [key for index in found for key in index.masks.objects.keys]
    assert masks == [key for key in keys.split() if key.endswith(".png")] and 2 * sum(map(len, found)) == len(
        keys.split()
    )


def test_masks_among_class_folders_are_refused_with_both_readings(disk):
    root = disk("cat/a.jpg cat/a_mask.png dog/a.jpg dog/a_mask.png")
    as_classes, as_masks = (only(root, **choice) for choice in choices_of(root)[:2])
    assert named(as_classes) == {"cat/a.jpg": "cat", "dog/a.jpg": "dog"}
    assert list(as_masks.masks.objects.keys) == ["cat/a_mask.png", "dog/a_mask.png"]


@pytest.mark.parametrize(
    "keys",
    [
        "mask/1.jpg no_mask/1.jpg",
        "mask/1.jpg face/1.jpg",
        "images/label_0/1.jpg images/label_1/1.jpg",
    ],
)
def test_classes_that_are_merely_called_mask_get_no_warning(disk, keys):
    assert not any(each.warning for each in only(disk(keys)).notes)


@pytest.fixture
def with_masks(tmp_path):
    def write(*masks, **options):
        files = {
            f"masks/{at:03}.png": Image.fromarray(np.array([each], np.uint8)) for at, each in enumerate(masks)
        }
        files |= {key.replace("masks", "images"): b"image" for key in files}
        return only(str(write_files(tmp_path, files)), masks="masks", **options)

    return write


def test_masks_of_0_and_255_are_binary_even_where_most_are_empty(with_masks):
    index = with_masks(*[[0] * 64] * 37, [0, 255, 255, 0] * 16, *[[0] * 64] * 40)
    assert index.masks.values == TwoLevels(255) and not note(index, "all are binary").warning


def test_255_stays_beside_other_indices_or_on_request(with_masks):
    assert with_masks([0, 255], mask_values="stored").masks.values == "stored"
    index = with_masks([0, 255], [0, 2])
    assert index.masks.values == "stored" and not note(index, "hold 0, 2, 255").warning


def test_colour_masks_need_a_dict_and_the_error_lists_their_colours(with_masks):
    with pytest.raises(
        SourceError, match=r"mask_values=\{\(0, 0, 0\): 0, \(0, 9, 0\): 1, \(255, 0, 0\): 2\}"
    ):
        with_masks([(0, 0, 0), (255, 0, 0)], [(0, 0, 0), (0, 9, 0)])


@pytest.mark.parametrize(
    ("mask", "options", "words"),
    [
        ([0] * 200 + [255] * 200 + list(range(100, 130)), {"classes": list("abc")}, 'mask_values="binary"'),
        ([0, 128, 255], {}, "mask_values={0: 0, 128: 1, 255: 2}"),
        ([0, 1], {"mask_values": "binary"}, "make them all empty"),
        ([1, 2, 3], {"classes": ["pet", "background", "border"]}, "names only 0 to 2"),
    ],
)
def test_values_that_are_probably_misread_are_refused(with_masks, mask, options, words):
    with pytest.raises(SourceError, match=re.escape(words)):
        with_masks(mask, **options)


def test_masks_inside_an_archive(disk, tmp_path):
    archive = shutil.make_archive(tmp_path / "scans", "zip", disk("images/a.jpg masks/a.png"))
    assert paired(archive, masks="masks") == {None: {"images/a.jpg": "masks/a.png"}}
    assert paired(f"{archive}/images", masks=f"{archive}/masks") == {None: {"a.jpg": "a.png"}}


@pytest.mark.parametrize("labels", ["auto", {"0/images/a.jpg": "x", "1/images/a.jpg": "y"}])
def test_each_source_of_a_list_has_its_own_masks(disk, labels):
    root = disk("one/images/a.jpg one/masks/a.png two/images/a.jpg two/masks/a.png")
    masks = only([f"{root}/one", f"{root}/two"], masks="masks", labels=labels).masks
    assert [masks.encoded(row, b"").name for row in (0, 1)] == [
        f"{root}/{n}/masks/a.png" for n in ("one", "two")
    ]


@pytest.mark.parametrize(
    ("masks", "options", "words"),
    [
        ([[0, 1], [0, 255]], {}, "mask_values={0: 0, 1: 1, 255: 1}"),
        ([[0, 1], [0, 2]], {"mask_values": {0: 0, 1: 1}}, "001.png holds 2, which mask_values lacks"),
        ([[0, 1]], {"mask_values": {0: 0, 1: 5}, "classes": ["a", "b"]}, "gives 5, but classes names only"),
    ],
)
def test_values_that_would_spoil_training_are_refused_at_once(with_masks, masks, options, words):
    with pytest.raises(SourceError, match=re.escape(words)):
        with_masks(*masks, **options)


def test_255_beside_1_in_one_mask_is_ignored_pixels(with_masks):
    assert not note(with_masks([0, 1, 255], [0, 255, 0]), "class indices").warning


def test_other_kinds_of_mask_are_no_images_without_one(disk):
    root = disk("JPEGImages/a.jpg JPEGImages/b.jpg SegmentationClass/a.png SegmentationObject/a.png")
    index = only(root, masks="SegmentationClass")
    assert list(index.masks.missing) == ["JPEGImages/b.jpg"]
    assert list(note(index, "other folders of masks").keys) == ["SegmentationObject/a.png"]


def test_a_note_says_what_fields_leaves_out(disk):
    root = disk("images/a.jpg masks/a.png", {"l.csv": "file,label\na.jpg,cat"})
    assert note(only(root, masks="masks", labels="l.csv"), "Batches hold the masks and not the labels")
    assert note(only(root, masks="masks", fields=("image", "key")), "only choose the images")


def test_a_stored_mask_follows_only_where_it_is_named_and_has_the_images_size(tmp_path):
    root = write_files(tmp_path / "in", {"a.png": Image.new("RGB", (6, 4))})
    for shape, fields, follows in (
        ((4, 6), ("image", "mask"), True),
        ((4, 6), None, False),
        ((2, 2), "mask", False),
    ):
        dest = str(tmp_path / "out")
        transform_dataset(
            root, lambda _, shape=shape: {"mask": np.ones(shape)}, dest, num_workers=0, overwrite=True
        )
        assert ImageDataset(dest, fields=fields).choice.setting.followed.mask is follows


def test_masks_and_pairs_of_different_images_are_refused(disk):
    root = disk("images/a.jpg images/b.jpg masks/a.png clean/b.png")
    assert refusal(root, masks="masks", pairs="clean").code == "nothing-paired"
