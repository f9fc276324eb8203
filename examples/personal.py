"""Personal parameters: clients keep their features and share the head (Liang et al. 2020).

hpcfl run source.dataset=digits partition.scheme=classes partition.test_share=0.2 rounds=20 \
    algorithm.name=examples/personal.py:LocalFeatures --out runs/local-features
"""

from dataclasses import dataclass

import hpcfl


@dataclass(frozen=True)
class LocalFeatures(hpcfl.Algorithm):
    def personal(self, setup):
        return [name for name in setup.names if name not in setup.head]
