"""A real model, mounted from the Hugging Face Hub. This needs the Hub, or a mirror named by HF_ENDPOINT."""

import os
import subprocess
import sys
from pathlib import Path

import torch
import transformers
from conftest import PATIENCE_SECONDS, Bucket

MODEL = "cross-encoder/ms-marco-MiniLM-L6-v2"


def logits(directory: Path) -> torch.Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(directory)
    with torch.no_grad():
        return model(**tokenizer("Where is the data?", "It is in a bucket.", return_tensors="pt")).logits


def test_a_mounted_model_gives_the_logits_of_a_downloaded_one(bucket: Bucket, tmp_path: Path) -> None:
    # The Hub's client has been told to stay offline in this process.
    download = (
        "import sys, huggingface_hub; huggingface_hub.snapshot_download(sys.argv[1], local_dir=sys.argv[2], "
        "allow_patterns=['*.json', '*.txt', 'model.safetensors'])"
    )
    environment = os.environ | {"HF_HUB_OFFLINE": "0"}
    command = [sys.executable, "-c", download, MODEL, str(tmp_path / "copy")]
    subprocess.run(command, env=environment, check=True, timeout=5 * PATIENCE_SECONDS)
    with bucket.mount_sources([f"hf://{MODEL}"], "prefetch=off") as top:
        assert torch.equal(logits(top), logits(tmp_path / "copy"))
