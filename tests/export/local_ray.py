"""The settings under which Ray stays on loopback and calls nothing."""

from pathlib import Path


def offline_environment(folder):
    """To be set before Ray is imported. `folder` becomes its home."""
    # Without this file Ray asks the clouds' metadata addresses where it runs, even with usage stats off.
    Path(folder, "ray_bootstrap_config.yaml").write_text("{}")
    return {
        "HOME": str(folder),
        "RAY_ADDRESS": "local",  # never a cluster that happens to run here
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # the node's address is 127.0.0.1
        "RAY_USAGE_STATS_ENABLED": "0",
        "GLOO_SOCKET_IFNAME": "lo",
    }
