"""The norm of the plain mean of the cohort's gradients, and their variance around it."""

from typing import Any

import torch
from torch import Tensor

from hpcfl.engine.cohort_pass import visit_cohort
from hpcfl.engine.context import Context
from hpcfl.engine.plan import Plan
from hpcfl.engine.stack import Stack
from hpcfl.engine.state import RunState


@torch.no_grad()
def gradient_statistics(context: Context, state: RunState, plan: Plan) -> dict[str, float]:
    """At the models that the plan starts from. It changes nothing."""

    def measure(stack: Stack) -> None:
        gradient, clients = stack.full_gradient(), stack.clients
        stack.outbox.total("gradient", gradient, clients, double=True)
        stack.outbox.log(
            "squared gradient norm", gradient.map(Tensor.double).squared_norm(), clients
        )

    if not len(plan.cohort):
        return {}
    with state.clients.visiting(plan.placement, changes=False):
        received = visit_cohort(context, state, plan, measure, "statistics", only_measures=True)
    total: Any = received.values["gradient"]
    square = float(total.squared_norm()) / len(plan.cohort) ** 2
    variance = max(0.0, float(received.logged["squared gradient norm"][1].mean()) - square)
    return {"gradient_norm": square**0.5, "gradient_variance": variance}
