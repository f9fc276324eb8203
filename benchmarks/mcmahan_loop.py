"""McMahan et al.'s non-IID experiment as a plain PyTorch loop, which shares no code with hpcfl.

python benchmarks/mcmahan_loop.py MNIST_FOLDER
"""

import copy
import gzip
import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

CLIENTS, COHORT, BATCH, RATE = 100, 10, 10, 0.1
TARGET, MOST_ROUNDS, SEEDS = 0.97, 500, range(3)
Split = tuple[Tensor, Tensor]


def split(root: Path, prefix: str) -> Split:
    def read(name: str, header: int) -> Tensor:
        content = gzip.decompress((root / f"{prefix}-{name}-ubyte.gz").read_bytes())
        return torch.tensor(np.frombuffer(content, np.uint8, offset=header))

    return read("images-idx3", 16).reshape(-1, 784) / 255, read("labels-idx1", 8).long()


def trained(model: nn.Module, x: Tensor, y: Tensor) -> Tensor:
    """A client's weights after one epoch."""
    own = copy.deepcopy(model)
    optimizer = torch.optim.SGD(own.parameters(), RATE)
    for batch in torch.randperm(len(y)).split(BATCH):
        optimizer.zero_grad()
        nn.functional.cross_entropy(own(x[batch]), y[batch]).backward()
        optimizer.step()
    return nn.utils.parameters_to_vector(own.parameters()).detach()


def rounds_to_target(train: Split, test: Split, seed: int) -> int | None:
    (x, y), (x_test, y_test) = train, test
    torch.manual_seed(seed)
    shards = y.argsort(stable=True).reshape(2 * CLIENTS, -1)
    clients = shards[torch.randperm(len(shards))].reshape(CLIENTS, -1)  # Two shards each.
    model = nn.Sequential(
        nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    )
    for number in range(1, MOST_ROUNDS + 1):
        cohort = clients[torch.randperm(CLIENTS)[:COHORT]]
        mean = torch.stack([trained(model, x[rows], y[rows]) for rows in cohort]).mean(0)
        nn.utils.vector_to_parameters(mean, model.parameters())
        if (model(x_test).argmax(1) == y_test).double().mean() >= TARGET:
            return number
    return None


if __name__ == "__main__":
    torch.set_num_threads(1)
    train, test = (split(Path(sys.argv[1]), prefix) for prefix in ("train", "t10k"))
    for seed in SEEDS:
        rounds = rounds_to_target(train, test, seed) or f"over {MOST_ROUNDS}"
        print(f"seed {seed}: {rounds} rounds to reach {TARGET:.0%}", flush=True)
