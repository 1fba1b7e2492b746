import csv
import hashlib
import io
import json
import shutil
import threading
import time

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Subset, TensorDataset

import nbloader
from nbloader.decode.orientation import UPRIGHT
from nbloader.progress import reporting_to
from nbloader.reports.check.duplicates import groups_of_copies, sketch
from tests.support.images import encoded, textured, write_classes, write_files


def found(report):
    """{kind: [the keys or classes of each group]}"""
    return {
        finding.kind: [sorted(item.key or item.label for item in group) for group in finding.groups]
        for finding in report.findings
    }


def turned(image):
    """The same picture, stored on its side."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image.transpose(Image.Transpose.ROTATE_90), exif=exif)


@pytest.fixture(scope="module")
def troubled(tmp_path_factory):
    sizes = {"train/cat": 30, "train/dog": 12, "train/fox": 3, "val/cat": 3, "val/dog": 3, "val/owl": 1}
    root = write_classes(tmp_path_factory.mktemp("troubled"), sizes)

    def photo(key):
        return Image.open(root / key)

    shutil.copy(root / "train/cat/0000.jpg", root / "train/cat/copy.jpg")
    shutil.copy(root / "train/cat/0001.jpg", root / "train/dog/=1+1.jpg")
    files = {
        "train/cat/<script>small.png": photo("train/cat/0002.jpg").resize((48, 36)),
        "train/cat/turned.jpg": turned(photo("train/cat/0003.jpg")),
        "val/dog/leak.webp": photo("train/dog/0000.jpg").resize((200, 200)),
        "train/cat/cut.jpg": encoded(textured(900))[:900],
        "train/cat/empty.jpg": b"",
        "val/cat/page.jpg": "<html>",
        "train/dog/black.png": Image.new("L", (96, 72)),
        "train/dog/white.png": Image.new("RGBA", (96, 72), "white"),
        "train/dog/icon.png": textured(901, (16, 16)),
        "train/dog/banner.png": textured(902, (900, 72)),
    }
    return write_files(root, files)


EXPECTED = {
    "broken": [["train/cat/cut.jpg"], ["train/cat/empty.jpg"], ["val/cat/page.jpg"]],
    "leak": [["train/dog/0000.jpg", "val/dog/leak.webp"]],
    "conflict": [["train/cat/0001.jpg", "train/dog/=1+1.jpg"]],
    "untrained_class": [["owl"]],
    "duplicate": [["train/cat/0000.jpg", "train/cat/copy.jpg"]],
    "near_duplicate": [
        ["train/cat/0002.jpg", "train/cat/<script>small.png"],
        ["train/cat/0003.jpg", "train/cat/turned.jpg"],
    ],
    "imbalance": [["fox"]],
    "blank": [["train/dog/black.png"], ["train/dog/white.png"]],
    "unevaluated_class": [["fox"]],
    "tiny": [["train/dog/icon.png"]],
    "narrow": [["train/dog/banner.png"]],
}


@pytest.fixture(scope="module")
def report(troubled):
    return nbloader.check(nbloader.load_splits(troubled))


def test_everything_planted_is_found_worst_first(report):
    assert list(found(report).items()) == list(EXPECTED.items())
    assert report.findings[0].groups[1][0].detail == "the file is empty"
    assert report.class_counts["val"] == {"cat": 4, "dog": 4, "fox": 0, "owl": 1}
    assert report.sizes[16, 16] == report.modes["PNG L"] == report.modes["PNG RGBA"] == 1


def test_s3_gives_the_same(s3, troubled, report):
    assert nbloader.check(nbloader.load_splits(s3.upload(troubled))).rows() == report.rows()


def test_it_changes_nothing(troubled):
    def state():
        files = {path: hashlib.sha256(path.read_bytes()).digest() for path in troubled.rglob("*.*")}
        return files, loader.state_dict(), torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()

    loader = nbloader.load(troubled, split="train", seed=0)
    before = state()
    assert "check all the splits together" in repr(nbloader.check(loader))
    assert state() == before


def test_it_draws_itself_with_names_as_text(report):
    page = report._repr_html_()
    assert page.count("<img") == 14
    assert "<script>" not in page and "&lt;script&gt;small.png" in page
    assert "3 files do not decode" in page and "3 files do not decode" in repr(report)


def test_it_saves_as_csv_that_runs_no_formula(tmp_path):
    root = write_files(tmp_path / "data", {"=cmd()/a.jpg": b"", "é/b.jpg": b""})
    report = nbloader.check(nbloader.load(root))
    report.save(tmp_path / "report.csv")
    rows = list(csv.DictReader(io.StringIO((tmp_path / "report.csv").read_text("utf-8-sig"))))
    assert [(row["key"], row["label"]) for row in rows] == [("'=cmd()/a.jpg", "'=cmd()"), ("é/b.jpg", "é")]
    assert json.loads(json.dumps(report.rows()))[0]["label"] == "=cmd()"
    assert "2 files do not decode" in report._repr_html_()
    with pytest.raises(nbloader.NbloaderError, match="cannot be written"):
        report.save(tmp_path / "missing" / "report.csv")


def test_the_channels_are_ready_for_normalize(pets):
    report = nbloader.check(nbloader.load(pets))
    assert not report.findings
    pixels = np.stack([np.array(Image.open(path)) for path in pets.rglob("*.jpg")]).reshape(-1, 3) / 255
    assert report.mean == pytest.approx(pixels.mean(axis=0), abs=1e-3)
    assert report.std == pytest.approx(pixels.std(axis=0), abs=1e-3)
    pasted = eval(f"dict({repr(report).splitlines()[-1].split(maxsplit=1)[1]})")
    assert nbloader.load(pets, **pasted).spec.normalize == report.normalize


def test_float_arrays(tmp_path):
    values = np.random.default_rng(0).normal(1000, 10, (3, 20, 20)).astype(np.float32)
    np.save(tmp_path / "a.npy", values)
    np.save(tmp_path / "b.npy", np.where(values > 1010, np.nan, -values))
    report = nbloader.check(nbloader.ImageDataset(tmp_path))
    assert found(report) == {"not_finite": [["b.npy"]]}
    assert report.mean == pytest.approx(values.mean(axis=(1, 2)), rel=1e-3)


def test_boxes_made_for_another_size(tmp_path):
    images = [{"id": side, "file_name": f"{side}.jpg", "width": side, "height": 72} for side in (96, 192)]
    boxes = [{"image_id": 96, "category_id": 1, "bbox": [0, 0, 9, 9]}] * 2
    text = json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]})
    root = write_files(tmp_path, {"96.jpg": textured(0), "192.jpg": textured(1), "c.json": text})
    report = nbloader.check(nbloader.load(root, labels="c.json"))
    assert found(report) == {"wrong_size": [["192.jpg"]]}
    assert report.class_counts == {"": {"cat": 2}}


def test_subsets_that_overlap_leak(pets):
    dataset = nbloader.ImageDataset(pets)
    parts = [DataLoader(Subset(dataset, range(29))), Subset(dataset, [0])]
    assert found(nbloader.check(parts))["leak"] == [["bird/0000.jpg"] * 2]


def test_others_data_is_refused():
    with pytest.raises(nbloader.NbloaderError, match="cannot take a DataLoader"):
        nbloader.check(DataLoader(TensorDataset(torch.zeros(1))))


def test_real_photos_are_not_taken_for_copies(photos):
    assert found(nbloader.check(nbloader.load(photos))) == {}


def test_copies_are_found_among_many():
    generator = np.random.default_rng(0)
    models = np.stack([sketch(textured(seed), UPRIGHT) for seed in range(50)])
    sketches = np.concatenate([models, models + generator.integers(0, 3, models.shape, np.uint8)])
    sketches = np.concatenate([sketches, generator.integers(0, 256, (20_000, models.shape[1]), np.uint8)])
    numbers = np.arange(len(sketches))
    assert groups_of_copies(numbers, sketches, numbers) == [[at, at + 50] for at in range(50)]


def test_an_interrupt_ends_it_and_leaves_no_work(photos):
    def interrupt(doing, done, total):
        seen.append((doing, total))
        if done == 5:
            raise KeyboardInterrupt

    seen, loader = [], nbloader.load(photos)
    with reporting_to(interrupt), pytest.raises(KeyboardInterrupt):
        nbloader.check(loader)
    assert seen == [("Checking", 341)] * 5
    deadline = time.monotonic() + 60
    while any(thread.name == "nbloader-check" for thread in threading.enumerate()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.interpreter
def test_the_magic_checks_all_splits(kernel, troubled):
    kernel.run(f'%load_dataset "{troubled}" --name pets --no-preview --on-error skip')
    for line in ("pets", "val_pets", "train_pets, val_pets"):
        assert (
            "1 image is in more than one split" in kernel.run(f"%check_dataset {line}").shown("text/html")[0]
        )
    kernel.run("report = %check_dataset pets")
    assert kernel.value("[finding.kind for finding in report.findings]") == list(EXPECTED)
    assert "Did you mean" in "".join(kernel.attempt("%check_dataset pest").error["traceback"])
