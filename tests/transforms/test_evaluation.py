"""Validation gets the training transform's size and normalisation, and none of its random steps."""

import random

import albumentations as A
import numpy as np
import pytest
import torch
from albumentations.pytorch import ToTensorV2
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ImageOps
from timm.data import transforms as timm
from torchvision import transforms as v1
from torchvision.models import ResNet18_Weights
from torchvision.transforms import v2

import nbloader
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
OWN = random.Random(0)


def pixels(transform, seed=0):
    return CompiledTransform(transform, exact=True).run(PICTURE, seed)[0]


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
        ([v2.RandomResizedCrop(28, interpolation=1)], [v2.Resize(32, interpolation=1), v2.CenterCrop(28)]),
        ([A.SmallestMaxSize([40, 20, 30]), A.D4()], [A.SmallestMaxSize(30)]),
        ([A.PadIfNeeded(120, 120, position="random")], [A.PadIfNeeded(120, 120)]),
        ([A.CropNonEmptyMaskIfExists(20, 30), A.MaskDropout(p=1)], [v2.CenterCrop((20, 30))]),
        ([A.RandomSizedBBoxSafeCrop(20, 30), A.BBoxSafeRandomCrop()], [v2.Resize((20, 30))]),
    ],
    ids=range(9),
)
@pytest.mark.filterwarnings("error::nbloader.errors.NbloaderWarning")
def test_the_random_steps_go(training, expected):
    assert torch.allclose(pixels(for_evaluation(training)), pixels(expected), atol=1e-4)


FIXED = [
    *(step for kind in (v1, v2) for step in (kind.RandomEqualize(p=1), kind.RandomInvert(p=1))),
    *(step for kind in (v1, v2) for step in (kind.GaussianBlur(5, 1.5), kind.RandomRotation((20, 20)))),
    v1.RandomApply([v1.RandomAutocontrast(p=1)], p=1),
    v1.RandomChoice([v1.RandomHorizontalFlip(p=1)]),
    v1.Grayscale(3),
    v2.ColorJitter(brightness=(1.3, 1.3)),
    v2.Pad(3),
    v2.Resize(40),
    v2.JPEG(50),
    timm.ResizeKeepRatio(40, longest=1),
    timm.CenterCropOrPad(44),
    timm.TrimBorder(1),
    A.CLAHE((2, 2), p=1),
    A.ToGray(p=1),
    A.Crop(1, 2, 20, 21),
    A.Compose([A.Resize(36, 40), A.Equalize(p=1), A.Sequential([A.Transpose(p=1)], p=1)]),
]


@settings(max_examples=40)
@given(st.lists(st.sampled_from(FIXED), max_size=3), st.sampled_from([list, v1.Compose]))
def test_with_no_randomness_validation_and_training_give_the_same_pixels(steps, kind):
    training = kind([*steps, *END])
    assert torch.equal(pixels(for_evaluation(training), 1), pixels(training, 2))


@pytest.mark.parametrize("step", [*FIXED, ResNet18_Weights.DEFAULT.transforms()], ids=range(len(FIXED) + 1))
def test_a_fixed_step_stays_beside_a_random_one(step, recwarn):
    derived = for_evaluation([v1.RandomVerticalFlip(), step])
    assert torch.equal(pixels(derived, 1), pixels([step], 2))
    assert not [each for each in recwarn if each.category is NbloaderWarning]


def test_clahe_stays_at_the_middle_of_its_range():
    assert torch.equal(pixels(for_evaluation([A.CLAHE((1, 3), p=1)])), pixels([A.CLAHE((2, 2), p=1)]))


@pytest.mark.parametrize(
    "step",
    [
        lambda image: image.rotate(random.uniform(0, 30)),
        lambda image: ImageOps.invert(image) if np.random.rand() < 1e-6 else image,
        lambda image, rng=OWN: ImageOps.invert(image) if rng.random() < 1e-6 else image,
        lambda image: image.rotate(random.SystemRandom().uniform(0, 90)),
        lambda image: image.convert("no such mode"),
    ],
    ids=["often", "seldom", "by its own generator", "by no seed", "failing"],
)
def test_a_users_step_that_may_be_random_goes_with_a_warning(step):
    with pytest.warns(NbloaderWarning, match="leaves out <lambda>.*eval_transform"):
        derived = for_evaluation([v1.RandomResizedCrop(28), step, *END])
    assert torch.equal(pixels(derived), pixels(CENTRE))


@pytest.mark.parametrize(("place", "step"), [(0, ImageOps.equalize), (3, lambda tensor: tensor[[2, 1, 0]])])
def test_a_users_step_that_draws_nothing_stays_with_a_warning(place, step):
    fixed = [*CENTRE[:place], step, *CENTRE[place:]]
    with pytest.warns(NbloaderWarning, match="keeps (equalize|<lambda>).*eval_transform"):
        derived = for_evaluation([v1.RandomVerticalFlip(), *fixed])
    assert torch.equal(pixels(derived), pixels(fixed))


def test_a_doubt_is_a_note_of_validation_until_its_transform_is_replaced(pets):
    steps = [v1.Resize((8, 8)), ImageOps.equalize, *END]
    with pytest.warns(NbloaderWarning, match="Validation keeps equalize") as caught:
        loaders = nbloader.load_splits(pets, transform=steps, val_fraction=0.2, num_workers=0)

    def warnings_of(split):
        return [note.text for note in loaders[split].notes if note.warning]

    assert (warnings_of("train"), warnings_of("val")) == ([], [str(each.message) for each in caught])
    loaders["val"].dataset.transform = v1.Compose(CENTRE)
    assert warnings_of("val") == []


@pytest.mark.parametrize(
    "training",
    [
        lambda image: image,
        [v1.Resize(8), v1.ToTensor(), v1.Lambda(lambda image: image * 2 - 1)],
        [v1.RandomChoice([v1.Resize(8), v1.RandomResizedCrop(8)]), v1.ToTensor()],
        [v2.ScaleJitter((8, 8)), *END],
        A.Compose([A.Resize(8, 8), A.Normalize(p=0.9)]),
        A.ReplayCompose([A.Resize(8, 8), A.HorizontalFlip(), A.Normalize()]),
    ],
    ids=range(6),
)
def test_where_they_cannot_be_read_an_error_asks(training):
    with pytest.raises(OptionError, match="eval_transform="):
        for_evaluation(training)


@pytest.mark.parametrize("name", PRESETS)
def test_each_preset_has_its_size_and_is_random_only_for_training(name):
    transform = preset(name, LoaderSpec(".", size=32))
    assert pixels(transform).shape == ((3, 72, 96) if name == "none" else (3, 32, 32))
    draws = {pixels(transform, seed).numpy().tobytes() for seed in range(6)}
    assert (len(draws) == 1) == (name in ("eval", "none"))
    assert for_evaluation(name) == (name if name in ("none", "letterbox") else "eval")
