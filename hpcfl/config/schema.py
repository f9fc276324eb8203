"""Every option of a run. Each table is declared beside the code that uses it."""

from typing import Any, Self

from pydantic import Field, model_validator

from hpcfl.data.inputs import InputOptions
from hpcfl.data.options import DataOptions
from hpcfl.data.partitions import PartitionOptions
from hpcfl.engine.hardware import EngineOptions
from hpcfl.engine.options import ClientOptions, ServerOptions
from hpcfl.experiment.early_stopping import EvaluateOptions
from hpcfl.experiment.finetuning import FinetuneOptions
from hpcfl.models.network import ModelOptions
from hpcfl.options import Choice, Options, Whole
from hpcfl.parts.criteria import LossOptions
from hpcfl.runs.checkpoints import CheckpointOptions
from hpcfl.runs.tensorboard import TensorboardOptions


class AlgorithmChoice(Choice):
    name: str = "fedavg"


class TaskChoice(Choice):
    name: str = "classification"


class Config(Options):
    seed: Whole = 0
    """Every random draw follows from it."""
    rounds: Whole = 100
    """Raise it to extend a finished run."""
    source: DataOptions
    """The data that the clients share out."""
    target: DataOptions | None = None
    """The data to fine-tune on. Without it, a run is plain federated learning."""
    targets: dict[str, DataOptions] = Field(default_factory=dict)
    """Further targets, each in a table `[targets.NAME]`."""
    partition: PartitionOptions = PartitionOptions()
    input: InputOptions = InputOptions()
    model: ModelOptions = ModelOptions()
    algorithm: AlgorithmChoice = AlgorithmChoice()
    task: TaskChoice = TaskChoice()
    loss: LossOptions = LossOptions()
    client: ClientOptions = ClientOptions()
    server: ServerOptions = ServerOptions()
    evaluate: EvaluateOptions = EvaluateOptions()
    finetune: FinetuneOptions = FinetuneOptions()
    engine: EngineOptions = EngineOptions()
    checkpoint: CheckpointOptions = CheckpointOptions()
    tensorboard: TensorboardOptions = TensorboardOptions()

    @model_validator(mode="after")
    def _probe_needs_target(self) -> Self:
        if self.evaluate.probe_every and not self.all_targets:
            raise ValueError("evaluate.probe_every: there is no target to probe; name one")
        return self

    @property
    def all_targets(self) -> dict[str, DataOptions]:
        """By place in the config: `target` and `targets.NAME`."""
        target = self.target
        if target is None and self.partition.leave_out is not None:
            clean = {"domain": self.partition.leave_out, "long_tail": 1.0, "label_noise": 0.0}
            target = self.source.model_copy(update=clean)
        main = {"target": target} if target else {}
        return main | {f"targets.{name}": data for name, data in self.targets.items()}

    def settings(self) -> dict[str, Any]:
        """As plain TOML values."""
        settings = self.model_dump(exclude_none=True)
        return {key: value for key, value in settings.items() if value != {}}

    def idle_options(self) -> list[str]:
        tables = {name: table for name, table in self if isinstance(table, Options)}
        return [f"{name}.{text}" for name, table in tables.items() for text in table.idle_options()]
