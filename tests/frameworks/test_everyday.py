"""Everyday tools, each across a remount on an empty cache, with and without the fast path."""

import os
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import deltalake
import lance
import numpy
import pyarrow
import pyarrow.dataset
import pytest
import zarr
from conftest import Bucket


def shell(script: str, directory: Path, **variables: object) -> str:
    environment = os.environ | {name: str(value) for name, value in variables.items()}
    environment |= {"GIT_CONFIG_GLOBAL": os.devnull, "GIT_CONFIG_SYSTEM": os.devnull}
    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def project(tmp_path: Path) -> Path:
    top = tmp_path / "project"
    top.mkdir()
    script = """mkdir -p bin src/empty; printf '#!/bin/sh\\necho ran' > bin/run; chmod 755 bin/run
        seq 100000 > src/numbers; echo secret > src/key; ln -s bin/run link
        find . -exec touch -h -d '2020-02-02 02:02:02.123456789' {} +"""
    shell(script, top)
    return top


def test_a_venv_runs(bucket: Bucket, rw: str) -> None:
    with bucket.mount(rw) as top:
        shell('"$PYTHON" -m venv env', top, PYTHON=sys.executable)
    with bucket.mount("ro") as top:
        assert str(top / "env") in shell("env/bin/pip --version", top)


def test_git_status_is_clean(bucket: Bucket, rw: str, project: Path) -> None:
    commit = "git add -A; git -c user.name=a -c user.email=a@example.com commit -qm files"
    with bucket.mount(rw) as top:
        shell(f'cp -r "$PROJECT" repo; cd repo; git init -q; {commit}; git gc -q', top, PROJECT=project)
    with bucket.mount(rw) as top:
        assert shell("cd repo; git status --porcelain; git fsck; ./link", top) == "ran\n"
        shell(f"git clone -q repo clone; cd clone; chmod -x bin/run; {commit}", top)
    with bucket.mount(rw) as top:
        assert shell("cd clone; git config core.filemode; git status --porcelain", top) == "true\n"


@pytest.mark.parametrize("level", ["basic", "full"])
def test_rsync_and_tar_find_nothing_changed(bucket: Bucket, rw: str, level: str, project: Path) -> None:
    if level == "full":
        shell("chmod 600 src/key; chmod 2770 src; chown -hR 7:8 src link", project)
    script = 'rsync -ai "$PROJECT/" synced; tar -C "$PROJECT" -c . > all.tar; tar -xf all.tar --one-top-level'
    with bucket.mount(f"{rw},attributes={level}") as top:
        assert "src/numbers" in shell(script, top, PROJECT=project)
    with bucket.mount(f"{rw},attributes={level}") as top:
        script = 'rsync -ai "$PROJECT/" synced; tar -C all -df all.tar; tar -c all | tar -t > /dev/null'
        assert shell(script, top, PROJECT=project) == ""


def test_dd_leaves_what_it_leaves_on_a_disk(bucket: Bucket, rw: str, project: Path) -> None:
    scripts = [
        'dd if="$IN" of=direct bs=64k oflag=direct; dd if=/dev/null of=sparse bs=1M seek=9',
        'dd if="$IN" of=sparse bs=999 seek=77 conv=notrunc,fsync; dd if="$IN" of=direct bs=7k seek=3 count=2',
        'dd if="$IN" of=direct oflag=append,dsync conv=notrunc bs=1M; dd if=sparse of=copy conv=sparse bs=4k',
    ]
    for script in scripts:
        with bucket.mount(rw) as top:
            for directory in [project / "src/empty", top]:
                shell(script, directory, IN=project / "src/numbers")
    with bucket.mount("ro") as top:
        shell('diff -r . "$DISK"', top, DISK=project / "src/empty")


def test_delta_and_lance_commit(bucket: Bucket, rw: str) -> None:
    for round, mode in enumerate(["overwrite", "append"]):
        with bucket.mount(rw) as top:
            deltalake.write_deltalake(top / "delta", pyarrow.table({"x": [round]}), mode=mode)
            lance.write_dataset(pyarrow.table({"x": [round]}), top / "lance", mode=mode)
    with bucket.mount("ro") as top:
        tables = [
            deltalake.DeltaTable(top / "delta").to_pyarrow_table(),
            lance.dataset(top / "lance").to_table(),
        ]
        assert [sorted(table["x"].to_pylist()) for table in tables] == [[0, 1], [0, 1]]


def test_zarr_makes_its_implicit_parents(bucket: Bucket, rw: str) -> None:
    with bucket.mount(rw) as top:
        zarr.create_array(top / "store", name="a/b/c", shape=(8, 8), chunks=(4, 4), dtype="i4")[:] = 1
    with bucket.mount(rw) as top:
        zarr.open_group(top / "store")["a/b/c"][2:6] = 2
    with bucket.mount("ro") as top:
        assert numpy.sum(zarr.open_group(top / "store", mode="r")["a/b/c"][:]) == 96


@pytest.mark.parametrize("journal", ["delete", "wal"])
def test_sqlite_has_a_writer_and_a_reader_at_once(bucket: Bucket, rw: str, journal: str) -> None:
    with bucket.mount(rw) as top, closing(sqlite3.connect(top / "db", isolation_level=None)) as first:
        first.executescript(f"pragma journal_mode={journal}; create table t as select randomblob(20000000) x")
    insert = 'execute("insert into t values (1)")'
    write = f'import sqlite3; sqlite3.connect("db", timeout=0, isolation_level=None).{insert}'
    with (
        bucket.mount(f"{rw},prefetch=all") as top,
        closing(sqlite3.connect(f"file:{top}/db?mode=ro", uri=True, isolation_level=None)) as reader,
    ):
        reader.execute("pragma mmap_size=100000000")
        reader.execute("begin")
        assert reader.execute("select count(*) from t").fetchall() == [(1,)]
        during = subprocess.run([sys.executable, "-c", write], cwd=top, capture_output=True, text=True)
        assert ("database is locked" in during.stderr) == (journal == "delete")
        reader.execute("commit")
        subprocess.run([sys.executable, "-c", write], cwd=top, check=True)
        rows = reader.execute("select count(*) from t").fetchall()
        assert rows == [(2 if journal == "delete" else 3,)]
    with bucket.mount(rw) as top, closing(sqlite3.connect(top / "db")) as last:
        assert last.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert last.execute("select count(*) from t").fetchall() == rows


def test_python_imports_what_another_client_adds(bucket: Bucket, rw: str, monkeypatch) -> None:
    with bucket.mount(f"{rw},metadata_ttl=1s") as top:
        (top / "code").mkdir()
        monkeypatch.setattr(sys, "dont_write_bytecode", True)
        monkeypatch.syspath_prepend(top / "code")
        with pytest.raises(ImportError):
            __import__("added_later")
        bucket.client.put_object(Bucket=bucket.name, Key="job/code/added_later.py", Body=b"value = 7")
        time.sleep(1.5)
        assert __import__("added_later").value == 7
        del sys.modules["added_later"], sys.path_importer_cache[str(top / "code")]


def test_pyarrow_reads_a_table_with_hadoops_folder_objects(bucket: Bucket, tmp_path: Path) -> None:
    table = pyarrow.table({"day": [1, 2], "x": [3, 4]})
    pyarrow.dataset.write_dataset(
        table, tmp_path / "table", format="parquet", partitioning=["day"], partitioning_flavor="hive"
    )
    bucket.upload(tmp_path / "table", "job")
    bucket.client.put_object(Bucket=bucket.name, Key="job/day=1_$folder$", Body=b"")
    with bucket.mount("ro") as top:
        assert pyarrow.dataset.dataset(top, partitioning="hive").count_rows() == 2
