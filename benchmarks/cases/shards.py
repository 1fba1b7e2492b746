"""WebDataset shards and Parquet, against the libraries that wrote them, each in a DataLoader."""

import tempfile
from functools import partial
from pathlib import Path

from torch.utils.data import DataLoader, default_collate

import nbloader
from benchmarks.harness import Figure, epoch_rate, heavy_photos, interleaved
from benchmarks.rivals import BATCH, usual_transform, warmed
from nbloader.machine import usable_cores
from tests.support.archives import folder_as_parquet, folder_as_shards


def with_webdataset(folder):
    import webdataset

    shards = webdataset.WebDataset(sorted(map(str, folder.glob("*.tar"))), shardshuffle=100)
    samples = shards.shuffle(256).decode("pil").to_tuple("jpg", "cls").map_tuple(usual_transform(), None)
    return DataLoader(samples, BATCH, num_workers=usable_cores(), persistent_workers=True)


def _transformed(transform, rows):
    return {"image": [transform(image.convert("RGB")) for image in rows["image"]], "label": rows["label"]}


def _pairs(rows):
    return default_collate([(row["image"], row["label"]) for row in rows])


def with_datasets(folder, cache):
    import datasets

    files = sorted(map(str, folder.rglob("*.parquet")))
    rows = datasets.Dataset.from_parquet(files, cache_dir=str(cache))
    rows = rows.with_transform(partial(_transformed, usual_transform()))
    workers = usable_cores()
    return DataLoader(
        rows, BATCH, shuffle=True, num_workers=workers, collate_fn=_pairs, persistent_workers=True
    )


def run():
    import datasets

    datasets.disable_progress_bars()
    datasets.config.HF_HUB_OFFLINE = True
    with tempfile.TemporaryDirectory() as work:
        shards = folder_as_shards(heavy_photos(), Path(work, "shards", "%04d.tar"), 256)
        parquet = folder_as_parquet(heavy_photos(), Path(work, "parquet"), 512)
        cases = {
            "shards, against the webdataset library": (shards, with_webdataset(shards)),
            "Parquet, against the datasets library": (parquet, with_datasets(parquet, Path(work, "arrow"))),
        }
        for name, (source, theirs) in cases.items():
            ours = nbloader.load(source, transform=usual_transform(), cache="off")
            rates = interleaved({"ours": partial(epoch_rate, ours), "theirs": warmed(theirs)}, rounds=3)
            detail = f"{rates['ours']:,.0f} against {rates['theirs']:,.0f} images/s"
            yield Figure(name, rates["ours"] / rates["theirs"], "times", 2, detail=detail)
