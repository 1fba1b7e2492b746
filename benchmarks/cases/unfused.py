"""A transform of which nothing can be fused, with no cache, against ImageFolder and DataLoader."""

import nbloader
from benchmarks.harness import Figure, heavy_photos, interleaved
from benchmarks.rivals import best_stock, stock_measures, usual_transform, warmed


def run():
    folder, steps = heavy_photos(), usual_transform()

    def opaque(image):
        return steps(image)

    measures = stock_measures(folder, opaque)
    rates = interleaved(measures | {"ours": warmed(nbloader.load(folder, transform=opaque, cache="off"))})
    detail = f"{rates['ours']:,.0f} against {best_stock(rates):,.0f} images/s"
    yield Figure(
        "a function of the user's", rates["ours"] / best_stock(rates), "times stock", 1, detail=detail
    )
