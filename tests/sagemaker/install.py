"""Installs the project into this environment as a user of Studio would, from a kernel that is in use.

`make test-sagemaker` runs it. It fails if a package changed its version, or if the kernel needs a restart.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.images import write_classes
from tests.support.kernel import Kernel
from tests.support.offline import go_offline

ROOT = Path(__file__).parents[2]


def installed():
    command = [sys.executable, "-I", "-m", "pip", "list", "--format=freeze"]
    return set(subprocess.check_output(command, text=True).split())


def main():
    go_offline()
    before = installed()
    with (
        tempfile.TemporaryDirectory() as home,
        Kernel(home, PYTHONPATH="", NBLOADER_CACHE_DIR=home) as kernel,
    ):
        write_classes(Path(home, "pets"), {"cat": 3, "dog": 3})
        kernel.run("import boto3, ipywidgets, matplotlib.pyplot, torchvision")
        assert kernel.attempt("%load_ext nbloader").error, "nbloader is installed already"
        said = kernel.run(f'%pip install "{ROOT}"', timeout=1800).stdout
        assert "Successfully installed" in said, said
        assert kernel.run("%load_ext nbloader\n%load_dataset pets").shown("image/png")
        assert kernel.value("sum(len(labels) for _, labels in loader)") == 6
    after = installed()
    assert before <= after, f"Installing replaced {sorted(before - after)}"
    print("No restart was needed and no version changed. Added:", *sorted(after - before))


if __name__ == "__main__":
    main()
