"""Ask the parts what they need, and lay out the state that round 1 starts from."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hpcfl.engine.named_tensors import flatten, settle
from hpcfl.engine.rounds import Workshop
from hpcfl.errors import InputError
from hpcfl.keys import key
from hpcfl.models.seeding import seeded
from hpcfl.parts.transforms import Payload
from hpcfl.parts.vector import Vector, copied
from hpcfl.parts.views import Setup


@dataclass(frozen=True)
class Start:
    weights: Vector
    buffers: Vector
    shared: dict[str, Any]
    personal: tuple[str, ...]
    model_is_personal: bool
    """Whether those include part of the model itself, and not just a method's extras."""
    kept: dict[str, Tensor]
    """A client's first state: `personal/...` and `own/...`, each [1, ...]."""
    upload_bytes: int
    """A client's update and buffers, after the transforms."""
    download_bytes: int


def start(shop: Workshop) -> Start:
    network, algorithm, hardware = shop.network, shop.parts.algorithm, shop.hardware
    trainable = {k: p for k, p in network.module.named_parameters() if p.requires_grad}
    weights, buffers = (
        _with_client_axis(trainable),
        _with_client_axis(network.module.named_buffers()),
    )
    setup = _describe(shop, weights, buffers)
    _check_criterion(shop)
    with seeded(key(shop.seed, "algorithm")):
        try:
            algorithm.check(setup)
        except InputError as reason:
            raise InputError(f"algorithm {type(algorithm).__name__}: {reason}") from None
        extras = _with_client_axis(settle(algorithm.extra_parameters(setup), hardware))
        if taken := extras.keys() & network.tensors().keys():
            raise InputError(f"algorithm: the model has a {taken.pop()} already; rename the extra")
        weights = Vector({**weights, **extras})
        everything = {**weights, **buffers}
        personal = tuple(algorithm.personal(setup))
        if unknown := set(personal) - everything.keys():
            raise InputError(
                f"{type(algorithm).__name__}.personal names {unknown.pop()!r}, which is no "
                "trainable parameter or buffer; take the names from setup.names"
            )
        sent = weights.only(name for name in weights if name not in personal)
        own = dict(algorithm.client_state(setup))
        for transform in shop.parts.transforms:
            state = transform.client_state(setup, sent.zeros())
            if taken := state.keys() & own.keys():
                raise InputError(
                    f"client.transforms: two parts keep a client state called {taken.pop()!r}; "
                    "use that transform once, or rename the state"
                )
            own.update(state)
        shared = settle(algorithm.shared_state(setup), hardware)
    if not sent and shop.parts.transforms:
        raise InputError("client.transforms: this algorithm sends no update; remove them")
    own = {k: v if isinstance(v, Vector) else v[None] for k, v in settle(own, hardware).items()}
    kept = flatten("personal", {name: everything[name] for name in personal}) | flatten("own", own)

    payload = Payload(sent.size, 8 * hardware.dtype.itemsize)
    for transform in shop.parts.transforms:
        payload = transform.payload(payload)
    buffer_bytes = sum(tensor.nbytes for name, tensor in buffers.items() if name not in personal)
    upload = -(-(payload.values * payload.value_bits + payload.other_bits) // 8) + buffer_bytes
    download = sum(t.nbytes for t in (*sent.values(), *flatten("", shared).values())) + buffer_bytes
    model_is_personal = not network.tensors().keys().isdisjoint(personal)
    return Start(weights, buffers, shared, personal, model_is_personal, kept, upload, download)


def _with_client_axis(tensors: Any) -> Vector:
    return Vector(dict(tensors)).map(lambda tensor: copied(tensor[None]))


def _describe(shop: Workshop, weights: Vector, buffers: Vector) -> Setup:
    network, names = shop.network, (*weights, *buffers)
    head = network.names_in(network.head) if network.head_name is not None else ()
    return Setup(
        weights=weights.map(copied),  # A method may keep them, and the model changes in place.
        names=names,
        head=tuple(name for name in head if name in names),
        batch_norm=tuple(n for n in network.names_in(*network.batch_norms()) if n in names),
        features=network.head.in_features if network.ends_with_head else 0,
        classes=network.outputs if shop.parts.task.categorical else 0,
        optimizer=shop.client.optimizer,
        clips=shop.client.clip_norm is not None,
    )


def _check_criterion(shop: Workshop) -> None:
    network = shop.network
    if shop.loss.adjustment != "none" and not shop.parts.task.categorical:
        raise InputError(
            'loss.adjustment: needs class counts, and this task has no classes; set it to "none"'
        )
    bias = network.head.bias if network.ends_with_head else None
    if shop.loss.share_prior and (bias is None or not bias.requires_grad):
        raise InputError(
            "loss.share_prior: the prior goes into the head's bias; "
            "end the model with a Linear layer that trains one"
        )
