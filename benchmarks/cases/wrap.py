"""What wrapping costs: a stock loader's rate with and without us, and our time in a cell."""

import statistics
import time
from functools import partial

from IPython.core.interactiveshell import InteractiveShell
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder

import nbloader
from benchmarks.harness import Figure, epoch_rate, heavy_photos, interleaved, seconds
from benchmarks.rivals import usual_transform
from nbloader.machine import usable_cores
from nbloader.notebook import autowrap

ROUNDS = 15  # short ones, since the margin is smaller than the machine's drift over a long one
LOOP = "for images, labels in loader:\n    images = images.to('cpu')"
IDLE_CELL = "\n".join(f"value{number} = [step * {number} for step in range(3)]" for number in range(50))


def against_bare(bare, other):
    """The median ratio of two rates that are measured side by side, each going first in turn."""
    ratios = []
    for number in range(ROUNDS):
        rates = {measure: measure() for measure in ((bare, other) if number % 2 else (other, bare))}
        ratios.append(rates[other] / rates[bare])
    return 100 * statistics.median(ratios)


def idle_milliseconds(shell, with_us):
    shell.extension_manager.unload_extension("nbloader")
    if with_us:
        shell.extension_manager.load_extension("nbloader")
        autowrap.installed().turn_on()
    return 1000 * statistics.median(seconds(lambda: shell.run_cell(IDLE_CELL)) for _ in range(5))


def run():
    dataset = ImageFolder(heavy_photos(), usual_transform())
    dataset.samples = dataset.samples[::4]
    stock = DataLoader(dataset, 32, num_workers=usable_cores(), persistent_workers=True)
    wrapped = nbloader.wrap(stock, fields=("image", "label"))
    epoch_rate(stock)
    share = against_bare(lambda: epoch_rate(stock), lambda: epoch_rate(wrapped))
    yield Figure("wrap", share, "% of the bare rate", at_least=97)

    shell = InteractiveShell.instance(user_ns={"loader": stock})
    shell.run_line_magic("load_ext", "nbloader")
    watcher = autowrap.installed()

    def loop_rate(turn):
        turn()
        began = time.perf_counter()
        shell.run_cell(LOOP).raise_error()
        return len(dataset) / (time.perf_counter() - began)

    share = against_bare(lambda: loop_rate(watcher.turn_off), lambda: loop_rate(watcher.turn_on))
    yield Figure("%autowrap", share, "% of the bare rate", at_least=97)

    times = interleaved({each: partial(idle_milliseconds, shell, each) for each in (False, True)}, ROUNDS)
    added, detail = times[True] - times[False], f"to {times[False]:.1f} ms"
    yield Figure("added to a cell that reads no loader", added, "ms", at_most=5, detail=detail)
