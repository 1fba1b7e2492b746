"""Run by each process of test_accelerate.py. It trains for two epochs and writes down what it saw."""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator

import nbloader

source, folder = sys.argv[1:]
accelerator = Accelerator(cpu=True)
torch.manual_seed(100 + accelerator.process_index)  # as scripts do, so that each rank augments differently
loader = nbloader.load(source, size=16, batch_size=4, fields=("image", "label", "index"), num_workers=0)
model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 3))
model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.01), loader)

epochs = []
for _ in range(2):
    epochs.append({"batches": [], "gathered": []})
    for images, labels, indices in loader:
        optimizer.zero_grad()
        accelerator.backward(torch.nn.functional.cross_entropy(model(images), labels))
        optimizer.step()
        epochs[-1]["batches"].append(indices.tolist())
        epochs[-1]["gathered"] += accelerator.gather_for_metrics(indices).tolist()
Path(folder, f"{accelerator.process_index}.json").write_text(json.dumps(epochs))
accelerator.end_training()
