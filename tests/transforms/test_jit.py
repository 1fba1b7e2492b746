"""Kernels are compiled when they are needed and kept on disk, and loaders run without them."""

import importlib.util
import subprocess
import sys

import numba
import numpy as np
import pytest
from torchvision.transforms import v2

import nbloader
from nbloader.transforms import jit, kernels, resizing

DOUBLING = """
def double(values):
    for at in range(len(values)):
        values[at] *= 2
"""


@pytest.fixture
def new_kernel(tmp_path, monkeypatch):
    """Returns a function that declares one kernel anew, as a new process would, and sees that it works."""
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "doubling.py").write_text(DOUBLING)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def declare():
        spec = importlib.util.spec_from_file_location("doubling", tmp_path / "package" / "doubling.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "doubling", module)
        spec.loader.exec_module(module)
        kernel, values = jit.kernel("float32[::1]")(module.double), np.ones(3, np.float32)
        kernel(values)
        assert values.tolist() == [2, 2, 2]
        return kernel.compiled

    return declare


def test_a_kernel_is_read_from_disk_the_second_time(new_kernel):
    assert not new_kernel().stats.cache_hits
    assert new_kernel().stats.cache_hits


def test_where_the_package_cannot_be_written_the_users_cache_keeps_it(new_kernel, tmp_path):
    (tmp_path / "package" / "__pycache__").touch()  # A file in the folder's place stops root too.
    assert new_kernel().stats.cache_path.startswith(str(tmp_path / "home"))
    assert new_kernel().stats.cache_hits


def test_where_nothing_can_be_written_it_still_runs(new_kernel, tmp_path):
    (tmp_path / "package" / "__pycache__").touch()
    (tmp_path / "home").touch()
    assert new_kernel().stats.cache_path is None


@pytest.mark.parametrize("suffix", ["nbi", "nbc"])
def test_a_damaged_file_is_replaced(suffix, new_kernel, tmp_path):
    new_kernel()
    (saved,) = tmp_path.rglob(f"*.{suffix}")
    saved.write_bytes(saved.read_bytes()[:40])
    new_kernel()
    assert new_kernel().stats.cache_hits


def test_only_the_kernels_that_a_transform_needs_are_compiled(pets, monkeypatch):
    names = vars(resizing) | vars(kernels)
    declared = {name: each for name, each in names.items() if isinstance(each, jit.Kernel)}
    for kernel in declared.values():
        monkeypatch.setattr(kernel, "compiled", None)
    list(nbloader.load(pets, size=64))
    assert [name for name, kernel in declared.items() if kernel.compiled] == ["resize", "unpack"]


def test_without_numba_the_libraries_own_steps_run_and_a_note_says_so(pets, monkeypatch):
    steps = [v2.Resize((48, 48)), v2.RandomInvert(1)]
    fused, _ = next(iter(nbloader.load(pets, transform=steps, seed=0)))
    monkeypatch.setitem(sys.modules, "numba", None)
    monkeypatch.setattr(jit, "why_unavailable", jit.why_unavailable.__wrapped__)
    monkeypatch.setattr(jit.Kernel, "__call__", lambda *_: pytest.fail("A kernel ran."))
    loader = nbloader.load(pets, transform=steps, seed=0, num_workers=0)
    assert next(iter(loader))[0].equal(fused)
    (note,) = loader.notes
    assert "Numba cannot be imported" in note.text
    assert "RandomInvert" in note.text


def test_a_jit_that_is_off_is_named(monkeypatch):
    monkeypatch.setattr(numba.config, "DISABLE_JIT", 1)
    assert "NUMBA_DISABLE_JIT" in jit.why_unavailable.__wrapped__()


DIGEST = """
import hashlib, sys, nbloader
loader = nbloader.load(sys.argv[1], transform="simclr", size=64, seed=1)
print(hashlib.sha256(next(iter(loader))[0].numpy()).hexdigest())
"""


@pytest.mark.slow
def test_ranks_that_compile_together_get_the_pixels_of_a_later_start(pets, tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    command = [sys.executable, "-c", DIGEST, pets]
    ranks = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(2)]
    digests = [rank.communicate()[0] for rank in ranks]
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}
    assert digests == [subprocess.check_output(command)] * 2
    assert saved
    assert saved == {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.nb?")}
