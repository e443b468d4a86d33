"""A MinIO server on loopback, a bucket for each test, and mounts of it."""

import itertools
import os
import secrets
import socket
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import boto3
import pytest
from botocore.config import Config
from botocore.exceptions import BotoCoreError, ClientError

# The frameworks read these when they are imported, and so do the programs that tests start.
for name in [name for name in os.environ if name.startswith(("AWS_", "WARMFS_"))]:
    del os.environ[name]
os.environ.update(
    AWS_ACCESS_KEY_ID="frameworks",
    AWS_SECRET_ACCESS_KEY=secrets.token_hex(16),
    AWS_REGION="us-east-1",
    AWS_CONFIG_FILE=os.devnull,
    AWS_SHARED_CREDENTIALS_FILE=os.devnull,
    AWS_EC2_METADATA_DISABLED="true",
    HF_HUB_OFFLINE="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    GLOO_SOCKET_IFNAME="lo",
    JAX_PLATFORMS="cpu",
    OMP_NUM_THREADS="1",
)

PATIENCE_SECONDS = 120


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@pytest.fixture(scope="session")
def s3(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Any]:
    """A boto3 client of a server that lives as long as the tests."""
    home, address = tmp_path_factory.mktemp("minio"), f"127.0.0.1:{free_port()}"
    environment = os.environ | {
        "MINIO_ROOT_USER": os.environ["AWS_ACCESS_KEY_ID"],
        "MINIO_ROOT_PASSWORD": os.environ["AWS_SECRET_ACCESS_KEY"],
        "MINIO_BROWSER": "off",
        "MINIO_UPDATE": "off",
        "HOME": str(home),
    }
    command = ["minio", "server", "--quiet", "--address", address, str(home / "data")]
    client = boto3.client(
        "s3",
        endpoint_url=f"http://{address}",
        region_name=os.environ["AWS_REGION"],
        config=Config(retries={"total_max_attempts": 1}),
    )
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            wait_until("MinIO answers", lambda: answers(client))
            yield client
        finally:
            server.kill()


def answers(client: Any) -> bool:
    try:
        client.list_buckets()
    except (BotoCoreError, ClientError):
        return False
    return True


class Bucket:
    """A fresh bucket. Its objects are read and written with boto3, which knows nothing of warmfs."""

    def __init__(self, client: Any, scratch: Path) -> None:
        self.client, self.scratch, self.name = client, scratch, f"test-{secrets.token_hex(4)}"
        self.mounts = itertools.count()
        client.create_bucket(Bucket=self.name)

    def url(self, prefix: str) -> str:
        return f"s3://{self.name}/{prefix}"

    def get(self, key: str) -> bytes:
        return bytes(self.client.get_object(Bucket=self.name, Key=key)["Body"].read())

    def upload(self, directory: Path, prefix: str) -> None:
        for path in filter(Path.is_file, directory.rglob("*")):
            key = f"{prefix}/{path.relative_to(directory)}"
            self.client.put_object(Bucket=self.name, Key=key, Body=path.read_bytes())

    def files(self, prefix: str = "job") -> list[str]:
        """The paths below a prefix, without directory markers and warmfs's own notes."""
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=self.name, Prefix=f"{prefix}/")
        keys = (found["Key"] for page in pages for found in page.get("Contents", []))
        return sorted(
            key.removeprefix(f"{prefix}/") for key in keys if key[-1] != "/" and "/.warmfs/" not in key
        )

    def logs(self) -> str:
        return "".join(f"{log}:\n{log.read_text()}" for log in sorted(self.scratch.glob("state-*/log")))

    def mount(self, options: str, name: str = "mount", endpoint: str = "") -> AbstractContextManager[Path]:
        """Mounts the prefix `job`."""
        return self.mount_sources([self.url("job")], options, name, endpoint)

    @contextmanager
    def mount_sources(
        self, sources: list[str], options: str = "", name: str = "mount", endpoint: str = ""
    ) -> Iterator[Path]:
        """Every mount has an empty cache and spool. `name` picks the mount point, and `endpoint` a proxy."""
        top = self.scratch / name
        top.mkdir(exist_ok=True)
        state = self.scratch / f"state-{next(self.mounts)}"
        state.mkdir()
        settings = [f"endpoint={endpoint or self.client.meta.endpoint_url}", f"log_file={state}/log"]
        settings += [f"cache_dir={state}/cache", f"spool_dir={state}/spool", *filter(None, [options])]
        warmfs("mount", *sources, str(top), "-o", ",".join(settings))
        try:
            yield top
            if mounts_under(top):
                warmfs("unmount", str(top))
        except BaseException:
            # The traceback keeps files open, so only a lazy unmount can succeed.
            detach(top)
            raise


def warmfs(*arguments: str) -> str:
    return subprocess.check_output([os.environ["WARMFS"], *arguments], text=True, timeout=PATIENCE_SECONDS)


def mounts_under(top: Path) -> list[Path]:
    points = (Path(line.split()[1]) for line in Path("/proc/self/mounts").read_text().splitlines())
    return [point for point in points if point.is_relative_to(top)]


def detach(top: Path) -> None:
    for point in mounts_under(top):
        subprocess.run(["fusermount3", "-uz", point], check=False)


def wait_until(what: str, condition: Callable[[], bool]) -> None:
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting: {what}"
        time.sleep(0.05)


@pytest.fixture
def bucket(s3: Any, tmp_path: Path) -> Iterator[Bucket]:
    bucket = Bucket(s3, tmp_path)
    yield bucket
    print(bucket.logs())


@pytest.fixture(params=["auto", "off"])
def rw(request: pytest.FixtureRequest) -> str:
    """The options of a writable mount, with and without the kernel's fast path."""
    return f"rw,fast_path={request.param}"
