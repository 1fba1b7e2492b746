"""A planted slow part must be named. It takes an hour by the clock that the profile reads."""

import dataclasses
import io
import math
import os
import re

import boto3
import pytest
import torch
from PIL import Image
from s3torchconnector import S3ClientConfig, S3MapDataset
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import nbloader
from nbloader import NbloaderError, profile
from nbloader.loader.measuring import Measures
from nbloader.notebook.patching import IterPatch
from nbloader.readahead.watching import Activity, ReadWatch
from nbloader.reports.waiting import WAITING, WORKING, WaitWatch
from nbloader.timing import HANDING_OVER
from nbloader.transforms import kernels, resizing
from nbloader.transforms.jit import Kernel
from nbloader.transforms.presets import Letterbox
from tests.support.clocks import HOUR, WatchersClock, let_time_skip, skip_time
from tests.support.fault_proxy import FaultProxy, delaying_proxy
from tests.support.images import textured, write_files

pytestmark = pytest.mark.usefixtures("no_hedges")


@pytest.fixture(autouse=True)
def _whole_trials_on_a_clock_that_skips(monkeypatch):
    let_time_skip(monkeypatch.setattr)
    monkeypatch.setattr("nbloader.reports.profile.TRIAL_SECONDS", math.inf)


@pytest.fixture
def as_if_computing(monkeypatch):
    """Takes the steps that dawdle for ones that keep a core busy."""
    monkeypatch.setattr("nbloader.reports.profile.advice._mostly_waits", lambda dataset: False)


@pytest.fixture
def watchers_clock(monkeypatch):
    clock = WatchersClock()
    monkeypatch.setattr("nbloader.reports.waiting.time", clock)
    return clock


def dawdle(image):
    skip_time(HOUR)
    return image


def slowest(found):
    return max(found.stages, key=found.stages.get)


class Sleepy(TensorDataset):
    def __init__(self, step=dawdle):
        super().__init__(torch.zeros(12, 3, 4, 4))
        self.step = step

    def __getitem__(self, row):
        return self.step(super().__getitem__(row))


@pytest.mark.parametrize("num_workers", [0, pytest.param(2, marks=pytest.mark.interpreter)])
def test_a_slow_step_is_named(pets, num_workers):
    this_process = os.getpid()

    def smudge(image):
        if os.getpid() != this_process:
            let_time_skip()
        return dawdle(image)

    steps = [v2.RandomResizedCrop(16), smudge, v2.RandomGrayscale(), v2.ToImage()]
    found = profile(nbloader.load(pets, transform=steps, batch_size=6, num_workers=num_workers))
    assert slowest(found) == "2. smudge"
    assert found.stages["2. smudge"] == pytest.approx(1000 * HOUR, rel=0.01)
    assert "smudge" in found.advice
    for stage in "fetching", "decoding", "1. RandomResizedCrop", "3. RandomGrayscale", "collation", "copying":
        assert stage in repr(found) and stage in found._repr_html_()
    assert Image.open(io.BytesIO(found._repr_png_())).height > 100


def test_a_slow_server_is_named_and_its_requests_counted(s3, pets_in_s3):
    with FaultProxy(s3.endpoint) as proxy:
        loader = nbloader.load(pets_in_s3, size=16, endpoint=proxy.endpoint, cache="off")
        list(loader)  # The decoder's libraries are loaded now, which could outlast the delay.
        proxy.delay, proxy.gets = 1.0, 0
        found = profile(loader)
        assert found.facts["S3 requests"].startswith(f"{proxy.gets} an epoch")
    assert slowest(found) == "fetching"
    assert re.match(r'The S3 server is the limit, at [\d,.]+ ms a read: pass cache="auto"', found.advice)


@pytest.mark.parametrize(
    ("cache", "hits"), [("disk", "pixels on disk 0%, files on disk 0%"), ("memory", "memory 0%")]
)
def test_hit_rates_before_and_after_an_epoch(pets_in_s3, tmp_path, cache, hits):
    loader = nbloader.load(pets_in_s3, size=64, cache=cache, cache_dir=tmp_path)
    first, second = profile(loader), profile(loader)
    assert first.facts["cache hits"] == hits and second.facts["cache hits"].endswith(f"{cache} 100%")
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


@pytest.mark.parametrize("epochs_before", [0, 1])
def test_a_profile_moves_no_epoch_of_our_loader_over_anyones_dataset(epochs_before):
    def next_epoch(is_profiled):
        torch.manual_seed(1)
        loader = nbloader.Loader(TensorDataset(torch.arange(40)), 8, shuffle=True, num_workers=0)
        for _ in range(epochs_before):
            list(loader)
        if is_profiled:
            profile(loader)
        return [batch.tolist() for (batch,) in loader], torch.rand(1)

    assert next_epoch(is_profiled=True) == next_epoch(is_profiled=False)


def test_anyones_loader_gives_its_rate_and_waits():
    loader = DataLoader(Sleepy(), batch_size=4, shuffle=True, generator=torch.Generator())
    before = torch.get_rng_state(), loader.generator.get_state()
    found = profile(loader)
    assert found.images_per_second == pytest.approx(1 / HOUR, rel=0.01)
    assert list(found.stages.values()) == pytest.approx([4 * 1000 * HOUR] * 2, rel=0.01)
    assert "num_workers=" in found.advice
    assert all(map(torch.equal, before, (torch.get_rng_state(), loader.generator.get_state())))


class OwnFiles(Dataset):
    def __init__(self, uris, open):
        self.uris, self.open = uris, open

    def __len__(self):
        return len(self.uris)

    def __getitem__(self, row):
        return torch.tensor(Image.open(self.open(self.uris[row])).size)


def with_boto3(uri):
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return boto3.client("s3").get_object(Bucket=bucket, Key=key)["Body"]


@pytest.mark.parametrize(
    ("reader", "workers", "line"),
    [("connector", 2, "run %autowrap on"), ("ours", 0, "run %autowrap on"), ("boto3", 0, "nbloader.open")],
)
def test_anyones_loader_that_waits_for_reads_gets_the_faster_line(
    s3, pets, pets_in_s3, monkeypatch, tmp_path, reader, workers, line
):
    uris = [f"{pets_in_s3}/{path.relative_to(pets)}" for path in sorted(pets.glob("*/*.jpg"))[:8]]
    with delaying_proxy(s3.endpoint, 0.4) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        monkeypatch.setenv("NBLOADER_CACHE_DIR", str(tmp_path))
        dataset = OwnFiles(uris, nbloader.open if reader == "ours" else with_boto3)
        if reader == "connector":
            dataset = S3MapDataset.from_objects(
                uris,
                region="us-east-1",
                endpoint=proxy.endpoint,
                transform=lambda file: len(file.read()),
                s3client_config=S3ClientConfig(force_path_style=True),
            )
        loader = DataLoader(dataset, 4, num_workers=workers)
        found = profile(loader)
        assert "waiting for reads" in found.facts
        assert line in found.advice
        assert ("nbloader.open" in found.advice) == (reader == "boto3")
        if reader == "connector":
            patch = IterPatch()
            try:
                assert "%autowrap" not in profile(loader).advice
            finally:
                patch.undo()


@pytest.mark.interpreter
def test_an_image_folder_gets_a_magic_that_fuses_its_transform(kernel, pets):
    kernel.run(
        "import nbloader, torch\nfrom torchvision import datasets, transforms as T\n"
        "steps = T.Compose([T.RandomResizedCrop(16), T.ToTensor()])\n"
        f"loader = torch.utils.data.DataLoader(datasets.ImageFolder({str(pets)!r}, steps), 5)"
    )
    advice = kernel.value("nbloader.profile(loader).advice")
    kernel.run(advice[advice.index("%load_dataset") :])
    assert kernel.value("list(next(iter(fast))[0].shape)") == [5, 3, 16, 16]


def test_an_image_folder_that_waits_for_its_files_gets_that_magic_too(pets, monkeypatch):
    monkeypatch.setattr(ReadWatch, "waiting", lambda watch: (0.9, Activity.OPENING_A_FILE))
    steps = v2.Compose([v2.RandomResizedCrop(16), v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
    advice = profile(DataLoader(ImageFolder(pets, steps), 5)).advice
    assert advice.startswith("Waiting for reads is the limit")
    assert f"run %load_dataset {pets} --labels folders" in advice


def test_an_endless_loader_is_left_after_the_trial(monkeypatch):
    class Endless:
        def __iter__(self):
            while True:
                yield dawdle(torch.zeros(2, 3, 4, 4))

    monkeypatch.setattr("nbloader.reports.profile.TRIAL_SECONDS", 1.5 * HOUR)
    assert profile(Endless()).facts["trial"].startswith("3 batches")


@pytest.mark.parametrize("given", [None, "loader", torch.zeros(2), {"train": []}, iter([1]), DataLoader([])])
def test_what_is_no_loader_is_refused(given):
    with pytest.raises(NbloaderError, match="loader"):
        profile(given)


@pytest.mark.parametrize("kind", ["theirs", "ours"])
def test_the_share_of_waiting_is_the_time_that_the_loop_spends_in_its_loader(pets, watchers_clock, kind):
    def take_a_second(image):
        if is_watched:  # The transform is also tried as the loader is made, and for the advice.
            watchers_clock.spend(1)
        return image

    is_watched = False
    loader = DataLoader(Sleepy(take_a_second), batch_size=4)
    if kind == "ours":
        loader = nbloader.load(pets, limit=12, batch_size=4, transform=take_a_second, num_workers=0)
    with WaitWatch() as watch:
        is_watched = True
        for _ in loader:
            watchers_clock.spend(6)
        is_watched = False
    assert watch.profile().shares == {WAITING: 12 / 30, WORKING: 18 / 30}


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


def test_a_slow_target_transform_is_not_taken_for_collation(pets):
    loader = nbloader.load(pets, size=16, limit=9)
    loader.dataset.target_transform = dawdle
    found = profile(loader)
    assert slowest(found) == "target_transform" and found.advice.startswith("target_transform")
    assert "collate_fn" not in found.advice


def test_the_slow_step_inside_an_albumentations_compose_is_named(pets, as_if_computing):
    import albumentations as A

    class Smudge(A.ImageOnlyTransform):
        def apply(self, image, **_):
            return dawdle(image)

    steps = A.Compose([A.HorizontalFlip(), Smudge(p=1), A.Resize(16, 16)])
    found = profile(nbloader.load(pets, transform=steps, limit=9, num_workers=0))
    assert slowest(found).endswith("Smudge") and "Smudge" in found.advice
    assert "run it after A.Resize" in found.advice


def test_a_slow_step_is_found_at_any_depth_and_told_from_its_namesake(pets, as_if_computing):
    import albumentations as A

    def wait(image, **_):
        return dawdle(image)

    quick, slow = A.Lambda(), A.Lambda(image=wait)
    steps = A.Compose([quick, A.Sequential([A.OneOf([slow], p=1), A.Blur()], p=1), A.Resize(16, 16)])
    found = profile(nbloader.load(pets, transform=steps, limit=9, num_workers=0))
    inner = [stage.partition(": ")[2] for stage in found.stages if ": " in stage]
    assert inner == ["A.Lambda", "A.Lambda #2", "A.Blur", "A.Resize"]
    assert found.advice.startswith("A.Lambda #2, in step 1") and "run it after A.Resize" in found.advice


def test_kernels_are_compiled_before_the_trial(pets, monkeypatch):
    all_kernels = [each for each in (vars(kernels) | vars(resizing)).values() if isinstance(each, Kernel)]
    for each in all_kernels:
        monkeypatch.setattr(each, "compiled", None)
    steps = [v2.Resize((16, 16)), v2.RandomGrayscale(0.2), v2.GaussianBlur(3)]
    loader, compiled = nbloader.load(pets, transform=steps, num_workers=0), []

    def measure(seconds):
        compiled.append([each for each in all_kernels if each.compiled])
        return type(loader).measure(loader, seconds)

    monkeypatch.setattr(loader, "measure", measure)
    profile(loader)
    assert compiled[0] and compiled[0] == [each for each in all_kernels if each.compiled]


def test_a_loader_of_ours_whose_batches_torch_makes_is_timed_from_outside(pets):
    dataset = nbloader.ImageDataset(pets, "eval", size=8)
    unbatched, reassigned = nbloader.Loader(dataset, batch_size=None), nbloader.Loader(dataset, 4)
    reassigned.collate_fn = default_collate
    for loader in (unbatched, reassigned):
        assert profile(loader).stages.keys() == profile(DataLoader(dataset, loader.batch_size)).stages.keys()


def advice_where_slowest(monkeypatch, loader, stage=None, **measures):
    """The advice for measures in which one stage takes all the time."""
    idle = dict.fromkeys((field.name for field in dataclasses.fields(Measures)), 0)
    trial = {"samples": 1, "seconds": 1, "threads": 10_000, "stage_seconds": {stage: 1e6} if stage else {}}
    monkeypatch.setattr(type(loader), "measure", lambda *_: Measures(**idle | trial | measures))
    return profile(loader).advice


def test_exact_is_blamed_only_where_fusing_would_help(pets, tmp_path, monkeypatch):
    steps = [v2.RandomResizedCrop(16), dawdle]
    loader = nbloader.load(pets, transform=steps, exact=True, num_workers=0)
    assert "exact=True" in advice_where_slowest(monkeypatch, loader, "1. RandomResizedCrop")
    assert "exact=True" in advice_where_slowest(monkeypatch, loader, "decoding")
    assert "exact=True" not in advice_where_slowest(monkeypatch, loader, "2. dawdle")
    pngs = nbloader.load(write_files(tmp_path, {"a.png": textured(0)}), exact=True, num_workers=0)
    assert "exact=True" not in advice_where_slowest(monkeypatch, pngs, "decoding")


def test_nothing_is_to_be_moved_to_where_it_is(pets, monkeypatch, as_if_computing):
    crop = v2.RandomResizedCrop(16)
    early, late = (
        nbloader.load(pets, transform=steps, num_workers=0) for steps in ([dawdle, crop], [crop, dawdle])
    )
    assert "run it after RandomResizedCrop" in advice_where_slowest(monkeypatch, early, "1. dawdle")
    assert "after" not in advice_where_slowest(monkeypatch, late, "2. dawdle")
    assert "resize first" in advice_where_slowest(monkeypatch, early, HANDING_OVER)
    assert "resize first" not in advice_where_slowest(monkeypatch, late, HANDING_OVER)
    assert "collate_fn" not in advice_where_slowest(monkeypatch, late, collating_seconds=1)


def test_a_letterbox_counts_as_a_resize(pets, monkeypatch):
    loader = nbloader.load(pets, transform=[Letterbox(16), dawdle], num_workers=0)
    assert "resize first" not in advice_where_slowest(monkeypatch, loader, HANDING_OVER)


def test_the_requests_for_pairs_are_counted(tmp_path, s3):
    files = {f"{folder}/{name}.png": textured(0) for folder in ("images", "sharp") for name in "abc"}
    loader = nbloader.load(s3.upload(write_files(tmp_path, files)), pairs="sharp", size=16, cache="off")
    assert profile(loader).facts["S3 requests"].startswith("6 an epoch")


@pytest.mark.parametrize(
    ("dtype", "sends_uint8", "is_advised"),
    [("float32", False, True), ("float32", True, False), ("float16", False, False)],
)
def test_float16_is_advised_only_where_float32_travels(pets, monkeypatch, dtype, sends_uint8, is_advised):
    loader = nbloader.load(pets, dtype=dtype)
    advice = advice_where_slowest(monkeypatch, loader, copying_seconds=1, sends_uint8=sends_uint8)
    assert advice.startswith("Copying") and ('dtype="float16"' in advice) == is_advised


def test_a_cell_is_told_the_cause_from_its_own_pass_and_a_step_that_waits_needs_more_workers(
    pets, watchers_clock
):
    def be_seen(image):
        if is_watched:
            watchers_clock.spend(1)
        return image

    is_watched = False
    steps = [v2.RandomResizedCrop(16), v2.Lambda(dawdle), be_seen]
    loader = nbloader.load(pets, transform=steps, num_workers=0, limit=6)
    with WaitWatch() as watch:
        is_watched = True
        list(loader)
        is_watched = False
    assert re.search(
        r"Lambda\(dawdle\).* is the limit: it mostly waits.*num_workers=4", watch.profile().advice
    )


@pytest.mark.interpreter
def test_a_second_check_leaves_the_report_that_the_load_excludes(kernel, pets):
    kernel.run(f"%load_dataset {pets} --no-preview\n%check_dataset loader")
    kernel.run(f"first = report\n%load_dataset {pets} --no-preview --exclude report\n%check_dataset loader")
    assert kernel.value("report is first and report_2 is not first")
