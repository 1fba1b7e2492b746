import pickle
import random
from itertools import islice

import numpy as np
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, SequentialSampler, TensorDataset

import nbloader
from nbloader import wrap
from nbloader.delivery.batches import roles_in
from nbloader.errors import BatchError, OptionError
from tests.support.cells import loader_of, plain, samples

IMAGES = torch.stack(samples("image")[:3])
LABELS = torch.tensor([0, 1, 0])
KEYS = ("0.jpg", "1.jpg", "2.jpg")


@pytest.mark.parametrize(
    ("form", "fields", "expected"),
    [
        ("key,image", "image", IMAGES),
        ("key,image", ["image"], [IMAGES]),
        ("key,image", ("image", "key"), [IMAGES, KEYS]),
        ("key,image", (1, 0), [IMAGES, KEYS]),
        ("key,image", -1, IMAGES),
        ("label,key,image", ("image", "label"), [IMAGES, LABELS]),
        (
            "image,label,key",
            {"pixel_values": "image", "labels": 1},
            {"pixel_values": IMAGES, "labels": LABELS},
        ),
        ("{key,label,image}", ("image", "label"), (IMAGES, LABELS)),
        ("{key,image,mask}", "image", IMAGES),
        ("image,label,key", None, [IMAGES, LABELS, KEYS]),
    ],
)
def test_fields_are_found_by_role_position_or_name(form, fields, expected):
    loader = wrap(loader_of(form), fields=fields)
    assert plain(next(iter(loader))) == plain(expected)
    assert loader.last_keys == list(KEYS)


@pytest.mark.parametrize(
    ("batch", "roles"),
    [
        (IMAGES, {(): "image"}),
        ([KEYS, [IMAGES, LABELS]], {(0,): "key", (1, 0): "image", (1, 1): "label"}),
        ((list(IMAGES), [{"masks": IMAGES}]), {(0,): "image", (1,): "label"}),
        ((IMAGES[0], 3, "a.jpg"), {(0,): "image", (1,): "label", (2,): "key"}),
    ],
)
def test_roles_of_nested_listed_and_unbatched_parts(batch, roles):
    assert roles_in(batch) == roles


@pytest.mark.parametrize(
    ("form", "fields", "message"),
    [
        ("key,image", ("image", "label"), "No parts of this loader's batch could be the label."),
        ("key,image,mask", "image", "2 parts of this loader's batch could be the image."),
        ("key,image", 2, "no position 2"),
        ("key,image", "imgae", "Did you mean 'image'?"),
    ],
)
def test_a_field_that_cannot_be_found_shows_the_batch(form, fields, message):
    with pytest.raises(BatchError) as caught:
        next(iter(wrap(loader_of(form), fields=fields)))
    assert message in str(caught.value)
    assert "The batch is (3 × str, float32[3, 3, 2, 2]" in str(caught.value)


@pytest.mark.parametrize(
    ("loader", "options", "message"),
    [
        (TensorDataset(IMAGES), {}, r"DataLoader\(dataset"),
        ("s3://bucket", {}, "takes a loader, not a str"),
        ([], {"fields": ()}, "fields must be"),
        ([], {"fields": 1.5}, "fields must be"),
        ([], {"device": "gpu"}, "device must be"),
        ([], {"device": "cuda:99"}, "no device"),
        ([], {"batch_transform": "mixup"}, "must be a function"),
    ],
)
def test_bad_arguments_are_refused_at_once(loader, options, message):
    with pytest.raises(OptionError, match=message):
        wrap(loader, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True, "drop_last": True, "batch_size": 4},
        {"batch_size": None},
        {"batch_size": 1, "batch_sampler": [[0, 5], [2]]},
        {"num_workers": 1, "persistent_workers": True},
    ],
)
def test_it_stands_in_for_the_loader(options):
    bare = loader_of("image,label", **options)
    bare.classes = ["a", "b"]
    loader = wrap(bare)
    assert isinstance(loader, DataLoader)
    assert not hasattr(loader, "state_dict")
    assert len(loader) == len(iter(loader)) == len(bare)
    for name in ("dataset", "sampler", "batch_sampler", "batch_size", "drop_last", "num_workers", "classes"):
        assert getattr(loader, name) is getattr(bare, name)
    passes = []
    for each in (bare, loader):
        torch.manual_seed(0)
        passes.append(plain([list(each), list(each)]))
    assert passes[0] == passes[1]


def test_any_iterable_of_batches_can_be_wrapped():
    assert plain(list(wrap([(KEYS, IMAGES)], fields="image"))) == plain([IMAGES])
    assert list(wrap([])) == []


def test_worker_settings_reach_the_loader():
    bare = loader_of("image")
    wrap(bare).worker_init_fn = random.seed
    assert bare.worker_init_fn is random.seed


def doubled(images, labels):
    return images * 2, labels


@pytest.mark.parametrize("as_type", [lambda loader: DataLoader, type])
def test_its_options_survive_rebuilding_and_apply_once(as_type):
    loader = wrap(loader_of("key,label,image"), fields=("image", "label"), batch_transform=doubled)
    loader = pickle.loads(pickle.dumps(loader))
    batch_sampler = BatchSampler(SequentialSampler(range(3)), 3, False)
    rebuilt = as_type(loader)(loader.dataset, batch_sampler=batch_sampler, collate_fn=loader.collate_fn)
    assert plain(list(rebuilt)) == plain([(IMAGES * 2, LABELS)]) == plain(list(loader)[:1])


def test_a_wrapped_loader_of_ours_keeps_its_keys_and_position(pets):
    def build():
        return wrap(nbloader.load(pets, size=16, batch_size=8, seed=1), fields="image", device="meta")

    def keys_of(loader):
        return [loader.last_keys for _ in loader]

    whole, first, second = keys_of(build()), build(), build()
    next(batches := iter(first)), next(batches)
    assert first.last_keys == whole[1]
    second.load_state_dict(first.state_dict())
    assert keys_of(second) == whole[2:]


def resumable(pets, with_sampler, **options):
    loader = nbloader.load(pets, size=8, batch_size=8, seed=1, fields="index", **options)
    return nbloader.Loader(loader.dataset, 8, sampler=range(30)) if with_sampler else loader


@pytest.mark.parametrize("passed", [1, 2, 3])
@pytest.mark.parametrize("with_sampler", [False, True])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("wrappers", [0, 1, 2])
def test_a_peek_spends_no_restored_position_however_far_it_looks_ahead(
    pets, wrappers, on_error, with_sampler, passed
):
    unbroken, loader = (resumable(pets, with_sampler, on_error=on_error) for _ in range(2))
    batches = iter(unbroken)
    list(islice(batches, passed))
    for _ in range(wrappers):
        loader = wrap(loader, device="meta")
    loader.load_state_dict(state := unbroken.state_dict())
    next(iter(loader))
    assert loader.state_dict() == state
    assert [loader.last_keys for _ in loader] == [unbroken.last_keys for _ in batches]


def test_a_wrapped_loader_of_ours_is_never_ahead_of_the_loop(pets):
    inner = resumable(pets, False, distributed=True)
    loader = wrap(inner, device="meta")
    next(iter(loader))
    assert inner.sampler.epoch == 0
    places = [(inner.state_dict()["position"], inner.last_keys == loader.last_keys) for _ in loader]
    assert places == [(8, True), (16, True), (24, True), (0, True)]


def test_a_batch_transform_around_a_loader_of_ours_is_seeded_with_draws_of_its_own(pets):
    def draws():
        inner = resumable(pets, False, batch_transform=lambda _: (random.random(),))
        return list(wrap(inner, batch_transform=lambda first: (first, random.random())))

    assert draws() == draws() and len({draw for pair in draws() for draw in pair}) == 8


def test_a_loader_of_ours_that_has_no_position_can_be_wrapped():
    loader = wrap(nbloader.Loader(range(3), batch_size=None), device="meta")
    assert list(loader) == [0, 1, 2]


def refilled():
    """Batches 0 to 3, all in the same tensor, array, list and dict."""
    batch = {"x": torch.zeros(2), "y": np.zeros(2), "keys": []}
    for number in range(4):
        batch["x"][:], batch["y"][:], batch["keys"][:] = number, number, [str(number)]
        yield batch


def test_a_loader_that_refills_one_buffer_gives_the_right_values():
    seen = [(int(each["x"][0]), int(each["y"][0]), each["keys"][0]) for each in nbloader.wrap(refilled())]
    assert seen == [(number, number, str(number)) for number in range(4)]
    buffer = torch.zeros(1)
    loader = torch.utils.data.DataLoader(range(4), collate_fn=lambda numbers: buffer.fill_(numbers[0]))
    assert [int(each) for each in nbloader.wrap(loader)] == [0, 1, 2, 3]


def test_it_goes_on_after_an_error_as_torch_does():
    batches = iter(nbloader.wrap(torch.utils.data.DataLoader(range(3), collate_fn=lambda n: 6 // (n[0] - 1))))
    assert next(batches) == -6
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert list(batches) == [6]


def test_a_batch_class_that_is_refilled_gives_the_right_values():
    class OwnBatch:
        def __init__(self):
            self.images = torch.zeros(1)

    def batches():
        batch = OwnBatch()
        for number in range(4):
            batch.images.fill_(number)
            yield batch

    assert [batch.images.item() for batch in wrap(batches())] == [0, 1, 2, 3]
