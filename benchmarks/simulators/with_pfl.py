"""pfl's FedAvg on torchrun workers, with its load balancing on and its evaluation off."""

import itertools

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel
from workloads import Trial

torch.set_num_threads(1)
trial = Trial()
workload = trial.workload
module, read = trial.load()
module.loss = lambda x, y: torch.nn.functional.cross_entropy(module(x), y)
module.metrics = lambda x, y: {}


class Marks(TrainingProcessCallback):
    def on_train_begin(self, *, model):
        trial.mark()
        return Metrics()

    def after_central_iteration(self, aggregate_metrics, model, *, central_iteration):
        trial.mark()
        return False, Metrics()


draws = itertools.chain.from_iterable(map(trial.cohort, itertools.count(1)))
clients = FederatedDataset(
    lambda client: Dataset(read(client), user_id=client),
    lambda: next(draws),
    user_id_to_weight=dict(enumerate(trial.sizes.tolist())),
)
FederatedAveraging().run(
    NNAlgorithmParams(
        central_num_iterations=trial.rounds,
        evaluation_frequency=10**9,
        train_cohort_size=workload.cohort,
        val_cohort_size=None,
    ),
    SimulatedBackend(clients, None, postprocessors=[WeightByDatapoints()]),
    PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0)),
    NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=workload.lr, local_batch_size=workload.batch
    ),
    NNEvalHyperParams(local_batch_size=None),
    callbacks=[Marks()],
    send_metrics_to_platform=False,
)
trial.report(module)
