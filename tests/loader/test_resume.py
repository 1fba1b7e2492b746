"""Saved states."""

import json
from itertools import islice

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from nbloader.loader.clock import Place
from nbloader.loader.plans import own_plans

import nbloader
from nbloader.errors import StateError
from nbloader.loader.sampler import EpochSampler
from tests.support.batches import KEYED, by_key
from tests.support.images import write_classes


def build(source, **options):
    return nbloader.load(source, **{"size": 8, "batch_size": 8, "fields": KEYED} | options)


def resumed(source, state, **options):
    loader = build(source, **options)
    loader.load_state_dict(json.loads(json.dumps(state)))
    return loader


def stopped_after(source, batches):
    """The state, the rest of the epoch and the whole next one."""
    loader = build(source, seed=11)
    unbroken = iter(loader)
    list(islice(unbroken, batches))
    return loader.state_dict(), by_key(unbroken), by_key(loader)


@pytest.mark.parametrize("batches", [0, 1, 3, 4])
def test_a_state_gives_the_same_remaining_pixels(pets, batches):
    state, rest, following = stopped_after(pets, batches)
    loader = resumed(pets, state, num_workers=1, batch_size=5)
    assert loader.state_dict() == state and len(json.dumps(state)) < 1000
    assert [by_key(loader) for _ in range(1 + bool(rest))] == ([rest, following] if rest else [following])


def test_resuming_reads_nothing_that_was_passed(pets):
    loader = resumed(pets, stopped_after(pets, 3)[0])
    list(loader)
    assert loader.dataset.index.store.stats.reads == 6


def test_a_state_saved_after_a_break_is_in_mid_epoch_though_the_loader_moves_on(pets):
    state, _, following = stopped_after(pets, 2)
    loader = build(pets, seed=11)
    list(islice(loader, 2))
    assert loader.state_dict() == state and by_key(loader) == following


def test_peeks_previews_and_set_epoch_keep_a_restored_position(pets):
    state, rest, following = stopped_after(pets, 1)
    loader = resumed(pets, state)
    next(iter(loader))
    loader.sample_batch(3)
    loader.measure(1)
    assert loader.state_dict() == state
    loader.sampler.set_epoch(0)
    assert by_key(loader) == rest

    loader = resumed(pets, state)
    loader.sampler.set_epoch(1)
    assert by_key(loader) == following


@pytest.mark.parametrize(("distributed", "epoch"), [(False, 1), (True, 0)])
def test_a_peek_spends_an_epoch_unless_ranks_must_agree(pets, distributed, epoch):
    loader = build(pets, distributed=distributed)
    next(iter(loader))
    assert loader.sampler.epoch == epoch
    list(islice(loader, 2))
    assert loader.sampler.epoch == epoch + 1


def test_a_state_of_version_1_opens(tmp_path):
    for name in "abcdef":
        (tmp_path / f"{name}.ppm").write_bytes(b"P6 1 1 255 abc")
    state = {
        "version": 1,
        "data": "8fc8f49050a2343a",
        "samples": 6,
        "order": "shuffled",
        "seed": 7,
        "epoch": 3,
        "position": 2,
        "check": 2982965055,
    }
    assert list(*resumed(tmp_path, state, fields="key")) == ["c.ppm", "b.ppm", "d.ppm", "f.ppm"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda state: None, "not what a loader's state_dict"),
        (lambda state: {"model": state}, "not what a loader's state_dict"),
        (lambda state: state | {"version": 2}, "version 2.*Upgrade"),
        (lambda state: state | {"position": 9}, "damaged.*checksum"),
        (lambda state: state | {"epoch": "0"}, "damaged: its epoch"),
        (lambda state: {name: state[name] for name in state if name != "seed"}, "seed is missing"),
    ],
)
def test_a_damaged_state_is_refused_with_the_reason(pets, change, reason):
    with pytest.raises(StateError, match=reason):
        resumed(pets, change(stopped_after(pets, 1)[0]))


def test_the_state_of_other_data_is_refused_but_the_same_data_may_have_moved(pets, pets_in_s3, tmp_path):
    state, rest, _ = stopped_after(pets, 1)
    assert by_key(resumed(pets_in_s3, state)) == rest
    with pytest.raises(StateError, match="had 30 samples, and this loader has 20"):
        resumed(pets, state, limit=20)
    with pytest.raises(StateError, match="names or sizes differ"):
        resumed(write_classes(tmp_path, {"a": 15, "b": 15}), state)
    with pytest.raises(StateError, match="shuffle=True"):
        resumed(pets, state, shuffle=False)


def plans_of_ranks(count, world, start, batch_size, drop_last):
    kinds = [type("Rank", (EpochSampler,), {"rank": rank, "num_replicas": world}) for rank in range(world)]
    return [
        list(own_plans(kind(range(count), True, 0, drop_last), start, batch_size, drop_last))
        for kind in kinds
    ]


def real_indices(plans):
    return [index for plan in plans for index in plan.indices[: len(plan.indices) - plan.padding]]


@settings(max_examples=200)
@given(
    st.integers(1, 60),
    st.integers(1, 5),
    st.integers(1, 5),
    st.integers(1, 7),
    st.integers(0, 9),
    st.booleans(),
)
def test_ranks_stay_level_and_see_each_sample_once_across_a_change_of_world_size(
    count, world, new_world, batch_size, steps, drop_last
):
    before = [plans[:steps] for plans in plans_of_ranks(count, world, Place(1, 2), batch_size, drop_last)]
    position = before[0][-1].position if before[0] else 0
    after = plans_of_ranks(count, new_world, Place(1, 2, position), batch_size, drop_last)
    for ranks in (before, after):
        assert len({tuple(len(plan.indices) for plan in plans) for plans in ranks}) == 1
    seen = [index for plans in before + after for index in real_indices(plans)]
    assert len(seen) == len(set(seen))
    assert count - len(seen) < (batch_size * new_world if drop_last else 1)
