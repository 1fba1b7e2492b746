"""A planted slow part must be named. Each sleeps far longer than anything else takes, even under load."""

import io
import re
import time

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, TensorDataset, default_collate
from torchvision.transforms import v2

import nbloader
from nbloader import NbloaderError, profile
from nbloader.reports.waiting import WAITING, WaitWatch
from tests.support.fault_proxy import FaultProxy


def dawdle(image):
    time.sleep(0.05)
    return image


def slowest(found):
    return max(found.stages, key=found.stages.get)


class Sleepy(TensorDataset):
    def __init__(self):
        super().__init__(torch.zeros(12, 3, 4, 4))

    def __getitem__(self, row):
        return dawdle(super().__getitem__(row))


@pytest.mark.parametrize("num_workers", [0, pytest.param(2, marks=pytest.mark.interpreter)])
def test_a_slow_step_is_named(pets, num_workers):
    def smudge(image):
        time.sleep(0.05)
        return image

    steps = [v2.RandomResizedCrop(16), smudge, v2.RandomGrayscale(), v2.ToImage()]
    found = profile(nbloader.load(pets, transform=steps, batch_size=6, num_workers=num_workers))
    assert slowest(found) == "2. smudge"
    assert found.stages["2. smudge"] >= 50
    assert "smudge" in found.advice
    for stage in "fetching", "decoding", "1. RandomResizedCrop", "3. RandomGrayscale", "collation", "copying":
        assert stage in repr(found) and stage in found._repr_html_()
    assert Image.open(io.BytesIO(found._repr_png_())).height > 100


def test_a_slow_server_is_named_and_its_requests_counted(s3, pets_in_s3):
    with FaultProxy(s3.endpoint) as proxy:
        loader = nbloader.load(pets_in_s3, size=16, endpoint=proxy.endpoint, cache="off")
        proxy.delay = 1.0
        found = profile(loader)
        assert found.facts["S3 requests"].startswith(f"{proxy.gets} an epoch")
    assert slowest(found) == "fetching"
    assert re.match(r'The S3 server is the limit, at [\d,.]+ ms a read: pass cache="auto"', found.advice)


@pytest.mark.parametrize(("cache", "hits"), [("disk", "disk {}"), ("memory", "memory {}")])
def test_hit_rates_before_and_after_an_epoch(pets_in_s3, tmp_path, cache, hits):
    loader = nbloader.load(pets_in_s3, size=64, cache=cache, cache_dir=tmp_path)
    first, second = profile(loader), profile(loader)
    assert (first.facts["cache hits"], second.facts["cache hits"]) == (hits.format("0%"), hits.format("100%"))
    assert first.facts["S3 requests"].startswith("30 ")
    assert second.facts["S3 requests"].startswith("0 ")


@pytest.mark.parametrize(
    ("options", "stage"),
    [
        ({"collate_fn": lambda samples: default_collate(list(map(dawdle, samples)))}, "collation"),
        ({"batch_transform": lambda images, labels: (list(map(dawdle, images)), labels)}, "batch_transform"),
    ],
)
def test_slow_work_on_the_batch_is_named(pets, options, stage):
    found = profile(nbloader.load(pets, size=16, limit=15, **options))
    assert slowest(found) == stage
    assert found.advice.lower().startswith(stage)


def test_a_profile_moves_no_epoch(pets):
    profiled, untouched = (nbloader.load(pets, size=16, seed=3) for _ in range(2))
    profile(profiled)
    assert torch.equal(next(iter(profiled))[0], next(iter(untouched))[0])


def test_anyones_loader_gives_its_rate_and_waits():
    loader = DataLoader(Sleepy(), batch_size=4, shuffle=True, generator=torch.Generator())
    before = torch.get_rng_state(), loader.generator.get_state()
    found = profile(loader)
    assert 1 < found.images_per_second <= 20
    assert min(found.stages.values()) >= 200
    assert "num_workers=" in found.advice
    assert all(map(torch.equal, before, (torch.get_rng_state(), loader.generator.get_state())))


def test_an_endless_loader_is_left_after_the_trial(monkeypatch):
    class Endless:
        def __iter__(self):
            while True:
                yield dawdle(torch.zeros(2, 3, 4, 4))

    monkeypatch.setattr("nbloader.reports.profile.TRIAL_SECONDS", 0.1)
    assert re.match("[23] batches", profile(Endless()).facts["trial"])


@pytest.mark.parametrize("given", [None, "loader", torch.zeros(2), {"train": []}, iter([1]), DataLoader([])])
def test_what_is_no_loader_is_refused(given):
    with pytest.raises(NbloaderError, match="loader"):
        profile(given)


@pytest.mark.parametrize("kind", ["theirs", "ours"])
def test_the_share_of_waiting_is_what_the_loop_itself_measures(pets, kind):
    loader = DataLoader(Sleepy(), batch_size=4)
    if kind == "ours":
        loader = nbloader.load(pets, limit=12, batch_size=4, transform=dawdle, num_workers=0)
    with WaitWatch() as watch:
        began, working = time.perf_counter(), 0
        for _ in loader:
            since = time.perf_counter()
            time.sleep(0.1)
            working += time.perf_counter() - since
        share = 1 - working / (time.perf_counter() - began)
    assert watch.profile().shares[WAITING] == pytest.approx(share, abs=0.1)


@pytest.mark.interpreter
def test_the_magics(kernel, pets):
    kernel.run(f"import time\n%load_dataset {pets} --size 16 --batch-size 15 --no-preview")
    line = kernel.run("%profile_loader loader")
    assert "decoding" in line.shown("text/html")[0] and line.shown("image/png")

    cell = kernel.run(
        "%%profile_loader\nseen = 0\nfor x in loader:\n    seen += len(x.to('cpu'))\n    time.sleep(1)"
    )
    assert kernel.value("seen") == 30
    assert int(re.search(r"waited for data (\d+)%", cell.shown("text/plain")[-1])[1]) < 50

    assert kernel.attempt("%%profile_loader\n1 / 0").error["ename"] == "ZeroDivisionError"
    assert "Name a loader" in kernel.attempt("%profile_loader").error["evalue"]
