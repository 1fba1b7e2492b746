"""A step's own generators follow the sample's seed, as the global ones do."""

import random
from collections import Counter
from functools import partial

import albumentations as A
import numpy as np
import pytest
import torch
from PIL import Image
from torchvision import transforms as v1

import nbloader
from nbloader.decode.image import EncodedImage
from tests.support.images import encoded, textured
from tests.support.samples import CompiledTransform

IMAGE = EncodedImage("a.png", encoded(textured(0, (16, 12)), "PNG"))
BRIGHTEN = A.Compose([A.RandomBrightnessContrast(p=1)], seed=137)
NUMPY, LEGACY, PYTHON = np.random.default_rng(0), np.random.RandomState(0), random.Random(0)


class Wrapper:
    def __init__(self, augment):
        self.augment = augment

    def __call__(self, image):
        return Image.fromarray(self.augment(image=np.array(image))["image"])


class Turner:
    rng = np.random.default_rng(1)

    def turn(self, image):
        return image.rotate(self.rng.uniform(0, 360))


def turn(image, generator):
    return image.rotate(360 * torch.rand((), generator=generator).item())


STEPS = {
    "a wrapper": Wrapper(BRIGHTEN),
    "a global": lambda image: Image.fromarray(BRIGHTEN(image=np.array(image))["image"]),
    "on_array": nbloader.on_array(lambda array: BRIGHTEN(image=array)["image"]),
    "a class attribute": Turner().turn,
    "a partial": partial(turn, generator=torch.Generator()),
    "a Lambda": v1.RandomApply([v1.Lambda(lambda image: image.rotate(NUMPY.uniform(0, 360)))], p=1),
    "inner code": lambda image: image.rotate(sum(LEGACY.uniform(0, 180) for _ in range(2))),
    "a default": lambda image, rng=PYTHON: image.rotate(rng.uniform(0, 360)),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_draws_follow_the_seed_alone(step):
    first, other, again = (CompiledTransform(step).run(IMAGE, seed)[0] for seed in (1, 2, 1))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_a_generator_that_other_code_shares_is_left_as_it_was():
    shared = np.random.default_rng(5)
    CompiledTransform(lambda image: image.rotate(shared.uniform(0, 360))).run(IMAGE, 0)
    assert shared.random() == np.random.default_rng(5).random()


@pytest.mark.parametrize("wrap", [lambda augment: augment, Wrapper], ids=["bare", "wrapped"])
def test_the_steps_of_an_albumentations_compose_draw_independently(wrap):
    dot = Image.new("RGB", (2, 2))
    dot.putpixel((0, 0), (255, 255, 255))
    image = EncodedImage("dot.png", encoded(dot, "PNG"))
    flips = CompiledTransform(wrap(A.Compose([A.HorizontalFlip(), A.VerticalFlip()])))
    corners = Counter(int(flips.run(image, seed)[0][0].argmax()) for seed in range(200))
    assert all(30 < corners[corner] < 70 for corner in range(4))


def test_a_step_that_holds_what_cannot_be_searched_or_seeded_still_runs():
    class Settings:
        __slots__ = ()

        def __getattr__(self, name):
            return {"angle": 90}[name]

    held = Settings(), np.random.RandomState(np.random.PCG64(0))
    turned = CompiledTransform(lambda image: image.rotate(held[0].angle, expand=True)).run(IMAGE, 0)[0]
    assert turned.shape == (3, 16, 12)
