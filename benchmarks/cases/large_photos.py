"""12-megapixel photos with no cache, against ImageFolder and DataLoader."""

import numpy as np
from PIL import Image

import nbloader
from benchmarks.harness import Figure, interleaved, made_photos
from benchmarks.rivals import best_stock, stock_measures, warmed

BATCH = 16  # so that stock's workers all have batches among so few photos


def save_large(photo, path):
    """With grain, without which an enlarged photo would be far lighter than a camera's 3 MB."""
    pixels = np.asarray(photo.resize((3000, 4000), Image.Resampling.BILINEAR), np.int16)
    grain = np.random.default_rng(0).integers(-7, 8, (4000, 3000, 1), np.int16)
    Image.fromarray((pixels + grain).clip(0, 255).astype(np.uint8)).save(path, quality=90)


def run():
    folder = made_photos("large", 128, save_large)
    megabytes = np.mean([path.stat().st_size for path in folder.glob("*/*")]) / 1e6
    measures = stock_measures(folder, batch_size=BATCH)
    rates = interleaved(measures | {"ours": warmed(nbloader.load(folder, batch_size=BATCH, cache="off"))})
    detail = f"{rates['ours']:,.1f} against {best_stock(rates):,.1f} images/s, {megabytes:.1f} MB each"
    yield Figure("12-megapixel photos", rates["ours"] / best_stock(rates), "times stock", 3, detail=detail)
