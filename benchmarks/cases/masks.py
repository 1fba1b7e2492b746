"""Image and mask pairs with a crop and a flip, against a hand-written Dataset with torchvision v2."""

import shutil

import numpy as np
import torch
from PIL import Image, ImageFilter
from torch.utils.data import DataLoader, Dataset
from torchvision import tv_tensors
from torchvision.transforms import v2

import nbloader
from benchmarks.harness import WORK, Figure, epoch_rate, heavy_photos, interleaved
from benchmarks.rivals import BATCH, best_stock, warmed
from nbloader.machine import usable_cores

COUNT = 1024


def masks_of(photos):
    """A palette PNG for each photo, as VOC has, with a few regions that follow the photo's own."""
    folder, unfinished = WORK / f"masks-{COUNT}", WORK / "unfinished-masks"
    if not folder.exists():
        shutil.rmtree(unfinished, ignore_errors=True)
        for path in photos.glob("*/*.jpg"):
            smooth = Image.open(path).convert("L").filter(ImageFilter.BoxBlur(12))
            mask = Image.fromarray(np.asarray(smooth) // 64)
            mask.putpalette(np.random.default_rng(0).integers(0, 256, 768).tolist())
            (unfinished / path.parent.name).mkdir(parents=True, exist_ok=True)
            mask.save(unfinished / path.parent.name / f"{path.stem}.png")
        unfinished.rename(folder)
    return folder


def crop_and_flip():
    return v2.Compose(
        [
            v2.RandomResizedCrop(224),
            v2.RandomHorizontalFlip(),
            v2.ToImage(),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225]),
        ]
    )


class StockPairs(Dataset):
    def __init__(self, photos, masks):
        self.photos, self.masks = sorted(photos.glob("*/*.jpg")), sorted(masks.glob("*/*.png"))
        self.transform = crop_and_flip()

    def __len__(self):
        return len(self.photos)

    def __getitem__(self, row):
        image, mask = (
            Image.open(self.photos[row]).convert("RGB"),
            tv_tensors.Mask(Image.open(self.masks[row])),
        )
        image, mask = self.transform(image, mask)
        return image, mask[0].long()


def run():
    photos = heavy_photos(COUNT)
    masks = masks_of(photos)
    pairs = StockPairs(photos, masks)
    stock = {
        f"stock, {count} workers": warmed(
            DataLoader(pairs, BATCH, True, num_workers=count, persistent_workers=True)
        )
        for count in (usable_cores(), 2 * usable_cores())
    }
    uncached, cached = (
        nbloader.load(photos, masks=masks, transform=crop_and_flip(), cache=cache)
        for cache in ("off", "memory")
    )
    epoch_rate(cached)
    targets = {"pairs, no cache": (2, uncached), "pairs, from memory": (5, cached)}
    rates = interleaved(stock | {name: warmed(each) for name, (_, each) in targets.items()}, rounds=3)
    yield Figure("stock", best_stock(rates), "pairs/s")
    for name, (target, _) in targets.items():
        yield Figure(
            name, rates[name] / best_stock(rates), "times stock", target, detail=f"{rates[name]:,.0f} pairs/s"
        )
