"""Build the stores of the FedGTST paper: MNIST to MNIST-M, and CIFAR-10 to SVHN.

python data_prep/fedgtst.py [--root FOLDER]
"""

import argparse
from itertools import product

from hpcfl.data.prepare import DataOptions, PartitionOptions, prepare

PAIRS = {"mnist": "mnist-m", "cifar10": "svhn"}

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--root", help="the folder that holds the sets; without it they are downloaded")
parser.add_argument("--sources", nargs="+", choices=PAIRS, default=list(PAIRS))
parser.add_argument("--clients", nargs="+", type=int, default=[10, 50, 100])
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
parser.add_argument("--validation", type=float, default=0.0, help="the run's source.validation")
parser.add_argument("--size", type=int, default=32, help="the run's input.size")
given = parser.parse_args()

for name in given.sources:
    target = DataOptions(dataset=PAIRS[name], root=given.root)
    print(target.dataset, prepare(target, None, True, "target", given.size))
    source = DataOptions(dataset=name, root=given.root, validation=given.validation)
    for scheme, clients, seed in product(("classes", "dirichlet"), given.clients, given.seeds):
        partition = PartitionOptions(scheme=scheme, clients=clients, seed=seed)
        path = prepare(source, partition, True, "source", given.size)
        print(f"{name} {scheme} clients={clients} seed={seed}", path)
