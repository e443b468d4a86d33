"""Makes and reads the benchmark's safetensors, Parquet and WebDataset files.

formats.py make FORMAT DIR BYTES
formats.py read FORMAT PLACE [BYTES]      prints the seconds taken, and a digest of what was read

`read` touches BYTES of free memory before the clock starts. Done before the imports, that would wear off.
"""

import json
import mmap
import os
import sys
import time
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.dataset  # read_table would import it while the clock runs.
import pyarrow.fs
import pyarrow.parquet as pq
import safetensors.torch
import torch
import webdataset

LAYERS = 32
PROJECTIONS = ("k", "o", "q", "v")
COLUMNS = 20
ROW_GROUPS = 8
SHARDS = 16
SAMPLE_BYTES = 256 * 1024
WORKERS = 8
MADV_POPULATE_WRITE = 23


def make_safetensors(directory: str, size: int) -> None:
    # The file is ordered by type first, so with two types the order of names jumps about in it.
    torch.manual_seed(1)
    tensors = {}
    for layer in range(LAYERS):
        for name, dtype in zip(PROJECTIONS, (torch.int16, torch.int32) * 2, strict=True):
            count = size // (LAYERS * len(PROJECTIONS) * dtype.itemsize)
            tensors[f"layers.{layer}.{name}.weight"] = torch.randint(2**15, (count,), dtype=dtype)
    safetensors.torch.save_file(tensors, f"{directory}/model.safetensors")


def read_safetensors(directory: str) -> int:
    with safetensors.safe_open(f"{directory}/model.safetensors", framework="pt") as file:
        # The copy stands for the move to a device, and is what touches every page.
        return sum(int(file.get_tensor(name).clone()[::4096].sum()) for name in sorted(file.keys()))


def make_parquet(directory: str, size: int) -> None:
    random, rows = np.random.default_rng(1), size // (COLUMNS * 8)
    table = pa.table({f"c{column}": random.integers(2**63, size=rows) for column in range(COLUMNS)})
    pq.write_table(table, f"{directory}/table.parquet", row_group_size=rows // ROW_GROUPS + 1)


def read_parquet(place: str) -> int:
    filesystem = None
    if place.startswith("s3://"):
        endpoint, region = os.environ["AWS_ENDPOINT_URL"], os.environ["AWS_REGION"]
        filesystem = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=region)
    path = f"{place.removeprefix('s3://')}/table.parquet"
    table = pq.read_table(path, columns=["c3", "c14"], filesystem=filesystem)
    return sum(int(np.bitwise_xor.reduce(column.to_numpy())) for column in table.columns)


def shard_paths(directory: str) -> list[str]:
    return [f"{directory}/shard-{shard:02}.tar" for shard in range(SHARDS)]


def make_webdataset(directory: str, size: int) -> None:
    random = np.random.default_rng(1)
    for path in shard_paths(directory):
        with webdataset.TarWriter(path) as shard:
            for sample in range(size // SHARDS // SAMPLE_BYTES):
                shard.write({"__key__": f"{sample:06}", "bin": random.bytes(SAMPLE_BYTES)})


def digest_sample(sample: dict[str, bytes]) -> int:
    return len(sample["bin"]) + sample["bin"][-1]


def read_webdataset(directory: str) -> int:
    samples = webdataset.WebDataset(shard_paths(directory), shardshuffle=False).map(digest_sample)
    # Large batches, because a worker pauses while its last two wait to be taken.
    return sum(torch.utils.data.DataLoader(samples, batch_size=64, num_workers=WORKERS, collate_fn=sum))


FORMATS: dict[str, tuple[Callable[[str, int], None], Callable[[str], int]]] = {
    "safetensors": (make_safetensors, read_safetensors),
    "parquet": (make_parquet, read_parquet),
    "webdataset": (make_webdataset, read_webdataset),
}


def touch_free_memory(size: int) -> None:
    with mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory.madvise(MADV_POPULATE_WRITE)


def main() -> None:
    match sys.argv[1:]:
        case ["make", name, directory, size]:
            FORMATS[name][0](directory, int(size))
        case ["read", name, place, *touched]:
            for size in touched:
                touch_free_memory(int(size))
            start = time.perf_counter()
            digest = FORMATS[name][1](place)
            print(json.dumps({"seconds": time.perf_counter() - start, "digest": str(digest)}))
        case _:
            sys.exit(__doc__)


if __name__ == "__main__":
    main()
