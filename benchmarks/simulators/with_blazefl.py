"""BlazeFL's thread-pool FedAvg on free-threaded Python, with a module kept for each thread."""

import copy
import threading

import torch
from blazefl.contrib import FedAvgBaseServerHandler, FedAvgThreadPoolClientTrainer
from workloads import Trial

torch.set_num_threads(1)
trial = Trial()
workload = trial.workload
model, read = trial.load()
model.to(memory_format=torch.contiguous_format)  # BlazeFL flattens the weights with view.


class Models:
    local = threading.local()

    def select_model(self, name):
        if not hasattr(self.local, "model"):
            self.local.model = copy.deepcopy(model)
        return self.local.model


class Batches(list):
    """Slices of a client's tensors, which are much quicker than a DataLoader."""

    def get_dataloader(self, type_, cid, batch_size, generator):
        x, y = read(cid)
        batches = Batches(zip(x.split(batch_size), y.split(batch_size), strict=True))
        batches.dataset = y
        return batches


class Trainer(FedAvgThreadPoolClientTrainer):
    def progress_fn(self, futures):
        return futures


share = workload.cohort / workload.clients
common = {"model_selector": Models(), "model_name": "", "dataset": Batches(), "device": "cpu"}
common |= {"num_clients": workload.clients, "batch_size": workload.batch, "seed": 0}
server = FedAvgBaseServerHandler(global_round=trial.rounds, sample_ratio=share, **common)
trainer = Trainer(epochs=1, lr=workload.lr, num_parallels=2, **common)
trial.mark()
for number in range(1, trial.rounds + 1):
    cohort = sorted(trial.cohort(number), key=lambda client: -trial.sizes[client])
    trainer.local_process(server.downlink_package(), cohort)
    for package in trainer.uplink_package():
        server.load(package)
    trial.mark()
trial.report(server.model)
