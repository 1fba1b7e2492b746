"""A zip or a tar is read as the folder that it holds."""

import json
import pickle
import subprocess
import tarfile
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import nbloader
from nbloader.errors import SourceError
from tests.archives.loading import JPEGS, PETS, dataset, values, warned
from tests.support.archives import write_tar, write_zip
from tests.support.batches import KEYED, by_key
from tests.support.images import encoded, write_files
from tests.support.stores import files_in, read_all, store_at

KINDS = ["x.zip", "x.tar", "x.tar.gz"]


def write(path, files):
    return write_zip(path, files, zipfile.ZIP_DEFLATED) if path.suffix == ".zip" else write_tar(path, files)


def epoch(source, **options):
    batches = list(nbloader.load(source, fields=KEYED, size=16, seed=3, **options))
    return by_key(batches), [labels.tolist() for _, labels, _ in batches]


@pytest.fixture(scope="module")
def packed_photos(photos, tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    for name in KINDS:
        write(folder / name, files_in(photos))
    return folder, epoch(photos)


def test_the_photos_give_the_same_batches_from_every_archive(packed_photos, published):
    folder, expected = packed_photos
    root = published(folder)
    for name in KINDS:
        assert epoch(f"{root}/{name}") == expected, name


@pytest.mark.parametrize("name", KINDS)
def test_a_state_from_the_folder_resumes_in_the_archive(data, name):
    options = {"fields": KEYED, "size": 8, "batch_size": 2, "seed": 1}
    first = nbloader.load(write_files(data / "folder", PETS), **options)
    batches = iter(first)
    next(batches)
    second = nbloader.load(write(data / name, PETS), **options)
    second.load_state_dict(first.state_dict())
    assert by_key(second) == by_key(batches)


@pytest.mark.parametrize("name", KINDS)
def test_a_folder_inside_has_its_own_keys_and_label_files(data, published, name):
    files = {f"set/images/{number}.jpg": JPEGS[number] for number in range(3)}
    write(
        data / name, files | {"set/labels.csv": "file,label\n0.jpg,b\n1.jpg,a\n2.jpg,b\n", "set0/a.jpg": b""}
    )
    source = f"{published(data)}/{name}"
    expected = [("images/0.jpg", 1), ("images/1.jpg", 0), ("images/2.jpg", 1)]
    assert values(f"{source}/set", ("key", "label"), labels="labels.csv") == expected
    assert values(f"{source}/set/images/", "label", labels=f"{source}/set/labels.csv") == [1, 0, 1]
    with pytest.raises(SourceError, match=r"no folder 'images' .* Did you mean 'set/images'"):
        dataset(f"{source}/images")
    with pytest.raises(SourceError, match=r"labels.csv is a file"):
        dataset(f"{source}/set/labels.csv")


@pytest.mark.parametrize("name", KINDS)
def test_masks_and_boxes_may_lie_inside(data, name):
    mask = np.arange(16 * 24, dtype=np.uint8).reshape(16, 24) % 3
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 24, "height": 16}],
        "categories": [{"id": 5, "name": "cat"}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 5, "bbox": [1, 2, 3, 4]}],
    }
    files = {"images/a.jpg": JPEGS[0], "masks/a.png": encoded(Image.fromarray(mask), "PNG")}
    source = write(data / name, files | {"boxes.json": json.dumps(coco)})
    assert values(source, "mask", masks="masks")[0].tolist() == mask.tolist()
    assert values(source, "label", labels="boxes.json")[0]["boxes"].tolist() == [[1, 2, 4, 6]]


def test_browsing_goes_through_an_archive_a_page_at_a_time(data):
    files = {f"many/{number:04}.jpg": b"" for number in range(1500)} | {
        "a.txt": b"",
        "many.txt": b"",
        "z/y/x": b"",
    }
    source = write_zip(data / "x.zip", files)
    assert store_at(source).browse() == (["many", "z"], ["a.txt", "many.txt"], None)
    first = store_at(source / "many").browse()
    second = store_at(source / "many").browse(first.next_cursor)
    assert first.files + second.files == [f"{number:04}.jpg" for number in range(1500)]
    assert second.next_cursor is None


def test_a_zip_from_macos(data):
    files = {f"Pets/{key}": content for key, content in PETS.items()} | {
        "Pets/cat/": b"",
        "Pets/.DS_Store": b"x",
    }
    files |= {f"__MACOSX/Pets/{key.replace('/', '/._')}": b"fork" for key in PETS} | {
        "Pets/cat/ZZ.jpg": JPEGS[9]
    }
    source = write_zip(data / "x.zip", files)
    source.write_bytes(source.read_bytes().replace(b"cat/ZZ", "cat/é".encode()))  # UTF-8, with no flag
    assert dataset(source).classes == ["cat", "dog"]
    assert sorted(values(source, "key")) == sorted([*(f"Pets/{key}" for key in PETS), "Pets/cat/é.jpg"])


def test_a_zip_from_windows(data):
    source = write_zip(data / "X.ZIP", {"cat\\": b"", "cat\\Z.jpg": JPEGS[0], "dög\\b.jpg": JPEGS[1]})
    source.write_bytes(source.read_bytes().replace(b"cat\\Z", "cat\\ü".encode("cp437")))
    assert values(source, ("key", "label")) == [("cat/ü.jpg", 0), ("dög/b.jpg", 1)]


@pytest.mark.parametrize(
    "method", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]
)
def test_zip64_with_every_compression_and_bytes_before_it(data, monkeypatch, method):
    files = PETS | {"empty.txt": b"", "long.bin": np.random.default_rng(0).bytes(20_000) + bytes(50_000)}
    with monkeypatch.context() as patch:
        patch.setattr(zipfile, "ZIP64_LIMIT", 100)
        source = write_zip(data / "x.zip", files, method)
    assert b"PK\x06\x06" in source.read_bytes()
    assert read_all(store_at(source)) == files
    stub = write_zip(data / "stub.zip", files, method)
    stub.write_bytes(b"#!/bin/sh\n" + stub.read_bytes())
    assert read_all(store_at(stub)) == files


def test_a_zip_written_to_a_pipe_has_its_sizes_after_each_member(data):
    class Pipe:
        def __init__(self, file):
            self.write, self.flush = file.write, file.flush

    data.mkdir()
    with (
        (data / "x.zip").open("wb") as file,
        zipfile.ZipFile(Pipe(file), "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for name, content in PETS.items():
            archive.writestr(name, content)
    assert read_all(store_at(data / "x.zip")) == PETS


@pytest.mark.parametrize("format", ["gnu", "pax"])
def test_a_tar_from_the_tar_program(data, format):
    files = PETS | {f"cat/{'long é ' * 25}.jpg": JPEGS[8]}
    folder = write_files(data / "folder", files)
    subprocess.run(["tar", "cf", data / "x.tar", f"--format={format}", "-C", folder, "."], check=True)
    assert read_all(store_at(data / "x.tar")) == files


def test_tars_that_cat_has_joined_are_read_to_the_end(data, published):
    parts = [write_tar(data / f"{key[:3]}{key[4]}.tar", {key: PETS[key]}).read_bytes() for key in PETS]
    (data / "all.tar").write_bytes(b"".join(parts))
    assert read_all(store_at(f"{published(data)}/all.tar")) == PETS


def test_a_tar_gz_that_a_browser_has_unpacked(data):
    assert read_all(store_at(write_tar(data / "x.tar", PETS).rename(data / "x.tgz"))) == PETS


@settings(max_examples=25)
@given(
    st.dictionaries(
        st.lists(st.text("aé0 -_日", min_size=1, max_size=60), min_size=1, max_size=3).map("/".join),
        st.binary(max_size=1100),
        min_size=1,
    ),
    st.sampled_from(KINDS),
)
def test_any_files_come_back_in_order_of_key(files, name):
    with tempfile.TemporaryDirectory() as folder:
        read = read_all(store_at(write(Path(folder, name), files)))
    assert list(read.items()) == sorted(files.items())


def test_a_folder_with_one_archive_loads_it_and_says_so(data, published):
    write_zip(data / "download" / "pets.zip", PETS)
    write_files(
        data, {"README.md": "Pets.", "names.csv": "file,label\n" + "".join(f"{k},{k[4]}\n" for k in PETS)}
    )
    source = published(data)
    assert values(source, "key") == list(PETS)
    assert any("download/pets.zip is read in its place" in note.text for note in dataset(source).index.notes)
    assert values(source, "label", labels="names.csv") == [0, 1, 2, 0, 1, 2]


def test_a_mistyped_archive_gets_the_nearest_name(data, published):
    write_zip(data / "pets.zip", PETS)
    with pytest.raises(SourceError, match=r"no file .*/pest\.zip\. Did you mean 'pets\.zip'"):
        dataset(f"{published(data)}/pest.zip")


def test_zips_of_the_same_classes_are_refused_with_a_way_out_that_works(data):
    sources = [write_zip(data / name, PETS) for name in ("a.zip", "b.zip")]
    with pytest.raises(SourceError, match=r"'a\.zip', 'b\.zip'.*name one, or give a list") as refusal:
        dataset(data)
    assert values(data, "label", **refusal.value.choices[0]) == [0, 0, 0, 1, 1, 1] * 2
    assert values(sources, "key") == [f"{number}/{key}" for number in range(2) for key in PETS]


def test_a_cover_beside_the_archive_is_no_sample(data):
    write_files(data, {"cover.jpg": JPEGS[0], "broken.zip": b"no zip"})
    assert values(data, "key") == ["cover.jpg"]
    assert not warned(data)
    (data / "broken.zip").unlink()
    write_tar(data / "all.tar", PETS)
    assert values(data, "key") == sorted(PETS)
    assert values(data, "key", include="*.jpg") == ["cover.jpg"]


def test_a_folder_that_is_named_like_an_archive_stays_a_folder(data, published):
    for name in ("x.zip", "x.parquet"):
        write_files(data / name, PETS)
    root = published(data)
    assert values(f"{root}/x.zip", "key") == values(f"{root}/x.parquet", "key") == list(PETS)
    assert values(f"{root}/x.zip/cat", "key") == ["0.jpg", "1.jpg", "2.jpg"]


def test_a_tar_of_class_folders_is_a_folder_also_beside_other_tars(data):
    for name in ("part1.tar", "part2.tar"):
        write_tar(data / name, PETS)
    assert values(data / "part1.tar", "key") == list(PETS)


def test_a_worker_is_sent_no_table_of_members(data):
    store = store_at(
        write_tar(data / "x.tar", {f"{n}.txt": b"%d" % n for n in range(2000)}, tarfile.USTAR_FORMAT)
    )
    ref = store.stat("1234.txt")
    assert len(pickle.dumps(store)) < 5000
    assert pickle.loads(pickle.dumps(store)).read(ref) == b"1234"


def test_a_zip_in_s3_is_indexed_with_a_few_requests_and_no_download(data, s3, proxy, cache_dir, no_hedges):
    write_zip(data / "x.zip", {f"{n % 2}/{n}.jpg": JPEGS[0] + bytes(1000) for n in range(3000)})
    assert len(dataset(f"{s3.upload(data)}/x.zip", endpoint=proxy.endpoint)) == 3000
    assert proxy.gets <= 4
    assert not list(cache_dir.glob("*/objects/*/*"))


@pytest.mark.parametrize(("cache", "least", "most"), [("disk", 1, 3), ("off", 100, 130)])
def test_an_epoch_takes_large_pieces_where_the_cache_has_room(data, s3, proxy, cache, least, most):
    write_zip(data / "x.zip", {f"{n % 2}/{n}.jpg": JPEGS[0] for n in range(100)})
    loader = nbloader.load(f"{s3.upload(data)}/x.zip", endpoint=proxy.endpoint, cache=cache, size=8)
    before = proxy.gets
    assert sum(len(images) for images, _ in loader) == 100
    assert least <= proxy.gets - before <= most


@pytest.mark.parametrize("name", ["x.tar", "x.tgz"])
def test_a_tar_in_s3_is_read_once(data, s3, proxy, name):
    write_tar(data / name, PETS)
    source = f"{s3.upload(data)}/{name}"
    assert len(dataset(source, endpoint=proxy.endpoint)) == 6
    before = proxy.gets
    assert len(epoch(source, endpoint=proxy.endpoint)[0]) == 6
    assert proxy.gets == before


def test_a_label_file_beside_the_one_archive_is_used(data):
    write_zip(data / "train.zip", {"1.jpg": JPEGS[0], "2.jpg": JPEGS[1]})
    write_files(data, {"sample_submission.csv": "id,label\n3,x\n", "train.csv": "id,label\n1,dog\n2,cat\n"})
    assert (dataset(data).classes, values(data, "label")) == (["cat", "dog"], [1, 0])
    assert not warned(data)


@pytest.mark.parametrize("encoding", ["gbk", "shift_jis", "utf-8"])
def test_zip_names_in_an_encoding_that_is_not_stated(data, encoding):
    """In Shift-JIS the second byte of 表 is a backslash."""
    written = "表示".encode(encoding)
    placeholder = "Z" * len(written)
    source = write_zip(data / "x.zip", {f"{placeholder}/1.jpg": JPEGS[0], "cat/1.jpg": JPEGS[1]})
    source.write_bytes(source.read_bytes().replace(placeholder.encode(), written))
    assert values(source, ("key", "label")) == [("cat/1.jpg", 0), ("表示/1.jpg", 1)]
