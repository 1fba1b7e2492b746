"""Pretrained models' own preprocessing gives plain tensors, and is fused only where we know it."""

import pytest
import timm
import torch
import torchvision
from PIL import Image
from timm.data import create_transform
from torchvision import models
from torchvision.transforms import v2

import nbloader
from nbloader.transforms.compiler import CompiledTransform
from nbloader.transforms.presets import IMAGENET


def first_batch(folder, transform, **options):
    return next(iter(nbloader.load(folder, transform=transform, shuffle=False, batch_size=4, **options)))


def originals(folder):
    return [Image.open(path) for path in sorted(folder.glob("*/*.jpg"))[:4]]


@pytest.mark.parametrize(
    "transform",
    [
        models.ResNet50_Weights.DEFAULT.transforms(),
        models.EfficientNet_B1_Weights.IMAGENET1K_V1.transforms(),
        models.segmentation.FCN_ResNet50_Weights.DEFAULT.transforms(resize_size=40),
        models.detection.FasterRCNN_ResNet50_FPN_Weights.DEFAULT.transforms(),
        *(
            create_transform(size, interpolation="bicubic", crop_mode=mode)
            for size, mode in [(48, "center"), (48, "squash"), (48, "border"), ((32, 56), "center")]
        ),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_fixed_preprocessing_is_fused_whole_and_gives_the_librarys_pixels(transform, pets):
    assert CompiledTransform(transform).unfused == []
    images, _ = first_batch(pets, transform)
    theirs = torch.stack([transform(image) for image in originals(pets)])
    assert (type(images), images.shape) == (torch.Tensor, theirs.shape)
    assert 255 * min(IMAGENET[1]) * (images - theirs).abs().mean() < 0.5


@pytest.mark.parametrize("policy", ["rand-m9-mstd0.5-inc1", "original", None])
def test_timms_training_transform_is_fused_whole(policy, pets):
    transform = create_transform(32, is_training=True, auto_augment=policy, re_prob=0.25, re_mode="pixel")
    assert CompiledTransform(transform).unfused == []
    images, _ = first_batch(pets, transform)
    assert (images.shape, images.dtype) == ((4, 3, 32, 32), torch.float32)


@pytest.mark.parametrize(
    ("library", "transform", "step"),
    [
        (timm, create_transform(32, is_training=True, auto_augment="rand-m9"), "RandAugment"),
        (torchvision, [v2.RandomResizedCrop(32), v2.ColorJitter(0.2)], "ColorJitter"),
    ],
    ids=["timm", "torchvision"],
)
def test_a_version_that_is_not_tested_runs_as_it_is_and_the_notes_say_so(
    library, transform, step, monkeypatch
):
    monkeypatch.setattr(library, "__version__", "9.0.0")
    compiled = CompiledTransform(transform)
    assert step in compiled.unfused
    assert f"{library.__name__} 9.0.0" in compiled.notes[0].text


def test_known_steps_are_fused_after_a_step_that_is_not_known():
    compiled = CompiledTransform(
        [v2.Resize(16), lambda image: image, v2.ColorJitter(0.2), v2.RandomErasing()]
    )
    assert compiled.unfused == ["<lambda>"]


@pytest.fixture(scope="module")
def processor():
    from transformers import ViTImageProcessor

    return ViTImageProcessor(size={"height": 32, "width": 32})


def test_an_image_processor_gives_its_pixel_values(processor, pets):
    images, _ = first_batch(pets, processor, num_workers=0)
    theirs = processor(originals(pets), return_tensors="pt")["pixel_values"]
    assert type(images) is torch.Tensor
    assert images.equal(theirs)


def test_a_collate_fn_gets_what_the_processor_gave(processor, pets):
    samples = first_batch(pets, processor, num_workers=0, collate_fn=list)
    assert [type(features).__name__ for features, _ in samples] == ["BatchFeature"] * 4


def test_a_later_step_gets_what_the_processor_gave(processor, pets):
    steps = [processor, lambda features: torch.as_tensor(features["pixel_values"][0])[:, :8]]
    assert first_batch(pets, steps, num_workers=0)[0].shape == (4, 3, 8, 32)
