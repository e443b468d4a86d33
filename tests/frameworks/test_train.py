"""examples/train.py, with its dataset, weights and checkpoints under one mount point."""

import io
import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import torch
from conftest import Bucket, warmfs
from PIL import Image

SCRIPT = Path(__file__).parents[2] / "examples" / "train.py"


def make_images(top: Path) -> None:
    """Three classes of noisy JPEG files, each with one colour stronger."""
    random = np.random.default_rng(0)
    for channel, name in enumerate(["red", "green", "blue"]):
        (top / name).mkdir(parents=True)
        for number in range(100):
            pixels = random.integers(0, 160, (64, 64, 3), dtype=np.uint8)
            pixels[..., channel] += 80
            Image.fromarray(pixels).save(top / name / f"{number}.jpg")


def train(*arguments: object) -> list[float]:
    lines = subprocess.check_output([sys.executable, SCRIPT, *map(str, arguments)], text=True).splitlines()
    return [json.loads(line)["loss"] for line in lines]


def train_in(top: Path) -> list[float]:
    return train("--data", top / "data", "--weights", top / "model/epoch-1.pt", "--output", top / "output")


def test_training_on_a_mount_equals_training_on_disk(bucket: Bucket, tmp_path: Path) -> None:
    local = tmp_path / "local"
    make_images(local / "data")
    train("--data", local / "data", "--output", local / "model", "--epochs", 1, "--seed", 7)
    expected = train_in(local)
    assert len(expected) == 2 and expected[1] < expected[0]
    bucket.upload(local / "data", "data")
    bucket.upload(local / "model", "model")

    sources = [f"--dir={name}={bucket.url(name)}" for name in ["data", "model"]]
    with bucket.mount_sources([*sources, f"--dir=output={bucket.url('output')},rw"]) as top:
        assert train_in(top) == expected

    assert bucket.files("output") == ["epoch-1.pt", "epoch-2.pt"]
    stored = torch.load(io.BytesIO(bucket.get("output/epoch-2.pt")))
    torch.testing.assert_close(
        stored["model"], torch.load(local / "output/epoch-2.pt")["model"], rtol=0, atol=0
    )


def test_training_through_five_kills_and_an_upgrade_gives_the_same_loss(
    bucket: Bucket, tmp_path: Path
) -> None:
    make_images(tmp_path / "data")
    expected = train("--data", tmp_path / "data", "--output", tmp_path / "output", "--epochs", 12)
    bucket.upload(tmp_path / "data", "job/data")

    # Without fast paths, every open of every epoch needs the server.
    with bucket.mount("rw,fast_path=off") as top:
        command = [
            sys.executable,
            SCRIPT,
            "--data",
            top / "data",
            "--output",
            top / "output",
            "--epochs",
            "12",
        ]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as trainer:
            losses = []
            for epoch, line in enumerate(trainer.stdout):
                losses.append(json.loads(line)["loss"])
                time.sleep(0.03 * epoch if epoch < 6 else 0)
                if epoch == 3:
                    warmfs("upgrade", str(top))
                elif epoch < 6:
                    os.kill(json.loads(warmfs("status", str(top), "--json"))["server_pid"], signal.SIGKILL)
                assert epoch >= 6 or trainer.poll() is None
        status = json.loads(warmfs("status", str(top), "--json"))

    assert (losses, status["restarts_total"], status["upgrades_total"]) == (expected, 5, 1)
    stored = torch.load(io.BytesIO(bucket.get("job/output/epoch-12.pt")))["model"]
    torch.testing.assert_close(stored, torch.load(tmp_path / "output/epoch-12.pt")["model"], rtol=0, atol=0)
