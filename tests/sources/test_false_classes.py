"""Top folders that are no classes: versions of one picture, drawings of labels, and folders that count."""

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from nbloader.storage.local import LocalStore
from tests.sources.made_up import coco, contents, masks, photos, voc, written
from tests.sources.sources import find, only, refusal

CAT = [("cat", 10, 10, 30, 30)]


def scene(seed):
    blocks = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(blocks).resize((128, 96), Image.Resampling.NEAREST)


def noisy(image):
    noise = np.random.default_rng(0).normal(0, 30, (image.height, image.width, 3))
    return Image.fromarray((np.asarray(image) + noise).clip(0, 255).astype(np.uint8))


VERSIONS = {
    "noisy25/{}.png": noisy,
    "infrared/{}.jpg": lambda image: ImageOps.invert(image.convert("L")),
    "low/{}.png": lambda image: image.resize((64, 48)),
    "lr_bicubic/X2/{}x2.png": lambda image: image.resize((64, 48)),
    "hazy/{}_hazy.png": lambda image: image.filter(ImageFilter.GaussianBlur(2)),
}


@pytest.mark.parametrize("pattern", VERSIONS)
def test_versions_of_the_same_pictures_are_refused(tmp_path, pattern):
    files = {f"original/{n}.png": scene(n) for n in range(10)}
    files |= {pattern.format(n): VERSIONS[pattern](scene(n)) for n in range(10)}
    root = written(tmp_path, files)
    error = refusal(root)
    assert error.code == "pairs-or-classes"
    index = only(root, **error.choices[0])
    assert list(index.keys) == [pattern.format(n) for n in range(10)]
    assert list(index.pairs.objects.keys) == [f"original/{n}.png" for n in range(10)]
    assert len(only(root, labels="folders").classes) == 2


@pytest.mark.parametrize("offset", [0, 100], ids=["copies", "other pictures"])
def test_classes_that_number_their_images_alike_stay_classes(tmp_path, offset):
    files = {f"clean/{n}.png": scene(n) for n in range(10)}
    files |= {f"dirty/{n}.png": scene(n + offset) for n in range(10)}
    assert only(written(tmp_path, files)).classes == ("clean", "dirty")


def test_ordinary_classes_are_not_compared(tmp_path, monkeypatch):
    root = written(tmp_path, photos([f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(10)]))
    monkeypatch.setattr(LocalStore, "fetch", lambda store, ref: pytest.fail(f"{ref.key} was read"))
    assert only(root).classes == ("cat", "dog")


@pytest.mark.parametrize("drawn", ["overlay/{}_overlay.jpg", "collage/{}.jpg"])
def test_drawings_of_the_labels_are_no_class(tmp_path, drawn):
    files = photos(["street/a.jpg", "street/b.jpg", drawn.format("a"), drawn.format("b")])
    assert refusal(written(tmp_path / "bare", files)).code == "pairs-or-classes"
    boxes = coco({"street/a.jpg": [10, 10, 20, 20], "street/b.jpg": [10, 10, 20, 20]})
    root = written(tmp_path, files | {"boxes.json": boxes})
    assert contents(root) == {None: {"street/a.jpg": CAT, "street/b.jpg": CAT}}


def test_collages_among_other_kinds_of_art_are_a_class(tmp_path):
    assert only(written(tmp_path, photos("collage/a.jpg oil/b.jpg"))).classes == ("collage", "oil")


def test_counted_folders_give_way_to_masks(tmp_path):
    files = photos(["Tile 1/images/a.jpg", "Tile 2/images/a.jpg"])
    files |= dict.fromkeys(["Tile 1/masks/a.png", "Tile 2/masks/a.png"], masks("a")["a"])
    root = written(tmp_path, files)
    expected = {"Tile 1/images/a.jpg": "Tile 1/masks/a.png", "Tile 2/images/a.jpg": "Tile 2/masks/a.png"}
    assert contents(root) == {None: expected}
    assert only(root).classes == ()


def test_counted_folders_give_way_to_boxes(tmp_path):
    files = photos("video1/a.jpg video2/b.jpg") | {"video1/a.xml": voc(), "video2/b.xml": voc()}
    assert contents(written(tmp_path, files)) == {None: {"video1/a.jpg": CAT, "video2/b.jpg": CAT}}


def test_counted_folders_that_a_table_labels_otherwise_are_refused(tmp_path):
    files = photos("patient1/a.jpg patient1/b.jpg patient2/c.jpg")
    assert only(written(tmp_path / "bare", files)).classes == ("patient1", "patient2")
    root = written(tmp_path, files | {"x.csv": "file,label\na.jpg,ill\nb.jpg,well\nc.jpg,ill"})
    error = refusal(root)
    assert error.code == "folders-or-labels"
    assert only(root, **error.choices[0]).classes == ("ill", "well")


@pytest.mark.parametrize(
    "names", ["0 1", "c0 c1", "class_1 class_2", "n01440764 n01443537", "10_euro 20_euro"]
)
def test_numbered_classes_stay_classes_beside_boxes(tmp_path, names):
    one, other = names.split()
    files = photos([f"{one}/a.jpg", f"{other}/b.jpg"]) | {f"{one}/a.xml": voc(), f"{other}/b.xml": voc()}
    assert only(written(tmp_path, files)).classes == (one, other)


def test_a_folder_for_each_photo_and_its_masks(tmp_path):
    ids = ["1007_RS_28", "1008_RS_29", "1009_RS_30"]
    files = photos([f"{id}/{id}_RAW.jpg" for id in ids])
    files |= masks(" ".join(f"{id}/{id}_{kind}.png" for id in ids for kind in ("CRACK", "LANE")))
    root = written(tmp_path, files)
    choice = {"masks": "*_LANE.png"}
    assert choice in refusal(root).choices
    assert contents(root, **choice) == {None: {f"{id}/{id}_RAW.jpg": f"{id}/{id}_LANE.png" for id in ids}}


def test_the_folders_of_a_program_are_no_classes(disk):
    code = dict.fromkeys(["demo/run.m", "demo/utils/a.m", "tools/b.py", "tools/c.py"], "")
    root = disk("demo/1.png tools/icons/2.png", code)
    assert refusal(root).code == "unclear-classes"
    assert contents(root, labels="folders") == {None: {"demo/1.png": "demo", "tools/icons/2.png": "tools"}}


def test_code_beside_class_folders_leaves_them_classes(disk):
    root = disk("cat/1.png dog/2.png", dict.fromkeys(["a.py", "src/b.py", "src/c.py", "cat/d.py"], ""))
    assert contents(root) == {None: {"cat/1.png": "cat", "dog/2.png": "dog"}}


def two_levels(tops, inner):
    return photos([f"{top}/{name}/1.jpg" for top in tops.split() for name in inner.split()])


@pytest.mark.parametrize(
    ("files", "classes"),
    [
        (two_levels("photo sketch", "cat dog"), "cat dog"),
        (two_levels("fold_0 fold_1", "images/cat images/dog"), "cat dog"),
        (two_levels("8863 8864", "0 1"), "0 1"),
        (two_levels("a", "abbey arch") | two_levels("b", "bar"), "abbey arch bar"),
        (two_levels("lung_sets", "aca scc") | two_levels("colon_sets", "benign"), "aca benign scc"),
        (two_levels("site1/train site2/train site1/test", "cat dog"), "cat dog"),
    ],
)
def test_folders_that_group_class_folders_are_refused(tmp_path, files, classes):
    root = written(tmp_path, files)
    error = refusal(root)
    assert (error.code, error.choices[0]) == ("unclear-classes", {"labels": "subfolders"})
    assert {"labels": "folders"} in error.choices
    found = contents(root, labels="subfolders")
    labelled = {key: label for split in found.values() for key, label in split.items()}
    assert sorted(set(labelled.values())) == classes.split()
    assert labelled.keys() == files.keys()
    assert all(f"/{label}/" in key for key, label in labelled.items())


def test_subfolders_keep_their_splits_and_one_list_of_classes(tmp_path):
    files = photos("train/x/cat/a.jpg train/x/dog/b.jpg train/y/Cat/c.jpg val/y/dog/d.jpg test/e.jpg")
    assert contents(written(tmp_path, files), labels="subfolders") == {
        "train": {"train/x/cat/a.jpg": "cat", "train/x/dog/b.jpg": "dog", "train/y/Cat/c.jpg": "cat"},
        "val": {"val/y/dog/d.jpg": "dog"},
        "test": {"test/e.jpg": None},
    }


@pytest.mark.parametrize("inner", ["2020 2021", "1 2", "batch1 batch2", "clip_1 clip_2", "extra"])
def test_class_folders_whose_own_folders_only_count_stay_classes(tmp_path, inner):
    assert only(written(tmp_path, two_levels("cat dog", inner))).classes == ("cat", "dog")


def test_dates_are_no_classes(tmp_path):
    root = written(tmp_path, photos("2024-01-30/a.jpg 2024-02-01/b.jpg"))
    assert contents(root, **refusal(root).choices[0]) == {
        None: dict.fromkeys(["2024-01-30/a.jpg", "2024-02-01/b.jpg"])
    }


@pytest.mark.parametrize("keys", ["cat/a.jpg dog/b.jpg", "train/cat/a.jpg train/dog/b.jpg test/cat/c.jpg"])
def test_a_copy_inside_the_data_set_is_left_out(tmp_path, keys):
    files = photos(keys)
    copy = {f"pets/{key}": data for key, data in files.items()}
    assert contents(written(tmp_path / "twice", files | copy)) == contents(written(tmp_path, files))


def test_a_folder_of_other_images_with_the_same_names_is_no_copy(tmp_path):
    files = photos("train/cat/a.jpg train/dog/b.jpg") | {
        "more/train/cat/a.jpg": scene(0),
        "more/train/dog/b.jpg": scene(1),
    }
    assert len(only(written(tmp_path, files))) == 4


def test_depth_maps_beside_their_photos_are_refused(tmp_path):
    files = photos([f"{room}/{n}.jpg" for room in ("hall", "kitchen") for n in range(4)])
    depth = Image.fromarray(np.arange(48 * 64).reshape(48, 64).astype(np.uint8))
    root = written(tmp_path, files | {key.replace(".jpg", ".png"): depth for key in files})
    assert list(only(root, **refusal(root).choices[0]).keys) == list(files)
    in_two_formats = files | photos([key.replace(".jpg", ".png") for key in files])
    assert len(only(written(tmp_path / "colours", in_two_formats))) == 16


PETS = photos([f"{name}/{n}.jpg" for name in ("cat", "dog") for n in range(9)])


@pytest.mark.parametrize(
    "stray", ["assets/logo.png", "results/loss.png", "Unlabeled/1.jpg Unlabeled/2.jpg Unlabeled/3.jpg"]
)
def test_a_stray_folder_among_classes_is_left_out(tmp_path, stray):
    root = written(tmp_path, PETS | photos(stray))
    index = only(root)
    assert (index.classes, list(index.keys)) == (("cat", "dog"), list(PETS))
    assert [list(note.keys) for note in index.notes if note.warning] == [stray.split()]
    assert len(only(root, labels="folders").classes) == 3


def test_a_stray_folder_does_not_let_a_table_overrule_the_classes(tmp_path):
    table = "file,age\n" + "".join(f"{key},young\n" for key in PETS)
    assert only(written(tmp_path, PETS | photos("assets/logo.png") | {"x.csv": table})).classes == (
        "cat",
        "dog",
    )


def test_a_full_folder_of_documents_is_a_class(tmp_path):
    files = PETS | photos([f"docs/{n}.jpg" for n in range(5)])
    assert only(written(tmp_path, files)).classes == ("cat", "docs", "dog")


def test_folders_named_for_the_start_of_ids_are_no_classes(tmp_path):
    files = photos("3f/3f9a01c7.jpg 3f/3f77e012.jpg a0/a0c41d55.jpg")
    assert refusal(written(tmp_path / "bare", files)).choices[0] == {"labels": "none"}
    root = written(tmp_path, files | {"x.csv": "id,label\n3f9a01c7,cat\n3f77e012,dog\na0c41d55,cat"})
    assert only(root).classes == ("cat", "dog")
    assert only(written(tmp_path / "digits", photos("10/10_0000001.jpg 11/11_0000001.jpg"))).classes == (
        "10",
        "11",
    )


@pytest.mark.parametrize(("labels", "is_refused"), [("xyx", True), ("xxy", False)])
def test_numbered_folders_are_compared_with_a_table(tmp_path, labels, is_refused):
    files = photos("00/a.jpg 00/b.jpg 01/c.jpg")
    root = written(
        tmp_path,
        files | {"x.csv": "file,label\n" + "\n".join(map(",".join, zip(files, labels, strict=True)))},
    )
    if is_refused:
        assert refusal(root).code == "folders-or-labels"
    else:
        assert only(root).classes == ("00", "01")


def test_a_column_of_patients_does_not_make_their_folders_classes(tmp_path):
    table = "file,subject,edema\na.jpg,1,yes\nb.jpg,1,no\nc.jpg,2,no"
    root = written(tmp_path, photos("patient1/a.jpg patient1/b.jpg patient2/c.jpg") | {"x.csv": table})
    assert refusal(root).choices[0] == {"labels": "x.csv", "label_column": "edema"}


def test_masks_in_a_folder_of_any_name_are_no_class(tmp_path):
    files = {f"scans/{n}.png": noisy(scene(n).convert("L").convert("RGB")) for n in range(10)}
    files |= {
        f"lungs/{n}.png": scene(n).convert("L").point(lambda level: 255 * (level > 128)) for n in range(10)
    }
    root = written(tmp_path, files)
    assert contents(root, **refusal(root).choices[0]) == {
        None: {f"scans/{n}.png": f"lungs/{n}.png" for n in range(10)}
    }


@pytest.mark.parametrize("names", ["cat dog", "cat docs dog"])
def test_classes_that_are_parts_of_their_folders_names(tmp_path, names):
    files = photos([f"{name}_{split}/1.jpg" for name in names.split() for split in ("train", "test")])
    assert [index.classes for index in find(written(tmp_path, files)).values()] == [tuple(names.split())] * 2


def test_the_choice_of_a_top_folder_takes_no_inner_one_of_its_name(tmp_path):
    root = written(tmp_path, photos("images/cat/a.jpg images/dog/b.jpg site/images/c.jpg"))
    assert refusal(root).choices[0] == {"include": ["images/*"]}


def test_masks_that_look_nothing_like_their_photos_are_no_class(tmp_path):
    files = {f"real/{n}.png": noisy(scene(n)).resize((64, 48)) for n in range(10)}
    root = written(tmp_path, files | masks(" ".join(f"ground_th/{n}.png" for n in range(10)), 0, 3, 6))
    assert refusal(root).choices[0] == {"masks": "ground_th"}


@pytest.mark.parametrize(
    "folders", ["1476 1505", "avranches-0210 rawl-b-499", "web_img real lab", "book_1 book_2"]
)
def test_numbered_folders_whose_images_each_have_a_text_are_refused(tmp_path, folders):
    lines = {f"{folder}/line{n}": f"of {folder} words" for folder in folders.split() for n in (1, 2)}
    files = photos([f"{line}.nrm.png" for line in lines]) | {f"{line}.gt.txt": lines[line] for line in lines}
    root = written(tmp_path, files)
    error = refusal(root)
    assert error.code == "folders-or-labels"
    assert contents(root, **error.choices[0]) == {None: {f"{line}.nrm.png": [lines[line]] for line in lines}}


@pytest.mark.parametrize("folders", ["n01440764 n01443537", "001.Albatross 002.Auklet"])
def test_classes_with_long_numbers_stay_beside_a_file_for_each_image(tmp_path, folders):
    stems = [f"{folder}/{folder}_{n}" for folder in folders.split() for n in (1, 2)]
    files = photos([f"{stem}.jpg" for stem in stems]) | {f"{stem}.xml": voc() for stem in stems}
    assert only(written(tmp_path, files)).classes == tuple(folders.split())


def test_a_column_of_one_value_does_not_confirm_a_folder(tmp_path):
    files = photos("oct/oct1/a.jpg oct/oct2/b.jpg eye/eye1/c.jpg eye/eye2/d.jpg")
    root = written(tmp_path, files | {"oct.csv": "name,dme,format\na,0,jpg\nb,1,jpg\n"})
    error = refusal(root)
    assert error.code == "folders-or-labels"
    assert {"labels": "oct.csv", "label_column": "dme"} in error.choices


def test_a_lone_class_may_have_images_in_its_name(tmp_path):
    root = written(tmp_path, photos("a/real_images/1.jpg b/fake_images/2.jpg"))
    assert set(only([f"{root}/a", f"{root}/b"]).classes) == {"real_images", "fake_images"}


def test_a_second_version_of_each_picture_within_the_classes_is_no_sample(tmp_path):
    files = {f"{name}/images/{n}.jpg": scene(n) for name in ("boat", "car") for n in range(10)}
    drawn = {key.replace("images", "contours"): noisy(image) for key, image in files.items()}
    root = written(tmp_path, files | drawn)
    choice = refusal(root).choices[0]
    assert contents(root, **choice) == {None: {key: key.partition("/")[0] for key in files}}
    more = {key.replace("images", "extra"): scene(100 + n) for n, key in enumerate(files)}
    assert len(only(written(tmp_path / "more", files | more))) == 40


def test_a_folder_that_adds_to_anothers_name_is_compared_with_it(tmp_path):
    files = {f"bags/{n}.jpg": scene(n) for n in range(10)}
    files |= {f"bags_out/{n}.jpg": scene(n).convert("L").point(lambda v: 255 * (v > 127)) for n in range(10)}
    assert refusal(written(tmp_path, files)).choices[0] == {"masks": "bags_out"}


def test_the_choices_for_doubtful_folders_stay_where_a_label_file_fails(tmp_path):
    files = {f"real/{n}.png": noisy(scene(n)) for n in range(10)} | masks(
        " ".join(f"th/{n}.png" for n in range(10))
    )
    files |= {key: image.resize((128, 96), Image.Resampling.NEAREST) for key, image in files.items()}
    broken = coco({f"real/{n}.png": [1, 2, 3] for n in range(10)})
    assert {"masks": "th"} in refusal(written(tmp_path, files | {"matches.json": broken})).choices
