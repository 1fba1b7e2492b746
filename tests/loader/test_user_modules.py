"""Workers import the user's modules from their files, and must keep up with the kernel's."""

import importlib
import os
import pickle
import sys
from itertools import count

import pytest

import nbloader
from nbloader.errors import NbloaderWarning
from nbloader.loader.user_modules import UserModules

SOURCE = """
import functools, os, torch

STRENGTH = 1
SIZES = {{"side": [1, 2]}}
is_ready = False

def logged(fn):
    return functools.wraps(fn)(lambda *arguments: fn(*arguments))

class Step:
    @staticmethod
    def version():
        return {method}

@logged
def helper():
    return {decorated}

def step(image):
    global is_ready, table
    if not is_ready:
        is_ready, table = True, torch.zeros(1)
    return torch.tensor([os.getpid(), {function}, Step.version(), helper(), STRENGTH + int(table)])
"""
_TIMES = count(2 * 10**9, 10)


def edit(file, function=0, method=0, decorated=0):
    file.write_text(SOURCE.format(function=function, method=method, decorated=decorated))
    os.utime(file, (time := next(_TIMES), time))  # Python tells its compiled files apart by whole seconds


@pytest.fixture
def module(tmp_path, monkeypatch):
    edit(tmp_path / "my_steps.py")
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("my_steps")
    del sys.modules["my_steps"]


SETTINGS = """
import threading, types, torch

CFG = types.SimpleNamespace(strength=1)
GAIN = torch.ones(1)
LOCK = threading.Lock()
UNUSED = [object()] * 5000

class Config:
    strength = 1

def offset():
    return 1

def other_offset():
    return 2

EXTRAS, SEEN = [10], []

def with_extras(image):
    SEEN.append(image)
    return torch.tensor([sum(EXTRAS), offset(), len(SEEN)])

def step(image, cfg=CFG):
    with LOCK:
        return torch.tensor([CFG.strength, cfg.strength, Config.strength, int(GAIN), offset()])
"""


@pytest.fixture
def my_aug(tmp_path, monkeypatch):
    (tmp_path / "my_aug.py").write_text(SETTINGS)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("my_aug")
    del sys.modules["my_aug"]


def test_variables_are_a_modules_settings_but_not_its_own_state(module):
    module.cache, module.LONG = {}, list(range(5000))
    variables = pickle.loads(UserModules().packed_with_variables(module.step)[1])
    assert variables == [(module, "STRENGTH", 1), (module, "SIZES", {"side": [1, 2]})]


@pytest.mark.interpreter
@pytest.mark.parametrize("source", ["my_aug.step", "lambda image: my_aug.step(image)", "step_that_imports"])
def test_workers_see_objects_classes_tensors_and_functions_that_a_cell_changed(my_aug, pets, source, recwarn):
    cell = {"__name__": "__main__", "my_aug": my_aug}
    exec("def step_that_imports(image):\n    import my_aug\n    return my_aug.step(image)", cell)
    loader = nbloader.load(pets, transform=eval(source, cell), num_workers=1, limit=1, fields="image")
    assert next(iter(loader)).tolist() == [[1] * 5]
    exec(
        "my_aug.CFG.strength = 2; my_aug.Config.strength = 3; my_aug.GAIN *= 4; my_aug.offset = lambda: 5",
        cell,
    )
    assert next(iter(loader)).tolist() == [[2, 2, 3, 4, 5]] and not recwarn.list


@pytest.mark.interpreter
def test_workers_see_an_emptied_list_and_a_swapped_function_and_keep_their_own_cache(my_aug, pets):
    loader = nbloader.load(pets, transform=my_aug.with_extras, num_workers=1, limit=1, fields="image")
    assert next(iter(loader)).tolist() == [[10, 1, 1]]
    my_aug.EXTRAS.clear()
    assert next(iter(loader)).tolist() == [[0, 1, 2]]
    my_aug.offset = my_aug.other_offset
    assert next(iter(loader))[0, 1] == 2
    my_aug.offset = int
    assert next(iter(loader))[0, 1] == 0


def test_settings_that_cannot_be_sent_are_said(my_aug):
    my_aug.CFG.lock = my_aug.LOCK
    with pytest.warns(NbloaderWarning, match="my_aug.CFG cannot be sent"):
        UserModules().packed_with_variables(my_aug.step)


@pytest.mark.interpreter
def test_workers_follow_settings_and_reloads_but_no_mere_edit(module, pets, tmp_path):
    loader = nbloader.load(pets, transform=module.step, num_workers=1, batch_size=1, fields="image")
    module.step(None)
    pid, *made = next(iter(loader))[0].tolist()
    assert made == [0, 0, 0, 1]

    edit(tmp_path / "my_steps.py", function=7)
    module.STRENGTH = 5
    earlier = iter(loader)
    assert next(earlier)[0].tolist() == [pid, 0, 0, 0, 5]

    loader.dataset.transform = importlib.reload(module).step
    assert next(iter(loader))[0, 1:].tolist() == [7, 0, 0, 1]
    assert {tuple(batch[0].tolist()) for batch in earlier} == {(pid, 0, 0, 0, 5)}
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


@pytest.mark.interpreter
def test_each_change_that_autoreload_makes_is_seen(kernel, tmp_path):
    edit(file := tmp_path / "my_reloaded_steps.py")
    kernel.run(f"""
%load_ext autoreload
%autoreload 2
import sys; sys.path.append({str(tmp_path)!r})
from nbloader.loader.user_modules import UserModules
import my_reloaded_steps
""")
    try:
        changes = {}
        for part in ("function", "method", "decorated"):
            kernel.run("earlier = UserModules()")
            assert not kernel.value("UserModules().reloaded_since(earlier)")
            edit(file, **(changes := changes | {part: 1}))
            assert sum(kernel.value("my_reloaded_steps.step(None)[1:4].tolist()")) == len(changes)
            assert kernel.value("UserModules().reloaded_since(earlier)"), part
    finally:
        kernel.run("%autoreload 0\ndel sys.modules['my_reloaded_steps']")
