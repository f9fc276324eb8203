"""The methods, and the other replaceable parts of a round. No MPI, device or loop is in here."""

from hpcfl.algorithms.base import Algorithm
from hpcfl.algorithms.fedgtst import FedGTST
from hpcfl.algorithms.fediir import FedIIR
from hpcfl.algorithms.fednova import FedNova
from hpcfl.algorithms.fedprox import FedProx
from hpcfl.algorithms.fedsam import FedSAM
from hpcfl.algorithms.fedsr import FedSR
from hpcfl.algorithms.personal import Alone, FedBN, FedPer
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
}
