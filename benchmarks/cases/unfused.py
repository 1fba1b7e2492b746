"""Transforms of which nothing can be fused, against ImageFolder and DataLoader with the same transform."""

from functools import partial

import nbloader
from benchmarks.harness import Figure, epoch_rate, heavy_photos, interleaved
from benchmarks.rivals import (
    albumentations_recipe,
    best_stock,
    on_keywords,
    stock_measures,
    usual_transform,
    warmed,
)


def run():
    folder, steps, pipeline = heavy_photos(1024), usual_transform(), albumentations_recipe("plain")

    def function(image):
        return steps(image)

    cases = {"a function": (function, function), "Albumentations": (pipeline, partial(on_keywords, pipeline))}
    for name, (ours, stocks) in cases.items():
        cached = nbloader.load(folder, transform=ours)
        epoch_rate(cached)
        measures = {
            "no cache": warmed(nbloader.load(folder, transform=ours, cache="off")),
            "from memory": warmed(cached),
        }
        rates = interleaved(stock_measures(folder, stocks) | measures)
        for place, target in ("no cache", 1), ("from memory", 2):
            detail = f"{rates[place]:,.0f} against {best_stock(rates):,.0f} images/s"
            yield Figure(
                f"{name}, {place}", rates[place] / best_stock(rates), "times stock", target, detail=detail
            )
