"""What importing nbloader adds to importing torchvision, each time in a new interpreter."""

import subprocess
import sys
from functools import partial

from benchmarks.harness import Figure, interleaved

STATEMENTS = ["import nbloader", "from nbloader import load", "from nbloader import *"]
TIMED = """
import time, torchvision
start = time.perf_counter()
{}
print(time.perf_counter() - start)
"""


def added_seconds(statement):
    return float(subprocess.check_output([sys.executable, "-c", TIMED.format(statement)]))


def run():
    added = interleaved({statement: partial(added_seconds, statement) for statement in STATEMENTS})
    for statement, seconds in added.items():
        yield Figure(f"`{statement}` after torchvision", 1000 * seconds, "ms", at_most=200)
