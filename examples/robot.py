"""A robot-learning dataset: one Parquet table and one MP4 file per episode, with JSON metadata.

    robot.py record DIR    writes simulated episodes of an arm that reaches for a goal
    robot.py learn DIR     fits a policy to them, and prints what it read as JSON

Neither knows of warmfs: DIR is a local directory or a mount.
"""

import argparse
import json
from pathlib import Path
from typing import TypedDict

import av
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
from numpy.typing import NDArray

EPISODES = 24
STEPS = 60
FPS = 30
PIXELS = 96


class Episode(TypedDict):
    """One line of meta/episodes.jsonl. Paths are relative to the dataset."""

    index: int
    length: int
    success: bool
    table: str
    video: str


def read_episodes(root: Path) -> list[Episode]:
    return [json.loads(line) for line in (root / "meta/episodes.jsonl").read_text().splitlines()]


def write_episodes(root: Path, episodes: list[Episode]) -> None:
    (root / "meta").mkdir(parents=True, exist_ok=True)
    (root / "meta/episodes.jsonl").write_text("".join(json.dumps(e) + "\n" for e in episodes))
    info = {"fps": FPS, "episodes": len(episodes), "frames": sum(e["length"] for e in episodes)}
    (root / "meta/info.json").write_text(json.dumps(info))


def film(path: Path, hands: NDArray[np.float64], goal: NDArray[np.float64]) -> None:
    with av.open(str(path), "w") as container:
        stream = container.add_stream("mpeg4", rate=FPS)
        stream.width = stream.height = PIXELS
        for hand in hands:
            image = np.zeros((PIXELS, PIXELS, 3), np.uint8)
            for channel, point in enumerate((hand, goal)):
                x, y = (np.clip(point, 0, 1) * (PIXELS - 8)).astype(int)
                image[y : y + 8, x : x + 8, channel] = 255
            container.mux(stream.encode(av.VideoFrame.from_ndarray(image, format="rgb24")))
        container.mux(stream.encode(None))


def record(root: Path) -> None:
    for name in ("data", "videos"):
        (root / name).mkdir(parents=True)
    random = np.random.default_rng(0)
    episodes: list[Episode] = []
    for index in range(EPISODES):
        # Every fourth operator is too slow to get there.
        gain = 0.01 if index % 4 == 3 else 0.1
        hand, goal = random.uniform(0, 0.3, 2), random.uniform(0.7, 1, 2)
        hands, actions = np.empty((STEPS, 2)), np.empty((STEPS, 2))
        for step in range(STEPS):
            hands[step], actions[step] = hand, gain * (goal - hand) + random.normal(0, 0.002, 2)
            hand = hand + actions[step]
        episode = Episode(
            index=index,
            length=STEPS,
            success=bool(np.linalg.norm(goal - hand) < 0.05),
            table=f"data/episode_{index:06}.parquet",
            video=f"videos/episode_{index:06}.mp4",
        )
        columns = {"state": hands, "goal": np.tile(goal, (STEPS, 1)), "action": actions}
        table = pa.table({name: values.tolist() for name, values in columns.items()})
        pq.write_table(table.append_column("time", pa.array(np.arange(STEPS) / FPS)), root / episode["table"])
        film(root / episode["video"], hands, goal)
        episodes.append(episode)
    write_episodes(root, episodes)


def learn(root: Path) -> None:
    table = ds.dataset(root / "data").to_table(columns=["state", "goal", "action"])
    state, goal, action = (np.array(column.to_pylist()) for column in table.columns)
    gain = np.sum((goal - state) * action) / np.sum((goal - state) ** 2)
    episodes = read_episodes(root)
    frames = 0
    for episode in episodes:
        with av.open(str(root / episode["video"])) as container:
            frames += sum(1 for _ in container.decode(video=0))
    print(
        json.dumps({"episodes": len(episodes), "rows": len(table), "frames": frames, "gain": round(gain, 6)})
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("action", choices=["record", "learn"])
    parser.add_argument("directory", type=Path)
    args = parser.parse_args()
    (record if args.action == "record" else learn)(args.directory)
