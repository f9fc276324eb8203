"""The built-in methods, one in each file. They use only the hooks that users have."""

import importlib
import sys

from hpcfl import Algorithm
from hpcfl.algorithms.alone import Alone
from hpcfl.algorithms.fedbn import FedBN
from hpcfl.algorithms.fedgtst import FedGTST
from hpcfl.algorithms.fediir import FedIIR
from hpcfl.algorithms.fednova import FedNova
from hpcfl.algorithms.fedper import FedPer
from hpcfl.algorithms.fedprox import FedProx
from hpcfl.algorithms.fedsa_lora import FedSALoRA
from hpcfl.algorithms.fedsam import FedSAM
from hpcfl.algorithms.fedsr import FedSR
from hpcfl.algorithms.ffa_lora import FFALoRA
from hpcfl.algorithms.scaffold import Scaffold

ALGORITHMS = {
    "fedavg": Algorithm,
    "fedgtst": FedGTST,
    "fedsr": FedSR,
    "fediir": FedIIR,
    "scaffold": Scaffold,
    "fedprox": FedProx,
    "fednova": FedNova,
    "fedsam": FedSAM,
    "fedper": FedPer,
    "fedbn": FedBN,
    "alone": Alone,
    "ffa-lora": FFALoRA,
    "fedsa-lora": FedSALoRA,
}


# Users' files that began as a copy of a method or a part in hpcfl 0.1.0 import these modules.
sys.modules[f"{__name__}.base"] = importlib.import_module("hpcfl.parts.algorithm")
for _name in ("vector", "views", "tasks", "samplers", "transforms", "aggregators"):
    sys.modules[f"{__name__}.{_name}"] = importlib.import_module(f"hpcfl.parts.{_name}")
