"""Feature skew: each client's samples get Gaussian noise of its own strength."""

import numpy as np

from hpcfl.data.partitions import PartitionOptions
from hpcfl.data.samples import Samples
from hpcfl.data.spool import Spool, row_bytes, spans
from hpcfl.data.store import Fetch
from hpcfl.errors import InputError
from hpcfl.keys import generator


def with_noise(
    fetch: Fetch,
    split: str,
    rows: np.ndarray,
    sizes: np.ndarray,
    samples: Samples,
    options: PartitionOptions,
) -> Fetch:
    """`rows` are sorted by client. Client k of N gets the deviation `noise * k / (N - 1)`.

    A split that no client owns gets none. Nor do a table's categories.
    """

    def clean(some: np.ndarray) -> np.ndarray:
        x = fetch(some)
        if samples.images and x.dtype == np.uint8:
            return x.astype(np.float32) / np.float32(255)
        return x.astype(np.result_type(x, np.float32), copy=False)

    if split not in ("train", "client_test"):
        return fetch
    first, features = clean(rows[:1]), samples.features
    if len(sizes) == 1 or not (features.numbers_only or features.is_number().any()):
        raise InputError(
            "partition.noise: needs two clients, and features that are numbers; remove it"
        )
    noisy = Spool(first.shape[1:], first.dtype)
    strengths = np.repeat(np.linspace(0, options.noise, len(sizes)), sizes)
    rng = generator(options.number, f"noise/{split}")
    for span in spans(len(rows), 2 * row_bytes(noisy)):
        x = clean(rows[span])
        noise = rng.standard_normal((len(x), x[0].size)) * strengths[span, None]
        if not features.numbers_only:
            noise *= features.is_number()
        noisy.append(x + noise.reshape(x.shape))
    places = np.zeros(rows.max() + 1, np.int64)
    places[rows] = np.arange(len(rows))
    return lambda some: noisy[places[some]]
