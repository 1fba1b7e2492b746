import pytest
import torch

import nbloader
from tests.support.cells import samples

StatefulDataLoader = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader


def build(workers):
    generator = torch.Generator().manual_seed(0)
    options = {"batch_size": 3, "shuffle": True, "num_workers": workers, "generator": generator}
    return nbloader.wrap(StatefulDataLoader(samples("key,image,index", 12), **options), fields="label")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("delivered", [0, 1, 3])
def test_a_state_counts_only_delivered_batches(delivered, workers):
    loader, resumed = build(workers), build(workers)
    batches = iter(loader)
    seen = [next(batches).tolist() for _ in range(delivered)]
    resumed.load_state_dict(loader.state_dict())
    rest = [batch.tolist() for batch in batches]
    assert [batch.tolist() for batch in resumed] == rest
    assert len(seen + rest) == 4


def test_a_state_saved_during_the_last_batch_resumes_with_a_whole_epoch():
    loader, resumed = build(0), build(0)
    for _ in loader:
        state = loader.state_dict()
    resumed.load_state_dict(state)
    assert sorted(torch.cat(list(resumed)).tolist()) == list(range(12))


class Stream(torch.utils.data.IterableDataset):
    """Its state is the very list that it goes on changing."""

    def __init__(self):
        self.left = list(range(6))

    def __iter__(self):
        while self.left:
            yield self.left.pop(0)

    def state_dict(self):
        return {"left": self.left}

    def load_state_dict(self, state):
        self.left = state["left"]


def test_a_state_is_safe_from_a_data_set_that_reads_on():
    loader, resumed = (nbloader.wrap(StatefulDataLoader(Stream(), batch_size=2)) for _ in range(2))
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    assert [batch.tolist() for batch in resumed] == [[2, 3], [4, 5]]
