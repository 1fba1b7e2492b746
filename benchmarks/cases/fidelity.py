"""How far fused pixels are from torchvision's, in levels of 255, for the same parameters."""

import torch
from PIL import Image
from torchvision.transforms import RandomResizedCrop, v2
from torchvision.transforms import functional as stock

import nbloader
from benchmarks.harness import Figure, heavy_photos
from nbloader.decode.image import EncodedImage
from nbloader.transforms.fused import FusedImage

_TO_FLOAT = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])
#: Colour is compared on float tensors, since Pillow rounds down after each change.
COLOUR = {
    "brightness": v2.ColorJitter(brightness=(1.3, 1.3)),
    "contrast": v2.ColorJitter(contrast=(0.7, 0.7)),
    "saturation": v2.ColorJitter(saturation=(1.4, 1.4)),
    "hue": v2.ColorJitter(hue=(0.1, 0.1)),
    "blur": v2.GaussianBlur(23, 1.5),
    "sharpness": v2.RandomAdjustSharpness(1.8, 1),
    "autocontrast": v2.RandomAutocontrast(1),
    "equalise": v2.RandomEqualize(1),
}
WARPS = {
    f"{mode} rotation": v2.RandomRotation((15, 15), v2.InterpolationMode(mode))
    for mode in ("nearest", "bilinear", "bicubic")
}


def crop_differences(paths):
    torch.manual_seed(0)
    for path in paths:
        image = Image.open(path).convert("RGB")
        top, left, height, width = RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3))
        ours = FusedImage(EncodedImage(path.name, path.read_bytes()), uses_kernels=True)
        ours.crop(left, top, width, height)
        ours.resize(224, 224, "bilinear")
        theirs = stock.pil_to_tensor(stock.resized_crop(image, top, left, height, width, [224, 224]))
        yield (stock.pil_to_tensor(ours.export()).float() - theirs).abs().mean().item()


def differences(folder, fused, exact, limit):
    options = {"normalize": "none", "shuffle": False, "limit": limit, "num_workers": 0}
    loaders = (
        nbloader.load(folder, transform=fused, **options),
        nbloader.load(folder, transform=exact, exact=True, **options),
    )
    for (ours, _), (theirs, _) in zip(*loaders, strict=True):
        yield from (255 * (ours - theirs).abs().mean((1, 2, 3))).tolist()


def run():
    folder, crop = heavy_photos(), v2.CenterCrop(224)
    found = {
        "random crops": crop_differences(sorted(folder.glob("*/*.jpg"))[::6]),
        "eval preset": differences(folder, "eval", "eval", 341),
    }
    found |= {
        name: differences(folder, [crop, step], [crop, _TO_FLOAT, step], 64) for name, step in COLOUR.items()
    }
    found |= {name: differences(folder, [crop, step], [crop, step], 64) for name, step in WARPS.items()}
    for name, each in found.items():
        values = list(each)
        mean, worst = sum(values) / len(values), f"worst image {max(values):.2f}"
        yield Figure(f"mean difference, {name}", mean, "of 255", at_most=0.5, detail=worst)
