"""spread.py OUT RULE: one round, after which each rank prints how many values it received."""

import sys

import small

from hpcfl.mpi.world import World

received, exchange = [], World.exchange


def counting(world, outgoing):
    incoming = exchange(world, outgoing)
    received.append(sum(part.size for part in incoming))
    return incoming


World.exchange = counting
small.run(sys.argv[1], "rounds=1", "model.hidden=[1200]", f"server.aggregator={sys.argv[2]}")
sys.stdout.write(f"RECEIVED {sum(received)}\n")
