"""Which loops are adapted. Every cell of the table is also run, with us and without."""

import builtins

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import nbloader
from nbloader.delivery.adapting import LoopUsage
from nbloader.notebook.loops.reading import BatchOrigin, PassThrough, read_loop
from tests.support.cells import loader_of, plain, run_cells, watching

KI, IL, ILK = "key,image", "image,label", "image,label,key"
IMAGE, WITH_KEY, WITH_LABEL = "the image tensor", "(image, key)", "(image, label)"
USE = "see(x.to(device))"


def in_function(*lines):
    return "\n    ".join(["def train(batches):", *lines]) + "\ntrain(loader)"


def through(*lines):
    return "\n    ".join(["def passing(batches):", *lines]) + f"\nfor x in passing(loader): {USE}"


# fmt: off
ADAPTED = [
    (KI, f"for x in loader: {USE}", IMAGE),
    (IL, f"for x in loader: {USE}", IMAGE),
    (ILK, f"for x in loader: {USE}", IMAGE),
    ("{image,label}", f"for x in loader: {USE}", IMAGE),
    (KI, "for x in loader:\n  x = x.to(device, non_blocking=True)\n  see(x)", IMAGE),
    (KI, "for x in loader: see(x.float())", IMAGE),
    (KI, "for x in loader:\n  n = x.shape[0]\n  see(x, x[0])", IMAGE),
    (KI, "for x in loader:\n  n = len(x)\n  see(x.to(device))", IMAGE),
    (KI, "for x in loader:\n  if x.ndim == 4: see(x)", IMAGE),
    (KI, f"for i, x in enumerate(loader): {USE}", IMAGE),
    (KI, f"for i, x in enumerate(loader, start=1): {USE}", IMAGE),
    (KI, f"for x in tqdm(loader): {USE}", IMAGE),
    (KI, f"for x in tqdm(loader, disable=True): {USE}", IMAGE),
    (KI, f"for i, x in enumerate(tqdm(loader)): {USE}", IMAGE),
    (KI, f"for i, x in tqdm(enumerate(loader), total=len(loader)): {USE}", IMAGE),
    (KI, f"bar = tqdm(loader)\nfor x in bar: {USE}", IMAGE),
    (KI, f"with tqdm(loader) as bar:\n  for x in bar: {USE}", IMAGE),
    (KI, f"from tqdm.notebook import tqdm\nfor x in tqdm(loader, disable=True): {USE}", IMAGE),
    (KI, f"for i, x in zip(range(9), loader): {USE}", IMAGE),
    (KI, f"for x in itertools.islice(loader, 9): {USE}", IMAGE),
    (KI, f"for x in iter(loader): {USE}", IMAGE),
    (KI, f"for i, x in enumerate(logger.log_every(loader, 20)): {USE}", IMAGE),
    (KI, f"for i, x in enumerate(\n  logger.log_every(\n    loader, 20)\n):\n  {USE}", IMAGE),
    (KI, f"loaders = {{'a': loader}}\nfor phase in loaders:\n  for x in loaders[phase]: {USE}", IMAGE),
    (KI, f"logger.data = loader\nfor x in logger.data: {USE}", IMAGE),
    (KI, f"for x in torch.utils.data.DataLoader(loader.dataset, 3): {USE}", IMAGE),
    (KI, f"for x in loader:\n  with torch.no_grad():\n    {USE}", IMAGE),
    (KI, f"for i, x in enumerate(loader):\n  if i % 2 == 0: rate = 0.1\n  {USE}", IMAGE),
    (KI, f"for i, x in enumerate(loader):\n  if i == 5: break\n  {USE}", IMAGE),
    (KI, f"most = 5\nfor i, x in enumerate(loader):\n  if i >= most: break\n  {USE}", IMAGE),
    (KI, f"for x in loader:\n  for step in range(3):\n    break\n  {USE}", IMAGE),
    (KI, f"try:\n  for x in loader: {USE}\nexcept KeyboardInterrupt: pass", IMAGE),
    (KI, f"try:\n  for x in loader: {USE}\nexcept Exception:\n  raise", IMAGE),
    (KI, "see(*[x.to(device) for x in loader])", IMAGE),
    (KI, "see(*(x.to(device) for x in loader))", IMAGE),
    (KI, in_function(f"for x in batches: {USE}"), IMAGE),
    (KI, in_function("see(*[x.to(device) for x in batches])"), IMAGE),
    (KI, in_function("for x in batches:", "  if len(seen) > 5: return", f"  {USE}"), IMAGE),
    (KI, through("yield from batches"), IMAGE),
    (KI, "for x in loader:\n" + "  n = len(seen)\n" * 99 + f"  {USE}", IMAGE),
    (KI, through("for item in tqdm(batches): yield item"), IMAGE),
    (KI, f"def numbered(b):\n  for item in b: yield 0, item\nfor n, x in numbered(loader): {USE}", IMAGE),
    (KI, f"for i, x in enumerate(type(logger)().log_every(loader, 20)): {USE}", IMAGE),
    (KI, f"for x in [logger][0].log_every(loader, 20): {USE}", IMAGE),
    (KI, f"def bar(): return tqdm(loader)\nfor x in bar(): {USE}", IMAGE),
    (KI, f"def pairs(): return zip(enumerate(tqdm(loader)), 'ab')\nfor (i, x), _ in pairs(): {USE}", IMAGE),
    (KI, f"for x in itertools.islice((tqdm if device else iter)(loader), 9): {USE}", IMAGE),
    (KI, through("yield from type(logger)().log_every(batches, 1)"), IMAGE),
    (KI, in_function(f"for x in type(logger)().log_every(batches, 1): {USE}"), IMAGE),
    (KI, f"for x, _ in loader: {USE}", WITH_KEY),
    (KI, f"for [x, names] in loader: {USE}", WITH_KEY),
    (KI, f"for step, (x, _) in enumerate(logger.log_every(loader, 20)): {USE}", WITH_KEY),
    (KI, f"for x, _ in loader:\n  {USE}\n  loss, _ = 1, 2", WITH_KEY),
    (KI, f"def forward(y): return y\nfor x, y in loader: {USE}", WITH_KEY),
    (ILK, "for x, y in loader: see(x)", WITH_LABEL),
    (ILK, "for i, (x, y) in enumerate(loader):\n  x, y = x.to(device), y.to(device)\n  see(x)", WITH_LABEL),
    ("image,key,label", f"for x, y in loader: {USE}; y.tolist()", WITH_LABEL),
    ("key,image,label", f"for x, y in loader: {USE}", WITH_LABEL),
    ("{image,label}", f"for x, y in loader: {USE}", WITH_LABEL),
]

LEFT_ALONE = [
    # These work as they are.
    (IL, f"for x, y in loader: {USE}"),
    ("image", f"for x in loader: {USE}"),
    (ILK, "for x, y, names in loader: see(x.to(device), y, names)"),
    (KI, "for x in loader: see(x[1].to(device))"),
    (KI, f"for x in loader:\n  x = x[1]\n  {USE}"),
    (KI, f"for key, x in loader: {USE}"),
    (IL, f"for batch in loader:\n  x, y = batch\n  {USE}"),
    (ILK, "for *features, target in loader: see(features, target)"),
    (KI, "for x in loader: see(x.count(0) if False else x)"),
    (KI, "for x in loader: see(x.copy())"),
    ("{image,label}", "for x in loader: see(x['image'].to(device), list(x.keys()))"),
    ("{image,label}", "for a, b in loader: see(a, b)"),
    (KI, f"for x in loader:\n  if isinstance(x, list): x = x[1]\n  {USE}"),
    (KI, "for x in loader: see(x.to(device) if torch.is_tensor(x) else x)"),
    (KI, "for x in loader: see(hasattr(x, 'to') and x.to(device), x)"),
    (KI, f"for x in loader:\n  if not torch.is_tensor(x):\n    see(x)\n    continue\n  {USE}"),
    (KI, f"for x in loader:\n  try: {USE}\n  except AttributeError: see(x)"),
    (KI, f"for x in loader:\n  with contextlib.suppress(AttributeError): {USE}\n  see(x)"),
    (KI, f"try:\n  for x in loader: {USE}\nexcept AttributeError: see(x)"),
    (ILK, "try:\n  for x, y in loader: see(x)\nexcept ValueError: see('three')"),
    (KI, f"def train():\n  for x in loader: {USE}\ntry: train()\nexcept Exception: see('failed')"),
    (KI, f"for x in loader:\n  break\n  {USE}\nsee(x)"),
    (KI, f"for i, x in enumerate(loader):\n  if i == 0: break\n  {USE}\nsee(x)"),
    (KI, in_function("for x in batches:", "  if True: break", f"  {USE}", "see(x)")),
    (KI, in_function("for x in batches:", "  see(x)", "  if True: continue", f"  {USE}")),
    (KI, f"for x in loader:\n  for step in []: {USE}\n  see(x)"),
    (KI, "for x in loader:\n  later = lambda: x.to(device)\n  see(x)"),
    (KI, "for x in loader: see([x.to(device) for x in x[1:]])"),
    (KI, "for x in loader: see((x := x[1]), x.to(device))"),
    (KI, f"def mend():\n  global x\n  x = x[1]\nfor x in loader:\n  mend()\n  {USE}"),
    (KI, f"for x in loader:\n  exec('x = x[1]')\n  {USE}"),
    (KI, f"for x in map(lambda batch: batch[1], loader): {USE}"),
    (KI, f"for x in (batch[1] for batch in loader): {USE}"),
    (KI, through("for item in batches: yield item[1]")),
    (KI, through("for key, image in batches: yield image")),
    (KI, through("for item in batches:", "  item = item[1]", "  yield item")),
    (KI, f"def enumerate(b): return ((0, each[1]) for each in b)\nfor i, x in enumerate(loader): {USE}"),
    (KI, "see([x.to(device) for x in loader if torch.is_tensor(x)])"),
    (KI, "for pair in enumerate(loader): see(pair.count(0), pair)"),
    (KI, "see(next(iter(loader)), list(loader))"),
    (KI, f"def second(): return map(lambda b: b[1], tqdm(loader))\nfor x in second(): {USE}"),
    (KI, f"for x in map(lambda b: b[1], type(logger)().log_every(loader, 1)): {USE}"),
    (KI, f"for x in itertools.starmap(lambda k, x: x, type(logger)().log_every(loader, 1)): {USE}"),
    (KI, f"for x in map(lambda b: b[1], iter(type(logger)().log_every(loader, 1).__next__, 0)): {USE}"),
    (KI, "for x in type(logger)().log_every(loader, 1): see([x.to(device) for x in x[1:]])"),
    ("image,mask", "for x, y in loader: see(x.to(device), y.to(device))"),
    ("views,label", "for x, y in loader: see([view.to(device) for view in x], y.to(device))"),
    ("views,label", "for (a, b), y in loader: see(a.to(device), b.to(device))"),
    ("views", "for a, b in loader: see(a.to(device), b.to(device))"),
    # These fail, but it is unclear what they want.
    (KI, "for x in loader: see(torch.relu(x))"),
    (KI, f"for x in loader:\n  if device: {USE}"),
    (KI, f"for x, y in loader: {USE}; see(y)"),
    (KI, f"for x, y in loader: {USE}\nsee(y)"),
    (IL, f"for x in loader:\n  y = x[1]\n  {USE}"),
    (IL, "for batch in loader:\n  batch = batch.to(device)\n  x, y = batch"),
    (ILK, "for batch in loader:\n  x, y = batch"),
    (KI, "for x in loader: x.no_such_method()"),
    ("image,mask", f"for x in loader: {USE}"),
    ("image,mask,key", f"for x, y in loader: {USE}"),
    ("image,mask,label", f"for x, y in loader: {USE}"),
    ("views", f"for x in loader: {USE}"),
    ("views,label", f"for x in loader: {USE}"),
    ("views,label", "for a, b in loader: see(a.to(device), b.to(device))"),
    ("views,label,key", "for a, b in loader: see(a.to(device), b.to(device))"),
    (IL, "for batch in loader: see(batch.values())"),
    ("label,key", f"for x in loader: {USE}"),
    ("image,label,index", "for x, y in loader: see(x)"),
    ("key,image,label", f"for name, x in loader: {USE}"),
    ("image,key", "for x, y in loader: y.to(device)"),
    (IL, "for x, y, names in loader: see(x)"),
    (KI, f"batches = iter(loader)\nfor x in batches: {USE}"),
]
# fmt: on


def both_ways(form, *cells):
    bare = run_cells(*cells, loader=loader_of(form))
    with watching():
        return bare, run_cells(*cells, loader=loader_of(form))


@pytest.mark.parametrize(("form", "cell", "gets"), ADAPTED)
def test_a_loop_that_would_fail_gets_what_it_needs(form, cell, gets):
    bare, adapted = both_ways(form, cell)
    assert isinstance(bare.error, AttributeError | ValueError)
    assert adapted.error is None
    images = [each for each in adapted.names["seen"] if each.ndim == 4]
    assert torch.cat(images)[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 4, 5]
    (line,) = adapted.printed.splitlines()
    assert line.endswith(f"gets {gets} in place of ({form.strip('{}').replace(',', ', ')}).")


@pytest.mark.parametrize(("form", "cell"), LEFT_ALONE)
def test_any_other_loop_is_left_alone(form, cell):
    bare, watched = both_ways(form, cell)
    assert watched.printed == ""
    assert repr(watched.error) == repr(bare.error)
    assert plain(watched.names["seen"]) == plain(bare.names["seen"])
    assert bare.error or bare.names["seen"]


def test_a_function_from_an_earlier_cell_may_replace_the_variable():
    earlier = "def mend():\n  global x\n  x = x[1]\ndef step(): mend()"
    _, watched = both_ways(KI, earlier, f"for x in loader:\n  step()\n  {USE}")
    assert [tuple(x.shape) for x in watched.names["seen"]] == [(3, 3, 2, 2)] * 2


def test_each_loop_over_one_loader_is_read_for_itself():
    _, watched = both_ways(KI, f"for x in loader: {USE}\nfor keys, x in loader: see(keys[0])")
    assert watched.names["seen"][2:] == ["0.jpg", "3.jpg"]


def test_a_loop_is_still_read_once_python_has_specialised_it():
    cell = f"for epoch in range(20):\n  for x in logger.log_every(loader, 1): {USE}"
    assert len(both_ways(KI, cell)[1].names["seen"]) == 40


def test_a_module_edited_since_its_import_is_not_read(tmp_path):
    path = tmp_path / "engine.py"
    code = compile("def train(b):\n    for x in b:\n        yield x[1].to('cpu')\n", str(path), "exec")
    path.write_text("def train(b):\n    for x in b:\n        x.to('cpu')\n")
    exec(code, module := {})
    with watching():
        assert [tuple(x.shape) for x in module["train"](loader_of(KI))] == [(3, 3, 2, 2)] * 2


@pytest.mark.parametrize("options", [{}, {"batch_size": 30}], ids=["many batches", "one batch"])
def test_a_peek_is_no_training_loop(pets, options):
    loader = nbloader.load(pets, **{"size": 8, "batch_size": 8} | options)
    before = loader.to_code()
    with watching(autowrap=False):
        assert (
            "the image tensor" in run_cells("for x in loader: print(x.shape); break", loader=loader).printed
        )
        assert loader.to_code() == before
        run_cells("for x in loader: x.to(device)", loader=loader)
        assert 'fields="image"' in loader.to_code()
        run_cells("for x, y in loader: break", loader=loader)
        assert 'fields="image"' in loader.to_code()
        run_cells("for x, y in loader: x.to(device)", loader=loader)
    assert loader.to_code() == before


def reading(source, **names):
    loader = object()
    return read_loop(
        source, 1, vars(builtins) | {"loader": loader, "torch": torch} | names, BatchOrigin(loader)
    )


def test_reading_needs_only_source_and_names():
    assert reading("for x, _ in loader: x.shape") == LoopUsage(
        unpacks=True, parts={0: LoopUsage(frozenset({"shape"}), used=True), 1: LoopUsage(used=False)}
    )
    assert reading("for x in loader: yield 1, x") == PassThrough((1,))
    assert reading("for x in other: x.shape") is None
    assert reading("for x in loader x.shape") is None


@pytest.mark.parametrize(
    ("body", "device"),
    [
        ("x = x.to(gpu)", "cuda:1"),
        ("x, y = x.to(gpu), y.to(gpu); f(x)", "cuda:1"),
        ("x = x.to(device=gpu, non_blocking=True).float(); f(x)", "cuda:1"),
        ("x = x.cuda()", "cuda"),
        ("x = x.cuda(non_blocking=True)", "cuda"),
        ("x = x.cuda(rank)", "cuda:2"),
        ("x = x.to('cuda:3')", "cuda:3"),
        ("x = x.to(torch.device('cuda'))", "cuda"),
        ("x = x.to(settings['device'])", "cuda"),
        ("f(x.to(gpu)); n += x.size(0) + len(x)", "cuda:1"),
        ("with torch.no_grad(): f(x.to(gpu))", "cuda:1"),
        ("f(x.to(gpu)); f(x)", None),
        ("on_gpu = x.to(gpu); x.numpy()", None),
        ("f(x); x = x.to(gpu)", None),
        ("x = x.float().to(gpu)", None),
        ("x += 1; x = x.to(gpu)", None),
        ("x = x.to(torch.float16)", None),
        ("x = x.to(pick())", None),
        ("gpu = pick(); x = x.to(gpu)", None),
        ("x = x.to(y)", None),
        ("if fast: x = x.cuda()", None),
        ("f(x.to(gpu))\nshow(x)", None),
        ("if done: break\n  x = x.to(gpu)\nshow(x)", None),
        ("x = x.to(gpu)\nshow(x)", "cuda:1"),
        ("f(x.to(gpu))\nfor x in other: show(x)", "cuda:1"),
    ],
)
def test_where_images_may_be_copied_ahead_to(body, device):
    names = {"gpu": torch.device("cuda:1"), "rank": 2, "settings": {"device": "cuda"}, "y": "cuda"}
    assert reading(f"for x, y in loader:\n  {body}", **names).parts[0].device == device


@pytest.mark.parametrize(
    ("body", "devices"),
    [
        ("x, y = batch; x = x.cuda(); y.numpy()", {0: "cuda", 1: None}),
        ("x, y = batch[0].cuda(), batch[1]", {0: "cuda", 1: None}),
        ("f(batch['x'].cuda())", {"x": "cuda"}),
        ("f(batch[0].cuda(), batch[0])", {0: None}),
        ("x, y = batch; x = x.cuda(); f(batch)", {}),
        ("f(batch[0].cuda(), batch[-2])", {}),
    ],
)
def test_images_are_followed_out_of_a_batch(body, devices):
    parts = reading(f"for batch in loader:\n  {body}").parts
    assert {key: usage.device for key, usage in parts.items()} == devices


SIMPLE = st.sampled_from(
    [
        *("see(x)", "see(y)", "see(x.to(device))", "see(y.to(device))", "see(x.shape)", "see(len(x))"),
        *("x = x.to(device)", "x = x[1]", "x = x[0]", "x = x['image']", "x, y = x", "x, y = y, x", "x = y"),
        *("see(x[-1])", "see([x for x in x])", "*_, x = x", "see(helper())", "see((x := y))", "del x"),
        *("break", "continue", "pass", "see(isinstance(x, list) or x.to(device))"),
    ]
)
BLOCKS = [
    *("if i == 0:\n{}", "if i == 1:\n{}", "if i > 7:\n{}", "if torch.is_tensor(x):\n{}", "for _ in []:\n{}"),
    *("if isinstance(x, list):\n{}", "with torch.no_grad():\n{}", "try:\n{}\nexcept Exception: see(x)"),
    *("with contextlib.suppress(Exception):\n{}", "for _ in [0]:\n{}"),
]
HEADERS = [
    *("for {} in loader:", "for i, {} in enumerate(loader):", "for i, {} in tqdm(enumerate(loader)):"),
    *("for {} in logger.log_every(loader, 1):", "for {} in map(lambda b: b[::-1], loader):"),
]
FRAMES = ["{}", "try:\n{}\nexcept Exception: see('failed')", "def train():\n    i = y = 0\n{}\ntrain()"]


def indented(text):
    return "\n".join(f"    {line}" for line in text.splitlines())


def sequences(statements):
    return st.lists(statements, min_size=1, max_size=3).map("\n".join)


@st.composite
def cells(draw):
    nested = st.builds(str.format, st.sampled_from(BLOCKS), sequences(SIMPLE).map(indented))
    header = draw(st.sampled_from(HEADERS)).format(
        draw(st.sampled_from(["x", "x", "(x, y)", "(y, x)", "(x, _)"]))
    )
    loop = f"{header}\n{indented(draw(sequences(SIMPLE | nested)))}\n{draw(st.sampled_from(['', 'see(x)']))}"
    frame = draw(st.sampled_from(FRAMES))
    return "x = y = i = 0\n" + frame.format(loop if frame == "{}" else indented(loop))


@pytest.mark.filterwarnings("ignore:Using a non-tuple sequence")
@settings(max_examples=400)
@given(st.sampled_from([KI, IL, ILK, "image", "image,key", "{image,label}"]), cells())
def test_a_cell_that_works_without_us_sees_the_same_values(form, cell):
    bare, watched = both_ways(form, "def helper(): return x", cell)
    if bare.error is None:
        assert watched.error is None
        for name in ("seen", "x", "y"):
            assert plain(watched.names.get(name)) == plain(bare.names.get(name))
