"""What a model predicted for the samples of a split, noted while the split is scored."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from hpcfl.parts.tasks import Classification, Samples, Task

MOST_SAMPLES = 100_000


class Tally:
    """It stays empty unless the model gives an output for each class of a sample."""

    def __init__(self, classes: Sequence[Any] | None) -> None:
        self.classes = list(classes or ())
        self.pairs = Counter[tuple[int, int]]()
        """How many of all the samples have each label and prediction."""
        # One buffer. An array for each chunk would lie among that chunk's large temporaries, and
        # keep the allocator from using their memory again.
        self._outcomes = np.empty((MOST_SAMPLES, 3))
        self._count = 0

    @property
    def first(self) -> np.ndarray:
        """The outcomes of the first `MOST_SAMPLES`."""
        return self._outcomes[: self._count]

    def outcomes(self, task: Task, output: Tensor, samples: Samples) -> np.ndarray | None:
        """[samples, 3]: the label, the prediction, and its probability if the task has such."""
        if not task.categorical or output.shape[1:] != (len(self.classes),):
            return None
        if isinstance(task, Classification):
            confidence, prediction = output.softmax(1).max(1)  # As its accuracy has it.
        else:
            confidence, prediction = torch.full_like(output[:, 0], torch.nan), output.argmax(1)
        columns = (samples["y"], prediction, confidence)
        return torch.stack([column.double() for column in columns], 1).cpu().numpy()

    def add(self, outcomes: np.ndarray) -> None:
        """In the order of the samples."""
        self.pairs.update(zip(*outcomes[:, :2].T.astype(int).tolist(), strict=True))
        room = self._outcomes[self._count :][: len(outcomes)]
        room[:] = outcomes[: len(room)]
        self._count += len(room)
