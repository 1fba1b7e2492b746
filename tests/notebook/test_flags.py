"""Reading a magic's line, and completing it."""

from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from nbloader import NbloaderError
from nbloader.notebook.completion import complete
from nbloader.notebook.magics.load import load_dataset
from nbloader.notebook.magics.preview import preview
from tests.support.images import write_files

NAMESPACE = {
    "bucket": "b",
    "folder": "my photos",
    "path": Path("/data/my photos"),
    "n": 8,
    "config": SimpleNamespace(root="pets"),
    "my_tf": abs,
    "names": ["cat", "dog"],
    "batch": {"x": [1, 2, 3]},
}


def parse(line, magic=load_dataset):
    call = magic.parse(None, line, None, dict(NAMESPACE))
    return call.arguments, call.options


@pytest.mark.parametrize(
    ("line", "source"),
    [
        ("s3://{bucket}/x", "s3://b/x"),
        ("s3://$bucket/x", "s3://b/x"),
        ("{folder}", "my photos"),
        ("$folder/train", "my photos/train"),
        ("$path", Path("/data/my photos")),
        ("{path / 'a b'}", Path("/data/my photos/a b")),
        ("$config.root", "pets"),
        ("$bucket.v2", "b.v2"),
        ("'a b'", "a b"),
        ('"it\'s {bucket}"', "it's b"),
        (r"C:\data\new", r"C:\data\new"),
        ("{{x}}$$y", "{x}$y"),
        ("a#b  # the pets", "a#b"),
    ],
)
def test_sources_expand_and_stay_one_word(line, source):
    assert parse(line) == ([source], {})


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--batch-size 32", {"batch_size": 32}),
        ("--batch_size=32", {"batch_size": 32}),
        ("--batch-size {n * 2} --seed $n --size n", {"batch_size": 16, "seed": 8, "size": 8}),
        ("--no-shuffle --drop-last", {"shuffle": False, "drop_last": True}),
        ("--shuffle False", {"shuffle": False}),
        ("--transform my_tf --eval-transform eval", {"transform": abs, "eval_transform": "eval"}),
        ("--labels my_tf", {"labels": abs}),
        ("--labels $folder.csv", {"labels": "my photos.csv"}),
        ("--classes names", {"classes": ("cat", "dog")}),
        ("--classes 1,2,10", {"classes": ("1", "2", "10")}),
        ("--fields image", {"fields": "image"}),
        ("--fields image,key", {"fields": ("image", "key")}),
        (
            "--fields pixel_values=image,labels=label",
            {"fields": {"pixel_values": "image", "labels": "label"}},
        ),
        ("--normalize 0.5,0.25", {"normalize": ((0.5,) * 3, (0.25,) * 3)}),
        ("--dtype bfloat16 --cache-size 2GB", {"dtype": torch.bfloat16, "cache_size": 2 * 10**9}),
    ],
)
def test_flags(flags, options):
    assert parse(f"pets {flags}") == parse(f"{flags} pets") == (["pets"], options)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("pets --batchsize 3", "Did you mean '--batch-size'"),
        ("pets -shuffle", "Did you mean '--shuffle'"),
        ("pets --batch-size", "--batch-size needs a value"),
        ("pets --batch-size --shuffle", "--batch-size needs a value"),
        ("pets --batch-size many", "--batch-size must be a whole number"),
        ("pets --transform trian", "Did you mean 'train'"),
        ("pets --transform my_ft", "Did you mean 'my_tf'"),
        ("pets batch_size=3", "write --batch-size 3"),
        ("my photos", "Put quotes around"),
        ("s3://{buckt}/x", "Did you mean 'bucket'"),
        ("{config.rot}", "has no attribute 'rot'"),
        ("'pets", "never closed"),
        ("pets{", "starts no Python expression"),
    ],
)
def test_mistakes_name_the_cause(line, message):
    with pytest.raises(NbloaderError, match=message):
        parse(line)


def test_an_expression_runs_up_to_the_first_flag():
    assert parse('batch["x"][: n - 6] --count 4  # two', preview) == ([[1, 2]], {"count": 4})
    assert parse("$names", preview) == parse("{names}", preview) == ([["cat", "dog"]], {})
    for line, message in [("", "EXPR is missing"), ("--count 4 batch", "before the flags")]:
        with pytest.raises(NbloaderError, match=message):
            parse(line, preview)


@pytest.mark.parametrize(
    ("line", "matches"),
    [
        (" pets --batch", ["--batch-size", "--batch-transform"]),
        (" pets --no-sh", ["--no-shuffle"]),
        (" pets --transform m", ["mae", "my_tf"]),
        (" pe", ["pets/"]),
        (" --shuffle pets/", ["pets/cat/"]),
        (" my", ['"my photos/']),
        (' "my photos/', ["my photos/a/"]),
        (" pets --labels pets/l", ["pets/labels.csv"]),
    ],
)
def test_completion(line, matches, tmp_path, monkeypatch):
    monkeypatch.chdir(write_files(tmp_path, {"pets/cat/x": "", "pets/labels.csv": "", "my photos/a/x": ""}))
    assert complete(load_dataset, line, NAMESPACE)[1] == matches
