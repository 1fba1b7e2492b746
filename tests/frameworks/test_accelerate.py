import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.nn.functional import cross_entropy

import nbloader
from nbloader.loader.pipeline import Pipeline
from tests.support.cells import loader_of, run_cells, watching
from tests.support.images import write_classes, write_files
from tests.support.s3_server import free_port

accelerate = pytest.importorskip("accelerate")
pytestmark = pytest.mark.slow


@pytest.fixture
def accelerator():
    return accelerate.Accelerator(cpu=True)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_prepared_loader_trains_on_every_sample_in_a_new_order(accelerator, model, pets, workers):
    fields = {"x": "image", "y": "label", "i": "index"}
    loader = nbloader.load(pets, size=16, batch_size=8, fields=fields, num_workers=workers)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.3), loader)
    losses, orders = [], []
    for _ in range(6):
        orders.append([])
        for batch in loader:
            losses.append(cross_entropy(model(batch["x"]), batch["y"]))
            optimizer.zero_grad()
            accelerator.backward(losses[-1])
            optimizer.step()
            orders[-1] += batch["i"].tolist()
    assert all(sorted(order) == list(range(30)) for order in orders)
    assert orders[0] != orders[1] != orders[2]
    assert sum(losses[-4:]) < sum(losses[:4]) / 2


@pytest.mark.parametrize("prepare", [True, False])
def test_skipping_reads_nothing_that_was_passed(accelerator, pets, prepare, monkeypatch):
    def at_epoch_two():
        loader = nbloader.load(
            pets, size=16, batch_size=8, seed=3, fields="index", num_workers=0, cache="off"
        )
        loader = accelerator.prepare(loader) if prepare else loader
        (loader if prepare else loader.sampler).set_epoch(2)
        return loader

    whole, loader, read = [batch.tolist() for batch in at_epoch_two()], at_epoch_two(), []
    fetch = Pipeline._fetch
    monkeypatch.setattr(Pipeline, "_fetch", lambda own, sample: read.append(sample.row) or fetch(own, sample))
    assert [batch.tolist() for batch in accelerator.skip_first_batches(loader, 2)] == whole[2:]
    assert read == whole[2] + whole[3]


@pytest.mark.filterwarnings("ignore:Skipping")
def test_fields_batch_transform_and_skipping_survive_prepare(accelerator, tmp_path):
    write_files(write_classes(tmp_path, {"a": 3}), {"a/broken.jpg": "<html>"})
    options = {"fields": ("label", "image"), "batch_transform": lambda y, x: (y + 5, x.shape)}
    ours = nbloader.load(tmp_path, size=16, on_error="skip", num_workers=0, **options)
    for loader, labels in [
        (ours, [5, 5, 5]),
        (nbloader.wrap(loader_of("key,image,label", 3), **options), [5, 6, 5]),
    ]:
        ((y, shape),) = accelerator.prepare(loader)
        assert (y.tolist(), shape[:2]) == (labels, (3, 3))


def test_autowrap_leaves_a_prepared_loader_alone(accelerator):
    loader = accelerator.prepare(loader_of("image,label"))
    with watching(fields="image"):
        assert run_cells("for batch in loader: see(len(batch))", loader=loader).names["seen"] == [2, 2]


def test_two_processes_with_no_seed_share_each_epoch(pets, tmp_path):
    command = [sys.executable, str(Path(__file__).with_name("accelerate_ranks.py")), str(pets), str(tmp_path)]
    group = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    group |= {"LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1", "PYTHONPATH": str(Path(__file__).parents[2])}
    ranks = [subprocess.Popen(command, env=group | {"RANK": rank, "LOCAL_RANK": rank}) for rank in "01"]
    try:
        assert [rank.wait(240) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in "01")
    for mine, theirs in zip(first, second, strict=True):
        assert len(mine["batches"]) == len(theirs["batches"]) == 4
        assert sorted(mine["gathered"]) == list(range(30))  # without the two that pad the last batch
    assert first[0]["gathered"] != first[1]["gathered"]
