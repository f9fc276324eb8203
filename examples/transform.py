"""An update transform: send one bit a coordinate and one scale, and keep the error for later.

hpcfl run source.dataset=digits rounds=20 --out runs/signs \
    'client.transforms=["examples/transform.py:Signs"]'
"""

from dataclasses import dataclass, replace

import hpcfl


@dataclass(frozen=True)
class Signs(hpcfl.Transform):
    def client_state(self, setup, update):
        return {"error": update}

    def apply(self, update, stack):
        whole = update + stack.own.error
        flat = whole.flat()  # [clients, coordinates]
        sent = whole.like(flat.abs().mean(1, keepdim=True).copysign(flat))
        stack.own.error = whole - sent
        return sent

    def payload(self, payload):
        return replace(payload, value_bits=1, other_bits=payload.other_bits + 32)
