"""Saves or checks a distributed checkpoint with two gloo ranks: `ranks.py MODE DIRECTORY0 DIRECTORY1`."""

import sys
import tempfile

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

RANKS = 2


def state_of(rank: int) -> dict[str, torch.Tensor]:
    return {f"shard{rank}": torch.rand(500_000, generator=torch.Generator().manual_seed(rank))}


def run(rank: int, mode: str, directories: list[str], meeting: str) -> None:
    directory = directories[rank]
    dist.init_process_group("gloo", init_method=f"file://{meeting}/ranks", rank=rank, world_size=RANKS)
    if mode == "save":
        dcp.save(state_of(rank), checkpoint_id=directory)
    elif mode == "async_save":
        dcp.async_save(state_of(rank), checkpoint_id=directory).result()
    else:
        # Each rank reads what the other wrote.
        expected = state_of(1 - rank)
        loaded = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
        dcp.load(loaded, checkpoint_id=directory)
        torch.testing.assert_close(loaded, expected, rtol=0, atol=0)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        torch.multiprocessing.start_processes(
            run, (sys.argv[1], sys.argv[2:], scratch), RANKS, start_method="fork"
        )
