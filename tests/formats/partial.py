"""Run folders without their frozen base, and the script that wrote `format_1_partial`.

    PYTHONPATH=tests python -c "from formats import partial; partial.write('FOLDER')"

`hub` stands for Hugging Face's cache.
"""

import contextlib
import shutil
from pathlib import Path

import numpy as np
import small
from pretrained import tiny

COMMIT = "0123456789" * 4
X = np.arange(60).reshape(12, 5) ** 2 % 11
Y = np.arange(12) % 3
CODE = """import torch
from torch import nn


def build(shape, classes):
    table = torch.arange(44.0).view(11, 4) % 7 / 8  # Exact on any hardware.
    return nn.Sequential(nn.Embedding.from_pretrained(table), nn.Flatten(), nn.Linear(20, classes))
"""
RUNS = {
    "adapters": ("model=hf:lab/net", "model.lora={rank=2, alpha=4}"),
    "trained": ("model=net.py:build", "model.save_frozen=false"),
}


def write(folder):
    from huggingface_hub import constants

    (folder := Path(folder).absolute()).mkdir()
    with contextlib.chdir(folder):
        constants.HF_HUB_CACHE = str(folder / "hub")
        tiny.save("bert", folder / "hub/models--lab--net/snapshots" / COMMIT)
        (refs := Path("hub/models--lab--net/refs")).mkdir()
        (refs / "main").write_text(COMMIT)
        Path("net.py").write_text(CODE)
        np.savez("data.npz", x_train=X, y_train=Y, x_test=X, y_test=Y, client_train=Y % 2)
        for name, options in RUNS.items():
            small.run(name, *options, "input.tokens=true", "client.lr=0.3", source="data.npz")
            shutil.rmtree(f"{name}/checkpoints")
            for file in (Path(name, "config.toml"), Path(name, "run.json")):
                file.write_text(file.read_text().replace(str(folder), "/FOLDER"))
        for name in ("net.py", "data.npz"):
            Path(name).unlink()
