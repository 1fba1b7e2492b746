"""The memory cache keeps to its budget, yields, and is shared by folds."""

import multiprocessing
from types import SimpleNamespace

import pytest
from torch.utils.data import DataLoader

import nbloader
from nbloader import resources
from tests.support.batches import KEYED, by_key
from tests.support.stores import wait_for


@pytest.fixture
def free(monkeypatch):
    """A budget of 200,000 bytes, which holds about eight of the pets."""
    free = SimpleNamespace(bytes=3 * 200_000)
    monkeypatch.setattr(resources, "memory_budget", resources.MemoryBudget())
    monkeypatch.setattr(resources, "available_memory", lambda: free.bytes)
    return free


def build(source, **options):
    return nbloader.load(source, **{"size": 64, "seed": 0, "num_workers": 0, "fields": KEYED} | options)


def filled(source, **options):
    loader = build(source, **options)
    list(loader)
    return loader


def test_a_full_cache_keeps_a_fixed_part_and_is_given_back(pets, free):
    loader = filled(pets)
    list(loader), list(loader)
    cache = loader.dataset.memory
    assert 5 < len(cache) < 12 and cache.hits == 2 * len(cache) and cache.nbytes < 230_000
    del loader, cache
    assert resources.memory_budget.used == 0


def test_an_idle_cache_yields_to_the_one_in_use_and_back(pets, free):
    old = filled(pets)
    new = filled(pets)
    assert len(old.dataset.memory) == 0 and len(new.dataset.memory) > 5
    list(old), list(old)
    assert len(old.dataset.memory) > 5 and resources.memory_budget.used < 230_000


def test_training_and_validation_do_not_evict_each_other(pets, free):
    train, val = nbloader.load_splits(pets, val_fraction=0.3, size=64, num_workers=0).values()
    for _ in range(3):
        list(train), list(val)
    assert train.dataset.memory.hits == 2 * len(train.dataset.memory) > 10


def test_closing_frees_it_and_a_later_pass_fills_it_again(pets, free):
    loader = filled(pets)
    loader.close()
    assert resources.memory_budget.used == 0
    list(loader)
    assert len(loader.dataset.memory) > 5


def test_it_gives_memory_back_between_passes_when_little_is_left(pets, free):
    loader, fresh = filled(pets), filled(pets, cache="off")
    free.bytes = 90_000
    wait_for(lambda: loader.dataset.memory.nbytes < 120_000)
    free.bytes = 200_000
    assert by_key(loader) == by_key(fresh) and 0 < loader.dataset.memory.nbytes < 130_000


def test_ranks_take_their_share(pets, free, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert 90_000 < filled(pets).dataset.memory.nbytes < 130_000


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("world", [1, 2])
def test_a_forked_process_fills_it_only_as_a_rank(pets, free, monkeypatch, world):
    loader, context = build(pets), multiprocessing.get_context("fork")
    held = context.Value("q")

    def train():
        monkeypatch.setenv("WORLD_SIZE", str(world))
        list(loader)
        held.value = loader.dataset.memory.nbytes + 1

    rank = context.Process(target=train)
    rank.start()
    rank.join()
    assert held.value == 1 if world == 1 else 90_000 < held.value < 130_000


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_stock_loaders_workers_fill_none_even_in_a_rank(pets, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    dataset = build(pets).dataset
    stock = DataLoader(dataset, 30, num_workers=1, collate_fn=lambda items: len(dataset.memory))
    assert list(stock) == [0]


def test_folds_share_one_cache_which_the_last_to_close_frees(pets):
    options = {"size": 64, "seed": 0, "fields": KEYED, "folds": 5}
    folds = [nbloader.load_splits(pets, fold=fold, **options) for fold in range(5)]
    loaders = [loader for fold in folds for loader in fold.values()]
    delivered = [by_key(loader) for loader in loaders]
    cache = loaders[0].dataset.memory
    assert len(cache) == 30 == sum(fold["train"].dataset.index.store.stats.reads for fold in folds)
    assert delivered[6] == by_key(nbloader.load(pets, fold=3, split="train", cache="off", **options))
    for loader in loaders:
        assert len(cache) == 30
        loader.close()
    assert cache.nbytes == len(cache) == 0
