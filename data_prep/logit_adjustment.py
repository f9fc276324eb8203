"""Build the stores for logit adjustment under label skew: Dirichlet partitions of one set.

python data_prep/logit_adjustment.py [--root FOLDER]
"""

import argparse
from itertools import product

from hpcfl.data.prepare import DataOptions, PartitionOptions, prepare

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("--dataset", default="cifar10")
parser.add_argument("--root", help="the folder that holds the set; without it, it is downloaded")
parser.add_argument("--clients", type=int, default=100)
parser.add_argument("--alphas", nargs="+", type=float, default=[0.1, 0.5])
parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
parser.add_argument("--size", type=int, help="the run's input.size")
given = parser.parse_args()

source = DataOptions(dataset=given.dataset, root=given.root)
for alpha, seed in product(given.alphas, given.seeds):
    partition = PartitionOptions(scheme="dirichlet", clients=given.clients, alpha=alpha, seed=seed)
    print(f"alpha={alpha} seed={seed}", prepare(source, partition, True, "source", given.size))
