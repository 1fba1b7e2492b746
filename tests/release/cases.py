"""Sources and options whose results every release must repeat.

`record.json` holds what release 0.1 (46b2868) gave for them, written by `python -m tests.release.cases`.
Never write it anew: add a case with a record of its own.
"""

import json
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import v2

import nbloader
from tests.support.images import write_files

RECORD = Path(__file__).with_name("record.json")
COUNTS = {"ant": 7, "bee": 5, "Émeu": 4}


def image(number):
    """From arithmetic alone and stored as BMP, so that no library's version changes a byte."""
    rows, columns, bands = np.indices((24, 32, 3))
    levels = (rows * (3 + number) + columns * (5 + bands) + 40 * bands + 17 * number) % 256
    return Image.fromarray(levels.astype(np.uint8))


def write_sources(root):
    keys = [f"{name}/{number}.bmp" for name, count in COUNTS.items() for number in range(8, 8 + count)]
    flat = [f"{number:03}.bmp" for number in range(12)]
    folders = ("train", "valid", "test")
    coco = {
        "images": [{"id": n + 10, "file_name": key, "width": 32, "height": 24} for n, key in enumerate(flat)],
        "categories": [{"id": 3, "name": "car"}, {"id": 7, "name": "bus"}],
        "annotations": [
            {"id": n, "image_id": n % 12 + 10, "category_id": (3, 7)[n % 3 == 0], "bbox": [n, 2, 9, 11]}
            for n in range(15)
        ],
    }
    rows = [f"{n},{'xyz'[n % 3]},{n / 4}" for n in (5, 3, 11, 0, 1, 2, 4, 6, 7, 8, 9, 10)]
    files = {f"classes/{key}": image(number) for number, key in enumerate(keys)}
    files |= {f"splits/{folders[number % 3]}/{key}": image(number) for number, key in enumerate(keys)}
    files |= {f"flat/{key}": image(number) for number, key in enumerate(flat)}
    files |= {"flat/labels.csv": "\n".join(["id,label,weight", *rows]), "flat/coco.json": json.dumps(coco)}
    return write_files(root, files)


def noisy(tensor):
    return tensor + random.random() + np.random.rand() + torch.rand(())


ORDERS = {
    "classes": ("classes", {}),
    "another seed": ("classes", {"seed": 2**40 + 1}),
    "in order": ("classes", {"shuffle": False, "drop_last": True}),
    "held out": ("classes", {"val_fraction": 0.3}),
    "limited": ("classes", {"val_fraction": 0.25, "limit": 5, "include": "*[89].bmp"}),
    "named classes": ("classes", {"classes": ["bee", "ant"]}),
    "unlabelled": ("classes", {"labels": "none", "val_fraction": 0.5}),
    "split folders": ("splits", {}),
    "table": ("flat", {"labels": "labels.csv", "label_column": "label", "val_fraction": 0.25}),
    "numbers": ("flat", {"labels": "labels.csv", "label_column": "weight", "val_fraction": 0.25}),
    "boxes": ("flat", {"labels": "coco.json", "val_fraction": 0.25}),
}
PIXELS = {
    **{preset: {"transform": preset, "size": 6} for preset in ("train", "eval", "mae", "randaugment")},
    "simclr": {"transform": "simclr", "size": 6, "normalize": "none"},
    "v1": {
        "transform": v1.Compose(
            [v1.RandomRotation(20), v1.RandomCrop(6), v1.ColorJitter(0.4, 0.4), v1.ToTensor(), noisy]
        )
    },
    "v2": {"transform": [v2.Resize(9), v2.RandomCrop(6), v2.RandomVerticalFlip(), v2.RandomInvert()]},
}


def plain(label):
    return (
        {name: part.tolist() for name, part in label.items()} if isinstance(label, dict) else label.tolist()
    )


def orders(root, name):
    source, options = ORDERS[name]
    defaults = {"seed": 3, "batch_size": 4, "num_workers": 0, "fields": ("key", "label")}
    found = {}
    for split, loader in nbloader.load_splits(root / source, transform="none", **defaults | options).items():
        epochs = [[[list(keys), list(map(plain, labels))] for keys, labels in loader] for _ in range(2)]
        next(iter(loader))
        found[split] = {"classes": loader.dataset.classes, "epochs": epochs, "state": loader.state_dict()}
    return found


def pixels(root, name, **options):
    options = {"exact": True, "seed": 5, "limit": 3, "num_workers": 0} | PIXELS[name] | options
    loader = nbloader.load(root / "classes", **options)
    return [images.double().numpy().round(3).tolist() for _ in range(2) for images, _ in loader]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        sources = write_sources(folder)
        record = {
            "orders": {name: orders(sources, name) for name in ORDERS},
            "pixels": {name: pixels(sources, name) for name in PIXELS},
        }
    json.dump(record, sys.stdout, separators=(",", ":"))
