"""Which file systems lie across a network."""

import os
from pathlib import Path

_MOUNTS = Path("/proc/self/mountinfo")
_REMOTE = ("nfs", "cifs", "smb", "lustre", "fuse.", "9p", "ceph", "gpfs", "beegfs", "wekafs", "afs", "panfs")
_LOCAL_FUSE = ("fuse.fuse-overlayfs", "fuse.squashfuse", "fuse.mergerfs")


def remote_devices() -> set[int]:
    """Their `st_dev` numbers. Only Linux tells."""
    devices = set()
    for line in _MOUNTS.read_text(errors="replace").splitlines() if _MOUNTS.exists() else []:
        mount, _, source = line.partition(" - ")
        kind = source.partition(" ")[0]
        # Mountpoint for S3 and SageMaker's fast file mode are plain "fuse".
        if kind == "fuse" or (kind.startswith(_REMOTE) and kind not in _LOCAL_FUSE):
            devices.add(os.makedev(*map(int, mount.split()[2].split(":"))))
    return devices
