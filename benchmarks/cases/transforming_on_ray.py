"""transform_dataset: the Ray engine against the local one."""

import os
import tempfile
from pathlib import Path

from benchmarks.cases.transforming import job_seconds, linked
from benchmarks.harness import Figure, heavy_photos
from nbloader.machine import usable_cores
from tests.export.local_ray import offline_environment

SAMPLES_A_CORE = 2500


def run():
    photos, cores = sorted(heavy_photos().glob("*/*.jpg")), usable_cores()
    with tempfile.TemporaryDirectory() as name:
        folder, count = Path(name), SAMPLES_A_CORE * cores
        many, few = linked(photos, folder / "many", count), linked(photos, folder / "few", 4 * cores)

        def rate(engine):
            """Start-up aside: what a job of a few samples takes is taken off."""
            short, long = (job_seconds(source, folder / "out", engine=engine) for source in (few, many))
            return (count - 4 * cores) / (long - short), short

        local, local_start = rate("local")
        os.environ.update(offline_environment(folder))
        import ray

        ray.init(num_cpus=cores, include_dashboard=False, logging_level="ERROR")
        try:
            # Long enough for every worker to start and import torch. One worker would do a short job alone.
            job_seconds(many, folder / "out", engine="ray", limit=800 * cores)
            on_ray, ray_start = rate("ray")
        finally:
            ray.shutdown()
    detail = f"{on_ray:,.0f} img/s to {local:,.0f}; start-up {ray_start:.1f} and {local_start:.1f} s"
    yield Figure("Ray engine against the local one", on_ray / local, "x", at_least=0.7, detail=detail)
