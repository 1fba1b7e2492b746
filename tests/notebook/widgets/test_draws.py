import pytest
import torch
from torchvision import transforms as v1
from torchvision.transforms import v2

from nbloader.notebook.widgets.studio.catalogue import STEP_TYPES
from nbloader.notebook.widgets.studio.draws import SteadyDraws, is_contained


def steps_of(library):
    sized = {name: {"size": 24} for name in ("RandomResizedCrop", "RandomCrop", "CenterCrop", "Resize")}
    return [
        *(getattr(library, name)(**kind.first, **sized.get(name, {})) for name, kind in STEP_TYPES.items()),
        library.RandomErasing(1, value="random"),
        library.RandomApply([library.AutoAugment(), library.RandomInvert(), library.RandomEqualize()]),
        library.RandomApply([library.RandomPosterize(3), library.RandomAdjustSharpness(2)]),
        library.RandomAutocontrast(),
    ]


@pytest.mark.parametrize(
    "step", [*steps_of(v1), *steps_of(v2), v2.RandomZoomOut()], ids=lambda step: type(step).__name__
)
def test_a_contained_step_repeats_itself_and_leaves_the_global_generator_alone(step):
    image, state = torch.arange(3 * 32 * 32).reshape(3, 32, 32).byte(), torch.get_rng_state()
    assert is_contained(step)
    with SteadyDraws() as draws:
        for seed in range(8):
            first, second = (draws.reseed(seed) or step(image) for _ in range(2))
            assert torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), state)


def test_other_steps_are_not_taken_for_contained():
    others = [v1.RandomChoice([v1.Pad(1)]), v2.AugMix(), v2.GaussianNoise(), v2.RandomApply([v2.Lambda(abs)])]
    assert not any(map(is_contained, others))


def test_whole_numbers_are_even_and_independent():
    image, corners = torch.arange(16).reshape(1, 4, 4), []
    with SteadyDraws() as draws:
        for seed in range(900):
            draws.reseed(seed)
            corners.append(int(v2.RandomCrop(2)(image)[0, 0, 0]))
    assert set(corners) == {0, 1, 2, 4, 5, 6, 8, 9, 10}
    assert all(65 < corners.count(corner) < 135 for corner in set(corners))
