"""Each shell command must leave on a mount, and on the next one, what it leaves on a local disk."""

import os
import random
import subprocess
from pathlib import Path

import pytest
from conftest import Bucket

# Each script has a mount of its own, so the second works on stored objects.
SCRIPTS = {
    "cp": ['cp -a "$SOURCE" tree', 'cp -a tree copy && cp -a "$SOURCE/text" tree/deep/large'],
    "rsync": ['rsync -a "$SOURCE/" tree', 'rsync -a --delete "$SOURCE/deep/" tree'],
    "tar": ['tar -C "$SOURCE" -c . | tar -x', "tar -c deep | tar -x --one-top-level=again"],
    "mv": [
        'cp -a "$SOURCE" first && mv first tree && mv tree/text tree/deep/',
        "mv tree moved && mv moved/deep/text moved/deep/large && mv moved/link .",
    ],
    "sed": ['cp "$SOURCE/text" . && sed -i s/one/1/ text', "sed -i.old s/two/2/ text"],
    "redirection": [
        "echo one > log && echo two >> log && echo long line > note && echo short > note",
        "echo three >> log && echo new > note && : > empty",
    ],
    "rm": ['cp -a "$SOURCE" tree && cp -a tree gone && rm -r gone', "rm -r tree/deep tree/link"],
}


@pytest.fixture
def source(tmp_path: Path) -> Path:
    top = tmp_path / "source"
    (top / "deep/empty dir").mkdir(parents=True)
    (top / "text").write_text("one\ntwo\n")
    (top / "deep/large").write_bytes(random.Random(0).randbytes(3_000_000))
    (top / "deep/empty file").touch()
    (top / "link").symlink_to("deep/large")
    return top


def contents(top: Path) -> dict[str, object]:
    def content(path: Path) -> object:
        return path.readlink() if path.is_symlink() else "directory" if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(top)): content(path) for path in top.rglob("*")}


@pytest.mark.parametrize("tool", SCRIPTS)
def test_tool(bucket: Bucket, rw: str, tool: str, source: Path, tmp_path: Path) -> None:
    local = tmp_path / "local"
    local.mkdir()
    for script in SCRIPTS[tool]:
        with bucket.mount(rw) as top:
            for directory in [local, top]:
                environment = os.environ | {"SOURCE": str(source)}
                command = ["bash", "-o", "pipefail", "-c", script]
                done = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
                assert (done.returncode, done.stderr) == (0, "")
            assert contents(top) == contents(local)
    with bucket.mount("ro") as top:
        assert contents(top) == contents(local)
