import pytest
import torch

import nbloader

timm_data = pytest.importorskip("timm.data")
pytestmark = pytest.mark.slow


def test_create_transform_and_mixup_train_and_repeat(pets, model):
    def build(workers):
        transform = timm_data.create_transform(
            32, is_training=True, auto_augment="rand-m9-mstd0.5", re_prob=0.25
        )
        mixup = timm_data.Mixup(mixup_alpha=0.8, cutmix_alpha=1.0, num_classes=3)
        # Mixup needs even batches, and 27 samples would leave three over.
        options = {"limit": 27, "batch_size": 8, "drop_last": True, "seed": 0, "num_workers": workers}
        return nbloader.load(pets, transform=transform, batch_transform=mixup, **options)

    torch.testing.assert_close(list(build(0)), list(build(1)), rtol=0, atol=0)
    loader, optimizer, losses = build(0), torch.optim.SGD(model.parameters(), 0.2), []
    for _ in range(8):
        for images, targets in loader:
            assert (images.shape, targets.shape) == ((8, 3, 32, 32), (8, 3))
            losses.append(torch.nn.functional.cross_entropy(model(images), targets))
            optimizer.zero_grad()
            losses[-1].backward()
            optimizer.step()
    assert sum(losses[-6:]) < sum(losses[:6])


def test_the_evaluation_transform_gives_timms_own_pixels(pets):
    transform = timm_data.create_transform(32)
    loader = nbloader.load(pets, transform=transform, shuffle=False, exact=True, num_workers=0)
    expected = torch.stack([transform(loader.dataset.loader(path)) for path, _ in loader.dataset.samples])
    torch.testing.assert_close(next(iter(loader))[0], expected)
