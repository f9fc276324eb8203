"""The test perplexity of a table of token pairs, on the rows that a next-token run is scored on.

python benchmarks/bigram.py shakespeare source=speeches.csv
python benchmarks/bigram.py runs/lstm/config.toml
"""

import sys

import numpy as np

from hpcfl.config.assembly import assemble
from hpcfl.config.overrides import gather
from hpcfl.data.store import Split, Store

SMOOTHINGS = (1.0, 0.1, 0.01, 0.001)


def pairs(split: Split) -> np.ndarray:
    """[pairs, 2]: each token that has a next one, and that one."""
    rows = np.arange(len(split))
    x, lengths = split.take("x", rows).astype(np.int64), split.take("length", rows)
    real = np.arange(1, x.shape[1]) < lengths[:, None]
    return np.stack([x[:, :-1][real], x[:, 1:][real]], 1)


def perplexities(store: Store) -> dict[float, float]:
    """By the number that is added to every count."""
    train, test, tokens = (
        pairs(store.splits["train"]),
        pairs(store.splits["test"]),
        store.class_count,
    )
    seen = np.sort(train @ (tokens, 1))
    wanted = test @ (tokens, 1)
    together = seen.searchsorted(wanted, "right") - seen.searchsorted(wanted, "left")
    first = np.bincount(train[:, 0], minlength=tokens)[test[:, 0]]
    return {
        k: float(np.exp(-np.log((together + k) / (first + k * tokens)).mean())) for k in SMOOTHINGS
    }


if __name__ == "__main__":
    store = Store(assemble(gather(sys.argv[1], sys.argv[2:]), {}).prepare_source())
    print(f"{len(pairs(store.splits['test'])):,} test tokens")
    for added, perplexity in perplexities(store).items():
        print(f"bigram perplexity, with {added} added to each count: {perplexity:.3f}")
