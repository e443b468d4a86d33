"""Starts the loops of loops.py as processes, and lets a test step through their saves."""

import faulthandler
import importlib
import multiprocessing
import os
import tempfile
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

# Each rank saves a tensor of this size, which is enough for a multipart upload.
TENSOR_BYTES = 10 << 20

# The frameworks take many seconds to import, so one process imports them and every rank is a fork of it.
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload(["loops"])

# The first rank also waits for those imports.
PATIENCE_SECONDS = 300


class Failed(Exception):
    """The framework raised an error."""


class Mixed(Exception):
    """The framework loaded, without complaint, values that are not all of one step."""


@dataclass
class Rank:
    """What a loop is given."""

    number: int
    top: Path
    keep: int
    resume: bool
    scratch: Path
    test: Connection

    def reached(self, step: int) -> None:
        """Tells the test that this step is loaded or saved, and waits until it wants the next."""
        self.test.send(step)
        self.test.recv()
        faulthandler.dump_traceback_later(PATIENCE_SECONDS // 2)


def run(loop: str, rank: Rank) -> None:
    with open(rank.scratch / f"output-{rank.number}", "w") as output:
        os.dup2(output.fileno(), 1)
        os.dup2(output.fileno(), 2)
    try:
        getattr(importlib.import_module("loops"), loop)(rank)
    except Mixed as error:
        rank.test.send(error)
    except BaseException:
        # The errors of torch.distributed.checkpoint don't derive from Exception.
        rank.test.send(Failed(traceback.format_exc()))


class Job:
    """`step` is the step that it started from, and later the last that it saved."""

    def __init__(self, ranks: list[Connection], scratch: Path) -> None:
        self.ranks, self.scratch = ranks, scratch
        self.step = self.hear()

    def hear(self) -> int:
        steps, silent = set(), list(self.ranks)
        while silent:
            ready = wait(silent, PATIENCE_SECONDS)
            assert ready, f"gave up waiting for a rank:\n{self.output()}"
            for rank in [rank for rank in silent if rank in ready]:
                silent.remove(rank)
                if isinstance(message := rank.recv(), Exception):
                    raise message
                steps.add(int(message))
        if len(steps) > 1:
            raise Mixed(f"the ranks are at steps {steps}")
        return steps.pop()

    def output(self) -> str:
        return "\n".join(path.read_text() for path in sorted(self.scratch.glob("output-*")))

    def save_up_to(self, step: int) -> None:
        while self.step < step:
            for rank in self.ranks:
                rank.send(None)
            self.step = self.hear()


@contextmanager
def start(loop: str, tops: list[Path], keep: int, resume: bool) -> Iterator[Job]:
    """Runs one rank for each directory. They are killed at the end, between two saves."""
    with ExitStack() as stack:
        scratch, pipes = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for number, top in enumerate(tops):
            ours, theirs = PROCESSES.Pipe()
            pipes.append(stack.enter_context(ours))
            with theirs:
                rank = Rank(number, top, keep, resume, scratch, theirs)
                process = PROCESSES.Process(target=run, args=(loop, rank), daemon=True)
                process.start()
            stack.callback(process.join)
            stack.callback(process.kill)
        yield Job(pipes, scratch)
