"""Each client saves on one mount, and resumes on another whose cache is empty."""

import gc
import json
import os
import signal
import subprocess
import sys
from pathlib import Path
from typing import Any

import lightning
import pytest
import safetensors.torch
import torch
import transformers
from conftest import Bucket, detach, wait_until, warmfs
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger

type State = dict[str, torch.Tensor]

DISTRIBUTED_FILES = ["step-1/.metadata", "step-1/__0_0.distcp", "step-1/__1_0.distcp"]


def tensors(seed: int) -> State:
    """About 24 MB, so that the upload has several parts."""
    generator = torch.Generator().manual_seed(seed)
    return {f"layer{number}": torch.rand(2_000_000, generator=generator) for number in range(3)}


def assert_equal(found: State, expected: State) -> None:
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_torch_save(bucket: Bucket, rw: str) -> None:
    with bucket.mount(rw) as top:
        for seed in [1, 2]:
            torch.save(tensors(seed), top / "model.pt")
            assert_equal(torch.load(top / "model.pt"), tensors(seed))
    with bucket.mount("ro") as top:
        assert_equal(torch.load(top / "model.pt", mmap=True), tensors(2))


def test_safetensors(bucket: Bucket, rw: str) -> None:
    with bucket.mount(rw) as top:
        for seed in [1, 2]:
            safetensors.torch.save_file(tensors(seed), top / "model.safetensors")
            assert_equal(safetensors.torch.load_file(top / "model.safetensors"), tensors(seed))
    assert bucket.files() == ["model.safetensors"]
    with bucket.mount("ro") as top:
        assert_equal(safetensors.torch.load_file(top / "model.safetensors"), tensors(2))


def ranks(mode: str, *tops: Path) -> list[str | Path]:
    return [sys.executable, Path(__file__).with_name("ranks.py"), mode, *(top / "step-1" for top in tops)]


@pytest.mark.parametrize("mode", ["save", "async_save"])
def test_distributed_checkpoint(bucket: Bucket, mode: str) -> None:
    with bucket.mount("rw") as top:
        subprocess.run(ranks(mode, top, top), check=True)
    assert bucket.files() == DISTRIBUTED_FILES
    with bucket.mount("ro") as top:
        subprocess.run(ranks("load", top, top), check=True)


def test_two_nodes_store_the_metadata_after_both_shards(bucket: Bucket) -> None:
    states: set[tuple[str, ...]] = set()

    def is_committed() -> bool:
        states.add(state := tuple(bucket.files()))
        return "step-1/.metadata" in state

    with (
        bucket.mount("rw,writers=many", "fast") as fast,
        bucket.mount("rw,writers=many,upload_limit=200K", "slow") as slow,
    ):
        with subprocess.Popen(ranks("save", fast, slow)) as job:
            wait_until("the metadata is stored", is_committed)
        assert job.returncode == 0
        assert [list(state) for state in states if "step-1/.metadata" in state] == [DISTRIBUTED_FILES]
        assert ("step-1/__0_0.distcp",) in states, "the slow node was not behind"
        subprocess.run(ranks("load", fast, slow), check=True)


def language_model() -> Any:
    torch.manual_seed(0)
    sizes = {"vocab_size": 64, "n_positions": 8, "n_embd": 16, "n_layer": 2, "n_head": 2}
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))


def run_trainer(output: Path, steps: int, resume: bool = False) -> State:
    tokens = torch.randint(64, (64, 8), generator=torch.Generator().manual_seed(0))
    arguments = transformers.TrainingArguments(
        output_dir=str(output),
        max_steps=steps,
        save_steps=2,
        save_total_limit=1,
        per_device_train_batch_size=4,
        lr_scheduler_type="constant",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    model, examples = language_model(), [{"input_ids": row, "labels": row} for row in tokens]
    transformers.Trainer(model, arguments, train_dataset=examples).train(resume_from_checkpoint=resume)
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def test_hugging_face_trainer(bucket: Bucket, rw: str, tmp_path: Path) -> None:
    expected = run_trainer(tmp_path / "local", steps=10)
    with bucket.mount(rw) as top:
        run_trainer(top, steps=6)
    assert {path.split("/")[0] for path in bucket.files()} == {"checkpoint-6"}
    with bucket.mount(rw) as top:
        assert_equal(run_trainer(top, steps=10, resume=True), expected)
        gc.collect()
    local = tmp_path / "local"
    assert bucket.files() == sorted(str(path.relative_to(local)) for path in local.glob("checkpoint-10/*"))


def test_trainer_resumes_after_the_loss_of_its_node(bucket: Bucket, tmp_path: Path) -> None:
    expected = run_trainer(tmp_path / "local", steps=6)
    with bucket.mount("rw") as top:
        run_trainer(top, steps=2)
    with bucket.mount("rw,upload_limit=4K") as top:
        daemon = json.loads(warmfs("status", str(top), "--json"))["pid"]
        run_trainer(top, steps=4, resume=True)
        wait_until("an upload", lambda: any(path.startswith("checkpoint-4/") for path in bucket.files()))
        os.kill(daemon, signal.SIGKILL)
        detach(top)
    assert "checkpoint-4/trainer_state.json" not in bucket.files()
    # No later mount sees that spool.
    with bucket.mount("rw") as top:
        assert sorted(path.name for path in top.iterdir()) == [".incomplete-checkpoint-4", "checkpoint-2"]
        assert_equal(run_trainer(top, steps=6, resume=True), expected)
        gc.collect()
    assert "checkpoint-6/trainer_state.json" in bucket.files()


def test_save_pretrained_in_shards(bucket: Bucket, rw: str) -> None:
    model = language_model()
    with bucket.mount(rw) as top:
        model.save_pretrained(top / "model", max_shard_size="10KB")
    assert "model/model.safetensors.index.json" in bucket.files()
    with bucket.mount("ro") as top:
        assert_equal(type(model).from_pretrained(top / "model").state_dict(), model.state_dict())
        # The model is a reference cycle that keeps its files mapped.
        gc.collect()


class Regression(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = torch.nn.Linear(4, 4)

    def training_step(self, batch: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.layer(batch), batch.flip(1))
        self.log("loss", loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.1)


def run_lightning(output: Path, epochs: int, save_last: Any, resume: bool = False) -> State:
    torch.manual_seed(0)
    model, batches = Regression(), torch.utils.data.DataLoader(torch.rand(16, 4), batch_size=4)
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[ModelCheckpoint(output / "saved", save_last=save_last)],
        logger=CSVLogger(output, flush_logs_every_n_steps=1),
        log_every_n_steps=1,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, batches, ckpt_path=output / "saved/last.ckpt" if resume else None)
    return dict(model.state_dict())


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("save_last", [True, "link"])
def test_lightning(bucket: Bucket, rw: str, save_last: Any, tmp_path: Path) -> None:
    expected = run_lightning(tmp_path / "local", 4, save_last)
    with bucket.mount(rw) as top:
        run_lightning(top, 2, save_last)
    with bucket.mount(rw) as top:
        assert_equal(run_lightning(top, 4, save_last, resume=True), expected)
    with bucket.mount("ro") as top:
        assert sorted(path.name for path in (top / "saved").iterdir()) == [
            "epoch=3-step=16.ckpt",
            "last.ckpt",
        ]
        assert (top / "saved/last.ckpt").is_symlink() == (save_last == "link")
        assert_equal(dict(torch.load(top / "saved/last.ckpt")["state_dict"]), expected)
        assert len((top / "lightning_logs/version_0/metrics.csv").read_text().splitlines()) == 1 + 8
