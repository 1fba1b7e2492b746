"""Compares the accuracy of a ResNet-18 that is fine-tuned with kernels and with exact=True."""

import statistics

import torch
from torch.nn.functional import cross_entropy
from torchvision.transforms import v2

import nbloader
from benchmarks.harness import Figure
from nbloader.transforms.presets import IMAGENET
from tests.support.images import PHOTOS

SEEDS, EPOCHS, SIZE = 4, 6, 96
TRANSFORM = v2.Compose(
    [
        v2.RandomResizedCrop(SIZE, (0.5, 1)),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(0.3, 0.3, 0.3, 0.05),
        v2.TrivialAugmentWide(interpolation=v2.InterpolationMode.BILINEAR),
        v2.RandomApply([v2.GaussianBlur(5)], 0.2),
        v2.ToImage(),
        v2.ToDtype(torch.float32, scale=True),
        v2.Normalize(*IMAGENET),
        v2.RandomErasing(0.1),
    ]
)


def accuracy(seed, exact):
    """Trains the last stage and the classifier, and returns the accuracy on held-out photos."""
    import timm

    options = {"folds": 3, "fold": seed % 3, "batch_size": 16, "seed": seed, "num_workers": 0}
    loaders = nbloader.load_splits(PHOTOS, transform=TRANSFORM, exact=exact, **options)
    torch.manual_seed(seed)
    classes = len(loaders["train"].dataset.classes)
    model = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes).requires_grad_(False)
    tuned = torch.nn.ModuleList([model.layer4, model.fc]).requires_grad_(True)
    optimizer = torch.optim.AdamW(tuned.parameters(), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 4e-3, EPOCHS * len(loaders["train"]))
    model.eval(), tuned.train()
    for _ in range(EPOCHS):
        for images, labels in loaders["train"]:
            optimizer.zero_grad()
            cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    model.eval()
    with torch.no_grad():
        right = torch.cat([model(images).argmax(1) == labels for images, labels in loaders["val"]])
    return 100 * right.float().mean().item()


def run():
    if PHOTOS is None:
        raise SystemExit("Name a folder of JPEG photos in class folders: make bench PHOTOS=...")
    results = {exact: [accuracy(seed, exact) for seed in range(SEEDS)] for exact in (False, True)}
    for exact, each in results.items():
        name, detail = "exact=True" if exact else "kernels", ", ".join(f"{value:.1f}" for value in each)
        yield Figure(f"accuracy with {name}", statistics.mean(each), "%", detail=f"by seed: {detail}")
    gaps = [ours - theirs for ours, theirs in zip(*results.values(), strict=True)]
    detail = f"standard error {statistics.stdev(gaps) / SEEDS**0.5:.1f}"
    yield Figure("kernels less exact=True", statistics.mean(gaps), "points", -3, 3, detail)
