"""The stored format, and loaders on it."""

import io
import json
import os
import pickle
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch
import webdataset

import nbloader
from nbloader.errors import DecodeError, OptionError, ReadError, SourceError
from nbloader.export import finishing
from tests.export.jobs import column, contents, halve, transform
from tests.support.fault_proxy import FaultProxy
from tests.support.images import textured, write_files

#: Written by the first release. Never write it again: every later one must open these very bytes.
VERSION_1 = Path(__file__).parent / "version1"
MANIFEST = "nbloader-manifest.json"


@pytest.fixture(scope="module")
def kept(pets, tmp_path_factory):
    """The pets as they are, in about ten shards."""
    return Path(
        transform(pets, lambda sample: sample, tmp_path_factory.mktemp("kept"), shard_size="20KB").dest
    )


@pytest.fixture
def copy(kept, tmp_path):
    return shutil.copytree(kept, tmp_path / "copy")


def test_version_1_opens():
    names = ("key", "label", "image", "meta/x", "meta/name", "n", "parts")
    train = column(VERSION_1 / "classes", names, split="train")
    assert [(key, label, image.size, image.getpixel((0, 0))) for key, label, image, *_ in train] == [
        ("train/blue/é.png#0", 0, (4, 6), (0, 0, 255)),
        ("train/blue/é.png#1", 0, (4, 6), (0, 0, 255)),
        ("train/red/a.b.png", 1, (8, 6), (255, 0, 0)),
    ]
    x, name, n, parts = train[1][3:]
    assert (x.dtype, x.tolist(), name, n) == (torch.float16, [0.5, 0.5], "é.png", 1)
    assert (parts[0], parts[1].dtype, parts[1].tolist()) == ("tile", torch.bfloat16, [1.5])
    val = nbloader.ImageDataset(VERSION_1 / "classes", split="val")
    assert (val.classes, val.targets, val[0][0].size) == (["blue", "red"], [1], (8, 6))

    boxes = nbloader.ImageDataset(VERSION_1 / "boxes")
    assert (boxes.classes, boxes.targets) == (["__background__", "cat", "dog"], [[1], [2, 1], []])
    assert boxes[0][1]["boxes"].tolist() == [[1.25, 2.5, 5, 7.5]]
    assert nbloader.ImageDataset(VERSION_1 / "floats").targets == [[0.25, -1], [0.25, -1]]


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "npy"])
def test_webdataset_reads_the_shards(tmp_path, suffix):
    names = ["__x__/a.b.c.jpg", "a cat/" + "長" * 70 + ".jpg", "a cat/__é__.jpg"]
    source = write_files(tmp_path / "in", {name: textured(n) for n, name in enumerate(names)})
    result = transform(
        source,
        lambda sample: [halve(sample) | {"meta": {"X.y": np.float16([n]), "n": n}} for n in range(2)],
        tmp_path / "out",
        image_format=suffix.replace("jpg", "jpeg"),
    )
    theirs = list(webdataset.WebDataset(result.shards, shardshuffle=False).decode("pil"))
    assert [
        (each["json"]["key"], each["cls"], np.asarray(each[suffix]).tobytes()) for each in theirs
    ] == contents(result.dest)
    assert len({each["__key__"] for each in theirs if "." not in each["__key__"]}) == 6
    assert (theirs[1]["meta_x_y.npy"].dtype, theirs[1]["json"]["fields"]["meta/n"]) == (np.float16, 1)


def test_shards_are_bounded_and_a_larger_sample_lies_alone(pets, kept, tmp_path):
    assert 10_000 < max(path.stat().st_size for path in kept.glob("*.tar")) <= 20_000
    assert len(transform(pets, halve, tmp_path, shard_size=100, limit=3).shards) == 3
    with tarfile.open(tmp_path / "shard-000000-000.tar") as shard:
        assert shard.getnames() == ["000000000.jpg", "000000000.json", "000000000.cls"]
        first = shard.getmembers()[0]
    assert (tmp_path / "shard-000000-000.tar").read_bytes()[:512] == first.tobuf(tarfile.USTAR_FORMAT)


def test_an_index_in_several_files(pets, kept, tmp_path, monkeypatch):
    monkeypatch.setattr(finishing, "SAMPLES_AN_INDEX_FILE", 12)
    transform(pets, lambda sample: sample, tmp_path)
    assert len(list(tmp_path.glob("index-*.npz"))) == 2
    assert contents(tmp_path) == contents(kept)


def batches(source, epochs=1, **options):
    loader = nbloader.load(source, size=16, batch_size=8, seed=3, fields=("image", "label", "key"), **options)
    return [(x.numpy().tobytes(), y.tolist(), list(keys)) for _ in range(epochs) for x, y, keys in loader]


@pytest.mark.parametrize(
    "options",
    [
        {"epochs": 2},
        {"val_fraction": 0.3, "split": "val"},
        {"include": "cat/*", "limit": 5},
        {"classes": ["dog", "bird"]},
        {"labels": "none"},
    ],
    ids=str,
)
def test_a_loader_gives_what_it_gives_on_the_raw_files(pets, kept, options):
    assert batches(kept, **options) == batches(pets, **options)


def test_exact_resume_also_in_a_copy_elsewhere(kept, s3):
    options = {"size": 16, "batch_size": 4, "seed": 1, "fields": "image"}
    expected, first = list(nbloader.load(kept, **options)), nbloader.load(kept, **options)
    for _ in zip(range(3), first, strict=False):
        pass
    second = nbloader.load(s3.upload(kept), **options)
    second.load_state_dict(first.state_dict())
    assert torch.equal(torch.cat(list(second)), torch.cat(expected[3:]))


def test_views_and_a_plain_data_loader_work_on_it(pets, kept):
    loader = nbloader.load(kept, size=16)
    assert nbloader.preview(loader).png == nbloader.preview(nbloader.load(pets, size=16)).png
    assert "30 images" in repr(nbloader.check(loader))
    dataset = pickle.loads(pickle.dumps(loader.dataset))
    assert sum(len(images) for images, _ in torch.utils.data.DataLoader(dataset, 8)) == 30
    assert dataset.loader(dataset.samples[0][0]).size == (96, 72)


def test_from_s3_an_epoch_fetches_whole_shards_where_the_cache_has_room(pets, s3, tmp_path):
    dest, expected = f"s3://{s3.new_bucket()}/out", batches(pets)
    shards = len(transform(pets, lambda sample: sample, dest).shards)
    with FaultProxy(s3.endpoint) as proxy:

        def gets(**options):
            before = proxy.gets
            assert batches(dest, endpoint=proxy.endpoint, cache_dir=tmp_path, **options) == expected
            return proxy.gets - before

        assert gets(cache="off") >= 30
        assert shards <= gets(cache="disk") <= 2 * (shards + 2)  # a slow request is sent twice
        assert gets(cache="disk") == 0


def rewrite_manifest(dest, **changes):
    (dest / MANIFEST).write_text(json.dumps(json.loads((dest / MANIFEST).read_text()) | changes))


def rewrite_index(dest, **changes):
    file = io.BytesIO()
    with np.load(dest / "index-00000.npz") as arrays:
        np.savez(file, **dict(arrays) | changes)
    (dest / "index-00000.npz").write_bytes(file.getvalue())
    rewrite_manifest(
        dest, index=[{"name": "index-00000.npz", "bytes": file.tell(), "samples": 30, "split": None}]
    )


def flip_a_byte(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 0xFF
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda dest: rewrite_manifest(dest, version=2), "format version 2.*Upgrade"),
        (lambda dest: rewrite_manifest(dest, shards=7), "damaged"),
        (lambda dest: rewrite_manifest(dest, classes=["bird"]), "class that the manifest does not"),
        (lambda dest: os.truncate(dest / MANIFEST, 50), "damaged"),
        (lambda dest: (dest / MANIFEST).unlink(), "unfinished"),
        (lambda dest: (dest / "shard-000001-000.tar").unlink(), "shard-000001-000.tar is missing"),
        (lambda dest: os.truncate(dest / "shard-000001-000.tar", 512), "has 512 bytes"),
        (lambda dest: flip_a_byte(dest / "index-00000.npz", 300), "index-00000.npz cannot be understood"),
        (lambda dest: rewrite_index(dest, starts=np.full(30, 10**6)), "outside its shard"),
        (lambda dest: rewrite_index(dest, labels=np.zeros(29, int)), "differ in length"),
        (lambda dest: rewrite_index(dest, labels=np.full(30, None)), "allow_pickle=False"),
    ],
)
def test_damage_is_named(copy, damage, message):
    damage(copy)
    with pytest.raises(SourceError, match=message):
        nbloader.load(copy)


def test_unknown_entries_and_a_missing_job_file_do_no_harm(copy, kept):
    rewrite_manifest(copy, added_later={"a": 1})
    (copy / "nbloader-job.json").unlink()
    assert contents(copy) == contents(kept)


def test_a_damaged_sample_is_a_bad_file(copy):
    flip_a_byte(copy / "shard-000000-000.tar", 257)
    with pytest.raises(DecodeError, match=r"bird/0000\.jpg"):
        nbloader.ImageDataset(copy)[0]


def test_a_loader_notices_that_its_data_was_written_anew(pets, copy):
    dataset = nbloader.ImageDataset(copy)
    transform(pets, halve, copy, overwrite=True)
    with pytest.raises(ReadError, match="changed"):
        dataset[0]


def test_other_labels_are_refused(kept):
    with pytest.raises(OptionError, match="holds its labels"):
        nbloader.load(kept, labels=len)
