"""The pretraining that a run's model.safetensors came from. It outlasts a later divergence."""

import json
from dataclasses import dataclass
from typing import Any

from hpcfl.errors import InputError
from hpcfl.runs.run import Run

PREVIOUS_RESULT = "previous-result.json"
"""The result of a run that is being extended. It stays for as long as that run's weights do."""


@dataclass(frozen=True)
class Handover:
    config: dict[str, Any]
    result: dict[str, Any]


def handover(run: Run) -> Handover | None:
    """None if no pretraining has ended, or if the run can still go on and replace its model."""
    result, previous = run.result, run.path / PREVIOUS_RESULT
    if result.get("status") not in ("finished", "diverged"):
        return None
    if result["status"] == "finished" or "rounds" in result:  # Set when pretraining ends.
        return Handover(run.config, result)
    try:
        result = json.loads(previous.read_bytes())
        return Handover(run.config | {"rounds": result["rounds"]}, result)
    except FileNotFoundError:
        return None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{previous} cannot be read ({error}); restore it") from None
