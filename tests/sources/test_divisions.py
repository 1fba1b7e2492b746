"""The same images, divided in several ways or marked in an unusual one, never train while held out."""

import pytest

from tests.sources.made_up import coco, contents, distinct_photos, masks, photos, written
from tests.sources.sources import find, only, refusal, warnings_of

YOLO = "0 0.5 0.5 0.5 0.5\n"


def names_by_split(source, **options):
    splits = find(source, **options)
    return {split: sorted(key.rpartition("/")[2][0] for key in splits[split].keys) for split in splits}


def folded(pattern):
    """The keys of three folds of three images. `pattern` has the fold, the split and the name."""
    return [
        pattern.format(fold=fold, split="val" if name == held_out else "train", name=name)
        for fold, held_out in enumerate("abc")
        for name in "abc"
    ]


@pytest.mark.parametrize("options", [{}, {"labels": "none"}, {"include": "*.jpg"}], ids=str)
@pytest.mark.parametrize("pattern", ["fold{fold}/{split}/{name}.jpg", "{split}_{fold}/{name}.jpg"])
def test_folds_in_folders_are_refused_with_each_as_a_choice(tmp_path, pattern, options):
    root = written(tmp_path, distinct_photos(folded(pattern)))
    error = refusal(root, **options)
    assert error.code == "several-divisions"
    assert [names_by_split(root, **options | choice) for choice in error.choices] == [
        {"train": ["b", "c"], "val": ["a"]},
        {"train": ["a", "c"], "val": ["b"]},
        {"train": ["a", "b"], "val": ["c"]},
    ]
    assert find(root, **error.choices[0])["train"].classes == ()


def test_each_fold_keeps_its_boxes_and_the_test_split_of_all(tmp_path):
    files = distinct_photos([*folded("k{fold}/{split}/images/{name}.jpg"), "test/images/t.jpg"])
    files |= dict.fromkeys([*folded("k{fold}/{split}/labels/{name}.txt"), "test/labels/t.txt"], YOLO)
    root = written(tmp_path, files)
    choice = refusal(root).choices[1]
    assert names_by_split(root, **choice) == {"train": ["a", "c"], "val": ["b"], "test": ["t"]}
    assert contents(root, **choice)["val"] == {"k1/val/images/b.jpg": [("0", 0.25, 0.25, 0.75, 0.75)]}


@pytest.mark.parametrize("both", ["trainval", "train_valid"])
def test_a_folder_of_training_and_validation_together_is_left_out(tmp_path, both):
    root = written(tmp_path, distinct_photos(f"train/a.jpg val/b.jpg test/c.jpg {both}/a.jpg {both}/b.jpg"))
    assert names_by_split(root) == {"train": ["a"], "val": ["b"], "test": ["c"]}


def test_a_second_training_folder_with_the_validation_images_is_left_out(tmp_path):
    root = written(tmp_path, distinct_photos("train/a.jpg val/b.jpg train2/a.jpg train2/b.jpg"))
    assert names_by_split(root) == {"train": ["a"], "val": ["b"]}
    assert warnings_of(find(root)["train"]) == [
        "Left out 2 images in train2/, where held-out images lie too."
    ]


def test_classes_that_number_their_images_alike_are_no_folds(tmp_path):
    keys = [f"{name}/{split}/1.jpg" for name in ("cat", "dog") for split in ("train", "val")]
    assert find(written(tmp_path, distinct_photos(keys)))["val"].classes == ("cat", "dog")


def test_other_pictures_of_the_same_name_and_size_are_no_copies(tmp_path):
    files = {key: key.encode().ljust(40) for key in folded("site{fold}/{split}/{name}.jpg")}
    assert len(find(written(tmp_path, files), labels="none")["train"]) == 6


def test_a_small_copy_of_the_splits_is_left_out(tmp_path):
    root = written(
        tmp_path, distinct_photos("train/a.jpg train/b.jpg val/c.jpg sample/train/a.jpg sample/val/c.jpg")
    )
    assert names_by_split(root) == {"train": ["a", "b"], "val": ["c"]}


def test_exports_side_by_side_are_no_classes(tmp_path):
    files = {}
    for split, name in (("train", "a"), ("valid", "b")):
        files |= distinct_photos(f"coco/{split}/{name}.jpg yolo/{split}/images/{name}.jpg")
        files[f"coco/{split}/boxes.json"] = coco({f"{name}.jpg": [10, 10, 20, 20]})
        files[f"yolo/{split}/labels/{name}.txt"] = YOLO
    root = written(tmp_path, files)
    assert refusal(root).choices[:2] == [{"labels": "boxes.json"}, {"labels": "labels"}]


def table(tmp_path, header, cells):
    rows = map(",".join, zip(["a.jpg", "b.jpg", "c.jpg", "d.jpg"], "xyxy", cells, strict=True))
    return written(
        tmp_path, distinct_photos("a.jpg b.jpg c.jpg d.jpg") | {"x.csv": "\n".join([header, *rows])}
    )


def test_a_column_may_have_several_kinds_of_test(tmp_path):
    root = table(tmp_path, "file,label,partition", ["train", "train", "test_seen", "test_unseen"])
    assert names_by_split(root) == {"train": ["a", "b"], "test": ["c", "d"]}


def test_a_further_value_in_a_column_of_splits_is_left_out(tmp_path):
    root = table(tmp_path, "file,label,set", ["train", "train", "val", "extra"])
    assert names_by_split(root) == {"train": ["a", "b"], "val": ["c"]}
    assert warnings_of(find(root)["train"]) == ["Left out 1 row whose split is empty or unknown."]


@pytest.mark.parametrize(
    ("column", "cells"), [("valid", "1 1 1 0"), ("train", "0 0 0 1"), ("vehicle", "train train train bus")]
)
def test_a_column_that_only_has_such_a_word_gives_no_splits(tmp_path, column, cells):
    assert len(only(table(tmp_path, f"file,label,{column}", cells.split()))) == 4


def test_a_word_that_only_holds_train_does_not_train(tmp_path):
    root = table(tmp_path, "file,label,split", ["train", "train", "test_seen", "not_train"])
    assert refusal(root).code == "unknown-split"


def test_the_layout_of_nnunet_gives_masks_and_splits(tmp_path):
    files = distinct_photos([f"imagesT{split}/a_{n}_0000.png" for split, n in ("r0", "r1", "s2", "s3")])
    files |= masks("labelsTr/a_0.png labelsTr/a_1.png labelsTs/a_2.png labelsTs/a_3.png")
    assert contents(written(tmp_path, files)) == {
        "train": {f"imagesTr/a_{n}_0000.png": f"labelsTr/a_{n}.png" for n in (0, 1)},
        "test": {f"imagesTs/a_{n}_0000.png": f"labelsTs/a_{n}.png" for n in (2, 3)},
    }


def test_parts_that_agree_stay_together_beside_a_training_folder_of_everything(tmp_path):
    parts = distinct_photos(
        "p/train/a.jpg p/val/b.jpg q/train/c.jpg q/val/d.jpg raw/train/b.jpg raw/train/d.jpg"
    )
    assert names_by_split(written(tmp_path, parts), labels="none") == {"train": ["a", "c"], "val": ["b", "d"]}


def test_a_cover_does_not_hide_the_splits_in_the_images_names(tmp_path):
    root = written(tmp_path, distinct_photos("train_1.jpg train_2.jpg test_3.jpg cover.jpg"))
    assert list(contents(root)["test"]) == ["test_3.jpg"]
    assert list(contents(root)["train"]) == ["cover.jpg", "train_1.jpg", "train_2.jpg"]


def test_the_divisions_that_are_not_chosen_give_no_classes(tmp_path):
    keys = "train/a.jpg val/b.jpg other/train/b.jpg other/val/a.jpg again/train/a.jpg again/val/b.jpg"
    root = written(tmp_path, distinct_photos(keys))
    expected = {"train": {"train/a.jpg": None}, "val": {"val/b.jpg": None}}
    assert contents(root, include=["train/*", "val/*"]) == expected


def test_classes_of_one_picture_and_unlike_counts_are_no_folds(tmp_path):
    root = written(
        tmp_path, photos("cat/train/0.jpg cat/val/1.jpg dog/train/0.jpg dog/train/1.jpg dog/val/2.jpg")
    )
    assert list(contents(root)["train"].values()) == ["cat", "dog", "dog"]


def test_a_few_held_out_images_do_not_cost_a_whole_training_folder(tmp_path):
    root = written(tmp_path, distinct_photos("train/a.jpg val/b.jpg val/c.jpg train2/b.jpg train2/x.jpg"))
    assert "x" in names_by_split(root)["train"]


def test_a_table_keeps_its_images_where_only_some_were_copied_into_splits(tmp_path):
    keys = [f"images/{name}.jpg" for name in "abc"]
    labels = "file,label\n" + "".join(f"{key},cat\n" for key in keys)
    root = written(tmp_path, distinct_photos([*keys, "train/a.jpg", "val/b.jpg"]) | {"x.csv": labels})
    assert contents(root) == {None: dict.fromkeys(keys, "cat")}


def test_second_images_that_equal_the_images_are_no_undivided_copy(tmp_path):
    root = written(tmp_path, distinct_photos("train/a.jpg val/b.jpg target/a.jpg target/b.jpg"))
    assert list(find(root, pairs="target")["val"].pairs.objects.keys) == ["target/b.jpg"]


def test_classes_that_hold_words_for_splits_stay_classes(tmp_path):
    root = table(tmp_path, "file,other,label", ["training", "training", "evaluation", "meeting"])
    assert only(root).classes == ("evaluation", "meeting", "training")
    root = written(tmp_path / "folders", photos("crash/a.jpg crash_test/b.jpg"))
    assert only(root, labels="folders").classes == ("crash", "crash_test")
