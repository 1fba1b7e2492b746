"""The Ray engine and Ray Train, on real Ray. It starts once, in a kernel of its own."""

import importlib.util
import random
from pathlib import Path

import pytest

import nbloader
from nbloader.errors import SourceError
from tests.export.jobs import column, contents, examples, transform
from tests.export.local_ray import offline_environment
from tests.support.fault_proxy import FaultProxy
from tests.support.kernel import Kernel

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs the extra [ray]"),
]

TILE = """
def tile(sample):
    if not sample["key"].endswith("3.jpg"):
        return [{"image": sample["image"].rotate(random.uniform(0, 90))} for _ in range(2)]
"""


@pytest.fixture(scope="module")
def on_ray(s3, pets_in_s3, tmp_path_factory):
    home = tmp_path_factory.mktemp("ray")
    with Kernel(
        home, PYTHONPATH=str(Path(nbloader.__file__).parents[1]), **offline_environment(home)
    ) as kernel:
        try:
            kernel.run("import os, random, ray\nray.init(num_cpus=3, include_dashboard=False)")
            assert kernel.value("ray.util.get_node_ip_address()") == "127.0.0.1"
            kernel.run(f"%load_ext nbloader\nsource = {pets_in_s3!r}\n{TILE}")
            yield kernel
        finally:
            kernel.run("ray.shutdown()")


@pytest.fixture(scope="module")
def expected(pets, tmp_path_factory):
    variables = {"random": random}
    exec(TILE, variables)
    return contents(transform(pets, variables["tile"], tmp_path_factory.mktemp("tiles")).dest)


@pytest.fixture
def dest(on_ray, s3):
    dest = f"s3://{s3.new_bucket()}/out"
    on_ray.run(f"dest = {dest!r}")
    return dest


LINE = "result = %transform_dataset $source $dest --engine ray --num-workers 2 "


def test_it_gives_what_the_local_engine_gives_and_no_image_passes_the_driver(on_ray, dest, expected):
    on_ray.run("""from nbloader.storage.s3.store import S3Store
seen, fetch, write = [], S3Store.reader, S3Store.write
S3Store.reader = lambda store, ref: seen.append(ref.key) or fetch(store, ref)
S3Store.write = lambda store, key, data: seen.append(key) or write(store, key, data)""")
    on_ray.run(LINE + "--fn tile\nS3Store.reader, S3Store.write = fetch, write")
    assert contents(dest) == expected
    seen = [key for key in on_ray.value("seen") if "lock" not in key]
    assert seen == ["nbloader-job.json", "index-00000.npz", "nbloader-manifest.json"]
    assert on_ray.value("(result.read, result.written, result.dropped, ray.is_initialized())") == (
        30,
        54,
        3,
        True,
    )


def test_tasks_declare_their_memory(on_ray, dest):
    on_ray.run(
        "declared = lambda sample: {'memory': ray.get_runtime_context().get_assigned_resources()['memory']}"
    )
    on_ray.run(LINE + "--fn declared --limit 2 --shard-size 50MB")
    assert column(dest, "memory") == [500 * 10**6] * 2


def test_ray_client_is_refused_before_the_source_is_listed(on_ray):
    line = "%transform_dataset /no/such/source /no/such/dest --fn tile --engine ray"
    on_ray.run("from unittest.mock import patch")
    connected = "patch.object(type(ray.util.client.ray), 'is_connected', lambda self: True)"
    named = (
        "patch.dict(os.environ, RAY_ADDRESS='ray://127.0.0.1:9'), patch.object(ray, 'is_initialized', bool)"
    )
    for patches in (connected, named):
        error = on_ray.attempt(f"with {patches}:\n    {line}").error
        assert (error["ename"], "ray job submit" in error["evalue"]) == ("OptionError", True)


def test_a_killed_worker_and_failing_uploads_lose_and_double_nothing(on_ray, dest, expected, s3, tmp_path):
    on_ray.run(f"""def dies_once(sample):
    if sample["key"] == "dog/0008.jpg" and not os.path.exists("{tmp_path}/killed"):
        open("{tmp_path}/killed", "w").close()
        os.kill(os.getpid(), 9)
    return tile(sample)""")
    with FaultProxy(s3.endpoint, fault_share=0.15, seed=2) as proxy:
        proxy.refuse("shard-000001-001", 500, "InternalError", times=2)
        on_ray.run(LINE + f"--fn dies_once --shard-size 30KB --endpoint {proxy.endpoint}")
    assert (tmp_path / "killed").exists()
    assert proxy.injected
    assert contents(dest) == expected


def test_an_upload_that_is_refused_stops_it_and_the_local_engine_goes_on(on_ray, dest, expected, s3):
    with FaultProxy(s3.endpoint) as proxy:
        proxy.refuse("shard-000002", 403, "AccessDenied")
        error = on_ray.attempt(LINE + f"--fn tile --endpoint {proxy.endpoint}").error
    assert (error["ename"], "shard-000002" in error["evalue"]) == ("ReadError", True)
    with pytest.raises(SourceError, match="unfinished"):
        nbloader.load(dest)
    on_ray.run("result = %transform_dataset $source $dest --fn tile --num-workers 0")
    assert "an earlier run had done" in on_ray.value("repr(result)")
    assert contents(dest) == expected


def test_a_function_that_raises_shows_its_key_and_line(on_ray, dest):
    on_ray.run("def fails(sample):\n    return {'n': 1 / (sample['key'] != 'dog/0008.jpg')}")
    shown = "\n".join(on_ray.attempt(LINE + "--fn fails").error["traceback"])
    assert "failed on 'dog/0008.jpg'" in shown
    assert "return {'n': 1 /" in shown
    assert "site-packages" not in shown


def test_a_function_that_always_crashes_ends_the_job(on_ray, dest):
    if not on_ray.value("'ray_remote_args' in str(__import__('inspect').signature(ray.data.Dataset.map))"):
        pytest.skip("this Ray Data tries a task without end")
    on_ray.run("from nbloader.export import ray_runner as r\nretries, r._RETRIES = r._RETRIES, 1")
    error = on_ray.attempt(LINE + "--fn {lambda sample: os._exit(3)}").error
    on_ray.run("r._RETRIES = retries")
    assert (error["ename"], "only what is missing" in error["evalue"]) == ("TransformError", True)


def test_the_pages_ray_train_example_learns_on_two_workers(on_ray, dest):
    on_ray.run("%transform_dataset $source $dest --fn {lambda sample: sample} --num-workers 0")
    (example,) = [each for each in examples() if "TorchTrainer" in each]
    on_ray.run(example)
    metrics = on_ray.value("dict(trained.metrics)")
    assert metrics["seen"] == 30  # each worker had its half
    assert metrics["accuracy"] > 0.7
