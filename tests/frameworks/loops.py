"""Endless training loops that save every step, and resume in the way that each framework's users do.

After each step, every tensor is replaced by noise seeded with the step's number. A tensor of another step,
or one that a framework silently did not load, therefore shows.
"""

import itertools
import shutil
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import accelerate
import lightning
import numpy as np
import orbax.checkpoint as ocp
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from jobs import TENSOR_BYTES, Mixed, Rank
from lightning.pytorch.callbacks import ModelCheckpoint
from transformers import Trainer, TrainerCallback, TrainingArguments

type Tensors = dict[str, torch.Tensor]

NEVER = 10_000


def noise(name: str, like: torch.Tensor, step: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(zlib.crc32(f"{name} {step}".encode()))
    return torch.empty_like(like).random_(-(1 << 31), 1 << 31, generator=generator)


def stamp(tensors: Tensors, step: int) -> None:
    for name, tensor in tensors.items():
        tensor.copy_(noise(name, tensor, step))


def verify(tensors: Tensors, step: int, **counters: int) -> None:
    """Step 0 is a start from scratch, where nothing was loaded."""
    wrong = [name for name, tensor in tensors.items() if not torch.equal(tensor, noise(name, tensor, step))]
    wrong += [name for name, counter in counters.items() if counter != step]
    if wrong and step:
        raise Mixed(f"not of step {step}: {wrong}")


def bulk() -> torch.Tensor:
    """Random integers don't shrink when a framework compresses them."""
    return torch.zeros(TENSOR_BYTES // 4, dtype=torch.int32)


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.scale = torch.nn.Parameter(torch.zeros(4))
        self.register_buffer("bulk", bulk())

    def forward(self, inputs: torch.Tensor) -> Tensors:
        return {"loss": (self.scale * inputs).sum()}

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def tensors(self, optimizer: Any) -> Tensors:
        momentum = optimizer.state[self.scale].get("momentum_buffer", torch.zeros(4))
        return {**self.state_dict(), "momentum": momentum}


def hugging_face_trainer(rank: Rank) -> None:
    model = Model()
    optimizer = model.optimizer()

    class Steps(TrainerCallback):
        def on_step_begin(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
            verify(model.tensors(optimizer), state.global_step, scheduler=objects["lr_scheduler"].last_epoch)
            rank.reached(state.global_step)

        def on_step_end(self, args: Any, state: Any, control: Any, **objects: Any) -> None:
            stamp(model.tensors(optimizer), state.global_step)

    arguments = TrainingArguments(
        output_dir=str(rank.top),
        max_steps=NEVER,
        save_steps=1,
        save_total_limit=rank.keep,
        per_device_train_batch_size=1,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
    )
    examples = [{"inputs": torch.ones(4)}] * 100
    trainer = Trainer(
        model, arguments, train_dataset=examples, optimizers=(optimizer, None), callbacks=[Steps()]
    )
    trainer.train(resume_from_checkpoint=rank.resume)


class Module(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.model = Model()

    def training_step(self, batch: torch.Tensor) -> Any:
        return self.model(batch)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.model.optimizer()


def lightning_trainer(rank: Rank, save_last: Any = True) -> None:
    module = Module()

    class Steps(lightning.Callback):
        def on_train_batch_start(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
            verify(module.model.tensors(trainer.optimizers[0]), trainer.global_step)
            rank.reached(trainer.global_step)

        def on_train_batch_end(self, trainer: lightning.Trainer, *_: Any, **__: Any) -> None:
            stamp(module.model.tensors(trainer.optimizers[0]), trainer.global_step)

    saver = ModelCheckpoint(
        rank.top, every_n_train_steps=1, monitor="step", mode="max", save_top_k=rank.keep, save_last=save_last
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=NEVER,
        callbacks=[Steps(), saver],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    batches = torch.utils.data.DataLoader(torch.ones(100, 4))
    trainer.fit(module, batches, ckpt_path=rank.top / "last.ckpt" if rank.resume else None)


lightning_with_link = partial(lightning_trainer, save_last="link")


class Progress:
    """Accelerate saves registered objects last of all."""

    step = 0

    def state_dict(self) -> dict[str, int]:
        return {"step": self.step}

    def load_state_dict(self, state: dict[str, int]) -> None:
        self.step = state["step"]


def accelerator(rank: Rank) -> None:
    project = accelerate.utils.ProjectConfiguration(
        str(rank.top), automatic_checkpoint_naming=True, total_limit=rank.keep
    )
    engine, model, progress = accelerate.Accelerator(cpu=True, project_config=project), Model(), Progress()
    model, optimizer = engine.prepare(model, model.optimizer())
    engine.register_for_checkpointing(progress)
    if rank.resume:
        engine.load_state()
        # Accelerate leaves it to the program to go on with the numbering.
        project.iteration = progress.step
    # `engine.step` is kept with the random states, whose absence Accelerate ignores.
    verify(model.tensors(optimizer), progress.step, random_states=engine.step)
    while True:
        rank.reached(progress.step)
        engine.backward(model(torch.ones(4))["loss"])
        optimizer.step()
        engine.step = progress.step = progress.step + 1
        stamp(model.tensors(optimizer), progress.step)
        engine.save_state()


def orbax(rank: Rank) -> None:
    def arrays() -> dict[str, Any]:
        return {name: tensor.numpy() for name, tensor in tensors.items()}

    tensors, first = {"bulk": bulk(), "scale": torch.zeros(4)}, 0
    manager = ocp.CheckpointManager(rank.top, options=ocp.CheckpointManagerOptions(max_to_keep=rank.keep))
    if rank.resume:
        first = manager.latest_step()
        restored = manager.restore(first, args=ocp.args.StandardRestore(arrays()))
        verify({name: torch.from_numpy(np.array(restored[name])) for name in tensors}, first)
    for step in itertools.count(first):
        rank.reached(step)
        stamp(tensors, step + 1)
        assert manager.save(step + 1, args=ocp.args.StandardSave(arrays()))
        manager.wait_until_finished()


def step_directories(top: Path) -> list[Path]:
    return sorted(top.glob("step-*"), key=lambda path: int(path.name.removeprefix("step-")))


def distributed(rank: Rank, in_place: bool = False) -> None:
    dist.init_process_group(
        "gloo", init_method=f"file://{rank.scratch}/ranks", rank=rank.number, world_size=2
    )
    first = 0
    if rank.resume:
        # Each rank loads both shards, so that it also sees what the other node wrote.
        shards, counter = {"shard0": bulk(), "shard1": bulk()}, torch.tensor(0)
        source = rank.top / "state" if in_place else step_directories(rank.top)[-1]
        dcp.load({**shards, "step": counter}, checkpoint_id=source)
        verify(shards, first := int(counter))
    shard = {f"shard{rank.number}": bulk()}
    for step in itertools.count(first):
        rank.reached(step)
        stamp(shard, step + 1)
        target = rank.top / ("state" if in_place else f"step-{step + 1}")
        dcp.save({**shard, "step": torch.tensor(step + 1)}, checkpoint_id=target)
        if rank.number == 0 and not in_place:
            for old in step_directories(rank.top)[: -rank.keep]:
                shutil.rmtree(old)


distributed_in_place = partial(distributed, in_place=True)
