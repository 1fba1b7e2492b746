"""A loader's magic line and Python call must each give its options back."""

import sys
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchvision.transforms import v2

from nbloader import NbloaderError
from nbloader.notebook.magics.load import load_dataset
from nbloader.options import kinds
from nbloader.options.serialize import to_code, to_magic
from nbloader.options.spec import FIELDS, OPTIONS, LoaderSpec

AWKWARD = [
    "--name",
    "#",
    "{x}",
    "$HOME",
    "a b",
    "it's",
    '"',
    "a,b",
    "a=b",
    "C:\\x",
    "None",
    "1",
    "true",
    "x?",
    "=1",
]
texts = (st.text(min_size=1, max_size=8) | st.sampled_from(AWKWARD)).filter(str.strip)
names = st.lists(texts, min_size=1, max_size=3, unique=True)
fields = st.sampled_from(FIELDS)
triples = st.tuples(*[st.floats(0.001, 10)] * 3)


def values(kind):
    words = st.sampled_from(kind.words) if kind.words else st.nothing()
    by_kind = {
        kinds.Switch: st.booleans(),
        kinds.Whole: st.integers(1, 2**40),
        kinds.ByteSize: st.integers(1, 2**40),
        kinds.Number: st.floats(0.001, 0.999),
        kinds.Text: texts,
        kinds.NameOrNames: texts | names,
        kinds.Names: names,
        kinds.Fields: fields | st.lists(fields, min_size=1) | st.dictionaries(texts, fields, min_size=1),
        kinds.Normalization: st.tuples(triples, triples),
        kinds.Device: st.just("cuda:1"),
    }
    return words | next((each for base, each in by_kind.items() if isinstance(kind, base)), st.nothing())


strategies = {name: values(option.kind) for name, option in OPTIONS.items()}
strategies["endpoint"] = st.just("http://127.0.0.1:9000")
strategies = {name: strategy for name, strategy in strategies.items() if not strategy.is_empty}
specs = st.builds(LoaderSpec.of, texts, st.fixed_dictionaries({}, optional=strategies))


def from_magic(line, namespace):
    from IPython.core.inputtransformer2 import TransformerManager

    calls = []
    shell = SimpleNamespace(run_line_magic=lambda name, rest: calls.append(rest))
    exec(TransformerManager().transform_cell(line), {"get_ipython": lambda: shell})
    call = load_dataset.parse(None, calls[0], None, namespace)
    return LoaderSpec.of(*call.arguments, call.options)


def from_code(code, namespace):
    return eval(code, namespace | {"nbloader": SimpleNamespace(load=LoaderSpec)})


@given(specs)
def test_the_magic_line_gives_the_same_options(spec):
    assert from_magic(to_magic(spec), {}) == spec


@given(specs)
def test_the_code_gives_the_same_options(spec):
    assert from_code(to_code(spec), {}) == spec


def test_ordinary_options_are_spelt_as_people_type_them():
    spec = LoaderSpec(
        "s3://b/my photos", batch_size=32, shuffle=False, fields={"x": "image"}, dtype=torch.float16
    )
    assert to_magic(spec, "data") == (
        '%load_s3_dataset "s3://b/my photos" --batch-size 32 --no-shuffle --fields x=image --dtype float16'
        " --name data"
    )
    assert to_code(spec) == (
        'nbloader.load("s3://b/my photos", batch_size=32, shuffle=False, fields={"x": "image"}, '
        'dtype="float16")'
    )


def test_objects_are_spelt_by_their_variables(monkeypatch):
    flip, crop = v2.RandomHorizontalFlip(), v2.CenterCrop(8)
    namespace = {"train": flip, "by_split": {"val": crop}, "data": torch.utils.data}
    for name, value in namespace.items():
        monkeypatch.setattr(sys.modules["__main__"], name, value, raising=False)
    for transform in flip, [flip, crop]:
        collate = torch.utils.data.default_collate
        spec = LoaderSpec("pets", transform=transform, eval_transform=crop, collate_fn=collate)
        assert from_magic(to_magic(spec), namespace) == from_code(to_code(spec), namespace) == spec


def test_an_object_with_no_variable_asks_for_one():
    with pytest.raises(NbloaderError, match="Assign it to a variable"):
        to_code(LoaderSpec("pets", transform=lambda image: image))


@pytest.mark.parametrize("spell", [to_magic, to_code])
def test_no_secret_is_written_down(spell):
    url = "https://b.s3.amazonaws.com/pets?X-Amz-Credential=hush&X-Amz-Signature=hush"
    line = spell(LoaderSpec(url, endpoint="http://me:hush@127.0.0.1:9000"))
    assert "hush" not in line
    assert "http://127.0.0.1:9000" in line
