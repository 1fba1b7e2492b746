import platform
import sys

import psutil
import pytest
import torch

from nbloader import machine
from nbloader.machine import return_freed_memory
from tests.support.images import write_files


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc is asked")
def test_memory_freed_between_blocks_in_use_goes_back_to_the_system():
    blocks = [bytes([1]) * 100_000 for _ in range(1000)]
    del blocks[::2]
    before = psutil.Process().memory_info().rss
    return_freed_memory()
    assert before - psutil.Process().memory_info().rss > 30e6


@pytest.mark.parametrize(
    ("environment", "gpus", "ranks"),
    [
        ("", 8, 1),
        ("LOCAL_WORLD_SIZE=4 WORLD_SIZE=16", 8, 4),
        ("WORLD_SIZE=8 LOCAL_RANK=3 NODE_RANK=0", 8, 8),
        ("WORLD_SIZE=16 LOCAL_RANK=3 NODE_RANK=1", 8, 8),
        ("WORLD_SIZE=8 LOCAL_RANK=3", 0, 8),
        ("SLURM_NTASKS=16 SLURM_TASKS_PER_NODE=8(x2)", 1, 8),
        ("SLURM_NTASKS=16 SLURM_NNODES=2", 1, 8),
        ("SLURM_NTASKS=1 SLURM_TASKS_PER_NODE=1 WORLD_SIZE=4", 4, 4),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=2", 0, 2),
    ],
)
def test_ranks_share_the_machine_under_any_launcher(monkeypatch, environment, gpus, ranks):
    for setting in environment.split():
        monkeypatch.setenv(*setting.split("="))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)
    monkeypatch.setattr(machine, "usable_cores", lambda: 32)
    assert (machine.local_ranks(), machine.cores_of_rank()) == (ranks, 32 // ranks)


def test_cores_that_slurm_has_shared_out_are_not_divided_again(monkeypatch):
    monkeypatch.setenv("SLURM_TASKS_PER_NODE", "8")
    monkeypatch.setenv("SLURM_CPUS_ON_NODE", "32")
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)
    assert machine.cores_of_rank() == 4


CGROUPS = {
    "v2": {
        "own": "0::/job/step",
        "job/memory.max": "5000",
        "job/memory.stat": "anon 1000\nfile 3000",
        "job/cpu.max": "50000 100000",
        "job/step/memory.max": "max",
        "job/step/cpu.max": "max 100000",
    },
    "v1": {
        "own": "4:memory:/job/step\n3:cpu,cpuacct:/job",
        "memory/job/memory.limit_in_bytes": "5000",
        "memory/job/memory.stat": "total_rss 1000\ntotal_cache 3000",
        "cpu/job/cpu.cfs_quota_us": "50000",
        "cpu/job/cpu.cfs_period_us": "100000",
    },
    "a container's own root": {
        "own": "0::/docker/outside",
        "memory.max": "5000",
        "memory.stat": "anon 1000",
        "cpu.max": "50000 100000",
    },
}


@pytest.mark.parametrize("name", CGROUPS)
def test_a_limit_on_any_enclosing_control_group_holds(monkeypatch, tmp_path, name):
    monkeypatch.setattr(machine, "_CGROUP", write_files(tmp_path, CGROUPS[name]))
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    assert (machine.available_memory(), machine.usable_cores()) == (4000, 1)


@pytest.mark.skipif(sys.platform != "linux", reason="needs RLIMIT_AS")
def test_a_limit_on_the_address_space_holds():
    import resource

    before = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 2**29, before[1]))
    try:
        assert 2**28 < machine.available_memory() < 2**29 + 2**27
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
