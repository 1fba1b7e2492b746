"""A source is refused only where it must be, and then one of the choices gives the right samples."""

import json

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import nbloader
from tests.sources.made_up import SIZE, contents, masks, photos, voc, written
from tests.sources.sources import only, refusal

CAT = [("cat", 10, 10, 30, 30)]
YOLO = "0 0.5 0.5 0.5 0.5\n"


def test_a_choice_that_would_be_refused_in_turn_comes_with_each_answer(tmp_path):
    files = photos("images/a.jpg") | masks("masks/a.png") | masks("labels/a.png", 0, 128, 255)
    root = written(tmp_path, files)
    error = refusal(root)
    assert error.choices == [
        {"masks": "labels", "mask_values": {0: 0, 128: 1, 255: 2}},
        {"masks": "labels", "mask_values": "stored"},
        {"masks": "masks"},
        {"labels": "none"},
    ]
    assert "0, 128, 255" in error.message
    assert nbloader.ImageDataset(root, **error.choices[0])[0][1].unique().tolist() == [0, 1, 2]


def test_trying_the_choices_reads_no_address_that_a_table_holds(tmp_path, monkeypatch):
    rows = [f"s3://elsewhere/{name}.jpg,s3://elsewhere/{name}_m.png" for name in "ab"]
    files = photos("a.jpg b.jpg a_m.png b_m.png") | {"x.csv": "\n".join(["left,right", *rows])}
    monkeypatch.setattr("nbloader.sources.companions.attaching.UriStore.list", pytest.fail)
    with pytest.raises(nbloader.NbloaderError) as raised:
        only(written(tmp_path, files))
    assert {"key_column": "left", "pairs": "right"} in raised.value.choices


def test_labels_that_class_folders_were_preferred_to_are_a_choice_where_those_are_refused(tmp_path):
    files = photos("train/cat/a.jpg train/dog/b.jpg val/cat/c.jpg")
    files |= photos([f"scans/{n}.jpg" for n in "wxyz"])
    root = written(tmp_path, files | {f"boxes/{n}.xml": voc() for n in "wxyz"})
    assert {"labels": "boxes"} in refusal(root).choices
    assert contents(root, labels="boxes") == {None: {f"scans/{n}.jpg": CAT for n in "wxyz"}}


def test_each_of_several_divisions_can_be_chosen_beside_a_file_for_each_image(tmp_path):
    files = photos("a.jpg b.jpg") | {"a.txt": YOLO, "b.txt": YOLO}
    files |= {"train1.txt": "a.jpg", "test1.txt": "b.jpg", "train2.txt": "b.jpg", "test2.txt": "a.jpg"}
    root = written(tmp_path, files)
    held_out = [list(contents(root, **choice)["test"]) for choice in refusal(root).choices[:2]]
    assert held_out == [["b.jpg"], ["a.jpg"]]


def test_lists_of_other_images_do_not_divide_the_labelled_ones(tmp_path):
    files = photos("a.jpg b.jpg more/c.jpg more/d.jpg") | {"x.csv": "file,label\na.jpg,cat\nb.jpg,dog\n"}
    root = written(tmp_path, files | {"more/train.txt": "c.jpg", "more/val.txt": "d.jpg"})
    assert contents(root, labels="x.csv") == {None: {"a.jpg": "cat", "b.jpg": "dog"}}


def test_a_label_file_says_which_of_two_images_of_its_name_it_is_for(tmp_path):
    shape = {"label": "cat", "points": [[10, 10], [30, 30]], "shape_type": "rectangle"}
    files = {
        f"{name[0]}.json": json.dumps({"shapes": [shape], "imagePath": name}) for name in ("a.png", "b.jpg")
    }
    root = written(tmp_path, photos("a.jpg a.png b.jpg b.png") | files)
    assert contents(root) == {None: {"a.png": CAT, "b.jpg": CAT}}


def test_a_label_file_is_for_the_nearest_folder_of_images(tmp_path):
    root = written(tmp_path, photos("set/images/a.jpg raw/set/a.jpg") | {"set/labels/a.xml": voc()})
    assert contents(root, labels="labels") == {None: {"set/images/a.jpg": CAT}}


def test_a_picture_beside_the_label_files_is_not_preferred_for_being_near(tmp_path):
    root = written(tmp_path, photos("set/drawn/a.jpg scans/set/a.jpg") | {"set/xml/a.xml": voc()})
    assert refusal(root, labels="*.xml").code == "two-images-for-a-file"


@pytest.mark.parametrize("cell", ["\"['Sci-Fi', 'War']\"", "War Sci-Fi", "sci-fi|war"])
def test_tags_that_a_table_gives_twice_need_no_choice(tmp_path, cell):
    table = f"id,genre,Sci-Fi,War\na,{cell},1,1\nb,War,0,1\n"
    root = written(tmp_path, photos("a.jpg b.jpg") | {"x.csv": table})
    assert contents(root) == {None: {"a.jpg": ["Sci-Fi", "War"], "b.jpg": ["War"]}}


def test_names_that_disagree_with_the_columns_are_refused(tmp_path):
    table = "id,genre,Drama,War\na,Drama,1,1\nb,War,0,1\n"
    assert (
        refusal(written(tmp_path, photos("a.jpg b.jpg") | {"x.csv": table})).code == "several-label-columns"
    )


def test_many_numbered_columns_are_offered_together(tmp_path):
    columns = [f"p{n}" for n in range(10)]
    rows = [",".join([name, *(str(n + 2.5) for n in range(10))]) for name in ("a.jpg", "b.jpg")]
    root = written(
        tmp_path, photos("a.jpg b.jpg") | {"x.csv": "\n".join([",".join(["file", *columns]), *rows])}
    )
    assert refusal(root).choices == [{"keypoints": columns}, {"label_column": columns}, {"labels": "none"}]
    assert only(root, keypoints=columns).keypoints[0, 1].tolist() == [4.5, 5.5]


def test_a_column_with_a_text_for_each_image_is_offered_as_a_field(tmp_path):
    keys = [f"{n}.jpg" for n in range(100)]
    table = "file,state,plate\n" + "".join(f"{key},{'ab'[n % 2]},X{n}\n" for n, key in enumerate(keys))
    root = written(tmp_path, photos(keys) | {"x.csv": table})
    assert refusal(root).choices[:2] == [{"label_column": "state"}, {"fields": ["image", "plate"]}]
    assert nbloader.ImageDataset(root, fields=["image", "plate"])[0][1] == "X0"
    assert {"label_column": "plate"} in refusal(root, val_fraction=0.2).choices


def drawn(*levels, mode="L"):
    """A mask with a blurred disc of each level."""
    mask = Image.new("L", SIZE)
    for at, level in enumerate(levels):
        ImageDraw.Draw(mask).circle((20 + 30 * at, 24), 18 - 8 * at, fill=level)
    return mask.filter(ImageFilter.GaussianBlur(0.7)).convert(mode)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_black_and_white_masks_with_soft_edges_are_binary(tmp_path, mode):
    root = written(tmp_path, photos("images/a.jpg") | {"masks/a.png": drawn(255, mode=mode)})
    assert np.array_equal(nbloader.ImageDataset(root)[0][1], np.asarray(drawn(255)) > 127)


@pytest.mark.parametrize(("key", "levels"), [("masks/a.png", (255, 128)), ("alpha/a.png", (255,))])
def test_a_grey_region_or_a_matte_is_not_cut_at_half(tmp_path, key, levels):
    root = written(tmp_path, photos("images/a.jpg") | {key: drawn(*levels)})
    assert {"mask_values": "binary"} in refusal(root, masks=key.partition("/")[0]).choices


def test_a_folder_trains_beside_one_that_adds_test_to_its_name(tmp_path):
    root = written(tmp_path, photos("faces/a.jpg faces_test/b.jpg"))
    assert contents(root) == {"train": {"faces/a.jpg": None}, "test": {"faces_test/b.jpg": None}}
    root = written(tmp_path / "other", photos("blood/a.jpg blood_test/b.jpg syringe/c.jpg"))
    assert only(root).classes == ("blood", "blood_test", "syringe")


def test_whole_numbers_that_measure_something_are_offered_as_targets(tmp_path):
    table = "file,grade,area,offset\na.jpg,2,15000,-3\nb.jpg,1,9100,4\n"
    root = written(tmp_path, photos("a.jpg b.jpg") | {"x.csv": table})
    columns = [choice.get("label_column") for choice in refusal(root).choices]
    assert columns == ["grade", ["area"], ["offset"], None]


def test_points_under_several_rows_of_headers_are_offered_as_keypoints(tmp_path):
    table = "scorer,me,me,me,me\nbodyparts,nose,nose,tail,tail\ncoords,x,y,x,y\n"
    table += "a.jpg,1.5,2.5,3.5,4.5\nb.jpg,5.5,6.5,7.5,8.5\n"
    root = written(tmp_path, photos("a.jpg b.jpg") | {"x.csv": table})
    assert only(root, **refusal(root).choices[0]).keypoints[1].tolist() == [[5.5, 6.5], [7.5, 8.5]]


def test_no_completed_choice_does_without_the_table_whose_column_it_names(tmp_path):
    root = written(tmp_path, photos("a.jpg b.jpg") | {"x.csv": "file,size,ratio\na.jpg,S,5%\nb.jpg,M,7%\n"})
    for choice in refusal(root).choices:
        assert len(only(root, **choice)) == 2


def test_a_folder_of_masks_for_each_class_gives_a_choice_of_each(tmp_path):
    root = written(tmp_path, photos("images/a.jpg") | masks("masks/car/a.png masks/road/a.png"))
    assert refusal(root).choices[:2] == [{"masks": "masks/car"}, {"masks": "masks/road"}]


def test_every_completed_choice_for_dark_colours_loads(tmp_path):
    root = written(tmp_path, photos("images/a.jpg") | masks("masks/a.png", (0, 0, 0), (1, 0, 0), (2, 0, 0)))
    for options in ({}, {"mask_values": "binary"}):
        for choice in refusal(root, **options).choices:
            assert len(only(root, **options | choice)) == 1
