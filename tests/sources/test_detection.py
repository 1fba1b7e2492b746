"""With no options a source is read rightly, or refused with choices that work."""

import json

import numpy as np
import pytest
from PIL import Image

from tests.sources.made_up import coco, coco_captions, contents, masks, npy, photos, stripes, voc, written
from tests.sources.sources import find, only, refusal, warnings_of

AB = photos("a.jpg b.jpg")
PETS = photos("cat/a.jpg cat/b.jpg dog/c.jpg dog/d.jpg")
BY_FOLDER = {None: {"cat/a.jpg": "cat", "cat/b.jpg": "cat", "dog/c.jpg": "dog", "dog/d.jpg": "dog"}}
UNLABELLED = {None: {"a.jpg": None, "b.jpg": None}}
BOX, CAT = [10, 10, 20, 20], [("cat", 10, 10, 30, 30)]
YOLO, YOLO_CAT = "0 0.5 0.5 0.5 0.5\n", [("cat", 0.25, 0.25, 0.75, 0.75)]
BOX_HEADER = "filename,class,xmin,ymin,xmax,ymax\n"
COCO_SPLITS = photos("train/a.jpg val/b.jpg") | {
    f"annotations/{kind}_{split}.json": text
    for split, name in (("train", "a.jpg"), ("val", "b.jpg"))
    for kind, text in (
        ("instances", coco({name: BOX})),
        ("captions", coco_captions({name: ["A cat on a mat."]})),
        ("person_keypoints", coco({name: [1, 1, 5, 5]}, keypoints=[2, 2, 2])),
    )
}


NESTED = photos("fruit/apple/a.jpg fruit/pear/b.jpg greens/kale/c.jpg greens/leek/d.jpg")
BY_TOP_FOLDER = {key: key.partition("/")[0] for key in NESTED}
DIGITS = [f"Dataset/{n % 2}/{n}.jpg" for n in range(10)]
FIELDS = photos([f"images/00{n}_image.png" for n in (1, 2, 3)])
FIELD_SPLITS = {
    "train": {"images/001_image.png": None, "images/003_image.png": None},
    "test": {"images/002_image.png": None},
}


def nested_table(*labels):
    return "\n".join(f"{key},{label}" for key, label in zip(NESTED, labels, strict=True))


FULL = [f"xrays/{n}.jpg" for n in range(10)]
LONG = "a view of the old harbour at dusk with boats in front of the town and its hills"


def sized_voc(name):
    size = "<size><width>64</width><height>48</height></size>"
    return voc(name, (17, 13, 48, 36)).replace("<object>", size + "<object>")


def squares(side, keys):
    return dict.fromkeys(keys.split(), Image.new("RGB", (side, side)))


def soft_mask():
    pixels = np.zeros((96, 128), np.uint8)
    pixels[:40] = 255
    pixels[40] = np.arange(128)
    return Image.fromarray(pixels)


FOUND = {
    "yolo beside the images": (
        photos("0.jpg 1.jpg") | {"0.txt": YOLO, "1.txt": YOLO, "classes.txt": "cat\n"},
        {None: {"0.jpg": YOLO_CAT, "1.jpg": YOLO_CAT}},
    ),
    "yolo with val spelt otherwise": (
        photos("train/images/a.jpg val/images/b.jpg")
        | {"train/labels/a.txt": YOLO, "val/labels/b.txt": YOLO}
        | {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [cat]"},
        {"train": {"train/images/a.jpg": YOLO_CAT}, "val": {"val/images/b.jpg": YOLO_CAT}},
    ),
    "yolo with its labels beside its yaml, away from the images": (
        photos("images/train/a.jpg images/val/b.jpg")
        | {"boxes/labels/train/a.txt": YOLO, "boxes/labels/val/b.txt": YOLO}
        | {"boxes/config.yaml": "train: images/train\nval: images/val\nnames: [cat]"},
        {"train": {"images/train/a.jpg": YOLO_CAT}, "val": {"images/val/b.jpg": YOLO_CAT}},
    ),
    "darknet with its lists": (
        AB | {"a.txt": YOLO, "b.txt": YOLO, "obj.names": "cat", "train.txt": "a.jpg", "val.txt": "b.jpg"},
        {"train": {"a.jpg": YOLO_CAT}, "val": {"b.jpg": YOLO_CAT}},
    ),
    "class folders that coco files divide": (
        photos("cat/a.jpg dog/b.jpg")
        | {"train.json": coco({"a.jpg": BOX}), "val.json": coco({"b.jpg": BOX})},
        {"train": {"cat/a.jpg": "cat"}, "val": {"dog/b.jpg": "dog"}},
    ),
    "yolo folders": (
        photos("train/images/a.jpg val/images/b.jpg")
        | {"train/labels/a.txt": YOLO, "val/labels/b.txt": YOLO, "classes.txt": "cat"},
        {"train": {"train/images/a.jpg": YOLO_CAT}, "val": {"val/images/b.jpg": YOLO_CAT}},
    ),
    "one csv": (AB | {"x.csv": "file,kind\na.jpg,cat\nb.jpg,dog"}, {None: {"a.jpg": "cat", "b.jpg": "dog"}}),
    "metadata.jsonl": (
        AB | {"metadata.jsonl": '{"file_name":"a.jpg","label":"cat"}\n{"file_name":"b.jpg","label":"dog"}'},
        {None: {"a.jpg": "cat", "b.jpg": "dog"}},
    ),
    "coco with captions and keypoints": (
        COCO_SPLITS,
        {"train": {"train/a.jpg": CAT}, "val": {"val/b.jpg": CAT}},
    ),
    "coco with a list of test images": (
        COCO_SPLITS
        | photos("test/c.jpg")
        | {
            "annotations/image_info_test.json": json.dumps(
                {"images": [{"id": 1, "file_name": "c.jpg"}], "annotations": [], "categories": []}
            )
        },
        {"train": {"train/a.jpg": CAT}, "val": {"val/b.jpg": CAT}, "test": {"test/c.jpg": []}},
    ),
    "coco beside detections": (
        AB | {"truth.json": coco({"a.jpg": BOX, "b.jpg": BOX}), "dets.json": coco({"a.jpg": [1, 1, 5, 5]})},
        {None: {"a.jpg": CAT, "b.jpg": CAT}},
    ),
    "images and masks": (
        photos("images/a.jpg images/b.jpg") | masks("masks/a.png masks/b.png"),
        {None: {"images/a.jpg": "masks/a.png", "images/b.jpg": "masks/b.png"}},
    ),
    "masks of more images than are here": (
        photos("images/a.jpg") | masks("masks/a.png masks/b.png masks/c.png"),
        {None: {"images/a.jpg": "masks/a.png"}},
    ),
    "train and train_labels": (
        photos("train/a.png val/b.png") | masks("train_labels/a_L.png val_labels/b_L.png"),
        {"train": {"train/a.png": "train_labels/a_L.png"}, "val": {"val/b.png": "val_labels/b_L.png"}},
    ),
    "a mask beside each image": (AB | masks("a.png b.png"), {None: {"a.jpg": "a.png", "b.jpg": "b.png"}}),
    "lists of images with their masks": (
        photos("train/a.png val/b.png")
        | masks("trainannot/a.png valannot/b.png")
        | {"train.txt": "/x/train/a.png /x/trainannot/a.png", "val.txt": "/x/val/b.png /x/valannot/b.png"},
        {"train": {"train/a.png": "trainannot/a.png"}, "val": {"val/b.png": "valannot/b.png"}},
    ),
    "such lists as the only splits": (
        photos("images/a.jpg images/b.jpg")
        | masks("masks/a.png masks/b.png")
        | {"train.txt": "images/a.jpg masks/a.png", "val.txt": "images/b.jpg masks/b.png"},
        {"train": {"images/a.jpg": "masks/a.png"}, "val": {"images/b.jpg": "masks/b.png"}},
    ),
    "voc with its pictures for people": (
        photos("JPEGImages/a.jpg AnnotationsVisualization/a.jpg") | {"Annotations/a.xml": voc()},
        {None: {"JPEGImages/a.jpg": CAT}},
    ),
    "voc with lists for each class": (
        photos("JPEGImages/a.jpg JPEGImages/b.jpg")
        | {"Annotations/a.xml": voc(), "Annotations/b.xml": voc()}
        | {"ImageSets/Main/train.txt": "a", "ImageSets/Main/val.txt": "b"}
        | {"ImageSets/Main/cat_train.txt": "a  1", "ImageSets/Main/cat_val.txt": "b -1"},
        {"train": {"JPEGImages/a.jpg": CAT}, "val": {"JPEGImages/b.jpg": CAT}},
    ),
    "voc and tables made from it": (
        photos("images/a.jpg images/b.jpg")
        | {"annotations/a.xml": voc(), "annotations/b.xml": voc()}
        | {
            "train.csv": BOX_HEADER + "a.jpg,cat,10,10,30,30",
            "test.csv": BOX_HEADER + "b.jpg,cat,10,10,30,30",
        },
        {"train": {"images/a.jpg": CAT}, "test": {"images/b.jpg": CAT}},
    ),
    "folders for validation beside plain ones": (
        photos("IMAGES/a.jpg Validation_Images/b.jpg")
        | {"ANNOTATIONS/a.xml": voc(), "Validation_Annotations/b.xml": voc()},
        {"train": {"IMAGES/a.jpg": CAT}, "val": {"Validation_Images/b.jpg": CAT}},
    ),
    "tags": (
        photos("a.jpg b.jpg c.jpg") | {"x.csv": "file,label\na.jpg,cat\nb.jpg,dog\nc.jpg,cat|dog"},
        {None: {"a.jpg": ["cat"], "b.jpg": ["dog"], "c.jpg": ["cat", "dog"]}},
    ),
    "sentences": (
        AB | {"x.csv": "file,text\na.jpg,A cat sits on the mat.\nb.jpg,Two dogs run in a park."},
        {None: {"a.jpg": ["A cat sits on the mat."], "b.jpg": ["Two dogs run in a park."]}},
    ),
    "an id with %20 beside plain ones": (
        photos(["a b.jpg", "c.jpg"]) | {"x.csv": "file,label\na%20b.jpg,cat\nc.jpg,dog"},
        {None: {"a b.jpg": "cat", "c.jpg": "dog"}},
    ),
    "litter beside class folders": (
        PETS
        | {"README.md": "See cat/a.jpg and dog/c.jpg", "LICENSE.txt": "MIT", "labels.mat": b"MATLAB\0"}
        | {
            "sample_submission.csv": "id,label\na.jpg,0\nc.jpg,0",
            "predictions.csv": "id,p\na.jpg,.5\nc.jpg,.1",
        },
        BY_FOLDER,
    ),
    "a cover above wrapped class folders": (
        photos("cover.jpg pets/cat/a.jpg pets/dog/b.jpg"),
        {None: {"pets/cat/a.jpg": "cat", "pets/dog/b.jpg": "dog"}},
    ),
    "a cover above wrapped splits": (
        photos("cover.jpg pets/train/a.jpg pets/val/b.jpg"),
        {"train": {"pets/train/a.jpg": None}, "val": {"pets/val/b.jpg": None}},
    ),
    "classes with images in their names": (
        photos("fake_images/a.jpg real_images/b.jpg"),
        {None: {"fake_images/a.jpg": "fake_images", "real_images/b.jpg": "real_images"}},
    ),
    "litter beside unlabelled images": (
        AB | {"README.txt": "Photos", "run.log": "a.jpg b.jpg", "prices.csv": "item,price\nx,1\ny,2"},
        UNLABELLED,
    ),
    "a log of numbers beside numbered images": (
        photos("1.jpg 2.jpg") | {"loss.txt": "1,0.5,2,1\n2,0.4,1,2\n"},
        {None: {"1.jpg": None, "2.jpg": None}},
    ),
    "one folder named for the data set": (
        photos("HousesDataset/a.jpg"),
        {None: {"HousesDataset/a.jpg": None}},
    ),
    "nested folders": (NESTED, {None: BY_TOP_FOLDER}),
    "nested folders that a list numbers alike": (
        NESTED | {"all.txt": nested_table("0,1", "1,1", "2,0", "3,0")},
        {None: BY_TOP_FOLDER},
    ),
    "class folders of photos that a table labels otherwise": (
        PETS | {"x.csv": "file,label\na.jpg,old\nb.jpg,young\nc.jpg,old\nd.jpg,young"},
        BY_FOLDER,
    ),
    "classes that are numbers, and no sizes": (
        squares(32, "32/a.png 64/a.png"),
        {None: {"32/a.png": "32", "64/a.png": "64"}},
    ),
    "classes that are all named for one size": (
        squares(32, "cat_32/a.png dog_32/a.png"),
        {None: {"cat_32/a.png": "cat_32", "dog_32/a.png": "dog_32"}},
    ),
    "the data beside a few examples": (
        photos([*DIGITS, "Examples/0.jpg"]),
        {None: {key: key.split("/")[1] for key in DIGITS}},
    ),
    "a column of findings": (
        AB | {"metadata.csv": "file,sex,finding,view\na.jpg,F,flu,PA\nb.jpg,M,cold,AP"},
        {None: {"a.jpg": "flu", "b.jpg": "cold"}},
    ),
    "masks and the arrays saved from them": (
        photos("JPEGImages/a.jpg")
        | masks("SegmentationClass/a.png", 0, 3, 255)
        | {"SegmentationClassNpy/a.npy": npy(np.array([0, 3, -1], np.int32)[stripes(0, 1, 2)])},
        {None: {"JPEGImages/a.jpg": "SegmentationClass/a.png"}},
    ),
    "the same boxes in pixels and in shares": (
        photos("a.jpg")
        | {"boxes.json": coco({"a.jpg": [16, 12, 32, 24]}), "labels/a.txt": YOLO, "classes.txt": "cat"},
        {None: {"a.jpg": [("cat", 16, 12, 48, 36)]}},
    ),
    "corners with a decimal comma, between commas": (
        photos("a.jpg") | {"boxes.csv": BOX_HEADER + 'a.jpg,cat,"10,5",10,30,"30,25"'},
        {None: {"a.jpg": [("cat", 10.5, 10, 30, 30.25)]}},
    ),
    "voc beside filtered copies of its images": (
        photos("JPEGImages/a.jpg Other_Image_Sets/blurred/a.jpg") | {"Annotations/a.xml": voc()},
        {None: {"JPEGImages/a.jpg": CAT}},
    ),
    "a table that pairs masks of other names": (
        photos("images/1_sat_8.jpg images/2_sat_8.jpg")
        | masks("masks/1_mask_8.png masks/2_mask_8.png")
        | {"x.csv": "image,mask\n1_sat_8.jpg,1_mask_8.png\n2_sat_8.jpg,2_mask_8.png"},
        {None: {"images/1_sat_8.jpg": "masks/1_mask_8.png", "images/2_sat_8.jpg": "masks/2_mask_8.png"}},
    ),
    "masks beside a table of their paths and splits": (
        photos("images/a.jpg images/b.jpg")
        | masks("masks/a.png masks/b.png")
        | {"x.csv": "id,split,image,mask\na,train,images/a.jpg,masks/a.png\nb,val,images/b.jpg,masks/b.png"},
        {"train": {"images/a.jpg": "masks/a.png"}, "val": {"images/b.jpg": "masks/b.png"}},
    ),
    "lists of folders as the splits": (
        photos("frames/bear/0.jpg frames/bear/1.jpg frames/boat/0.jpg")
        | masks("masks/bear/0.png masks/bear/1.png masks/boat/0.png")
        | {"sets/train.txt": "bear\n", "sets/val.txt": "boat\n"},
        {
            "train": {"frames/bear/0.jpg": "masks/bear/0.png", "frames/bear/1.jpg": "masks/bear/1.png"},
            "val": {"frames/boat/0.jpg": "masks/boat/0.png"},
        },
    ),
    **{
        f"splits named {train}": (
            photos([f"{train}/cat/a.jpg", f"{train}/dog/b.jpg", f"{test}/dog/c.jpg"]),
            {
                "train": {f"{train}/cat/a.jpg": "cat", f"{train}/dog/b.jpg": "dog"},
                "test": {f"{test}/dog/c.jpg": "dog"},
            },
        )
        for train, test in [
            ("trn", "tst"),
            ("Entrenamiento", "Prueba"),
            ("treino", "teste"),
            ("训练集", "测试集"),
        ]
    },
    "a class in a file beside each image": (
        AB | {"a.cls": "1", "b.cls": "0"},
        {None: {"a.jpg": "1", "b.jpg": "0"}},
    ),
    "empty files beside the images": (
        AB | {"a.txt": "\n", "b.txt": "", "a.json": "[]", "b.json": "{}"},
        UNLABELLED,
    ),
    "splits in the images' names": (
        photos("cat/train_1.jpg cat/testA_1.jpg dog/train_2.jpg"),
        {"train": {"cat/train_1.jpg": "cat", "dog/train_2.jpg": "dog"}, "test": {"cat/testA_1.jpg": "cat"}},
    ),
    "images that are named for trains and test tubes": (
        photos("train_1.jpg test_tube_1.jpg"),
        {None: {"test_tube_1.jpg": None, "train_1.jpg": None}},
    ),
    "voc in numbered batches": (
        photos("JPEGImages/1/a.jpg JPEGImages/2/a.jpg")
        | {"Annotations/1/a.xml": voc(), "Annotations/2/a.xml": voc()},
        {None: {"JPEGImages/1/a.jpg": CAT, "JPEGImages/2/a.jpg": CAT}},
    ),
    "voc and yolo's numbers made from it": (
        photos("JPEGImages/a.jpg JPEGImages/b.jpg")
        | {"Annotations/a.xml": sized_voc("dog"), "Annotations/b.xml": sized_voc("cat")}
        | {"labels/a.txt": YOLO, "labels/b.txt": "1" + YOLO[1:]},
        {
            None: {
                "JPEGImages/a.jpg": [("dog", 16, 12, 48, 36)],
                "JPEGImages/b.jpg": [("cat", 16, 12, 48, 36)],
            }
        },
    ),
    "images beside a held-out folder with no counterpart": (
        photos("images/a.jpg en_val/images/b.jpg")
        | {"images/labels.csv": "file,label\na.jpg,cat", "en_val/images/labels.csv": "file,label\nb.jpg,dog"},
        {"train": {"images/a.jpg": "cat"}, "val": {"en_val/images/b.jpg": "dog"}},
    ),
    "classes that end in valid": (
        photos("is_valid/a.jpg not_valid/b.jpg"),
        {None: {"is_valid/a.jpg": "is_valid", "not_valid/b.jpg": "not_valid"}},
    ),
    "folders that are class indices, beside a table of writers": (
        photos("0/a.jpg 0/b.jpg 1/c.jpg") | {"x.csv": "file,writer\na.jpg,x\nb.jpg,y\nc.jpg,x"},
        {None: {"0/a.jpg": "0", "0/b.jpg": "0", "1/c.jpg": "1"}},
    ),
    "a class that ends in test": (
        photos("blood_test/a.jpg x_ray/b.jpg"),
        {None: {"blood_test/a.jpg": "blood_test", "x_ray/b.jpg": "x_ray"}},
    ),
    "long captions that repeat": (
        photos("a.jpg b.jpg c.jpg") | {"captions.txt": "".join(f"{name}.jpg|{LONG}\n" for name in "abc")},
        {None: {f"{name}.jpg": [LONG] for name in "abc"}},
    ),
    "masks beside a model's predictions": (
        photos("images/a.jpg images/b.jpg") | masks("masks/a.png masks/b.png results/a.png results/b.png"),
        {None: {"images/a.jpg": "masks/a.png", "images/b.jpg": "masks/b.png"}},
    ),
    "masks of a photo that only another band has": (
        photos("images/a.jpg images/b.jpg images_IR/a.jpg images_IR/c.jpg")
        | masks("masks/a.png masks/b.png masks/c.png"),
        {None: {"images/a.jpg": "masks/a.png", "images/b.jpg": "masks/b.png"}},
    ),
    "a table of the one full folder": (
        photos([*FULL, "charts/x.png"])
        | {"x.csv": "file,label\n" + "".join(f"{key},{key[-5]}x\n" for key in FULL)},
        {None: {key: f"{key[-5]}x" for key in FULL}},
    ),
    "masks of the one full folder": (
        photos([*FULL, "charts/x.png"]) | masks(" ".join(f"masks/{n}.png" for n in range(10))),
        {None: {key: f"masks/{key[-5]}.png" for key in FULL}},
    ),
    "a rare class, beside a table of both": (
        photos([*FULL, "odd/x.png"])
        | {"x.csv": "file,label\n" + "".join(f"{key},0\n" for key in FULL) + "odd/x.png,1"},
        {None: {"odd/x.png": "odd"} | dict.fromkeys(FULL, "xrays")},
    ),
    "yolo beside the pictures of its runs": (
        photos("train/images/a.jpg runs/train/exp/b.jpg runs/train/exp2/c.jpg runs/detect/predict/d.jpg")
        | {"train/labels/a.txt": YOLO, "classes.txt": "cat"},
        {None: {"train/images/a.jpg": YOLO_CAT}},
    ),
    "a name and its path": (
        photos("x/a.jpg x/b.jpg")
        | {"x.csv": "file_name,image_path,label\nx/a.jpg,x/a.jpg,cat\nx/b.jpg,x/b.jpg,dog"},
        {None: {"x/a.jpg": "cat", "x/b.jpg": "dog"}},
    ),
    "labels beside a sample of a submission": (
        AB | {"labels.csv": "id,y\na,cat\nb,dog", "sample.csv": "id,y\na,cat\nb,cat"},
        {None: {"a.jpg": "cat", "b.jpg": "dog"}},
    ),
    "masks beside frames that have their names": (
        photos("images/a.jpg video/a.jpg") | masks("masks/a.png"),
        {None: {"images/a.jpg": "masks/a.png"}},
    ),
    "many boxes of zeros, for images with no object": (
        AB | {"x.csv": BOX_HEADER + "a.jpg,cat,0,0,0,0\n" * 21 + "b.jpg,cat,10,10,30,30"},
        {None: {"a.jpg": [], "b.jpg": CAT}},
    ),
    "lists of splits by bare numbers": (
        photos("Images/1.jpg Images/2.jpg")
        | {
            "Annotations/1.xml": voc(),
            "Annotations/2.xml": voc(),
            "sets/train.txt": "1\n",
            "sets/test.txt": "2\n",
        },
        {"train": {"Images/1.jpg": CAT}, "test": {"Images/2.jpg": CAT}},
    ),
    "class folders beside a test folder that has them too": (
        photos("cat/a.jpg dog/b.jpg test/cat/c.jpg test/dog/d.jpg"),
        {
            "train": {"cat/a.jpg": "cat", "dog/b.jpg": "dog"},
            "test": {"test/cat/c.jpg": "cat", "test/dog/d.jpg": "dog"},
        },
    ),
    "evaluate between train and test": (
        photos("train/a.jpg evaluate/b.jpg test/c.jpg"),
        {"train": {"train/a.jpg": None}, "val": {"evaluate/b.jpg": None}, "test": {"test/c.jpg": None}},
    ),
    "voc beside an editor's empty file": (
        AB | {"ann/a.xml": voc(), "ann/b.xml": voc(), "ann/scratch_0.xml": ""},
        {None: {"a.jpg": CAT, "b.jpg": CAT}},
    ),
    "voc beside its images and again in a folder": (
        photos("images/train/a.jpg images/train/b.jpg test/a.jpg")
        | {f"{folder}/{name}.xml": voc() for folder in ("images/train", "Annotations") for name in "ab"},
        {"train": {"images/train/a.jpg": CAT, "images/train/b.jpg": CAT}, "test": {"test/a.jpg": []}},
    ),
    "masks in a folder of segmentation images": (
        photos("original_image/a.jpg") | masks("segmentation_image/a.png"),
        {None: {"original_image/a.jpg": "segmentation_image/a.png"}},
    ),
    "corners with no header": (
        photos("a.jpg") | {"_annotations.csv": "a.jpg,10,10,30,30,cat\n" * 8},
        {None: {"a.jpg": CAT * 8}},
    ),
    "a label beside who gave it and a checksum": (
        AB | {"x.csv": "user.id,image,md5,mood\n7,a.jpg,0f,glad\n7,b.jpg,1e,sad"},
        {None: {"a.jpg": "glad", "b.jpg": "sad"}},
    ),
    "the words in each image": (
        AB | {"x.csv": "filename,words\na.jpg,Exit\nb.jpg,A|B"},
        {None: {"a.jpg": ["Exit"], "b.jpg": ["A|B"]}},
    ),
    "yolo with val spelt as validate": (
        photos("train/images/a.jpg validate/images/b.jpg")
        | {"train/labels/a.txt": YOLO, "validate/labels/b.txt": YOLO}
        | {"data.yaml": "train: ../train/images\nval: ../valid/images\nnames: [cat]"},
        {"train": {"train/images/a.jpg": YOLO_CAT}, "val": {"validate/images/b.jpg": YOLO_CAT}},
    ),
    "splits in yaml, by the numbers in the names": (
        FIELDS
        | {f"annotations/{n:03}_annotation.yaml": "plants: 3" for n in range(40)}
        | {"partition.yaml": "train: [1, 3]\ntest: [2]"},
        FIELD_SPLITS,
    ),
    "splits in json, below a key": (
        FIELDS | {"x.json": '{"splits": {"train": ["001_image", "003_image"], "test": ["002_image.png"]}}'},
        FIELD_SPLITS,
    ),
    "splits in yaml, with only the held-out images": (
        FIELDS | {"x.yml": "test:\n  - 002_image.png"},
        FIELD_SPLITS,
    ),
    "splits in yaml, by folders": (
        NESTED | {"x.yaml": "train: [apple, greens/kale]\nval: [pear, leek]"},
        {
            "train": {"fruit/apple/a.jpg": "fruit", "greens/kale/c.jpg": "greens"},
            "val": {"fruit/pear/b.jpg": "fruit", "greens/leek/d.jpg": "greens"},
        },
    ),
    "a script's settings that have lists for each split": (
        photos([f"{n}.jpg" for n in range(8)])
        | {"steps.yaml": "train: [crop, flip]\ntest: [resize]", "gpus.yaml": "train: [0, 1]\ntest: [2]"},
        {None: {f"{n}.jpg": None for n in range(8)}},
    ),
}


@pytest.mark.parametrize("name", FOUND)
def test_found_with_no_options(tmp_path, name):
    files, expected = FOUND[name]
    root = written(tmp_path, files)
    assert contents(root) == expected
    spelt_out = next(iter(find(root).values())).found
    assert contents(root, **spelt_out) == expected


@pytest.mark.parametrize(
    "name", ["one csv", "images and masks", "voc with lists for each class", "yolo folders"]
)
def test_what_is_found_is_never_taken_from_the_working_folder(tmp_path, monkeypatch, name):
    files, expected = FOUND[name]
    root = written(tmp_path, files)
    others = {"x.csv": "file,kind\na.jpg,ant", "Annotations/a.xml": voc("ant"), "labels/a.txt": ""}
    monkeypatch.chdir(written(tmp_path / "work", others | masks("masks/a.png")))
    assert contents(root) == expected
    assert contents(root, **next(iter(find(root).values())).found) == expected


@pytest.mark.parametrize("name", ["litter beside class folders", "litter beside unlabelled images"])
def test_litter_gives_no_warning(tmp_path, name):
    assert warnings_of(only(written(tmp_path, FOUND[name][0]))) == []


#: The files, the error's code, one of its choices, and what that choice gives.
REFUSED = {
    "two folders of masks": (
        photos("images/a.jpg images/b.jpg") | masks("mask/a.png mask/b.png manual/a.png manual/b.png"),
        "several-readings",
        {"masks": "manual"},
        {"images/a.jpg": "manual/a.png", "images/b.jpg": "manual/b.png"},
    ),
    "a table that differs from voc": (
        AB | {"a.xml": voc(), "b.xml": voc(), "x.csv": BOX_HEADER + "a.jpg,dog,10,10,30,30"},
        "several-readings",
        {"labels": "*.xml"},
        {"a.jpg": CAT, "b.jpg": CAT},
    ),
    "a table with one more box than voc": (
        AB
        | {"a.xml": voc(), "b.xml": voc(), "x.csv": BOX_HEADER + "a.jpg,cat,10,10,30,30\na.jpg,cat,1,1,9,9"},
        "several-readings",
        {"labels": "*.xml"},
        {"a.jpg": CAT, "b.jpg": CAT},
    ),
    "two formats in one folder": (
        AB | {"ann/a.xml": voc(), "ann/b.xml": voc(), "ann/a.txt": YOLO, "ann/b.txt": YOLO},
        "several-readings",
        {"labels": "**/ann/*.xml"},
        {"a.jpg": CAT, "b.jpg": CAT},
    ),
    "aligned columns": (
        photos("a.png b.png") | {"labels.csv": "a.png  0.5  mono\nb.png  1.0  poly\n"},
        "several-label-columns",
        {"label_column": "3"},
        {"a.png": "mono", "b.png": "poly"},
    ),
    "soft masks among class folders": (
        photos("crack/a.jpg hole/b.jpg") | dict.fromkeys(["crack/a.png", "hole/b.png"], soft_mask()),
        "classes-or-masks",
        {"labels": "folders", "exclude": ["**.png"]},
        {"crack/a.jpg": "crack", "hole/b.jpg": "hole"},
    ),
    "masks among class folders, below a cover": (
        photos("Cover.png cat/a.jpg cat/b.jpg dog/c.jpg") | masks("cat/a.png cat/b.png dog/c.png"),
        "classes-or-masks",
        {"masks": "*.png"},
        {"cat/a.jpg": "cat/a.png", "cat/b.jpg": "cat/b.png", "dog/c.jpg": "dog/c.png"},
    ),
    "the data beside examples": (
        photos("Dataset/cat/a.jpg Dataset/dog/b.jpg Examples/c.jpg"),
        "unclear-classes",
        {"include": ["Dataset/*"]},
        {"Dataset/cat/a.jpg": "cat", "Dataset/dog/b.jpg": "dog"},
    ),
    "nested folders that a list labels more finely": (
        NESTED | {"all.txt": nested_table("0,0", "1,1", "2,2", "3,2")},
        "folders-or-labels",
        {"labels": "all.txt", "label_column": "3"},
        dict(zip(NESTED, "0122", strict=True)),
    ),
    "nested folders that a table labels otherwise": (
        NESTED | {"x.csv": "file,label\n" + nested_table("ripe", "raw", "ripe", "raw")},
        "folders-or-labels",
        {"labels": "folders"},
        BY_TOP_FOLDER,
    ),
    "a folder for each size": (
        squares(32, "32/cat/a.png 32/dog/b.png")
        | squares(64, "64px/cat/a.png 64px/dog/b.png originals/a.png"),
        "unclear-classes",
        {"include": ["64px/*"]},
        {"64px/cat/a.png": "cat", "64px/dog/b.png": "dog"},
    ),
    "splits in yaml, by positions": (
        FIELDS | {"x.yaml": "train: [0, 2]\ntest: [1]"},
        "row-numbers",
        {"split": "all"},
        dict.fromkeys(FIELDS),
    ),
    "two versions of the labels below one folder": (
        AB
        | {f"truth/old/{name}.xml": voc("dog") for name in "ab"}
        | {f"truth/new/{name}.xml": voc() for name in "ab"},
        "several-readings",
        {"labels": "new"},
        {"a.jpg": CAT, "b.jpg": CAT},
    ),
    "photos of people with masks, beside a folder of images": (
        photos("dataset/with_mask/a.jpg dataset/without_mask/a.jpg dataset/without_mask/a.png images/a.jpg"),
        "unclear-classes",
        {"include": ["dataset/*"]},
        {
            "dataset/with_mask/a.jpg": "with_mask",
            "dataset/without_mask/a.jpg": "without_mask",
            "dataset/without_mask/a.png": "without_mask",
        },
    ),
    "several kinds of mask in one folder": (
        photos("leftImg8bit/bonn/bonn_1_leftImg8bit.png")
        | masks("gtFine/bonn/bonn_1_gtFine_labelIds.png gtFine/bonn/bonn_1_gtFine_instanceIds.png"),
        "several-readings",
        {"masks": "gtFine/*_gtFine_labelIds.png"},
        {"leftImg8bit/bonn/bonn_1_leftImg8bit.png": "gtFine/bonn/bonn_1_gtFine_labelIds.png"},
    ),
    "masks of other names": (
        photos("images/1.jpg masks/2.jpg"),
        "unclear-classes",
        {"labels": "folders"},
        {"images/1.jpg": "images", "masks/2.jpg": "masks"},
    ),
    "numbered parts": (
        photos("part_1/a.jpg part_2/b.jpg"),
        "unclear-classes",
        {"labels": "none"},
        {"part_1/a.jpg": None, "part_2/b.jpg": None},
    ),
    "small and large images": (
        photos("a_LR.png a_HR.png b_LR.png b_HR.png"),
        "pairs-or-samples",
        {"pairs": "*_HR.png"},
        {"a_LR.png": None, "b_LR.png": None},
    ),
    "a log that is a table of the images": (
        AB | {"driving_log.csv": "C:\\IMG\\a.jpg,0.5\nC:\\IMG\\b.jpg,0.25"},
        "several-readings",
        {"labels": "driving_log.csv"},
        {"a.jpg": 0.5, "b.jpg": 0.25},
    ),
    "one image with two labels": (
        AB | {"x.csv": "file,label\na.jpg,cat\nb.jpg,dog\na.jpg,dog"},
        "two-labels",
        {"exclude": ["a.jpg"]},
        {"b.jpg": "dog"},
    ),
    "a class that yolo's names lack": (
        photos("a.jpg") | {"a.txt": YOLO + "2 0.5 0.5 0.5 0.5", "classes.txt": "cat"},
        "unknown-category",
        {"classes": ["cat", "2"]},
        {"a.jpg": [*YOLO_CAT, ("2", 0.25, 0.25, 0.75, 0.75)]},
    ),
    "masks of each side in one folder": (
        photos("CXR/a.png CXR/b.png")
        | masks("Masks/leftMask/a.png Masks/leftMask/b.png Masks/rightMask/a.png Masks/rightMask/b.png"),
        "several-readings",
        {"masks": "leftMask"},
        {"CXR/a.png": "Masks/leftMask/a.png", "CXR/b.png": "Masks/leftMask/b.png"},
    ),
    "a folder of masks in each class, named for it": (
        photos("cod/cod/1.png eel/eel/1.png")
        | dict.fromkeys(["cod/cod GT/1.png", "eel/eel GT/1.png"], soft_mask()),
        "classes-or-masks",
        {"labels": "folders", "exclude": ["**/* GT/*"]},
        {"cod/cod/1.png": "cod", "eel/eel/1.png": "eel"},
    ),
    "a stale file above the splits' own": (
        photos("train/a.jpg")
        | {"train/boxes.json": coco({"a.jpg": BOX}), "boxes.json": coco({"a.jpg": [1, 1, 5, 5]})},
        "two-labels",
        {"labels": ["train/boxes.json"]},
        {"train/a.jpg": CAT},
    ),
    "sizes in place of corners": (
        photos("a.jpg") | {"x.csv": BOX_HEADER + "a.jpg,cat,30,30,9,9\n" * 21 + "a.jpg,cat,1,1,9,9"},
        "no-area",
        {"labels": "none"},
        {"a.jpg": None},
    ),
    "a folder of more images for one class": (
        PETS | photos([f"oversampled/cat/{n}.jpg" for n in range(20)]),
        "unclear-classes",
        {"classes": ["cat", "dog"]},
        BY_FOLDER[None],
    ),
    "a folder of images that a table labels, among class folders": (
        PETS | photos("GreyIMG/e.jpg GreyIMG/f.jpg") | {"x.csv": "file,label\ne.jpg,cat\nf.jpg,dog"},
        "folders-or-labels",
        {"labels": "x.csv"},
        {"GreyIMG/e.jpg": "cat", "GreyIMG/f.jpg": "dog"},
    ),
    "three shades": (
        photos("images/a.jpg") | masks("masks/a.png", 0, 63, 255),
        "shades-of-grey",
        {"mask_values": {0: 0, 63: 1, 255: 2}},
        {"images/a.jpg": "masks/a.png"},
    ),
    "a word among numbers": (
        photos("a.jpg b.jpg c.jpg d.jpg") | {"x.csv": "file,label\na.jpg,0\nb.jpg,1\nc.jpg,2\nd.jpg,-"},
        "word-among-numbers",
        {"labels": "none"},
        dict.fromkeys(["a.jpg", "b.jpg", "c.jpg", "d.jpg"]),
    ),
}


@pytest.mark.parametrize("name", REFUSED)
def test_refused_with_choices(tmp_path, name):
    files, code, choice, expected = REFUSED[name]
    root = written(tmp_path, files)
    error = refusal(root)
    assert (error.code, choice in error.choices) == (code, True), error
    assert contents(root, **choice) == {None: expected}


def test_two_yolo_sets_with_their_own_numbering_are_each_a_choice(tmp_path):
    files = photos("one/images/a.jpg two/images/b.jpg") | {"one/labels/a.txt": YOLO, "two/labels/b.txt": YOLO}
    root = written(tmp_path, files | {"one/data.yaml": "names: [cat]", "two/data.yaml": "names: [dog]"})
    one, two, *_ = refusal(root).choices
    assert contents(root, **one) == {None: {"one/images/a.jpg": YOLO_CAT}}
    assert contents(root, **two) == {None: {"two/images/b.jpg": [("dog", 0.25, 0.25, 0.75, 0.75)]}}


def test_yolo_sets_that_number_the_same_names_otherwise_are_each_a_choice(tmp_path):
    files = photos("one/images/a.jpg two/images/b.jpg") | {"one/labels/a.txt": YOLO, "two/labels/b.txt": YOLO}
    settings = {"one/data.yaml": "names: [cat, dog]", "two/data.yaml": "names: {1: cat, 2: dog}"}
    root = written(tmp_path, files | settings)
    assert contents(root, **refusal(root).choices[0]) == {None: {"one/images/a.jpg": YOLO_CAT}}


def test_an_image_in_two_lists_of_one_file_is_held_out(tmp_path):
    root = written(tmp_path, FIELDS | {"x.yaml": "train: [1, 2, 3]\ntest: [2]"})
    assert contents(root) == contents(root, labels="none") == FIELD_SPLITS


def test_an_id_that_fits_files_of_several_folders_and_kinds_has_a_choice_for_its_own(tmp_path):
    files = photos("site_1/1.bmp site_1/1.png site_2/1.bmp site_2/1.png")
    root = written(tmp_path, files | {"labels of site_2.csv": "id,label\n1,cat"})
    choice = refusal(root, labels="labels of site_2.csv").choices[0]
    assert contents(root, labels="labels of site_2.csv", **choice) == {None: {"site_2/1.bmp": "cat"}}


def test_boxes_are_the_first_choice_where_folders_leave_val_unlabelled(tmp_path):
    boxes = dict.fromkeys(["train/0/a.xml", "train/1/b.xml", "val/c.xml"], voc())
    root = written(tmp_path, photos("train/0/a.jpg train/1/b.jpg val/c.jpg") | boxes)
    assert contents(root, **refusal(root).choices[0]) == {
        "train": {"train/0/a.jpg": CAT, "train/1/b.jpg": CAT},
        "val": {"val/c.jpg": CAT},
    }


def test_tags_with_spaces_are_refused_with_both_readings(tmp_path):
    table = "file,label\na.jpg,cat\nb.jpg,dog\nc.jpg,cat dog"
    root = written(tmp_path, photos("a.jpg b.jpg c.jpg") | {"x.csv": table})
    read = [contents(root, **choice)[None]["c.jpg"] for choice in refusal(root).choices]
    assert ["cat", "dog"] in read
    assert "cat dog" in read


def beside_each(suffix, text):
    return {f"a{suffix}": text, f"b{suffix}": text}


CREATE_ML = [{"image": "a.jpg", "annotations": [{"label": "cat", "coordinates": {"x": 1, "y": 2}}]}]
UNREADABLE = {
    "kitti": beside_each(
        ".txt", "Car 0.00 0 -1.58 5.0 1.3 14.1 20.1 1.65 1.67 3.64 -0.65 1.71 46.70 -1.59\n"
    ),
    "dota": beside_each(".txt", "imagesource:GoogleEarth\ngsd:0.14\n1 1 9 1 9 9 1 9 plane 0\n"),
    "createml": {"boxes.json": json.dumps(CREATE_ML)},
    "matlab": beside_each(".mat", b"MATLAB 5.0\0\0"),
    "lines of boxes": {"boxes.txt": "a.jpg 10,12,40,30,0\nb.jpg 1,2,30,40,1 5,5,9,9,0\n"},
    "sizes with no header": {"boxes.csv": "a.jpg,30,30,5,5,cat\na.jpg,9,9,5,5,dog\nb.jpg,9,9,5,5,cat\n"},
    "a digit for each image": beside_each(".txt", "7"),
    "a damaged table": {"labels.csv": "file,label\na.jpg,cat\0\nb.jpg,dog"},
    "plates": {"a.txt": "a.jpg\t3\t4\t20\t6\tM5XSX\n", "b.txt": "b.jpg\t3\t4\t20\t6\tWA123\n"},
    "words with corners": beside_each(".csv", "7,2,32,2,32,6,7,6,TAN\n5,8,44,8,44,12,5,12,NO 5, JALAN\n"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_labels_that_no_reader_takes_are_refused(tmp_path, name):
    root = written(tmp_path, AB | UNREADABLE[name])
    error = refusal(root)
    assert error.code == "unreadable-labels"
    assert next(iter(UNREADABLE[name])) in error.message
    assert "xmin" in error.message
    assert contents(root, **error.choices[-1]) == UNLABELLED


def test_tracks_that_name_frames_by_number_are_refused(tmp_path):
    files = photos("img1/000001.jpg img1/000002.jpg") | {"gt/gt.txt": "1,1,0,4,4,8,1,2,1\n2,1,0,4,4,8,1,2,1"}
    assert refusal(written(tmp_path, files)).code == "unreadable-labels"


def test_a_table_of_colours_names_the_masks_classes(tmp_path):
    mask = Image.fromarray(stripes((9, 9, 200), (200, 0, 0)))
    table = "name,r,g,b\nroad,200,0,0\nsky,9,9,200\n"
    root = written(tmp_path, photos("images/a.jpg") | {"masks/a.png": mask, "class_dict.csv": table})
    assert only(root).classes == ("road", "sky")


def test_a_table_of_pixel_values_names_the_masks_classes(tmp_path):
    files = photos("train/a.jpg") | masks("train/a_mask.png", 0, 2)
    table = "Pixel Value, Class\n0, background\n1, door\n2, chair\n"
    assert only(written(tmp_path, files | {"train/_classes.csv": table})).classes == (
        "background",
        "door",
        "chair",
    )


def test_masks_with_and_without_a_palette_offer_only_the_colours_that_they_show(tmp_path):
    with_palette = Image.fromarray(stripes(1, 2))
    with_palette.putpalette([0, 0, 0, 200, 0, 0, 9, 9, 200])
    files = {"masks/a.png": Image.fromarray(stripes((9, 9, 200), (200, 0, 0))), "masks/b.png": with_palette}
    error = refusal(written(tmp_path, photos("images/a.jpg images/b.jpg") | files))
    assert error.choices[0] == {"mask_values": {(9, 9, 200): 0, (200, 0, 0): 1}}


def test_an_id_means_the_photo_and_not_its_mask(tmp_path):
    files = photos("images/a.jpg") | masks("masks/a.png") | {"x.csv": "id,label\na,cat"}
    assert contents(written(tmp_path, files), labels="x.csv") == {None: {"images/a.jpg": "cat"}}


def test_tags_take_their_commonest_spelling(tmp_path):
    table = "file,label\na.jpg,CAT\nb.jpg,cat\nc.jpg,cat\nd.jpg,dog"
    root = written(tmp_path, photos("a.jpg b.jpg c.jpg d.jpg") | {"x.csv": table})
    assert only(root, label_separator="|").classes == ("cat", "dog")


def test_a_table_for_images_that_have_a_file_for_each_band_is_refused(tmp_path):
    files = photos([f"{id}_{band}.png" for id in ("7f2", "a91") for band in ("red", "blue")])
    assert (
        refusal(written(tmp_path, files | {"x.csv": "Id,Target\n7f2,1\na91,0"})).code == "unreadable-labels"
    )


def test_images_beside_copies_of_some_for_validation_are_refused(tmp_path):
    assert refusal(written(tmp_path, photos("images/a.jpg images/b.jpg val/b.jpg"))).code == "unclear-splits"


def test_two_photos_for_each_mask_may_be_pairs(tmp_path):
    root = written(tmp_path, photos("images/1_before.jpg images/1_after.jpg") | masks("masks/1.png"))
    index = only(root, masks="masks", pairs="*_before.jpg")
    assert (list(index.keys), list(index.pairs.objects.keys)) == (
        ["images/1_after.jpg"],
        ["images/1_before.jpg"],
    )
    assert refusal(root).choices[0] == {"masks": "masks", "pairs": "*_before.jpg"}


def test_labels_for_a_few_test_images_alone_are_refused(tmp_path):
    files = photos([*(f"train/{n}.jpg" for n in range(9)), "test/a.jpg", "test/b.jpg"])
    assert refusal(written(tmp_path, files | {"test/a.txt": YOLO, "test/b.txt": YOLO})).code == "few-labelled"


def test_yolo_warns_where_many_images_have_no_file(tmp_path):
    files = photos([f"{n}.jpg" for n in range(30)])
    for labelled, warnings in ((15, 1), (25, 0)):
        root = written(tmp_path / str(labelled), files | {f"{n}.txt": YOLO for n in range(labelled)})
        assert len(warnings_of(only(root))) == warnings


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("{}_img_{}.jpg", "{}_mask_{}.png"),
        ("{}_{}.jpg", "{}_gt_{}.png"),
        ("t{1}{0}.jpg", "man_seg00{1}{0}.png"),
    ],
)
def test_masks_whose_names_differ_alike_from_their_images_are_found(tmp_path, image, mask):
    parts = [("a", 1), ("a", 2), ("b", 1)]
    expected = {f"images/{image.format(*each)}": f"masks/{mask.format(*each)}" for each in parts}
    root = written(tmp_path, photos(list(expected)) | masks(" ".join(expected.values())))
    assert contents(root) == contents(root, masks="masks") == {None: expected}


def test_masks_that_are_numbered_otherwise_than_their_images_are_not_paired(tmp_path):
    files = photos([f"images/the_img_{n}.jpg" for n in (1, 2, 3)])
    files |= masks("masks/a_seg_0.png masks/a_seg_1.png masks/a_seg_2.png")
    assert refusal(written(tmp_path, files)).code == "unpaired-masks"


@pytest.mark.parametrize("name", ["labels.npy", "images/train_labels.npy", "y.npy"])
def test_an_array_of_labels_among_photos_is_no_image(tmp_path, name):
    keys = [f"images/{n}.jpg" for n in range(10)]
    root = written(tmp_path, photos(keys) | {name: npy(np.arange(10))})
    error = refusal(root)
    assert error.code == "unreadable-labels"
    assert name in error.message
    assert list(only(root, labels="none").keys) == keys


def test_arrays_whose_names_merely_hold_a_word_for_labels_stay_images(tmp_path):
    keys = ["cannon/cannon.npy", "cannon/label_1.npy", *(f"cat/{n}.npy" for n in range(30))]
    assert len(only(written(tmp_path, dict.fromkeys(keys, npy(stripes(1, 2)))))) == len(keys)


@pytest.mark.parametrize(
    ("image", "mask"),
    [("image_{}.png", "mask_{}.png"), ("cell_{}.png", "cell_dots_{}.png"), ("{}.jpg", "gt{}.png")],
)
def test_masks_that_are_listed_apart_from_their_images_are_found(tmp_path, image, mask):
    expected = {image.format(n): mask.format(n) for n in range(10, 40)}
    root = written(tmp_path, photos(list(expected)) | masks(" ".join(expected.values())))
    assert contents(root) == {None: expected}


def test_photos_of_masks_beside_other_photos_stay_samples(tmp_path):
    keys = [f"{name}_{n}.png" for name in ("mask", "face") for n in range(10)]
    assert len(only(written(tmp_path, photos(keys)))) == len(keys)


@pytest.mark.parametrize("header", ["", "center,left,right,steering,throttle,brake,speed\n"])
def test_a_simulators_log_gives_the_steering_of_the_centre_camera(tmp_path, header):
    frames = [[f"{camera}_2016_0{n}.jpg" for camera in ("center", "left", "right")] for n in (1, 2)]
    rows = [
        ", ".join([*(f"C:\\sim\\IMG\\{name}" for name in names), "0", "1", "0", "3.1E-05"])
        for names in frames
    ]
    rows[1] = rows[1].replace(", 0, 1", ", -0.25, 1")
    files = photos([f"IMG/{name}" for names in frames for name in names])
    root = written(tmp_path, files | {"driving_log.csv": header + "\n".join(rows)})
    assert contents(root) == {None: {"IMG/center_2016_01.jpg": [0.0], "IMG/center_2016_02.jpg": [-0.25]}}
    left = "left" if header else "2"
    assert list(only(root, key_column=left).keys) == ["IMG/left_2016_01.jpg", "IMG/left_2016_02.jpg"]


def test_coco_with_slightly_other_keys_loads(tmp_path):
    text = coco({"a.jpg": BOX}).replace("file_name", "filename").replace("annotations", "annotation")
    assert contents(written(tmp_path, photos("a.jpg") | {"x.json": text})) == {None: {"a.jpg": CAT}}


def test_a_class_with_a_space_or_an_underscore_is_one(tmp_path):
    files = photos("a.jpg b.jpg c.jpg") | {"a.xml": voc("hot dog"), "b.xml": voc("hot_dog")}
    assert only(written(tmp_path, files | {"c.xml": voc("hot_dog")})).classes[1:] == ("hot_dog",)


def test_a_training_folder_may_have_a_word_more_than_the_held_out_one(tmp_path):
    root = written(tmp_path, photos("en_train_filtered/a.jpg en_val/b.jpg"))
    assert contents(root) == {"train": {"en_train_filtered/a.jpg": None}, "val": {"en_val/b.jpg": None}}


@pytest.mark.parametrize("folders", ["case1 case2 case3", "alpha beta gamma"])
def test_a_folder_for_each_sample_gives_its_mask(tmp_path, folders):
    expected = {f"{folder}/img.png": f"{folder}/label.png" for folder in folders.split()}
    files = photos([*expected, *(f"{folder}/label_viz.png" for folder in folders.split())])
    root = written(tmp_path, files | masks(" ".join(expected.values())))
    assert contents(root) == contents(root, masks="label.png") == {None: expected}


def test_two_images_beside_each_mask_are_refused_with_both_as_a_pair(tmp_path):
    root = written(tmp_path, photos("a/t1.png a/t2.png b/t1.png b/t2.png") | masks("a/mask.png b/mask.png"))
    index = only(root, **refusal(root).choices[0])
    assert list(index.keys) == ["a/t1.png", "b/t1.png"]
    assert list(index.pairs.objects.keys) == ["a/t2.png", "b/t2.png"]
    assert list(index.masks.objects.keys) == ["a/mask.png", "b/mask.png"]


def test_a_data_yaml_says_that_its_folders_are_no_classes(tmp_path):
    files = photos("images/day/a.jpg images/night/b.jpg") | {
        "labels/day/a.txt": YOLO,
        "labels/night/b.txt": YOLO,
    }
    root = written(tmp_path, files | {"data.yaml": "train: images/day\nval: images/night\nnames: [cat]\n"})
    assert contents(root) == {
        "train": {"images/day/a.jpg": YOLO_CAT},
        "val": {"images/night/b.jpg": YOLO_CAT},
    }


def test_folders_that_gave_way_to_labels_which_fail_are_a_choice(tmp_path):
    files = photos("video1/a.jpg video2/b.jpg") | {"video1/a.xml": voc(), "video2/b.xml": voc(box="abcd")}
    assert refusal(written(tmp_path, files)).choices == [{"labels": "folders"}, {"labels": "none"}]


def test_inputs_and_targets_with_a_folder_for_each_split_are_no_classes(tmp_path):
    root = written(tmp_path, photos("x_train/a.jpg x_test/b.jpg") | masks("y_train/a.png y_test/b.png"))
    expected = {"train": {"x_train/a.jpg": "y_train/a.png"}, "test": {"x_test/b.jpg": "y_test/b.png"}}
    assert contents(root, **refusal(root).choices[0]) == expected


def test_the_letters_of_an_alphabet_are_no_pairs(tmp_path):
    assert len(only(written(tmp_path, photos([f"{letter}/1.png" for letter in "XY"]))).classes) == 2


@pytest.mark.parametrize(
    "files",
    [
        {"labels.ods": b"PK\0"},
        {"annotations.sqlite": b"SQLite\0"},
        {"labels.yaml": "a.jpg: cat\nb.jpg: dog\n"},
        {"labels/a.nii.gz": b"\0", "labels/b.nii.gz": b"\0"},
    ],
    ids=min,
)
def test_files_of_any_kind_that_are_named_as_labels_are_not_passed_over(tmp_path, files):
    error = refusal(written(tmp_path, AB | files))
    assert error.code == "unreadable-labels"
    assert min(files) in error.message


@pytest.mark.parametrize("name", ["labels", "labels.dat"])
def test_a_list_of_labels_is_read_whatever_its_ending(tmp_path, name):
    root = written(tmp_path, AB | {name: "a.jpg cat\nb.jpg dog\n"})
    assert contents(root) == {None: {"a.jpg": "cat", "b.jpg": "dog"}}


def test_a_tools_files_and_a_cameras_are_no_labels(tmp_path):
    files = {"labels.py": "'a.jpg', 'b.jpg'", "labels.cache": b"\0", "a.xmp": "<x/>", "b.xmp": "<x/>"}
    assert contents(written(tmp_path, AB | files)) == UNLABELLED
