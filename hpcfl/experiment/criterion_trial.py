"""Before round 1, see whether a user's criterion reads class counts that the task does not have."""

import numpy as np
import torch

from hpcfl.engine.context import Context
from hpcfl.engine.exchange.outbox import Outbox
from hpcfl.engine.plan import Plan
from hpcfl.engine.stack import NoClassCounts, Stack, has_class_counts
from hpcfl.engine.stack_state import StackState
from hpcfl.engine.state import RunState
from hpcfl.errors import attempt
from hpcfl.models.restoring import undisturbed
from hpcfl.parts.checks import redefines
from hpcfl.parts.criteria import Criterion


def try_criterion(context: Context, state: RunState) -> None:
    """Any other fault may come from the trial's own stack, and is left for the run to meet."""
    criterion, network, device = context.parts.criterion, context.network, context.hardware.device
    if not redefines(criterion, Criterion, "adjust") or has_class_counts(context):
        return
    client, one = np.arange(1), np.ones(1, int)
    lr, weights, buffers = context.client.rate(1), state.weights, state.buffers
    plan = Plan(1, client, one, one, lr, weights, buffers, [[client]])
    record = StackState.at_start(client, weights, buffers, {})
    stack = Stack(context, plan, state.shared, Outbox(client, one, device), record)
    outputs = torch.zeros(1, 2, *network.output_shape, dtype=network.dtype, device=device)
    refusal = None
    with attempt(), undisturbed(network.module, device):
        try:
            criterion.adjust(outputs, stack)
        except NoClassCounts as error:
            refusal = error
    if refusal:
        raise refusal
