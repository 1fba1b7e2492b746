"""How far the fused path's pixels are from torchvision's on Pillow, in levels of 255, for the same crops."""

import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop
from torchvision.transforms import functional as stock

import nbloader
from benchmarks.harness import Figure, heavy_photos
from nbloader.timing import Stopwatch
from nbloader.transforms.canvas import Canvas


def crop_differences(dataset):
    torch.manual_seed(0)
    for picture in dataset.each_picture(range(len(dataset))):
        image = Image.open(picture.name).convert("RGB")
        top, left, height, width = RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
        canvas = Canvas(picture, None, Stopwatch())
        canvas.crop(left, top, width, height)
        canvas.resize(224, 224, "bilinear")
        theirs = stock.pil_to_tensor(stock.resized_crop(image, top, left, height, width, [224, 224]))
        yield (canvas.pixels().float() - theirs).abs().mean().item()


def eval_differences(folder):
    options = {"transform": "eval", "normalize": "none", "shuffle": False, "limit": 341, "num_workers": 0}
    for (ours, _), (theirs, _) in zip(
        *(nbloader.load(folder, exact=exact, **options) for exact in (0, 1)), strict=True
    ):
        yield from (255 * (ours - theirs).abs().mean((1, 2, 3))).tolist()


def run():
    folder = heavy_photos()
    crops = crop_differences(nbloader.ImageDataset(folder, limit=341))
    for name, differences in {
        "random crops": list(crops),
        "eval preset": list(eval_differences(folder)),
    }.items():
        mean, worst = sum(differences) / len(differences), f"worst image {max(differences):.2f}"
        yield Figure(f"mean difference, {name}", mean, "of 255", at_most=0.5, detail=worst)
