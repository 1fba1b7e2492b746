"""The core works with the lowest version of each dependency that pyproject.toml allows.

torch and torchvision are borrowed from this environment, since they are too large to install for a test.
`make test-sagemaker` runs on torch's floor. Nothing runs on torchvision's, nor on those of the extras.
"""

import importlib.metadata
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.version import Version

tomllib = pytest.importorskip("tomllib")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(sys.version_info >= (3, 13), reason="the lowest versions have no wheels for it"),
]
ROOT = Path(__file__).parents[1]
BORROWED = {"torch", "torchvision"}

CORE = """
import importlib.metadata, json, sys, warnings
import nbloader, numpy, tifffile, torch
from torchvision.transforms import v2
from nbloader.options.spec import LoaderSpec
from nbloader.storage.opening import open_store
warnings.simplefilter("error", nbloader.NbloaderWarning)

def count(loader):
    return sum(len(labels) for _, labels in loader)

%load_ext nbloader
%load_s3_dataset SOURCE/data --size 16 --batch-size 8 --seed 0
assert count(loader) == 30
nbloader.preview(loader).save("preview.png")
assert nbloader.check(loader) is not None
%load_dataset

steps = [v2.RandomResizedCrop(16), v2.ColorJitter(0.4), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
assert count(nbloader.load("SOURCE/data", transform=v2.Compose(steps))) == 30
assert count(nbloader.load("SOURCE/data", transform=lambda image: image.resize((8, 8)), num_workers=1)) == 30

open("labels.csv", "w").write("file;kind\\nbird/0000.jpg;a\\ncat/0000.jpg;b\\n")
bands = numpy.ones((8, 8, 5), "float32")
tifffile.imwrite("bands/0.tif", bands, photometric="minisblack", planarconfig="contig")
with warnings.catch_warnings():
    warnings.simplefilter("ignore", nbloader.NbloaderWarning)
    assert nbloader.load("SOURCE/data", labels="labels.csv").dataset.classes == ["a", "b"]
    assert nbloader.load("bands", mode="unchanged", transform="none").dataset[0][0].shape == (5, 8, 8)

store = open_store("SOURCE/locks", LoaderSpec("."))
assert [store.create("lock", data) for data in (b"1", b"2")] == [True, False]
nbloader.transform_dataset("SOURCE/data", lambda sample: sample, "SOURCE/shards", num_workers=0)
assert count(nbloader.load("SOURCE/shards", size=16)) == 30
json.dump({name: importlib.metadata.version(name) for name in NAMES}, open("versions.json", "w"))
"""


def floors():
    """Returns each dependency's lowest version, by name."""
    lines = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs = [need for need in map(Requirement, lines) if not need.marker or need.marker.evaluate()]
    return {
        need.name: next(each.version for each in need.specifier if each.operator == ">=") for need in needs
    }


def borrow(name, folder):
    """Links a package of this environment, and those that it needs, into another that lacks them."""
    if any(importlib.metadata.distributions(name=name, path=[str(folder)])):
        return
    package = importlib.metadata.distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (folder / top).exists():
            (folder / top).symlink_to(package.locate_file(top))
    for need in map(Requirement, package.requires or []):
        if not need.marker or need.marker.evaluate({"extra": ""}):
            borrow(need.name, folder)


def test_the_core_runs_on_the_lowest_versions(s3, pets, tmp_path):
    lowest = {name: version for name, version in floors().items() if name not in BORROWED}
    pins = {name: f"{name}=={version}" for name, version in lowest.items()}
    venv.create(tmp_path / "lowest", symlinks=True)
    packages = next((tmp_path / "lowest").glob("lib/*/site-packages"))
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", "--target", packages]
    subprocess.run([*pip, "--no-deps", pins.pop("s3torchconnector")], check=True)  # It would bring torch.
    helpers = [f"botocore=={lowest['boto3']}", f"s3torchconnectorclient=={lowest['s3torchconnector']}"]
    subprocess.run([*pip, *pins.values(), *helpers], check=True)
    for name in BORROWED:
        borrow(name, packages)

    bucket = s3.upload(pets).removesuffix("/data")
    (tmp_path / "bands").mkdir()
    (tmp_path / "core.ipy").write_text(CORE.replace("SOURCE", bucket).replace("NAMES", repr(list(lowest))))
    done = subprocess.run(
        [
            tmp_path / "lowest" / "bin" / "python",
            "-m",
            "IPython",
            f"--ipython-dir={tmp_path}",
            "--colors=nocolor",
            "core.ipy",
        ],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    used = json.loads((tmp_path / "versions.json").read_text())
    assert {name: Version(used[name]) for name in lowest} == {name: Version(lowest[name]) for name in lowest}
    assert (tmp_path / "preview.png").stat().st_size > 1000
