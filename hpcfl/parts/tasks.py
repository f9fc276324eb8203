"""What is learned: a loss for each sample, the model's output width, and metrics."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

Samples = Mapping[str, Tensor]
"""The store's named arrays, each [samples, ...]."""


@dataclass(frozen=True)
class Task:
    """Subclass as a frozen dataclass whose fields are the options, and give `loss`."""

    categorical: ClassVar[bool] = False
    """Whether `y` holds classes, which are then numbered from 0."""
    labels: ClassVar[Literal["as given", "none", "sets", "masks"]] = "as given"
    """Unless it is categorical, what `y` is: absent, 0 or 1 for each class, or a class a pixel."""
    dense: ClassVar[bool] = False
    """Whether the model gives an output for each position or pixel."""
    better: ClassVar[Mapping[str, str]] = {"loss": "lower"}
    """`higher` or `lower` for each metric. The first is the main one, which early stopping uses."""
    metric_units: ClassVar[Mapping[str, str]] = {}
    """Shown beside a metric's values. `%` is for a fraction, which is shown times 100."""

    def outputs(self, shapes: Mapping[str, tuple[int, ...]], classes: int) -> int:
        """The width of the model's output, given one sample's shape in each array."""
        return classes or math.prod(shapes["y"])

    def loss(self, output: Tensor, samples: Samples) -> Tensor:
        """[samples]"""
        raise NotImplementedError(f"{type(self).__name__} must define loss(output, samples)")

    def metrics(self, output: Tensor, samples: Samples) -> Mapping[str, Tensor]:
        """Values of shape [samples, ...], which are averaged over the samples."""
        return {}

    def summarise(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Turn those averages into single numbers, for metrics that are not plain means."""
        return means


@dataclass(frozen=True)
class Classification(Task):
    """Cross-entropy, so `loss` is the log loss. The calibration error uses 15 equal bins."""

    categorical: ClassVar = True
    better: ClassVar = {
        "accuracy": "higher",
        "balanced_accuracy": "higher",
        "loss": "lower",
        "calibration_error": "lower",
    }
    metric_units: ClassVar = {"accuracy": "%", "balanced_accuracy": "%"}

    def loss(self, output: Tensor, samples: Samples) -> Tensor:
        return F.cross_entropy(output, samples["y"], reduction="none")

    def metrics(self, output: Tensor, samples: Samples) -> Mapping[str, Tensor]:
        confidence, prediction = output.softmax(1).max(1)
        right = (prediction == samples["y"]).to(output.dtype)
        label = F.one_hot(samples["y"], output.shape[1])
        bins = F.one_hot((confidence.nan_to_num() * 15).ceil().long().clamp(1, 15) - 1, 15)
        return {
            "accuracy": right,
            "label": label,
            "right": label * right[:, None],
            "gap": bins * (right - confidence)[:, None],
        }

    def summarise(self, means: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {
            "accuracy": means["accuracy"],
            "balanced_accuracy": torch.nanmean(means["right"] / means["label"]),
            "calibration_error": means["gap"].abs().sum(),
        }


@dataclass(frozen=True)
class Regression(Task):
    """Squared error, averaged over a sample's outputs."""

    better: ClassVar = {"loss": "lower", "absolute_error": "lower"}

    def loss(self, output: Tensor, samples: Samples) -> Tensor:
        return self._errors(output, samples).square().mean(1)

    def metrics(self, output: Tensor, samples: Samples) -> Mapping[str, Tensor]:
        return {"absolute_error": self._errors(output, samples).abs().mean(1)}

    def _errors(self, output: Tensor, samples: Samples) -> Tensor:
        return (output - samples["y"].reshape(output.shape)).reshape(len(output), -1)


TASKS = {"classification": Classification, "regression": Regression}
