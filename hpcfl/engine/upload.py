"""What a trained stack sends of its models: the updates, after the transforms, and the buffers."""

from hpcfl.engine.stack import Stack
from hpcfl.parts.checks import expect, shape_of
from hpcfl.parts.vector import Vector


def take_update(stack: Stack) -> Vector:
    """Unless a method or a transform has a say in the update, it takes the weights' memory."""
    parts, names = stack.context.parts, stack.sent_names
    if stack.state.update is None and not parts.transforms:
        summed, weights, start = stack.state.summed_updates, stack.weights, stack.start
        return Vector(
            {k: summed[k] if k in summed else weights[k].detach().sub_(start[k]) for k in names}
        )
    shapes, meaning = shape_of(stack.start.only(names)), "a Vector like stack.update"
    update = expect(stack.update, shapes, parts.algorithm, "after_training", meaning)
    for transform in parts.transforms:
        update = expect(transform.apply(update, stack), shapes, transform, "apply", meaning)
    return update


def send_buffers(stack: Stack) -> None:
    """The mean change of those with floats, and the maximum of those with integers."""
    personal, starts = stack.context.traffic.personal, stack.plan.start_buffers
    ends = stack.state.buffers.only(name for name in starts if name not in personal)
    # Not a plain difference: a constant mask may hold infinities.
    changes = {
        name: (end - starts[name]).masked_fill(end == starts[name], 0)
        for name, end in ends.items()
        if end.is_floating_point()
    }
    if changes:
        stack.outbox.mean("buffer", Vector(changes), stack.clients, double=True)
    if counters := ends.only(name for name in ends if name not in changes):
        stack.outbox.maximum("counters", counters, stack.clients)
