"""Trains a small image classifier on a folder with one subdirectory for each class.

    python examples/train.py --data /mnt/job/data --output /mnt/job/output [--weights /mnt/job/model/start.pt]

It prints one JSON line and saves one checkpoint for each epoch. The same seed gives the same losses.
"""

import argparse
import json
import time
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

type Sample = tuple[Tensor, int]


def build_model(classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 16, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, classes),
    )


def train_epoch(model: nn.Module, loader: DataLoader[Sample], optimizer: torch.optim.Optimizer) -> float:
    """Returns the mean loss of the epoch's batches."""
    total = 0.0
    for images, labels in loader:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(loader)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Trains a small image classifier.")
    parser.add_argument("--data", type=Path, required=True, help="one subdirectory of images for each class")
    parser.add_argument("--output", type=Path, required=True, help="where checkpoints go")
    parser.add_argument("--weights", type=Path, help="a checkpoint whose model to start from")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    torch.manual_seed(arguments.seed)
    steps = [transforms.Resize((32, 32)), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    images = datasets.ImageFolder(arguments.data, transform=transforms.Compose(steps))
    loader = DataLoader(images, arguments.batch_size, shuffle=True, num_workers=arguments.workers)

    model = build_model(len(images.classes))
    if arguments.weights:
        model.load_state_dict(torch.load(arguments.weights, mmap=True)["model"])
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)

    arguments.output.mkdir(parents=True, exist_ok=True)
    for epoch in range(1, arguments.epochs + 1):
        start = time.monotonic()
        loss = train_epoch(model, loader, optimizer)
        checkpoint = {"epoch": epoch, "model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(checkpoint, arguments.output / f"epoch-{epoch}.pt")
        print(
            json.dumps({"epoch": epoch, "loss": loss, "seconds": round(time.monotonic() - start, 3)}),
            flush=True,
        )


if __name__ == "__main__":
    main()
