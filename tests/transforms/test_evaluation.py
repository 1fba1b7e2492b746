"""Validation gets the training transform's size and normalisation, and none of its random steps."""

import albumentations as A
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbloader.decode.image import EncodedImage
from nbloader.errors import NbloaderWarning, OptionError
from nbloader.options.spec import PRESETS, LoaderSpec
from nbloader.transforms.evaluation import for_evaluation
from nbloader.transforms.presets import preset
from tests.support.images import encoded, textured
from tests.support.samples import CompiledTransform

PICTURE = EncodedImage("a.png", encoded(textured(0), "PNG"))
END = [v1.ToTensor(), v1.Normalize([0.4] * 3, [0.2] * 3)]
CENTRE = [v1.Resize(32), v1.CenterCrop(28), *END]


def pixels(transform, seed=0):
    return CompiledTransform(transform).run(PICTURE, seed)[0]


@pytest.mark.parametrize(
    ("training", "expected"),
    [
        (v1.Compose([v1.RandomResizedCrop(28), v1.ColorJitter(1), *END, v1.RandomErasing(1)]), CENTRE),
        (
            [
                v2.Resize(32),
                v2.RandomCrop(28, 4),
                v2.RandomApply([v2.GaussianBlur(3)]),
                v2.RandAugment(),
                *END,
            ],
            CENTRE,
        ),
        (
            [v1.Resize((20, 30)), v1.RandomRotation(40), v1.Grayscale(3)],
            [v1.Resize((20, 30)), v1.Grayscale(3)],
        ),
        (
            A.Compose(
                [A.RandomResizedCrop((28, 28)), A.HorizontalFlip(), A.Normalize(0.4, 0.2), ToTensorV2()]
            ),
            CENTRE,
        ),
    ],
    ids=range(4),
)
def test_the_random_steps_go(training, expected):
    assert torch.allclose(pixels(for_evaluation(training)), pixels(expected), atol=1e-4)


def test_an_unknown_step_between_a_known_size_and_normalisation_goes_with_a_warning():
    with pytest.warns(NbloaderWarning, match="leaves out <lambda>.*eval_transform"):
        derived = for_evaluation([v1.RandomResizedCrop(28), lambda image: image.rotate(9), *END])
    assert torch.equal(pixels(derived), pixels(CENTRE))


@pytest.mark.parametrize(
    "training",
    [
        lambda image: image,
        [v1.Resize(8), v1.ToTensor(), v1.Lambda(lambda image: image * 2 - 1)],
        [v1.RandomChoice([v1.Resize(8), v1.RandomResizedCrop(8)]), v1.ToTensor()],
        [v2.ScaleJitter((8, 8)), *END],
    ],
    ids=range(4),
)
def test_where_they_cannot_be_read_an_error_asks(training):
    with pytest.raises(OptionError, match="eval_transform="):
        for_evaluation(training)


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_has_its_size_and_is_random_only_for_training(name):
    transform = preset(name, LoaderSpec(".", size=32))
    assert pixels(transform).shape == ((3, 72, 96) if name == "none" else (3, 32, 32))
    assert torch.equal(pixels(transform, 1), pixels(transform, 2)) == (name in ("eval", "none"))
    assert for_evaluation(name) == (name if name in ("none", "letterbox") else "eval")
