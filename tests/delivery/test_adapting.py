"""Loaders under a notebook's loop. The meta device stands in for a GPU."""

import warnings

import pytest
import torch

import nbloader
from nbloader.delivery import transfer
from nbloader.errors import NbloaderWarning
from tests.support.cells import loader_of, plain, run_cells, watching
from tests.support.images import textured, write_files


@pytest.fixture
def arrived(monkeypatch):
    """The devices of each batch's tensors, as the loop gets them."""
    log, copy = [], transfer.Transfer._copy

    def spy(self, batch):
        batch = copy(self, batch)
        log.append(" ".join(tensor.device.type for tensor in transfer.tensors_in(batch)))
        return batch

    monkeypatch.setattr(transfer, "FOLLOWED_TYPES", ("meta",))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    monkeypatch.setattr(transfer.Transfer, "_copy", spy)
    return log


@pytest.mark.parametrize(
    ("form", "cell", "expected"),
    [
        ("image,label", "for x, y in loader: x, y = x.to('meta'), y.to('meta')", "meta cpu"),
        ("image,label", "for x, y in loader: x = x.to('meta'); y.numpy()", "meta cpu"),
        ("image,label", "for x, y in loader: x.to('meta'); x.numpy()", "cpu cpu"),
        ("image,label", "for x, y in loader: x = x.to('cpu')", "cpu cpu"),
        ("image,label", "for b in loader: x, y = b; x = x.to('meta')", "meta cpu"),
        ("label,key,image", "for x in loader: x = x.to('meta')", "cpu meta"),
        ("image,mask", "for x, m in loader: x = x.to('meta'); m.numpy()", "meta cpu"),
        ("image,mask", "for x, m in loader: x, m = x.to('meta'), m.to('meta')", "meta meta"),
        ("{label,image}", "for b in loader: b['image'].to('meta')", "cpu meta"),
        ("image", "for x in loader: x = x.to('meta')", "meta"),
        ("image", "for x in loader: x[0].to('meta')", "cpu"),
        ("image", "x = next(iter(loader)).to('meta')", "cpu"),
    ],
)
def test_auto_copies_only_images_that_the_loop_sends_first(arrived, form, cell, expected):
    with watching(autowrap=False):
        assert run_cells(cell, loader=nbloader.wrap(loader_of(form))).error is None
    assert set(arrived) == {expected}


def test_auto_stays_on_the_host_in_a_script_and_under_a_batch_transform(arrived):
    cell = "for x, y in loader: x = x.to('meta')"
    run_cells(cell, loader=nbloader.wrap(loader_of("image,label")))
    with watching():
        run_cells(cell, loader=nbloader.wrap(loader_of("image,label"), batch_transform=lambda *batch: batch))
    assert arrived == ["cpu cpu"] * 4


@pytest.mark.parametrize(("workers", "expected"), [(0, "cpu cpu"), (1, "meta cpu")])
def test_autowrap_copies_ahead_only_of_workers(arrived, workers, expected):
    with watching():
        run_cells(
            "for x, y in loader: x = x.to('meta')", loader=loader_of("image,label", num_workers=workers)
        )
    assert arrived == [expected] * 2


def test_to_code_spells_out_what_the_last_loop_got(arrived, pets):
    loader = nbloader.load(pets, size=16)
    with watching(autowrap=False):
        outcome = run_cells("for x in loader: x = x.to('meta')", "next(iter(loader))", loader=loader)
        assert (outcome.names["x"].shape, outcome.names["x"].dtype) == ((30, 3, 16, 16), torch.float32)
        assert arrived == ["meta cpu", "cpu cpu"]
        assert 'fields="image", device="meta"' in loader.to_code()
        run_cells("for x, y in loader: pass", loader=loader)
    assert loader.to_code() == nbloader.load(pets, size=16).to_code()


def test_given_fields_decide(pets):
    with watching():
        for loader in (
            nbloader.load(pets, fields=("image", "label")),
            nbloader.wrap(loader_of("key,image"), fields=(0, 1)),
        ):
            assert isinstance(run_cells("for x in loader: x.to(device)", loader=loader).error, AttributeError)


def test_the_fields_of_autowrap_reach_our_loaders_too(pets):
    loader = nbloader.load(pets, size=16)
    with watching(fields=(1, 0)):
        labels, images = next(iter(loader))
    assert (labels.ndim, images.ndim) == (1, 4)
    assert 'fields=("label", "image")' in loader.to_code()


@pytest.mark.parametrize(("own", "dimensions"), [(None, [1, 4]), (("image", "label"), [4, 1])])
def test_the_flags_of_autowrap_apply_once_to_a_wrapped_loader_and_its_own_win(pets, own, dimensions):
    loader = nbloader.wrap(nbloader.load(pets, size=16), fields=own, device="cpu")
    with watching(fields=(1, 0), device="meta"):
        batch = next(iter(loader))
    assert [part.ndim for part in batch] == dimensions and all(part.is_cpu for part in batch)


def test_a_loop_is_adapted_to_what_batch_transform_returns():
    loader = nbloader.wrap(loader_of("image,key"), batch_transform=lambda x, keys: (keys, x + 1))
    with watching(autowrap=False):
        assert run_cells("for x in loader: see(x.min().item())", loader=loader).names["seen"] == [1, 4]


class Noisy(torch.utils.data.Dataset):
    def __len__(self):
        return 6

    def __getitem__(self, index):
        if index == 4 and getattr(self, "is_broken", False):
            raise OSError("unreadable")
        return torch.rand(3, 1, 1)


def test_autowrap_reorders_no_random_draws():
    cell = "torch.manual_seed(0)\nfor x, y in zip(loader, loader): see(x.to(device), y, torch.rand(1))"
    loader = torch.utils.data.DataLoader(Noisy(), 2, shuffle=True)
    bare = run_cells(cell, loader=loader)
    with watching():
        assert plain(run_cells(cell, loader=loader).names["seen"]) == plain(bare.names["seen"])
    assert len(bare.names["seen"]) == 9


def test_autowrap_goes_on_after_an_error_as_torch_does():
    dataset = Noisy()
    dataset.is_broken = True
    with watching():
        batches = iter(torch.utils.data.DataLoader(dataset))
        assert len(batches) == 6
        with pytest.raises(OSError):
            list(batches)
        assert len(list(batches)) == 1
        assert batches._num_yielded == 5


@pytest.mark.parametrize(
    ("cell", "count"),
    [
        ("for epoch in range(2):\n  for x, y in loader: see(y)", 1),
        ("for batch in loader:\n  x, y = batch\n  see(y)", 1),
        ("for batch in loader: see(batch[1])", 1),
        ("for x, _ in loader: see(x)", 0),
        ("for x in loader: x.to(device)", 0),
    ],
)
def test_using_the_labels_of_unlabelled_images_warns_once(tmp_path, cell, count):
    loader = nbloader.load(
        write_files(tmp_path, {f"{n}.jpg": textured(n) for n in range(4)}), size=16, batch_size=2
    )
    with watching(autowrap=False), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", NbloaderWarning)
        assert run_cells(cell, cell, loader=loader).error is None
    assert sum("every label is -1" in str(each.message) for each in caught) == count


def test_a_peek_is_no_training_loop(pets):
    loader = nbloader.load(pets, size=16, batch_size=8)
    with watching(autowrap=False):
        assert run_cells("for x in loader: see(x.shape); break", loader=loader).names["seen"] == [
            (8, 3, 16, 16)
        ]
        assert "fields" not in loader.to_code()
        run_cells("for x in loader: x.shape", loader=loader)
    assert 'fields="image"' in loader.to_code()
