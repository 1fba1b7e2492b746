"""A real S3 server on loopback: MinIO, or moto where MinIO is not installed."""

import os
import random
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import boto3

from tests.support.offline import ACCESS_KEY, SECRET_KEY

TOOLS = Path(__file__).parents[2] / ".tools"
MINIO = shutil.which("minio", path=os.pathsep.join([str(TOOLS / "bin"), os.environ["PATH"]]))


def free_port():
    """Servers bind it only seconds later, so it lies below the ports that the system hands out by itself."""
    while True:
        port = random.SystemRandom().randrange(20_000, 32_000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until_serving(url, seconds=120):
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        try:
            return urllib.request.urlopen(url, timeout=5).close()
        except urllib.error.HTTPError as error:
            if error.code < 500:
                return None
        except OSError:
            pass
        time.sleep(0.1)
    raise TimeoutError(f"nothing answers at {url}")


class S3Server:
    def __init__(self, folder):
        self.port = free_port()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        if MINIO:
            command = [MINIO, "server", "--quiet", "--address", f"127.0.0.1:{self.port}", str(folder)]
        else:
            command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(self.port)]
        settings = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "MINIO_BROWSER": "off"}
        self._process = subprocess.Popen(
            command, env=os.environ | settings, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        wait_until_serving(f"{self.endpoint}/minio/health/cluster")
        self.client = boto3.client("s3", endpoint_url=self.endpoint, region_name="us-east-1")

    def new_bucket(self):
        name = f"b{uuid.uuid4().hex[:12]}"
        self.client.create_bucket(Bucket=name)
        return name

    def upload(self, folder, prefix="data"):
        """Copies a folder into a new bucket, and returns its URI."""
        bucket = self.new_bucket()

        def put(path):
            key = f"{prefix}/{path.relative_to(folder).as_posix()}"
            self.client.put_object(Bucket=bucket, Key=key, Body=path.read_bytes())

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, [path for path in Path(folder).rglob("*") if path.is_file()]))
        return f"s3://{bucket}/{prefix}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.wait()
