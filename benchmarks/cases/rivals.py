"""From a folder with no cache, against the fast ways that need no conversion of the data."""

from importlib.util import find_spec

import nbloader
from benchmarks.harness import Figure, heavy_photos, interleaved
from benchmarks.rivals import Dali, albumentations_on_opencv, recipe, v2_on_tensors, warmed


def run():
    folder, has_dali = heavy_photos(1024), find_spec("nvidia") and find_spec("nvidia.dali")
    if not has_dali:
        print("DALI is left out: install the extra [bench].")
    for name in ("plain", "jitter", "simclr"):
        rivals = {"Albumentations on OpenCV": warmed(albumentations_on_opencv(folder, name))}
        if name == "plain":
            rivals["torchvision v2 on tensors"] = warmed(v2_on_tensors(folder))
        if has_dali:
            rivals["DALI on the CPU"] = warmed(Dali(folder, name))
        ours = nbloader.load(folder, transform=recipe(name), cache="off")
        rates = interleaved(rivals | {"ours": warmed(ours)})
        for rival in rivals:
            detail = f"{rates['ours']:,.0f} against {rates[rival]:,.0f} images/s"
            yield Figure(f"{name}, against {rival}", rates["ours"] / rates[rival], "times", 1, detail=detail)
