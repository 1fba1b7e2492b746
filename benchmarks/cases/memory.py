"""Resident memory above `import torch` over five epochs of a preset, with no cache."""

import psutil

from benchmarks.harness import Figure, heavy_photos


def megabytes():
    process = psutil.Process()
    return sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]) / 1e6


def run():
    folder = heavy_photos()
    import torch  # noqa: F401

    before = megabytes()
    import nbloader

    loader = nbloader.load(folder, cache="off")
    peaks = [max(megabytes() for _ in loader) - before for _ in range(5)]
    detail = "by epoch: " + ", ".join(f"{peak:.0f}" for peak in peaks)
    yield Figure("peak memory", max(peaks), "MB", at_most=1000, detail=detail)
