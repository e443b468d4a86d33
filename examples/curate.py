"""A curation job: keeps the episodes of a robot.py dataset that succeeded, and recompresses their tables."""

import argparse
import shutil
from pathlib import Path

import pyarrow.parquet as pq
from robot import read_episodes, write_episodes


def curate(raw: Path, curated: Path) -> None:
    for name in ("data", "videos"):
        (curated / name).mkdir(parents=True, exist_ok=True)
    kept = [episode for episode in read_episodes(raw) if episode["success"]]
    for episode in kept:
        table = pq.read_table(raw / episode["table"])
        pq.write_table(table, curated / episode["table"], compression="zstd")
        shutil.copyfile(raw / episode["video"], curated / episode["video"])
    write_episodes(curated, kept)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("raw", type=Path)
    parser.add_argument("curated", type=Path)
    args = parser.parse_args()
    curate(args.raw, args.curated)
