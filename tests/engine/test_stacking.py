"""Whatever a module does, hpcfl ends where a plain loop over that module does."""

import random

import pytest
import small
import torch
import torch.nn.functional as F
from methods.trials import agree
from torch import nn

import hpcfl
from hpcfl.stacking import layers


class Net(nn.Module):
    """A convolution, anything in between, and a head."""

    def __init__(self, middle, **layers):
        super().__init__()
        self.conv, self.middle = nn.Conv2d(1, 4, 3), middle
        self.layers = nn.ModuleDict(layers)
        self.head = nn.LazyLinear(3)

    def forward(self, x):
        return self.head(self.middle(self.conv(x), self.layers).flatten(1))


def through(*layers):
    return Net(lambda x, m: m.all(x), all=nn.Sequential(*layers))


def frozen():
    model = through(nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(64, 5, bias=False))
    model.conv.requires_grad_(False)
    model.layers.all[2].requires_grad_(False)
    return model


def tied():
    first, second = nn.Linear(64, 64), nn.Linear(64, 64)
    second.weight = first.weight
    return through(nn.Flatten(), first, nn.Tanh(), second, nn.Tanh(), first)


class FrozenStatistics(Net):
    def train(self, mode=True):
        super().train(mode)
        self.layers.norm.eval()
        return self


def hooked():
    model = through(nn.Tanh())
    model.conv.register_forward_hook(lambda module, given, output: output.flip(1))
    return model


def overwriting(operation):
    """It calls the operation for what that does to its input."""

    def middle(x, layers):
        layers.operation(x) if layers else operation(x)
        return x

    return Net(middle, **{"operation": operation} if isinstance(operation, nn.Module) else {})


def adding_to_a_view(x, layers):
    """Only values far above those of the start-up check would show it."""
    flat = x.flatten(1)
    flat += (flat - 30).relu()
    return x


def residual(x, layers):
    y = layers.conv(x)
    y += x
    size = x.size(1)
    size *= 16
    return F.relu(y, inplace=True).view(-1, size) / x.size(1)


def not_tracking():
    model = through(nn.BatchNorm2d(4).requires_grad_(False))
    model.layers.all[0].track_running_stats = False
    return model


class LockedInTraining(Net):
    def forward(self, x):
        with torch.set_grad_enabled(not self.training):
            x = self.conv(x)
        return self.head(x.flatten(1))


def masked_gradient():
    model = through(nn.Tanh())
    model.conv.weight.register_hook(lambda gradient: gradient * (torch.arange(3) > 0))
    return model


def replaced_forward():
    model = through(nn.Hardtanh(-1e3, 1e3))
    model.layers.all[0].forward = lambda x: x.clamp(-30, 30)
    return model


class Meddling(Net):
    """Its forward starts with some Python of its own."""

    def __init__(self, meddle):
        super().__init__(lambda x, m: m.norm(x), norm=nn.BatchNorm2d(4))
        self.meddle = meddle

    def forward(self, x):
        return super().forward(x) * (self.meddle(self) or 1)


def clamping(model):
    for parameter in model.parameters() if model.training else ():
        parameter.data.clamp_(-0.2, 0.2)


def rebinding(model):
    for parameter in model.parameters() if model.training else ():
        parameter.data = parameter.data.clamp(-0.2, 0.2)


class FreezingInForward(Net):
    def forward(self, x):
        self.layers.eval()
        return super().forward(x)


STACKABLE = {
    "cat": lambda: Net(lambda x, m: torch.cat([x, x.tanh()], dim=1)),
    "cat along the width": lambda: Net(lambda x, m: torch.cat((x, x * x), -1)),
    "view": lambda: Net(lambda x, m: x.view(x.size(0), 8, -1).softmax(1).view(-1, 64)),
    "softmax": lambda: Net(lambda x, m: F.log_softmax(x, dim=1) + m.s(x), s=nn.Softmax(-1)),
    "mean": lambda: Net(lambda x, m: x - x.mean((2, 3), keepdim=True) / x.shape[1]),
    "pool by size": lambda: Net(
        lambda x, m: F.avg_pool2d(F.max_pool2d(x.relu(), 2), x.size(3) // 2)
    ),
    "pool beside another reader": lambda: Net(lambda x, m: F.max_pool2d(x, 2) + F.avg_pool2d(x, 2)),
    "pools": lambda: through(nn.ReLU(True), nn.MaxPool2d(3, 1, 1), nn.AdaptiveAvgPool2d(3)),
    "padding": lambda: through(
        nn.Conv2d(4, 4, 3, padding="same", padding_mode="reflect", groups=2)
    ),
    "batch norm": lambda: through(
        nn.BatchNorm2d(4), nn.Flatten(), nn.BatchNorm1d(64, momentum=None)
    ),
    "bare batch norm": lambda: through(nn.BatchNorm2d(4, affine=False, track_running_stats=False)),
    "frozen statistics": lambda: FrozenStatistics(lambda x, m: m.norm(x), norm=nn.BatchNorm2d(4)),
    "other norms": lambda: through(nn.GroupNorm(2, 4), nn.GELU(), nn.LayerNorm([4, 4])),
    "linear on rows": lambda: through(nn.Linear(4, 6), nn.Flatten(2), nn.BatchNorm1d(4)),
    "wide linear": lambda: through(nn.Flatten(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)),
    "unused layer": lambda: Net(lambda x, m: x, spare=nn.Linear(2, 2)),
    "frozen": frozen,
    "tied": tied,
    "looking at a shape": lambda: Meddling(lambda m: 1 / next(m.parameters()).shape[0]),
    "tracking switched off": not_tracking,
    "in place, with the result used": lambda: Net(residual, conv=nn.Conv2d(4, 4, 1)),
    "dropout of everything": lambda: Net(lambda x, m: x + m.drop(x.tanh()), drop=nn.Dropout(1.0)),
}
UNTRACEABLE = {
    "softmax works across": lambda: Net(lambda x, m: x.softmax(0)),
    "mean does not keep": lambda: Net(lambda x, m: x - x.mean(0)),
    "depends on the size of the batch": lambda: Net(lambda x, m: x / x.size(0)),
    "view does not keep": lambda: Net(lambda x, m: x.view(4, -1).softmax(1).view(-1, 64)),
    "cannot be traced": lambda: Net(lambda x, m: x if x.sum() > 0 else -x),
    "flip is not on the list": lambda: Net(lambda x, m: x.flip(0)),
    "PReLU": lambda: through(nn.PReLU()),
    "has a hook": hooked,
    "relu overwrites": lambda: overwriting(lambda x: F.relu(x, inplace=True)),
    "(Dropout) overwrites": lambda: overwriting(nn.Dropout(1.0, inplace=True)),
    "(Hardtanh) overwrites": lambda: overwriting(nn.Hardtanh(-30, 30, inplace=True)),
    "add overwrites": lambda: Net(adding_to_a_view),
    "gradient of conv.weight, in training mode": lambda: LockedInTraining(None),
    "changes a buffer or an attribute": lambda: FreezingInForward(
        lambda x, m: m.norm(x), norm=nn.BatchNorm2d(4)
    ),
    "changes conv.weight": lambda: Meddling(clamping),
    "conv.weight outside its layer": lambda: Meddling(rebinding),
    "norm.num_batches_tracked outside": lambda: Meddling(
        lambda m: 0.25 if m.layers.norm.num_batches_tracked > 2 else 1
    ),
    "forward replaced": replaced_forward,
}
ALONE = {
    "softmax works across": "because forward mixes the samples of a batch",
    "mean does not keep": "because forward mixes the samples of a batch, in mean",
    "depends on the size of the batch": "because its stacked form gives other results",
    "view does not keep": "because forward mixes the samples of a batch",
    "cannot be traced": "because forward branches on a tensor's value",
    "flip is not on the list": "because forward mixes the samples of a batch, in flip",
    "add overwrites": "because forward overwrites a tensor, and then reads a reshaped form",
    "changes conv.weight": "because forward changes conv.weight",
    "conv.weight outside its layer": "because forward changes conv.weight",
    "norm.num_batches_tracked outside": "num_batches_tracked outside its layer",
}
"""Why vmap cannot stack these either."""


def weights(out, make, *overrides):
    data = small.blobs(sizes=(9, 7, 5, 12), shape=(1, 6, 6))
    settings = ("engine.precision=float64", "engine.stack_size=3", *overrides)
    return small.run(out, *settings, source=data, model=lambda *_: make()).weights()


def trains_like_the_plain_loop(out, make, scale=1.0, **options):
    data = small.blobs(sizes=(9, 7, 5, 12), shape=(1, 6, 6))
    data["x_train"] = data["x_train"].astype(float) * scale

    def build(shape, classes):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = make().eval()
            model(torch.zeros(2, *shape))  # The head takes its shape.
        return model.double()

    agree(out, model=build, data=data, rounds=2, client={"lr": 0.05 / scale**2}, **options)


@pytest.mark.parametrize(
    "method",
    [{"name": "fedavg"}, pytest.param({"name": "fedgtst", "xi": 0.01}, marks=pytest.mark.slow)],
    ids=str,
)
@pytest.mark.parametrize("name", STACKABLE)
def test_a_stack_trains_like_the_plain_module(name, method, tmp_path, capsys):
    trains_like_the_plain_loop(tmp_path, STACKABLE[name], algorithm=method)
    assert "in stacks of up to 3" in capsys.readouterr().out


@pytest.mark.parametrize("reason", UNTRACEABLE)
def test_tracing_refuses_an_unsafe_module_and_the_log_says_why(reason, tmp_path, capsys):
    weights(tmp_path, UNTRACEABLE[reason], "rounds=0", "engine.runner=traced")
    log = capsys.readouterr().out
    assert "one at a time, because engine.runner is traced, and" in log and reason in log


@pytest.mark.parametrize("name", UNTRACEABLE)
def test_a_module_that_cannot_be_traced_goes_to_vmap_or_trains_alone(name, tmp_path, capsys):
    trains_like_the_plain_loop(tmp_path, UNTRACEABLE[name], scale=50)
    assert ALONE.get(name, "the model is stacked by vmap") in capsys.readouterr().out


def test_a_module_that_draws_for_itself_trains_alone(tmp_path, capsys):
    weights(tmp_path, lambda: Net(lambda x, m: x * random.random()))
    assert "one at a time, because forward draws random numbers" in capsys.readouterr().out


def test_dropout_in_place_that_nothing_else_reads_is_stacked(tmp_path, capsys):
    ours, theirs = (
        weights(tmp_path / str(flag), lambda flag=flag: through(nn.ReLU(), nn.Dropout(0.5, flag)))
        for flag in (True, False)
    )
    assert small.same_bits(ours, theirs) and "one at a time" not in capsys.readouterr().out


def test_a_frozen_parameter_may_be_clamped_but_may_not_drift(tmp_path):
    def with_frozen(change):
        model = Meddling(lambda m: [change(p.data) for p in m.conv.parameters()] and None)
        model.conv.requires_grad_(False)
        return model

    clamped = weights(tmp_path / "a", lambda: with_frozen(lambda t: t.clamp_(-0.1, 0.1)))
    assert clamped["conv.weight"].abs().max() == pytest.approx(0.1)
    with pytest.raises(hpcfl.InputError, match=r"forward changes conv\.weight.*make it a buffer"):
        weights(tmp_path / "b", lambda: with_frozen(lambda t: t.mul_(0.99)))


class Scaled(Net):
    """It has a frozen scale. In training, some Python of its own sees the activations."""

    def __init__(self, meddle):
        super().__init__(None)
        self.scale = nn.Parameter(torch.ones(()), requires_grad=False)
        self.meddle, self.peak, self.seen = meddle, torch.zeros(()), []

    def forward(self, x):
        x = self.conv(x)
        if self.training:
            self.meddle(self, x)
        return self.head(x.flatten(1) / self.scale)


def from_the_first_batch(model, x):
    if not hasattr(model, "ready"):
        model.scale.data.copy_(x.std())
        model.ready = True


DRIFTS = {
    "maximum": lambda m, x: m.scale.data.copy_(torch.maximum(m.scale, x.abs().max())),
    "minimum": lambda m, x: m.scale.data.copy_(torch.minimum(m.scale, x.std())),
    "first batch": from_the_first_batch,
    "replaced": lambda m, x: setattr(m, "scale", nn.Parameter(x.detach().std(), False)),
    "after a hook": lambda m, x: (x.register_hook(torch.clone), m.scale.data.mul_(0.99)),
}


@pytest.mark.parametrize("name", DRIFTS)
def test_a_frozen_parameter_may_not_follow_the_data(name, tmp_path):
    with pytest.raises(hpcfl.InputError, match=r"forward changes scale.*make it a buffer"):
        weights(tmp_path, lambda: Scaled(DRIFTS[name]))


def test_a_module_with_a_frozen_parameter_may_hook_its_activations(tmp_path):
    def clip(model, x):
        x.register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))

    trains_like_the_plain_loop(tmp_path, lambda: Scaled(clip))


def test_a_module_with_a_frozen_parameter_may_reject_large_input(tmp_path):
    def check(model, x):
        assert x.abs().max() < 100

    trains_like_the_plain_loop(tmp_path, lambda: Scaled(check))


def test_the_search_for_drift_leaves_nothing_of_its_input_in_the_module(tmp_path):
    def note(model, x):
        if isinstance(x, torch.Tensor):  # Not while it is traced.
            model.peak.copy_(x.detach().max())
            model.seen.append(len(x))
            model.latest = x.detach()

    model = Scaled(note)
    weights(tmp_path, lambda: model, "rounds=0")
    assert model.peak == 0 and not model.seen and not hasattr(model, "latest")


def test_a_hook_on_a_parameters_gradient_is_obeyed(tmp_path):
    before = weights(tmp_path / "before", masked_gradient, "rounds=0")["conv.weight"]
    moved = weights(tmp_path / "after", masked_gradient)["conv.weight"] != before
    assert moved[..., 1:].all() and not moved[..., 0].any()


def test_a_module_that_changes_its_input_does_not_change_the_batch(tmp_path):
    class Shifting(Net):
        def forward(self, x):
            return super().forward(x.sub_(1) if self.middle is in_place else x - 1)

    def in_place(x, layers):
        return x

    ours = weights(tmp_path / "ours", lambda: Shifting(in_place), "algorithm=fedsam")
    theirs = weights(tmp_path / "theirs", lambda: Shifting(lambda x, m: x), "algorithm=fedsam")
    assert small.distance(ours, theirs) < 1e-9


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("wrong", ["running_mean", "num_batches_tracked"])
def test_the_check_sees_a_wrong_buffer(wrong, padded, tmp_path, monkeypatch, capsys):
    class Careless(layers.BatchNorm):
        def __call__(self, call, x):
            y = super().__call__(call, x)
            call.tensors[self.names[wrong]].data += call.updates_buffers and padded == (
                call.mask is not None
            )
            return y

    monkeypatch.setitem(layers.LAYERS, nn.BatchNorm2d, Careless)
    engine = {"runner": "traced"}
    trains_like_the_plain_loop(tmp_path, lambda: through(nn.BatchNorm2d(4)), engine=engine)
    assert f"{wrong}, in training mode" in capsys.readouterr().out


def test_frozen_parameters_stay_and_are_not_sent(tmp_path):
    before, after = weights(tmp_path / "a", frozen, "rounds=0"), weights(tmp_path / "b", frozen)
    assert torch.equal(before["conv.weight"], after["conv.weight"])
    assert not torch.equal(before["head.weight"], after["head.weight"])
    # The head's 18 values and BatchNorm's 8, its 8 statistics and its counter, for 4 clients.
    assert hpcfl.load(tmp_path / "b").metrics[0]["bytes_up"] == 4 * 8 * (18 + 8 + 8 + 1)


@pytest.mark.parametrize("layer", [nn.Dropout(0.5), nn.Dropout2d(0.5)])
def test_dropout_is_on_in_training_and_differs_between_clients(layer, tmp_path):
    seen = []

    class Watching(hpcfl.Algorithm):
        def loss(self, stack, batch):
            seen.append(stack.features(batch).detach() == 0)
            return stack.criterion(batch)

    data = small.blobs(sizes=(40, 40), shape=(1, 6, 6))
    options = {"source": data, "model": lambda *_: through(layer), "algorithm": Watching()}
    small.run(tmp_path, "rounds=1", "client.batch_size=40", **options)
    (dropped,) = seen
    assert 0.4 < dropped.float().mean() < 0.6
    assert 0.35 < (dropped[0] == dropped[1]).float().mean() < 0.65


@pytest.mark.parametrize("make", [STACKABLE["batch norm"], UNTRACEABLE["PReLU"]])
def test_bfloat16_stays_near_float32_and_saves_float32(make, tmp_path):
    options = ("algorithm.name=fedgtst", "client.lr=0.01", "client.batch_size=12")
    full = weights(tmp_path / "full", make, *options, "engine.precision=float32")
    half = weights(tmp_path / "half", make, *options, "engine.precision=bfloat16")
    assert half["head.weight"].dtype == torch.float32
    assert 0 < small.distance(full, half) < 0.02


def test_running_variances_of_unscaled_inputs_are_summed_exactly(tmp_path):
    data = small.blobs(sizes=(8, 8))
    data["x_train"] *= 1e6

    def build(shape, classes):
        return nn.Sequential(nn.BatchNorm1d(6, momentum=1.0), nn.Linear(6, classes))

    options = ("rounds=1", "client.batch_size=full", "engine.precision=float64")
    found = small.run(tmp_path, *options, source=data, model=build).weights()["0.running_var"]
    expected = torch.tensor(data["x_train"]).double().view(2, 8, 6).var(1).mean(0)
    torch.testing.assert_close(found, expected, rtol=1e-12, atol=0)


class Product(torch.autograd.Function):
    """`x @ weight.T`. Its backward pass gets the weight from `later`, as in a reversible net."""

    @staticmethod
    def forward(ctx, x, weight, later):
        ctx.save_for_backward(x, weight)
        ctx.later = later
        return x @ weight.T

    @staticmethod
    def backward(ctx, slope):
        x, weight = ctx.saved_tensors
        return slope @ ctx.later(weight), slope.T @ x, None


def test_a_backward_pass_may_not_read_the_module_but_may_be_given_its_weights(tmp_path):
    def make(later):
        def middle(x, m):
            return Product.apply(x.flatten(1), m.linear.weight, lambda given: later(m, given))

        return lambda: Net(middle, linear=nn.Linear(64, 5, bias=False))

    with pytest.raises(hpcfl.InputError, match="backward pass reads trainable weights from the"):
        weights(tmp_path / "refused", make(lambda m, given: m.linear.weight))
    trains_like_the_plain_loop(tmp_path / "remedy", make(lambda m, given: given))
