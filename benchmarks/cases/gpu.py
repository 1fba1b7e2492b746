"""The share of a ResNet-50 training step that is spent waiting for data, stock against ours."""

import itertools
import time
from functools import partial

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.models import resnet50

import nbloader
from benchmarks.harness import Figure, heavy_photos, interleaved
from benchmarks.rivals import usual_transform
from nbloader.machine import usable_cores

BATCH_SIZE = 64


def seconds_a_step(model, batches, device):
    optimizer, steps = torch.optim.SGD(model.parameters(), 0.001), 0
    torch.get_device_module(device).synchronize()
    began = time.perf_counter()
    for images, labels in batches:
        images, labels = images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
        with torch.autocast(device):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        steps += 1
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - began) / steps


def waiting(model, folder, device):
    """Waiting is what a step takes beyond one whose batch is already on the device."""
    dataset = ImageFolder(folder, usual_transform())
    workers = {"num_workers": usable_cores(), "persistent_workers": True, "pin_memory": True}
    loaders = {
        "stock": DataLoader(dataset, BATCH_SIZE, shuffle=True, **workers),
        "ours, no cache": nbloader.load(folder, batch_size=BATCH_SIZE, device=device, cache="off"),
        "ours, later epochs": nbloader.load(folder, batch_size=BATCH_SIZE, device=device),
    }
    ready = list(itertools.repeat(next(iter(loaders["ours, no cache"])), len(loaders["stock"])))
    measures = {name: partial(seconds_a_step, model, each, device) for name, each in loaders.items()}
    measures["ready"] = partial(seconds_a_step, model, ready, device)
    for measure in measures.values():  # starts workers, fills the cache and lets cuDNN choose its kernels
        measure()
    times = interleaved(measures)
    for name in loaders:
        share, rate = 100 * max(1 - times["ready"] / times[name], 0), BATCH_SIZE / times[name]
        yield Figure(name, share, "% of a step waiting", detail=f"{rate:,.0f} images/s")


def run():
    if not torch.cuda.is_available():
        print("skipped: there is no CUDA device here")
        return
    print(torch.cuda.get_device_name())
    yield from waiting(resnet50().cuda(), heavy_photos(), "cuda")
