"""Plain Python writes files in the names and order of frameworks that are too large to install.

The data is slow to upload. With default options, the bucket must never hold a commit file without every
file that was written before it.
"""

import time
from dataclasses import dataclass

import pytest
from conftest import Bucket
from link import BULK_BYTES, link_to

# Longer than a small file waits before its upload, so a commit file that is not held back comes first.
DELAY_SECONDS = 1.5


@dataclass(frozen=True)
class File:
    path: str
    commits: bool = False
    # The name under which it is written, if it is then renamed.
    first_name: str = ""


def commit(path: str, first_name: str = "") -> File:
    return File(path, True, first_name)


SAVES = {
    "tensorflow": [
        File("ckpt-1.data-00000-of-00001", first_name="ckpt-1_temp/part-00000.data-00000-of-00001"),
        commit("ckpt-1.index"),
        commit("checkpoint", "checkpoint.tmp5f3a"),
    ],
    "megatron": [
        File("iter_0000100/__0_0.distcp"),
        commit("iter_0000100/.metadata", "iter_0000100/.metadata.tmp"),
        commit("iter_0000100/metadata.json"),
        File("iter_0000100/train_state.pt"),
        commit("latest_train_state.pt"),
        commit("latest_checkpointed_iteration.txt"),
    ],
    "deepspeed": [
        File("global_step100/mp_rank_00_model_states.pt"),
        File("global_step100/zero_pp_rank_0_mp_rank_00_optim_states.pt"),
        commit("latest"),
    ],
    "lightning_sharded": [
        File("last.ckpt/__0_0.distcp"),
        commit("last.ckpt/.metadata", "last.ckpt/.metadata.tmp"),
        commit("last.ckpt/meta.pt"),
    ],
    "ray": [
        File("checkpoint_2025-01-01_00-00-00.000000/model.pt"),
        commit("checkpoint_manager_snapshot.json"),
    ],
    "delta": [
        File("day=1/part-00000.snappy.parquet"),
        commit(f"_delta_log/{0:020}.json", f"_delta_log/.{0:020}.json.5f3a.tmp"),
        commit(f"_delta_log/{1:020}.json", f"_delta_log/.{1:020}.json.77c1.tmp"),
        commit(f"_delta_log/{1:020}.checkpoint.parquet"),
        commit("_delta_log/_last_checkpoint"),
    ],
    "iceberg": [
        File("data/00000-0-5f3a.parquet"),
        File("metadata/5f3a-m0.avro"),
        File("metadata/snap-1-1-5f3a.avro"),
        commit("metadata/v1.metadata.json", "metadata/77c1.metadata.json"),
        commit("metadata/version-hint.text", "metadata/77c1-version-hint.temp"),
    ],
}


def content(file: File) -> bytes:
    return file.path.encode().ljust(0 if file.commits else BULK_BYTES)


@pytest.mark.parametrize("framework", SAVES)
def test_commit_files_are_stored_after_their_data(bucket: Bucket, framework: str) -> None:
    files = SAVES[framework]
    states: list[list[str]] = []
    with link_to(bucket.client.meta.endpoint_url) as link, bucket.mount("rw", endpoint=link.endpoint) as top:
        link.before_change = lambda target, size: time.sleep(DELAY_SECONDS if size >= BULK_BYTES else 0)
        link.after_change = lambda: states.append(bucket.files("job/run"))
        for file in files:
            path = top / "run" / (file.first_name or file.path)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(content(file))
            if file.first_name:
                path.rename(top / "run" / file.path)
    assert states[-1] == sorted(file.path for file in files)
    assert [file.path for file in files if bucket.get(f"job/run/{file.path}") != content(file)] == []
    early = {
        file.path
        for state in states
        for position, file in enumerate(files)
        if file.commits
        and file.path in state
        and any(before.path not in state for before in files[:position])
    }
    assert not early
