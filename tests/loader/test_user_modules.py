"""Workers import the user's modules from their files, and must keep up with the kernel's."""

import importlib
import os
import sys
from itertools import count

import pytest

import nbloader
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


def test_settings_are_a_modules_plain_values_but_not_its_own_state(module):
    module.cache, module.LONG = {}, list(range(5000))
    assert UserModules().settings["my_steps"] == {"STRENGTH": 1, "SIZES": {"side": [1, 2]}}
    assert not {"os", "torch", "numpy", "nbloader"} & set(UserModules().settings)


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
