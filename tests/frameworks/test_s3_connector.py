import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from torch.utils.data import DataLoader
from torchvision.transforms.functional import to_tensor

import nbloader
from nbloader.errors import NbloaderWarning
from tests.support.cells import watching

connector = pytest.importorskip("s3torchconnector")


def decoded(item):
    return item.key, to_tensor(Image.open(item))


@pytest.fixture
def stream(s3, pets_in_s3):
    def loader(workers):
        config = connector.S3ClientConfig(force_path_style=True)
        dataset = connector.S3IterableDataset.from_prefix(
            pets_in_s3,
            region="us-east-1",
            endpoint=s3.endpoint,
            s3client_config=config,
            transform=decoded,
        )
        return DataLoader(dataset, batch_size=8, num_workers=workers)

    return loader


def test_a_wrapped_stream_has_its_keys_and_its_end(stream):
    loader = nbloader.wrap(stream(0), fields="image")
    batches = [(len(images), len(loader.last_keys), loader.end_of_dataloader) for images in loader]
    assert batches == [(8, 8, False)] * 3 + [(6, 6, True)]


WITH_WORKERS = """
import sys, warnings
import nbloader
from s3torchconnector import S3ClientConfig, S3IterableDataset
from torch.utils.data import DataLoader

for sharding in (False, True):
    dataset = S3IterableDataset.from_prefix(
        sys.argv[1], region="us-east-1", endpoint=sys.argv[2], transform=lambda item: item.key,
        s3client_config=S3ClientConfig(force_path_style=True), enable_sharding=sharding,
    )
    with warnings.catch_warnings(record=True) as caught:
        loader = nbloader.wrap(DataLoader(dataset, 8, num_workers=2, multiprocessing_context="fork"))
    print(sum(map(len, loader)), any("enable_sharding=True" in str(each.message) for each in caught))
"""


@pytest.mark.slow
def test_the_warning_comes_just_where_workers_repeat_every_sample(s3, pets_in_s3):
    # In a new interpreter, since the connector cannot be forked while any read is in flight.
    command = [sys.executable, "-c", WITH_WORKERS, pets_in_s3, s3.endpoint]
    assert subprocess.check_output(command, text=True, cwd=Path(__file__).parents[2]) == "60 True\n30 False\n"


def test_autowrap_warns_too(stream, monkeypatch):
    monkeypatch.setattr(DataLoader, "_get_iterator", lambda loader: iter([]))  # starts no workers
    with watching(), pytest.warns(NbloaderWarning, match="comes 2 times in an epoch"):
        iter(stream(2))
