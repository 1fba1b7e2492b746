import pytest
import torch

import nbloader
from nbloader.notebook.hints import hint_for
from tests.support.cells import loader_of, run_cells

ON, WRAP = "Run %autowrap on and", "nbloader.wrap(loader, fields="
MODEL = {"model": torch.nn.Conv2d(3, 1, 1), "loss": torch.nn.functional.cross_entropy}


def hint(cell, loader, is_on=False):
    error = run_cells(cell, loader=loader, **MODEL).error
    assert error is not None
    return hint_for(error, is_on)


@pytest.mark.parametrize(
    ("form", "cell", "fixes"),
    [
        ("key,image", "for x in loader: x.to(device)", ["is (key, image)", ON, WRAP + '"image")']),
        ("key,image", "bar = tqdm(loader)\nfor x in bar: x.to(device)", [ON]),
        (
            "key,image",
            "def f(b):\n  for i, x in enumerate(logger.log_every(b, 1)): x.cuda()\nf(loader)",
            [ON],
        ),
        ("key,image", "for x, _ in loader: x.to(device)", [ON, WRAP + '("image", "key"))']),
        ("key,image", "for x in loader: model(x)", ["%autowrap on --fields image "]),
        ("key,image", "for x in loader:\n  if device: x.to(device)", ["--fields image "]),
        ("key,image", "x = next(iter(loader))\nx.shape", ["--fields image "]),
        ("image,label,key", "for x, y in loader: pass", ["more parts than the 2", ON]),
        ("image,label,key", "for batch in loader:\n  x, y = batch", ["--fields image,label"]),
        ("image,label,key", "for b in loader:\n  *x, y = b\n  y.to(device)", ["file names", "image,label"]),
        ("image,label,key", "for b in loader:\n  *x, y = b\n  loss(x[0], y)", ["file names", "image,label"]),
    ],
)
def test_a_failure_on_the_batch_gets_its_fix(form, cell, fixes):
    said = hint(cell, loader_of(form))
    assert all(fix in said for fix in fixes), said


@pytest.mark.parametrize(
    "cell",
    [
        "[].to(device)",
        "for x, y in loader: [x].to(device)",
        "for x, y in loader:\n  a, b = 1, 2, 3",
        "for batch in loader: batch.no_such_method()",
        "for batch in loader: len(batch[0], [])",
        "for x, y in loader: 1 / 0",
        "for x, y, names in loader: pass",
        "for x in [[1]]: x.to(device)",
    ],
)
def test_other_failures_get_no_hint(cell):
    assert hint(cell, loader_of("image,label")) is None


def test_the_hint_names_the_loader_as_the_cell_does():
    said = hint("def f(batches):\n  for x in batches: x.cuda()\nf(loader)", loader_of("key,image"))
    assert "loader = nbloader.wrap(loader," in said


def test_with_autowrap_on_the_hint_is_the_flag():
    assert "--fields image " in hint("for x in loader: x.to(device)", loader_of("key,image"), is_on=True)


def test_for_our_loader_the_hint_is_its_flag(pets):
    loader = nbloader.load(pets, size=16)
    assert "Load it with --fields image " in hint("for x in loader: model(x)", loader)
    assert "--fields image,label,key" in hint("for x, y, names in loader: pass", loader)
