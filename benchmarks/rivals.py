"""The loaders that ours is measured against. All do RandomResizedCrop 224, flip and normalise in float32."""

import io
import warnings
from functools import partial

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image
from torchvision.transforms import v2

from benchmarks.harness import epoch_rate
from nbloader.machine import usable_cores
from nbloader.transforms.presets import IMAGENET

BATCH = 64

warnings.filterwarnings("ignore", "This DataLoader will create")  # more workers than cores, on purpose


def usual_transform(*first):
    return v1.Compose(
        [*first, v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), v1.ToTensor(), v1.Normalize(*IMAGENET)]
    )


def _lasting(dataset, workers, batch_size=BATCH):
    return DataLoader(dataset, batch_size, shuffle=True, num_workers=workers, persistent_workers=True)


def stock_measures(folder, transform=None, batch_size=BATCH):
    """ImageFolder and DataLoader with a worker a core, and with more."""
    dataset = ImageFolder(folder, transform or usual_transform())
    counts = usable_cores(), 2 * usable_cores()
    return {f"stock, {count} workers": warmed(_lasting(dataset, count, batch_size)) for count in counts}


def best_stock(rates):
    return max(rate for name, rate in rates.items() if name.startswith("stock"))


def warmed(loader):
    """A measure of the loader's rate once its workers are there."""
    next(iter(loader))
    return partial(epoch_rate, loader)


def v2_on_tensors(folder):
    steps = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True)]
    transform = v2.Compose([*steps, v2.Normalize(*IMAGENET, inplace=True)])
    return _lasting(ImageFolder(folder, transform, loader=partial(decode_image, mode="RGB")), usable_cores())


class Dali:
    """DALI's CPU pipeline, with its own crop-only decoder. Its batches are not copied into torch."""

    def __init__(self, folder):
        from nvidia.dali import fn, pipeline_def, types

        @pipeline_def(batch_size=BATCH, num_threads=usable_cores(), device_id=None)
        def pipeline():
            files, labels = fn.readers.file(file_root=str(folder), random_shuffle=True, name="files")
            images = fn.decoders.image_random_crop(files, random_area=[0.08, 1.0], num_attempts=10)
            images = fn.resize(images, size=[224, 224], antialias=True)
            mean, std = ([255 * value for value in values] for values in IMAGENET)
            mirror = fn.random.coin_flip()
            return fn.crop_mirror_normalize(
                images, dtype=types.FLOAT, mean=mean, std=std, mirror=mirror
            ), labels

        self._pipeline = pipeline()
        self._pipeline.build()

    def __iter__(self):
        for _ in range(self._pipeline.epoch_size("files") // BATCH):
            yield self._pipeline.run()


def _decoded(transform, reader):
    return transform(Image.open(io.BytesIO(reader.read())).convert("RGB")), 0


def s3_map_dataset(uri, endpoint, workers):
    from s3torchconnector import S3ClientConfig, S3MapDataset

    dataset = S3MapDataset.from_prefix(
        uri + "/",
        region="us-east-1",
        endpoint=endpoint,
        transform=partial(_decoded, usual_transform()),
        s3client_config=S3ClientConfig(force_path_style=True),
    )
    return DataLoader(dataset, BATCH, shuffle=True, num_workers=workers)
