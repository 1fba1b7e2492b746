"""Saved states."""

import json
from dataclasses import replace
from itertools import islice

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nbloader
from nbloader.errors import NbloaderWarning, StateError
from nbloader.loader.sampler import EpochSampler
from nbloader.loader.state import Position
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
        list(kind(range(count), True, 0, drop_last).plans(start, batch_size, drop_last)) for kind in kinds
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
    before = [plans[:steps] for plans in plans_of_ranks(count, world, Position(1, 2), batch_size, drop_last)]
    position = before[0][-1].position if before[0] else 0
    after = plans_of_ranks(count, new_world, Position(1, 2, position), batch_size, drop_last)
    for ranks in (before, after):
        assert len({tuple(len(plan.indices) for plan in plans) for plans in ranks}) == 1
    seen = [index for plans in before + after for index in real_indices(plans)]
    assert len(seen) == len(set(seen))
    assert count - len(seen) < (batch_size * new_world if drop_last else 1)


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("inner", [lambda loader: next(iter(loader)), list], ids=["peek", "evaluation"])
def test_a_pass_within_a_pass_leaves_the_outer_ones_state(pets, inner, wrapped):
    loader = nbloader.wrap(build(pets, seed=11)) if wrapped else build(pets, seed=11)
    outer = iter(loader)
    list(islice(outer, 2))
    state, keys = loader.state_dict(), loader.last_keys
    inner(loader)
    assert (loader.state_dict(), loader.last_keys, loader.end_of_dataloader) == (state, keys, False)
    assert by_key(resumed(pets, state)) == by_key(outer)


def test_the_state_is_that_of_the_pass_that_delivered_last(pets):
    def place():
        return loader.state_dict()["epoch"], loader.state_dict()["position"]

    loader = build(pets)
    first, second = iter(loader), iter(loader)
    next(first)
    next(second)
    assert place() == (1, 8)
    next(first)
    assert place() == (0, 16)
    del first  # the other has delivered one batch, so it was a peek
    assert place() == (0, 16)
    list(loader)
    assert place() == (3, 0)


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_lone_last_batch_does_not_come_again_after_a_break_at_the_end(pets, wrapped):
    loader = resumed(pets, stopped_after(pets, 3)[0])
    loader, counts = nbloader.wrap(loader) if wrapped else loader, []
    for _ in range(3):
        for count, _batch in enumerate(loader, 1):
            if loader.end_of_dataloader:
                counts.append(count)
                break
    assert counts == [1, 4, 4]


def test_one_peek_keeps_a_lone_last_batch(pets):
    state, rest, following = stopped_after(pets, 3)
    loader = resumed(pets, state)
    next(iter(loader))
    assert by_key(islice(loader, 1)) == rest and by_key(loader) == following


def test_resuming_a_sampler_with_its_own_generator_warns(pets, recwarn):
    def resume(generator):
        sampler = torch.utils.data.RandomSampler(range(30), generator=generator)
        loader = nbloader.Loader(build(pets).dataset, 4, sampler=sampler)
        loader.load_state_dict(loader.state_dict())

    resume(None)
    assert not recwarn.list
    with pytest.warns(NbloaderWarning, match="generator of its own"):
        resume(torch.Generator())


def test_a_released_state_opens_where_the_source_is_now_read_otherwise(pets):
    state, loader = stopped_after(pets, 1)[0], build(pets, limit=20)
    loader.dataset.index = replace(loader.dataset.index, is_corrected=True)
    with pytest.warns(NbloaderWarning, match="read as 30 samples.*now read as 20"):
        loader.load_state_dict(state)
    assert len(by_key(loader)) == 20
    other = build(pets, limit=10)
    other.dataset.index = replace(other.dataset.index, is_corrected=True)
    with pytest.raises(StateError, match="had 20 samples"):
        other.load_state_dict(loader.state_dict())


class CountingSampler(torch.utils.data.Sampler):
    """Counts its own epochs, as many samplers that people write do."""

    epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(torch.randperm(12, generator=torch.Generator().manual_seed(self.epoch)).tolist())


def test_a_sampler_that_resumes_in_another_order_is_said_and_a_restored_one_is_not(recwarn):
    saved, forgetful, restored = (nbloader.Loader(range(12), 3, sampler=CountingSampler()) for _ in range(3))
    assert sum(1 for _ in saved) == 4
    batches = iter(saved)
    next(batches)
    state = saved.state_dict()

    restored.load_state_dict(state)
    restored.sampler.epoch = 1
    assert restored.state_dict() == state
    assert [batch.tolist() for batch in restored] == [batch.tolist() for batch in batches]
    assert not recwarn.list
    forgetful.load_state_dict(state)
    with pytest.warns(NbloaderWarning, match="another order than in the saved run"):
        next(iter(forgetful))
