"""A run's model, from the config and from what is known of the source."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from hpcfl.config.assembly import Assembly
from hpcfl.data.inputs import Inputs
from hpcfl.engine.hardware import Hardware
from hpcfl.experiment.progress import Display
from hpcfl.models.network import Network
from hpcfl.models.pretrained import initialise


def build_network(
    assembly: Assembly,
    facts: Mapping[str, Any],
    init: Path | None,
    hardware: Hardware,
    display: Display,
) -> Network:
    """On the host, with its initial weights."""
    config, outputs = assembly.config, facts["outputs"]
    inputs = Inputs.from_facts(config.input, facts)
    network = Network(
        assembly.parts.model, inputs, outputs, config.model.head, config.seed, hardware.dtype
    )
    network.suit(assembly.parts.task)
    if init and (note := initialise(network, init)):
        display.say(note)
    return network
