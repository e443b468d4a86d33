"""A node is lost, with its spool, while its saves upload. A new node must resume from a whole checkpoint.

The node reaches the store through a link that a seed cuts at one request. The link is slow until the saves
have returned, because a program that dies halfway through a save leaves half a checkpoint on any disk.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jobs
import pytest
from conftest import Bucket, detach, wait_until, warmfs
from link import BULK_BYTES, Link, link_to

ROUNDS = int(os.environ.get("LOSS_ROUNDS", 2))

# A trial mostly waits for the lost node's lease to end, so several run at once.
TRIALS_AT_ONCE = 5

# Time for whatever does not wait for a stuck upload to reach the store.
OVERTAKING_SECONDS = 1

# A call that has to wait for the store is not held up for longer than this.
HOLD_SECONDS = 10


@dataclass(frozen=True)
class Case:
    loop: str
    ranks: int = 1
    nodes: int = 1
    keeps: tuple[int, ...] = (1, 2)
    # The program destroys its only checkpoint to save the next, so the store has none during the swap.
    overwrites: bool = False

    @property
    def options(self) -> str:
        return "rw" if self.nodes == 1 else "rw,writers=many"

    def most_saves(self, keep: int) -> int:
        """How far the program may get ahead of the link."""
        if self.overwrites:
            # With one save, the bytes sent tell whether its swap may have begun.
            return 1
        # With several writers, pruning a save waits for its upload.
        return 3 if self.nodes == 1 else keep

    def start(self, tops: list[Path], keep: int, resume: bool) -> AbstractContextManager[jobs.Job]:
        return jobs.start(self.loop, tops * (self.ranks // len(tops)), keep, resume)


CASES = {
    "trainer": Case("hugging_face_trainer"),
    "dcp": Case("distributed", ranks=2),
    "dcp_in_place": Case("distributed_in_place", ranks=2, keeps=(1,), overwrites=True),
    "dcp_two_nodes": Case("distributed", ranks=2, nodes=2),
    "dcp_two_nodes_in_place": Case("distributed_in_place", ranks=2, nodes=2, keeps=(1,), overwrites=True),
    "lightning": Case("lightning_trainer"),
    "lightning_link": Case("lightning_with_link"),
    "accelerate": Case("accelerator", keeps=(2,)),
    "accelerate_keep_one": Case("accelerator", keeps=(1,), overwrites=True),
    "orbax": Case("orbax"),
}


class Fate:
    """Cuts a link once it has carried so many bytes of tensors, or so many changes."""

    def __init__(self, link: Link, saved: threading.Event) -> None:
        self.link, self.saved, self.lock = link, saved, threading.Lock()
        self.bytes_left = self.changes_left = float("inf")
        link.changes, link.bulk_bytes, link.before_change = [], 0, self.before_change

    def before_change(self, target: str, size: int) -> None:
        # With several writers, mkdir waits for its request.
        if not target.split("?")[0].endswith("/"):
            self.saved.wait(HOLD_SECONDS)
        with self.lock:
            self.bytes_left -= size if size >= BULK_BYTES else 0
            self.changes_left -= 1
            is_stuck = self.changes_left < 0 or (size >= BULK_BYTES and self.bytes_left < 0)
        if is_stuck and self.saved.is_set():
            time.sleep(OVERTAKING_SECONDS)
            self.link.cut.set()


@dataclass
class Loss:
    synced: int
    saved: int
    # Every tensor of the last save had been sent, so the cut may have come during the swap.
    all_sent: bool


class Trial:
    def __init__(self, bucket: Bucket, name: str, number: int) -> None:
        self.bucket, self.case, self.random = bucket, CASES[name], random.Random(f"{name} {number}")
        self.keep = self.case.keeps[number % len(self.case.keeps)]
        self.cuts_in_a_tensor = number % 3 == 0
        self.story = [f"keep {self.keep}"]

    @contextmanager
    def mounts(self, endpoints: list[str]) -> Iterator[list[Path]]:
        """The nodes mount at the same time, to share their wait."""

        def mount(node: int) -> Path:
            return stack.enter_context(self.bucket.mount(self.case.options, f"node{node}", endpoints[node]))

        with ExitStack() as stack, ThreadPoolExecutor() as pool:
            yield list(pool.map(mount, range(len(endpoints))))

    def lose_nodes(self) -> Loss:
        with ExitStack() as stack:
            store = self.bucket.client.meta.endpoint_url
            links = [stack.enter_context(link_to(store)) for _ in range(self.case.nodes)]
            tops = stack.enter_context(self.mounts([link.endpoint for link in links]))
            for top, link in zip(tops, links, strict=True):
                stack.callback(kill, top, json.loads(warmfs("status", str(top), "--json"))["pid"], link)
            job = stack.enter_context(self.case.start(tops, self.keep, resume=False))

            # The last of these saves prunes, and shows how many requests a save takes.
            doomed = self.random.randrange(self.case.nodes)
            for step in [self.keep, self.keep + 1]:
                links[doomed].changes.clear()
                job.save_up_to(step)
                sync(tops)
            synced, changes = job.step, len(links[doomed].changes)

            saved, saves = threading.Event(), self.random.randint(1, self.case.most_saves(self.keep))
            fate = [Fate(link, saved) for link in links][doomed]
            if self.cuts_in_a_tensor:
                fate.bytes_left = int(self.random.random() * jobs.TENSOR_BYTES)
            else:
                fate.changes_left = int(self.random.random() * changes * min(saves, self.keep))
            self.story.append(
                f"node {doomed} may send {fate.bytes_left} bytes or {fate.changes_left} changes"
            )
            job.save_up_to(synced + saves)
            saved.set()

            if syncs_before_cut(tops, fate.link):
                assert not self.cuts_in_a_tensor, "a save waited for its upload, or sync did not"
                synced = job.step
            elif self.case.nodes > 1:
                # The other node outlives the first for a moment, as it would in a job.
                time.sleep(OVERTAKING_SECONDS)
        self.story += [f"node {node}: {change}" for node, link in enumerate(links) for change in link.changes]
        all_sent = sum(link.bulk_bytes for link in links) >= self.case.ranks * jobs.TENSOR_BYTES
        return Loss(synced, job.step, all_sent)

    def resume(self, loss: Loss) -> int:
        """Saves the lost steps again, and returns the last."""
        with self.mounts([""] * self.case.nodes) as tops, ExitStack() as stack:
            try:
                job = stack.enter_context(self.case.start(tops, self.keep, resume=True))
            except jobs.Failed:
                if not (self.case.overwrites and loss.all_sent and loss.synced < loss.saved):
                    raise
                job = stack.enter_context(self.case.start(tops, self.keep, resume=False))
            else:
                assert loss.synced <= job.step <= loss.saved
            self.story.append(f"resumed from step {job.step}")
            job.save_up_to(max(loss.saved, job.step + 1))
            sync(tops)
            # A plain client has no notes to go by, so it shows what the bucket itself holds.
            assert self.step_in(download(self.bucket)) == job.step
            return job.step

    def step_in(self, top: Path) -> int:
        with self.case.start([top], self.keep, resume=True) as job:
            return job.step

    def run(self) -> None:
        loss = self.lose_nodes()
        self.story += [str(loss), f"the bucket has {self.bucket.files()}"]
        step = self.resume(loss)
        # What the lost node left behind must not hide the checkpoint that replaced its own.
        with self.mounts([""]) as [top]:
            assert self.step_in(top) == step

    def clean_up(self) -> None:
        """Many rounds would fill the disk."""
        for path in self.bucket.files():
            self.bucket.client.delete_object(Bucket=self.bucket.name, Key=f"job/{path}")
        for pattern in ["copy", "state-*/cache", "state-*/spool"]:
            for directory in self.bucket.scratch.glob(pattern):
                shutil.rmtree(directory, ignore_errors=True)


def kill(top: Path, daemon: int, link: Link) -> None:
    link.cut.set()
    os.kill(daemon, signal.SIGKILL)
    detach(top)


def sync(tops: list[Path]) -> None:
    for top in tops:
        warmfs("sync", str(top))


def syncs_before_cut(tops: list[Path], link: Link) -> bool:
    """Pruned saves are skipped, so the link may never carry the request that would cut it."""
    syncs = [subprocess.Popen([os.environ["WARMFS"], "sync", top]) for top in tops]
    try:
        wait_until("the cut", lambda: link.cut.is_set() or None not in [sync.poll() for sync in syncs])
        is_synced = all(sync.poll() == 0 for sync in syncs)
        assert is_synced or link.cut.is_set(), "sync failed on a working link"
        return is_synced
    finally:
        for sync in syncs:
            sync.kill()
            sync.wait()


def download(bucket: Bucket) -> Path:
    top = bucket.scratch / "copy"
    for key in bucket.files():
        path, content = top / key.removesuffix(".warmfs-symlink"), bucket.get(f"job/{key}")
        path.parent.mkdir(parents=True, exist_ok=True)
        if key.endswith(".warmfs-symlink"):
            path.symlink_to(content.decode())
        else:
            path.write_bytes(content)
    return top


type Trials = dict[tuple[str, int], tuple[Trial, Future[None]]]


@pytest.fixture(scope="module")
def trials(
    request: pytest.FixtureRequest, s3: Any, tmp_path_factory: pytest.TempPathFactory
) -> Iterator[Trials]:
    """Starts the trials of all the selected tests."""
    started: Trials = {}
    with ThreadPoolExecutor(TRIALS_AT_ONCE) as pool:
        for item in request.session.items:
            if isinstance(item, pytest.Function) and item.function is test_resumes_from_a_whole_checkpoint:
                parameters: dict[str, Any] = item.callspec.params
                name, number = parameters["name"], parameters["number"]
                trial = Trial(Bucket(s3, tmp_path_factory.mktemp(f"{name}-{number}-")), name, number)
                started[name, number] = trial, pool.submit(trial.run)
        yield started
        pool.shutdown(cancel_futures=True)


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("number", range(ROUNDS), ids=lambda number: f"round{number}")
def test_resumes_from_a_whole_checkpoint(trials: Trials, name: str, number: int) -> None:
    trial, outcome = trials[name, number]
    try:
        outcome.result()
    finally:
        print(*trial.story, trial.bucket.logs(), sep="\n")
        trial.clean_up()
