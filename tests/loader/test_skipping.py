"""Files that do not decode."""

import pytest
from torch.utils.data import DataLoader

import nbloader
from nbloader.errors import DecodeError, NbloaderWarning, ReadError
from tests.support.batches import KEYED, by_key
from tests.support.images import write_classes

pytestmark = pytest.mark.filterwarnings("ignore:Skipping")
BAD = ["a/0003.jpg", "b/0000.jpg", "b/0001.jpg", "b/0004.jpg", "b/0005.jpg"]


@pytest.fixture
def spoilt(tmp_path):
    """In pairs: good, half bad, bad, good, bad."""
    write_classes(tmp_path, {"a": 4, "b": 6})
    for key in BAD:
        (tmp_path / key).write_bytes((tmp_path / key).read_bytes()[:700])
    return tmp_path


def pairs(source, **options):
    return nbloader.load(source, size=8, batch_size=2, shuffle=False, seed=0, fields=KEYED, **options)


@pytest.mark.parametrize("num_workers", [0, 2])
def test_an_error_names_the_file_and_comes_after_the_good_batches(spoilt, num_workers):
    batches = iter(pairs(spoilt, num_workers=num_workers))
    assert len(next(batches)[0]) == 2
    with pytest.raises(DecodeError, match=r'a/0003.jpg does not decode.*on_error="skip"'):
        next(batches)


def test_skipping_shortens_a_batch_and_drops_an_emptied_one(spoilt, tmp_path_factory):
    loader = pairs(spoilt, on_error="skip", drop_last=True)
    with pytest.warns(NbloaderWarning, match="loader.skipped") as warnings:
        seen = [(len(images), len(labels), loader.end_of_dataloader) for images, labels, _ in loader]
    assert seen == [(2, 2, False), (1, 1, False), (2, 2, True)] and len(warnings) == 1
    assert loader.skipped == BAD and len(loader) == 5
    assert (loader.state_dict()["epoch"], loader.state_dict()["position"]) == (1, 0)

    clean = write_classes(tmp_path_factory.mktemp("clean"), {"a": 4, "b": 6})
    assert set(by_key(pairs(spoilt, on_error="skip"))) < set(by_key(pairs(clean)))
    with pytest.raises(DecodeError):
        loader.dataset[3]


def test_skipping_travels_to_a_rebuilt_loader_whose_batches_are_never_empty(spoilt):
    ours = pairs(spoilt, on_error="skip")
    rebuilt = DataLoader(ours.dataset, batch_sampler=ours.batch_sampler, collate_fn=ours.collate_fn)
    assert [len(images) for images, *_ in rebuilt] == [2, 1, 1, 2, 1]


def test_a_file_that_cannot_be_read_is_never_skipped(spoilt):
    loader = pairs(spoilt, on_error="skip")
    (spoilt / "a/0000.jpg").unlink()
    with pytest.raises(ReadError, match=r"a/0000\.jpg"):
        list(loader)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_pass_goes_on_past_a_broken_file_as_torchs_does(spoilt, num_workers, wrapped):
    loader = pairs(spoilt, num_workers=num_workers)
    batches, seen = iter(nbloader.wrap(loader) if wrapped else loader), []
    for _ in range(5):
        try:
            seen.append(next(batches)[2][0])
        except DecodeError:
            seen.append(loader.state_dict()["position"])  # a failed batch was not delivered
    assert seen == ["a/0000.jpg", 2, 2, "b/0002.jpg", 8] and list(batches) == []
    assert loader.state_dict()["epoch"] == 1
