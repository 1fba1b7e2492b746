"""From a folder with no cache, against the fast ways that need no conversion of the data."""

from importlib.util import find_spec

import nbloader
from benchmarks.harness import Figure, heavy_photos, interleaved
from benchmarks.rivals import Dali, v2_on_tensors, warmed


def run():
    folder = heavy_photos()
    rivals = {"torchvision v2 on tensors": warmed(v2_on_tensors(folder))}
    if find_spec("nvidia") and find_spec("nvidia.dali"):
        rivals["DALI on the CPU"] = warmed(Dali(folder))
    else:
        print("DALI is left out: install the extra [bench].")
    rates = interleaved(rivals | {"ours": warmed(nbloader.load(folder, cache="off"))})
    for name in rivals:
        detail = f"{rates['ours']:,.0f} against {rates[name]:,.0f} images/s"
        yield Figure(f"against {name}", rates["ours"] / rates[name], "times", at_least=1, detail=detail)
