"""Fused steps do what torchvision's do, and nothing is fused on a guess."""

import io

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torchvision import transforms as v1
from torchvision.transforms import InterpolationMode, v2

from nbloader.decode.image import DecodeOptions, EncodedImage
from nbloader.errors import TransformError
from nbloader.options.spec import LoaderSpec
from nbloader.randomness import Rng, mix
from nbloader.transforms.builders import Context
from nbloader.transforms.presets import IMAGENET, preset
from nbloader.transforms.table import operations_for
from tests.support.images import encoded, textured
from tests.support.samples import CompiledTransform

TO_FLOAT = [v2.ToImage(), v2.ToDtype(torch.float32, scale=True)]
lengths = st.integers(8, 90)
filters = st.sampled_from([InterpolationMode.BILINEAR, InterpolationMode.BICUBIC])


def fixed_steps(library):
    return st.one_of(
        st.builds(library.Resize, lengths | st.tuples(lengths, lengths), filters),
        st.builds(library.CenterCrop, lengths | st.tuples(lengths, lengths)),
        st.builds(library.RandomHorizontalFlip, st.sampled_from([0, 1])),
        st.builds(library.RandomVerticalFlip, st.sampled_from([0, 1])),
    )


@settings(max_examples=150)
@given(st.lists(fixed_steps(v1) | fixed_steps(v2), max_size=4), st.tuples(lengths, lengths))
def test_any_chain_of_fixed_steps_matches_torchvision(steps, size):
    image = textured(0, size)
    transform = v1.Compose([*steps, v1.ToTensor()])
    pipeline = CompiledTransform(transform)
    ours, theirs = pipeline.run(EncodedImage("a.png", encoded(image, "PNG")), 0)[0], transform(image)
    assert not pipeline.unfused
    assert ours.shape == theirs.shape and ours.is_contiguous()
    assert 255 * (ours - theirs).abs().max() <= 3.01


@pytest.mark.parametrize(
    "steps",
    [
        [v1.ToTensor(), v1.Normalize(*IMAGENET)],
        [v1.ToTensor(), v1.Normalize(torch.tensor([0.5]), torch.tensor([0.25]), inplace=True)],
        [v1.PILToTensor(), v1.ConvertImageDtype(torch.float32), v1.Normalize(0.5, 0.5)],
        [*TO_FLOAT, v2.Normalize(*IMAGENET), v2.ToPureTensor()],
        [v2.ToImage(), v2.CenterCrop(20), v2.ToDtype(torch.float32, scale=True)],
        [v2.PILToTensor(), v2.CenterCrop(20)],
    ],
    ids=str,
)
def test_each_way_to_a_tensor_is_fused_and_gives_torchvisions_values(steps):
    image, pipeline = textured(0), CompiledTransform(v1.Compose(steps))
    ours, theirs = pipeline.run(EncodedImage("a.png", encoded(image, "PNG")), 0)[0], v1.Compose(steps)(image)
    assert not pipeline.unfused
    assert type(ours) is torch.Tensor and ours.dtype == theirs.dtype
    assert torch.allclose(ours, theirs, atol=1e-5)


class MyCrop(v1.CenterCrop):
    pass


@pytest.mark.parametrize(
    "step",
    [
        MyCrop(8),
        v1.Resize(8, InterpolationMode.NEAREST),
        v2.Resize(8, InterpolationMode.LANCZOS),
        v2.Resize(8, max_size=9),
        v1.Pad(-2),
        v2.RandomRotation(9, expand=True, center=(1, 2)),
        v2.RandomApply([v2.ColorJitter(0.1), MyCrop(8)]),
        v2.ToDtype(torch.float32),
    ],
    ids=str,
)
def test_subclasses_and_unusual_settings_are_left_to_torchvision(step):
    pipeline = CompiledTransform([v2.RandomHorizontalFlip(), step, v2.CenterCrop(4), v1.ToTensor()])
    assert pipeline.fused == ["RandomHorizontalFlip", "CenterCrop", "ToTensor"]
    assert pipeline.unfused == [type(step).__name__]


def test_a_resize_without_antialiasing_is_not_fused_on_tensors():
    assert CompiledTransform([v2.ToImage(), v2.Resize(8, antialias=False)]).unfused == ["Resize"]


def test_the_rest_runs_on_the_small_image():
    given = []
    CompiledTransform([v2.Resize((8, 9)), lambda image: given.append(image) or image]).run(
        EncodedImage("a", encoded(textured(0))), 0
    )
    assert (given[0].size, given[0].mode) == ((9, 8), "RGB")


def test_exact_runs_torchvision_on_pillow_with_its_own_draws():
    data = encoded(textured(0, (900, 700)))
    transform = preset("train", LoaderSpec(".", size=32))
    pipeline = CompiledTransform(transform, exact=True)
    torch.manual_seed(3)
    ours = pipeline.run(EncodedImage("a", data, DecodeOptions(exact=True)), None)[0]
    torch.manual_seed(3)
    assert torch.equal(ours, transform(Image.open(io.BytesIO(data)))) and not pipeline.fused


class Recorder:
    """Stands for a canvas, and notes the crop."""

    def __init__(self, width, height):
        self.width, self.height = width, height

    def crop(self, left, top, width, height):
        self.box = top, left, height, width

    def resize(self, *_):
        pass


def largest_gap(ours, theirs):
    """The Kolmogorov-Smirnov statistic."""
    points = np.concatenate([ours, theirs])
    below = [np.searchsorted(np.sort(sample), points, "right") / len(sample) for sample in (ours, theirs)]
    return np.abs(below[0] - below[1]).max()


@pytest.mark.parametrize(
    ("size", "scale"),
    [((500, 375), (0.08, 1)), ((33, 47), (0.2, 1)), ((900, 120), (0.08, 1)), ((60, 400), (0.9, 1))],
)
def test_random_resized_crops_have_torchvisions_distribution(size, scale):
    step, canvas, ours = v1.RandomResizedCrop(8, scale), Recorder(*size), []
    for seed in range(3000):
        operations_for(step, Context())[0](canvas, Rng(mix(seed)))
        ours.append(canvas.box)
    torch.manual_seed(0)
    theirs = [
        step.get_params(torch.empty(3, *size[::-1], device="meta"), scale, step.ratio) for _ in range(3000)
    ]
    for measure in (*np.eye(4), (0, 0, 1, -1), (0, 1, 0, 1)):
        assert largest_gap(np.dot(ours, measure), np.dot(theirs, measure)) < 0.05  # 1 in 1,000 by chance


@pytest.mark.parametrize("library", [v1, v2])
def test_a_padded_random_crop_reaches_every_place_and_flips_are_fair(library):
    dot = Image.new("RGB", (3, 3))
    dot.putpixel((1, 1), (255, 255, 255))
    picture, crop = (
        EncodedImage("a", encoded(dot, "PNG")),
        CompiledTransform(library.RandomCrop(3, padding=1)),
    )
    assert {int(crop.run(picture, seed)[0][0].argmax()) for seed in range(100)} == set(range(9))

    picture, flip = (
        EncodedImage("a", encoded(textured(0, (4, 4)), "PNG")),
        CompiledTransform(library.RandomHorizontalFlip(0.25)),
    )
    plain = CompiledTransform([]).run(picture, 0)[0]
    assert 210 < sum(not torch.equal(flip.run(picture, seed)[0], plain) for seed in range(1000)) < 290


def test_a_crop_that_does_not_fit_names_the_step_and_the_file():
    with pytest.raises(TransformError, match=r"(?s)RandomCrop, failed on a.jpg.*96×72.*pad_if_needed"):
        CompiledTransform(v1.RandomCrop(100)).run(EncodedImage("a.jpg", encoded(textured(0))), 0)


def test_the_eval_preset_is_within_half_a_level_of_torchvision(photos):
    theirs = v1.Compose([v1.Resize(256), v1.CenterCrop(224), v1.ToTensor()])
    ours = CompiledTransform(preset("eval", LoaderSpec(".", normalize="none")))
    differences = [
        (ours.run(EncodedImage("a", path.read_bytes()), 0)[0] - theirs(Image.open(path).convert("RGB")))
        .abs()
        .mean()
        for path in sorted(photos.glob("*/*.jpg"))[::8]
    ]
    assert 255 * np.mean(differences) < 0.5
