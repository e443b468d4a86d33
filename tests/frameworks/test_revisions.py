"""The examples of revisions, and WebDataset on `warmfs batch`, against the embedded store."""

import hashlib
import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import boto3
import pytest
import webdataset

EXAMPLES = Path(__file__).parents[2] / "examples"
WARMFS = os.environ["WARMFS"]


@pytest.fixture
def demo_store(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[None]:
    """Points this process and its children at `warmfs demo --serve`."""
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    with subprocess.Popen([WARMFS, "demo", "--serve", "--json"], stdout=subprocess.PIPE) as server:
        try:
            assert server.stdout
            variables = json.loads(server.stdout.readline())
            for name in variables["unset"]:
                monkeypatch.delenv(name, raising=False)
            for name, value in variables["export"].items():
                monkeypatch.setenv(name, value)
            yield
        finally:
            server.terminate()


def output_of(*command: str | Path) -> str:
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout


@pytest.mark.usefixtures("demo_store")
def test_robot_dataset_is_learnt_curated_and_read_back(tmp_path: Path) -> None:
    shown = output_of(
        "env", f"PYTHON={sys.executable}", EXAMPLES / "revisions.sh", "s3://robots/arm", tmp_path
    )
    on_raw, on_curated = (json.loads(line) for line in shown.splitlines() if line.startswith('{"episodes"'))

    robot, raw, curated = (sys.executable, EXAMPLES / "robot.py"), tmp_path / "raw", tmp_path / "curated"
    output_of(*robot, "record", raw)
    output_of(sys.executable, EXAMPLES / "curate.py", raw, curated)
    assert on_raw == json.loads(output_of(*robot, "learn", raw))
    assert on_curated == json.loads(output_of(*robot, "learn", curated))
    assert (on_raw["episodes"], on_curated["episodes"], on_curated["frames"]) == (24, 18, 18 * 60)
    assert on_curated["gain"] == pytest.approx(0.1, abs=0.005)

    store = boto3.Session().client("s3")
    first, second = (
        store.get_object(Bucket="robots", Key=f"arm/{name}/_SUCCESS.json")["Body"].read()
        for name in ("raw", "curated")
    )
    provenance = {"source": "s3://robots/arm/raw/", "manifest_sha256": hashlib.sha256(first).hexdigest()}
    assert json.loads(second)["inputs"] == [provenance]
    read_back = json.loads((tmp_path / "read-back.json").read_text())
    assert read_back["inputs"][0]["manifest_sha256"] == hashlib.sha256(second).hexdigest()
    assert read_back["requests"]["get"] == 0


@pytest.mark.usefixtures("demo_store")
def test_webdataset_reads_batch_from_a_pipe(tmp_path: Path) -> None:
    source, mount, names = tmp_path / "source", tmp_path / "mnt", tmp_path / "names"
    source.mkdir()
    mount.mkdir()
    order = [number * 37 % 100 for number in range(100)]
    for number in order:
        (source / f"{number:03}.cls").write_text(str(number % 10))
        (source / f"{number:03}.txt").write_text(f"caption {number} " * number)
    names.write_text("".join(f"{number:03}.cls\n{number:03}.txt\n" for number in order))
    output_of(WARMFS, "publish", source, "s3://captions/001", "--pack")
    output_of(WARMFS, "mount", "s3://captions/001", mount)
    try:
        pipe = "pipe:" + shlex.join([WARMFS, "batch", str(mount), "--from-list", str(names)])
        samples = list(webdataset.WebDataset(pipe, shardshuffle=False).decode().to_tuple("cls", "txt"))
    finally:
        output_of(WARMFS, "unmount", mount)
    assert samples == [(number % 10, f"caption {number} " * number) for number in order]
