"""Logs and data formats that append, rewrite, map or lock their files."""

import gc
import json
from pathlib import Path

import datasets
import h5py
import lmdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import webdataset
from conftest import Bucket, warmfs
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter


def test_tensorboard(bucket: Bucket, rw: str) -> None:
    with bucket.mount(rw) as top, SummaryWriter(top / "run") as writer:
        for step in range(300):
            writer.add_scalar("loss", step / 4, step)
    with bucket.mount("ro") as top:
        events = EventAccumulator(str(top / "run")).Reload().Scalars("loss")
        assert [(event.step, event.value) for event in events] == [(step, step / 4) for step in range(300)]


def test_h5py(bucket: Bucket, rw: str) -> None:
    values = np.random.default_rng(0).random((1000, 500))
    with bucket.mount(rw) as top, h5py.File(top / "data.h5", "w") as file:
        file["values"] = values
    with bucket.mount(rw) as top, h5py.File(top / "data.h5", "r+") as file:
        file["values"][500] = values[500] = 7
        file["added"] = values[:10]
    with bucket.mount("ro") as top, h5py.File(top / "data.h5") as file:
        assert np.array_equal(file["values"], values) and np.array_equal(file["added"], values[:10])


def test_lmdb(bucket: Bucket, rw: str) -> None:
    records = [(b"%05d" % number, bytes([number % 256]) * 3000) for number in range(1000)]
    for half in [records[:500], records[500:]]:
        with bucket.mount(rw) as top, lmdb.open(str(top / "db"), map_size=1 << 40) as database:
            with database.begin(write=True) as transaction:
                transaction.cursor().putmulti(half)
            with database.begin() as transaction:
                assert transaction.get(half[-1][0]) == half[-1][1]
    with (
        bucket.mount("ro") as top,
        lmdb.open(str(top / "db"), readonly=True) as database,
        database.begin() as transaction,
    ):
        assert list(transaction.cursor()) == records


def test_parquet(bucket: Bucket, rw: str) -> None:
    random = np.random.default_rng(0)
    table = pa.table({f"column{number}": random.random(100_000) for number in range(8)})
    with bucket.mount(rw) as top:
        pq.write_table(table, top / "table.parquet", row_group_size=20_000)
    with bucket.mount("ro") as top:
        columns = ["column1", "column6"]
        assert pq.read_table(top / "table.parquet", columns=columns).equals(table.select(columns))


def test_parquet_columns_cost_their_own_blocks_and_few_requests(bucket: Bucket, tmp_path: Path) -> None:
    random, rows, groups = np.random.default_rng(0), 600_000, 2
    table = pa.table({f"column{number}": random.random(groups * rows) for number in range(10)})
    (tmp_path / "made").mkdir()
    pq.write_table(table, tmp_path / "made/table.parquet", row_group_size=rows, use_dictionary=False)
    bucket.upload(tmp_path / "made", "job")
    with bucket.mount("ro") as top:
        columns = ["column1", "column6"]
        assert pq.read_table(top / "table.parquet", columns=columns).equals(table.select(columns))
        status = json.loads(warmfs("status", str(top), "--json"))
    # A chunk of 4.6 MiB touches at most 6 blocks. Without root, the kernel reads up to 3 more.
    blocks, requests = (6, 3) if status["mounts"][0]["fast_path"] == "passthrough" else (9, 7)
    chunks = groups * len(columns)
    assert status["figures"]["store_read_bytes_total"] <= (chunks * blocks + 2) << 20
    assert status["figures"]["store_get_total"] <= chunks * requests + 2


def test_webdataset(bucket: Bucket, rw: str) -> None:
    samples = [(f"{number:04}", bytes([number]) * 5000) for number in range(200)]
    with (
        bucket.mount(rw) as top,
        webdataset.ShardWriter(f"{top}/shard-%d.tar", maxcount=100, verbose=0) as shards,
    ):
        for key, content in samples:
            shards.write({"__key__": key, "bin": content})
    with bucket.mount("ro") as top:
        loaded = webdataset.WebDataset(f"{top}/shard-{{0..1}}.tar", shardshuffle=False).to_tuple(
            "__key__", "bin"
        )
        assert list(loaded) == samples
        gc.collect()


def doubled(path: Path) -> list[int]:
    """Maps a saved dataset, which writes a cache file beside it."""
    mapped = datasets.load_from_disk(path).map(lambda row: {"double": row["number"] * 2})
    return list(mapped["double"])


def test_datasets_map_on_an_overlay(bucket: Bucket, rw: str) -> None:
    with bucket.mount(rw) as top:
        datasets.Dataset.from_dict({"number": range(5000)}).save_to_disk(top / "numbers", num_shards=2)
    stored = bucket.files()
    with bucket.mount("overlay") as top:
        assert doubled(top / "numbers") == list(range(0, 10_000, 2))
        assert list(top.glob("numbers/cache-*.arrow"))
        gc.collect()
    assert bucket.files() == stored
