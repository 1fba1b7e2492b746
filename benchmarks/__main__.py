"""Runs the benchmarks named, or all of them. Each is a module in `cases/` whose `run()` yields figures."""

import os
import pkgutil
import subprocess
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from tests.support.offline import go_offline


def run_case(name):
    go_offline()
    missed = False
    with tempfile.TemporaryDirectory() as cache:
        os.environ["NBLOADER_CACHE_DIR"] = cache
        print(f"== {name}", flush=True)
        for figure in import_module(f"benchmarks.cases.{name}").run():
            print(figure, flush=True)
            missed |= not figure.met
    return int(missed)


if __name__ == "__main__":
    names = sys.argv[1:] or [
        case.name for case in pkgutil.iter_modules([str(Path(__file__).parent / "cases")])
    ]
    if len(names) == 1:
        sys.exit(run_case(names[0]))
    # A process for each, so that none inherits another's memory or threads.
    sys.exit(max(subprocess.call([sys.executable, "-m", "benchmarks", name]) for name in names))
