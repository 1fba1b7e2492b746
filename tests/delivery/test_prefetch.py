"""Looking ahead, and the order of a copy's steps. Nothing here needs a GPU."""

import contextlib
import threading
import weakref
from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import pytest
import torch

from nbloader.delivery import transfer
from nbloader.delivery.prefetch import Parcel, Prefetcher
from nbloader.delivery.transfer import CudaTransfer, Destination, check_device
from nbloader.errors import BatchError, OptionError


class Source:
    """Gives these batches, raises those that are errors, and logs what happens to it."""

    def __init__(self, batches, knows_last=False):
        self.batches, self.knows_last, self.log = batches, knows_last, []

    def __call__(self, route):
        self.route = route
        try:
            for number, batch in enumerate(self.batches):
                if isinstance(batch, Exception):
                    raise batch
                self.log.append(f"made {number}")
                last = number == len(self.batches) - 1 if self.knows_last else None
                yield Parcel(batch, last=last, on_delivery=lambda n=number: self.log.append(f"gave {n}"))
        finally:
            self.log.append("closed")


def delivered(batches, **options):
    return list(Prefetcher(**options).deliver(None, Source(batches)))


@pytest.mark.parametrize("device", ["auto", "meta"])
@pytest.mark.parametrize("knows_last", [False, True])
@pytest.mark.parametrize("count", [0, 1, 2, 5])
def test_only_the_last_batch_is_the_end(count, knows_last, device):
    courier = Prefetcher(device=device)
    for _ in range(2):
        batches = courier.deliver(None, Source(list(range(count)), knows_last))
        assert [(batch, courier.end_of_dataloader) for batch in batches] == [
            (number, number == count - 1) for number in range(count)
        ]


@pytest.mark.parametrize(
    ("options", "knows_last", "log"),
    [
        ({}, False, "made 0, made 1, gave 0, made 2, gave 1, closed, gave 2"),
        ({}, True, "made 0, gave 0, made 1, gave 1, made 2, gave 2, closed"),
        ({"device": "meta"}, True, "made 0, made 1, gave 0, made 2, gave 1, gave 2, closed"),
        ({"look_ahead": "never"}, False, "made 0, gave 0, made 1, gave 1, made 2, gave 2, closed"),
    ],
)
def test_at_most_one_batch_is_ahead(options, knows_last, log, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    source = Source([0, 1, 2], knows_last)
    list(Prefetcher(**options).deliver(None, source))
    assert ", ".join(source.log) == log


@pytest.mark.parametrize("good", [0, 1, 3])
def test_an_error_comes_after_the_good_batches(good):
    courier, seen = Prefetcher(device="meta"), []
    with pytest.raises(KeyError):
        for batch in courier.deliver(None, Source([*range(good), KeyError(), 9])):
            seen.append((batch, courier.end_of_dataloader))
    assert seen == [(number, False) for number in range(good)]


def test_leaving_early_frees_everything_and_a_pass_keeps_no_old_batch():
    made = []

    def parcels(route):
        for _ in range(9):
            batch = torch.zeros(1)
            made.append(weakref.ref(batch))
            yield Parcel(batch)

    for number, _ in enumerate(Prefetcher().deliver(None, parcels)):
        assert not any(each() is not None for each in made[: max(number - 1, 0)])
        if number == 4:
            break
    del _
    assert len(made) == 6
    assert all(each() is None for each in made)


@dataclass(frozen=True)
class Record:
    boxes: torch.Tensor
    name: str


def test_a_named_device_gets_every_tensor_and_strings_pass():
    pair, one = namedtuple("Pair", "x y"), torch.ones(1)
    (batch,) = delivered([[one, {"a": (one, "b")}, pair(one, 3), Record(one, "c"), ["d"]]], device="meta")
    tensors = [batch[0], batch[1]["a"][0], batch[2].x, batch[3].boxes]
    assert all(tensor.is_meta for tensor in tensors)
    assert (batch[1]["a"][1], batch[2].y, batch[3].name, batch[4]) == ("b", 3, "c", ["d"])


def test_a_device_that_is_not_there_is_an_error():
    with pytest.raises(OptionError, match="no device 'cuda:99'"):
        check_device("cuda:99")


def test_batch_transform_runs_on_the_device_and_on_the_consuming_thread():
    def transform(x, y):
        return x.is_meta, y, threading.current_thread()

    (batch,) = delivered([[torch.ones(1), 7]], device="meta", batch_transform=transform)
    assert batch == (True, 7, threading.current_thread())
    with pytest.raises(BatchError, match="returned None"):
        delivered([{}], batch_transform=lambda batch: None)


@pytest.fixture
def cuda_calls(monkeypatch):
    """Puts a log in the place of CUDA's streams and events. Each entry says where its call was made."""
    log, state = [], threading.local()

    def note(call, result=None):
        thread = "loop" if threading.current_thread() is threading.main_thread() else "beside"
        log.append(f"{call} ({thread}, {getattr(state, 'stream', 'default')})")
        return result

    @contextlib.contextmanager
    def on_stream(stream):
        state.stream = stream
        yield
        del state.stream

    consumer = SimpleNamespace(wait_event=lambda event: note("wait"))
    monkeypatch.setattr(transfer, "_side_stream", lambda device: "side")
    monkeypatch.setattr(torch.cuda, "stream", on_stream)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: consumer)
    monkeypatch.setattr(torch.cuda, "Event", lambda: SimpleNamespace(record=lambda on: note(f"record {on}")))
    monkeypatch.setattr(torch.Tensor, "is_pinned", lambda self: False)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: note("pin", self.clone()))
    monkeypatch.setattr(torch.Tensor, "record_stream", lambda self, on: note(f"keep {on is consumer}"))
    return SimpleNamespace(log=log, note=note)


def test_a_copy_is_pinned_and_sent_beside_the_loop_which_then_waits_for_it(cuda_calls):
    sending = CudaTransfer(Destination(torch.device("meta"), paths=((0,),)))
    collect = sending.start(
        [torch.ones(2), torch.ones(2)], lambda b: cuda_calls.note(f"finish {b[0].device}", b)
    )
    images, labels = collect()
    sending.close()
    assert images.is_meta and labels.is_cpu
    assert cuda_calls.log == [
        *["pin (beside, side)"] * 2,
        "finish meta (beside, side)",
        "record side (beside, side)",
        "wait (loop, default)",
        "keep True (loop, default)",
    ]


def test_host_batches_are_pinned_one_ahead_of_the_loop(cuda_calls, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    source = Source([torch.ones(1)] * 2, knows_last=True)
    assert len(list(Prefetcher().deliver(None, source))) == 2
    assert ", ".join(source.log) == "made 0, made 1, gave 0, gave 1, closed"
    assert cuda_calls.log == ["pin (beside, default)"] * 2


def test_a_batch_transform_finds_every_gpus_generator_seeded_and_leaves_it_as_it_was(monkeypatch):
    gpus = torch.Generator(), torch.Generator()
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "default_generators", gpus)
    before = [each.get_state().tolist() for each in gpus]

    def parcels(route):
        yield Parcel({}, seed=7)

    courier = Prefetcher(device="meta", batch_transform=lambda _: [each.initial_seed() for each in gpus])
    assert list(courier.deliver(None, parcels)) == [[7, 7]]
    assert [each.get_state().tolist() for each in gpus] == before
