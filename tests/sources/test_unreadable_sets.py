"""Where a set's labels cannot be read, the refusal names them, and each choice gives something of use."""

import json

import numpy as np

from tests.sources.made_up import contents, npy, photos, written
from tests.sources.sources import refusal


def test_boxes_and_lists_for_two_views_of_each_board(tmp_path):
    boards = {"1001": "group100/10", "1002": "group100/10", "2001": "group200/20"}
    files, rows = {}, []
    for name, folder in boards.items():
        files |= photos(f"{folder}/{name}_temp.jpg {folder}/{name}_test.jpg")
        files[f"{folder}_not/{name}.txt"] = "10 12 30 40 3\n5 6 20 22 1\n"
        rows.append(f"{folder}/{name}.jpg {folder}_not/{name}.txt\n")
    source = written(tmp_path, files | {"trainval.txt": rows[0] + rows[2], "test.txt": rows[1]})
    error = refusal(source)
    assert (error.code, error.choices) == ("unreadable-labels", [{"labels": "none"}])
    assert "10_not/1001.txt" in error.message
    found = contents(source, labels="none")
    assert list(found["test"]) == ["group100/10/1002_temp.jpg", "group100/10/1002_test.jpg"]
    assert len(found["train"]) == 4


def test_a_table_of_credits_holds_no_labels(tmp_path):
    header = "ImageID,Subset,OriginalURL,License,Author,Title,Rotation\n"
    files = photos("images/train/aa.jpg images/test/cc.jpg") | {
        "train-images-with-labels-with-rotation.csv": header + "aa,train,,CC,Ann,Dawn,0\n",
        "test-images-with-rotation.csv": header + "cc,test,,CC,Bob,Dusk,90\n",
    }
    found = contents(written(tmp_path, files))
    assert found == {"train": {"images/train/aa.jpg": None}, "test": {"images/test/cc.jpg": None}}


def test_a_mark_of_the_release_does_not_part_train_from_test(tmp_path):
    files = photos("train/aa.jpg test/cc.jpg") | {
        "oidv6-train-labels.csv": "ImageID,label\naa,cat\n",
        "test-labels.csv": "ImageID,label\ncc,cat\n",
    }
    found = contents(written(tmp_path, files))
    assert found == {"train": {"train/aa.jpg": "cat"}, "test": {"test/cc.jpg": "cat"}}


def test_poses_in_json_beside_arrays(tmp_path):
    people = [
        {"dataset": "MPI", "isValidation": float(name == "c.jpg"), "img_paths": name, "scale": 3.5}
        | {"objpos": [5.0, 7.0], "joint_self": [[1.0, 2.0, 1.0], [3.0, 4.0, 0.0]]}
        for name in ("a.jpg", "a.jpg", "b.jpg", "c.jpg")
    ]
    arrays = dict.fromkeys(["mpii_headboxes.npy", "mpii_pos_gt.npy"], npy(np.zeros((2, 2, 3))))
    source = written(tmp_path, photos("a.jpg b.jpg c.jpg") | arrays | {"mpii.json": json.dumps(people)})
    error = refusal(source)
    assert error.code == "unreadable-labels"
    assert "mpii.json" in error.message
    assert error.choices == [{"labels": "none", "exclude": "*.npy"}, {"labels": "none"}]
    found = contents(source, **error.choices[0])
    assert found == {"train": {"a.jpg": None, "b.jpg": None}, "val": {"c.jpg": None}}


def test_poses_in_a_matlab_file(tmp_path):
    source = written(tmp_path, photos("a.jpg b.jpg") | {"human_pose_v1.mat": b"MATLAB 5.0\0"})
    error = refusal(source)
    assert "human_pose_v1.mat" in error.message
    assert error.choices == [{"labels": "none"}]


def test_a_repository_points_to_its_folder_of_data(disk):
    source = disk([*(f"Boards/{number}.jpg" for number in range(20)), "tools/examples/test/a.jpg"])
    assert "Nearly all lie in Boards/" in refusal(source).message


def test_the_boxes_of_paddleocr_are_no_captions(tmp_path):
    line = '{}.jpg\t[{{"transcription": "A 1036 HZ", "points": [[1, 2], [9, 2], [9, 8], [1, 8]]}}]\n'
    files = {"Label.txt": line.format("a") + line.format("b"), "fileState.txt": "a.jpg\t1\nb.jpg\t1\n"}
    error = refusal(written(tmp_path, photos("a.jpg b.jpg") | files))
    assert error.code == "unreadable-labels"
    assert error.choices == [{"labels": "fileState.txt"}, {"labels": "none"}]
