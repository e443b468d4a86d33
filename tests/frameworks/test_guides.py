"""The guides' `sh` blocks run, the manual's messages are the product's, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from conftest import Bucket, detach
from test_train import make_images

ROOT = Path(__file__).parents[2]
GUIDES = {
    "train": "42/epoch-1.pt",
    "checkpoints": "archive/42/checkpoint-100/trainer_state.json",
    "serve": "llama/v1/weights.bin",
    "slurm": "42/epoch-1.pt",
    "shared-server": "home/alice/notes",
}


@pytest.mark.parametrize("guide", GUIDES)
def test_a_guide_runs(bucket: Bucket, guide: str, tmp_path_factory: pytest.TempPathFactory) -> None:
    top = Path(subprocess.check_output(["mktemp", "-d"], text=True).strip())
    top.chmod(0o755)
    make_images(bucket.scratch / "images")
    bucket.upload(bucket.scratch / "images", "job/images")
    (top / "model").mkdir()
    (top / "model/weights.bin").write_bytes(os.urandom(3_000_000))
    (top / "examples").symlink_to(ROOT / "examples")

    script = "".join(
        re.findall(r"```sh\n(.*?)```", (ROOT / f"docs/guides/{guide}.md").read_text(), re.DOTALL)
    )
    script = re.sub(r"s3://\w+/", bucket.url("job/"), script)
    script = re.sub(r"/(mnt|nvme|lustre)/", rf"{top}/\1/", script).replace("alice -", "nobody -")
    prelude = f'srun() {{ "$@"; }}; PATH={top}:{Path(sys.executable).parent}:$PATH\n'
    (top / "warmfs").symlink_to(os.environ["WARMFS"])
    home = tmp_path_factory.mktemp("home")
    environment = os.environ | {"AWS_ENDPOINT_URL": bucket.client.meta.endpoint_url, "USER": "alice"}
    environment |= {"XDG_CACHE_HOME": str(home / "cache"), "XDG_STATE_HOME": str(home / "state")}
    try:
        subprocess.run(["bash", "-exc", prelude + script], cwd=top, env=environment, check=True, timeout=300)
    finally:
        detach(top)
        subprocess.run(["rm", "-rf", "--one-file-system", top], check=True)
    assert GUIDES[guide] in bucket.files()


def test_troubleshooting_quotes_real_messages() -> None:
    table = (ROOT / "docs/troubleshooting.md").read_text().split("## ")[1]
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.rs"))
    source = re.sub(r"\\\n *", "", source)
    messages = re.findall(r"^\| `(.*?)` \|", table, re.MULTILINE)
    assert len(messages) > 10
    assert [message for message in messages if message not in source] == []


def test_links_lead_somewhere() -> None:
    for page in [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]:
        for path, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), (page, path)
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
            assert not anchor or anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in titles
            ]
