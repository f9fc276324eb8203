"""Build the DomainNet stores of the FedGTST paper: each domain is left out in turn.

python data_prep/domainnet.py FOLDER

FOLDER holds DOMAIN_train.txt, DOMAIN_test.txt and DOMAIN.zip, packed or unpacked, for each domain.
"""

import argparse

from hpcfl.data.prepare import DataOptions, PartitionOptions, prepare

DOMAINS = ["clipart", "infograph", "painting", "quickdraw", "real", "sketch"]

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder")
parser.add_argument("--leave-out", nargs="+", choices=DOMAINS, default=DOMAINS)
parser.add_argument("--size", type=int, default=64, help="the run's input.size")
given = parser.parse_args()

for domain in given.leave_out:
    partition = PartitionOptions(scheme="domains", leave_out=domain)
    source = DataOptions(dataset=given.folder)
    print(f"without {domain}", prepare(source, partition, True, "source", given.size))
    target = DataOptions(dataset=given.folder, domain=domain)
    print(domain, prepare(target, None, True, "target", given.size))
