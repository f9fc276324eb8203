"""What vmap must not stack, and the cases in which it splits a stack."""

import warnings

import numpy as np
import pytest
import small
import torch
import torch.nn.functional as F
from engine import families
from engine.families import Net, mean_of, real
from engine.family_runs import agree, product
from methods import problems
from torch import nn

import hpcfl
from hpcfl.native import library
from hpcfl.stacking.vmap import groups, rules, runner

needs_kernels = pytest.mark.skipif(bool(library.obstacle()), reason=str(library.obstacle()))


def on_tokens(body, **layers):
    """`body(layers, embedded, lengths)` gives four features."""

    def build(shape, classes):
        table = nn.Embedding(shape.vocabulary, 4, padding_idx=shape.padding)
        made = {name: make() for name, make in layers.items()}
        model = Net(lambda m, x, n: body(m, m.embed(x), n), 4, classes, embed=table, **made)
        problems.fixed(model).layers.embed.weight.data[shape.padding] = 0
        return model

    return build


def attention(**options):
    return lambda: nn.MultiheadAttention(4, 2, **options)


def remembering(m, h, lengths):
    m.calls = getattr(m, "calls", 0) + 1
    return mean_of(h, lengths)


def keeping(m, h, lengths):
    m.latest = mean_of(h, lengths).detach()
    return mean_of(h, lengths)


def with_a_capacity(m, h, lengths):
    """As an expert takes only so many tokens. No trial has enough of them to fill it."""
    taken = (h[..., 0] > 0).flatten().cumsum(0).view(h.shape[:2])
    return mean_of(h * (taken < 1000)[..., None], lengths)


def from_a_neighbour(m, h, lengths):
    mean = mean_of(h, lengths)
    return mean.where(mean != -999, mean.roll(shifts=1, dims=0))


MIXES = "forward mixes the samples of a batch"
PADDING = "forward gives other results for a text when more padding follows"
UNSAFE = {
    "a mean over all positions": (on_tokens(lambda m, h, n: h.mean(1)), PADDING),
    "a maximum that padding seldom wins": (on_tokens(lambda m, h, n: h.amax(1)), PADDING),
    "the last state of an unpacked GRU": (
        on_tokens(lambda m, h, n: m.rnn(h)[1][0], rnn=lambda: nn.GRU(4, 4, batch_first=True)),
        PADDING,
    ),
    "attention without a mask": (
        on_tokens(lambda m, h, n: m.see(h, h, h)[0][:, 0], see=attention(batch_first=True)),
        PADDING,
    ),
    "attention that takes the samples for positions": (
        on_tokens(lambda m, h, n: mean_of(m.see(h, h, h)[0], n), see=attention()),
        f"{MIXES}|its stacked form gives other results",
    ),
    "a GRU that takes the samples for positions": (
        on_tokens(
            lambda m, h, n: mean_of(m.rnn(h.flip(0))[0].flip(0), n), rnn=lambda: nn.GRU(4, 4)
        ),
        f"{MIXES}|its stacked form gives other results",
    ),
    "BatchNorm over the padding": (
        on_tokens(lambda m, h, n: mean_of(m.norm(h.mT).mT, n), norm=lambda: nn.BatchNorm1d(4)),
        "its stacked form gives other results",
    ),
    "a count over all tokens": (on_tokens(with_a_capacity), f"{MIXES}, in cumsum"),
    "a rare value from the next sample": (on_tokens(from_a_neighbour), f"{MIXES}, in roll"),
    "a layer inside the module's own vmap": (
        on_tokens(lambda m, h, n: mean_of(torch.vmap(m.mix)(h), n), mix=lambda: nn.Linear(4, 4)),
        "forward calls a layer inside a transform",
    ),
    "a counter": (on_tokens(remembering), "forward keeps something from one call to the next"),
    "a kept tensor": (on_tokens(keeping), "forward keeps"),
}


@pytest.mark.parametrize("name", UNSAFE)
def test_an_unsafe_text_model_trains_alone_and_equals_the_plain_loop(name, tmp_path, capsys):
    build, reasons = UNSAFE[name]
    agree(tmp_path, build, "texts")
    log = capsys.readouterr().out
    assert any(f"one at a time, because {reason}" in log for reason in reasons.split("|")), log


def test_a_further_group_must_save_more_than_it_costs():
    lengths = np.array([30, 2, 3, 10, 29, 3])

    def found(overhead):
        return [lengths[rows].tolist() for rows in groups.by_length(lengths, overhead)]

    # Apart from the two longest, 3 texts save 27 positions each, and 4 save 20 each.
    assert found(81) == [[2, 3, 3, 10, 29, 30]]
    assert found(80) == [[2, 3, 3], [10, 29, 30]]
    assert found(19) == [[2, 3, 3], [10], [29, 30]]


@pytest.fixture
def splits(monkeypatch):
    """For each stack that is split in training: whether into samples, and by what it is run."""
    seen = []

    def noting(run, x, call, rows, statistics, of_samples=False):
        if run.__self__.watcher is None and len(rows) > 1:
            seen.append((of_samples, run.__name__))
        return groups.in_groups(run, x, call, rows, statistics, of_samples)

    monkeypatch.setattr(runner, "in_groups", noting)
    return seen


def normed_features(shape, classes):
    layers = {"norm": lambda: nn.BatchNorm1d(4)}
    return on_tokens(lambda m, h, n: m.norm(mean_of(h, n)), **layers)(shape, classes)


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind", "method", "of_samples"),
    [
        ("bert", "texts", {"name": "fedgtst", "xi": 0.01}, True),
        ("transformer", "tokens", {"name": "fedavg"}, True),
        ("packed", "texts", {"name": "fediir"}, False),
        (normed_features, "texts", {"name": "fedgtst", "xi": 0.01}, False),
    ],
)
def test_texts_grouped_by_length_end_where_the_plain_loop_does(
    model, kind, method, of_samples, splits, tmp_path, monkeypatch
):
    monkeypatch.setattr(runner, "_CALL", 0)
    monkeypatch.setattr(runner, "_COPIES", 1000 * of_samples)
    agree(tmp_path, model, kind, algorithm=method)
    assert set(splits) == {(of_samples, "_attempt")}


@pytest.mark.parametrize("kernels", ["torch", pytest.param("native", marks=needs_kernels)])
def test_clients_that_branch_apart_on_their_lengths_go_apart(kernels, splits, tmp_path):
    def body(m, h, lengths):
        return mean_of(h[:, : int(lengths.max())], lengths)

    run = agree(tmp_path, on_tokens(body), "texts", f"engine.kernels={kernels}")
    assert run.config["engine"]["runner"] == "vmap" and splits
    assert all(name == "_attempt" for _, name in splits)


def test_a_batch_that_vmap_cannot_take_goes_through_the_plain_module(splits, tmp_path, monkeypatch):
    mapped = runner.VmapRunner._mapped

    def failing(self, x, call):
        found = mapped(self, x, call)  # By now BatchNorm has changed its statistics.
        if self.watcher is None:
            raise RuntimeError("no rule")
        return found

    monkeypatch.setattr(runner.VmapRunner, "_mapped", failing)
    agree(tmp_path, "conv1d", "series", algorithm={"name": "fediir"})
    assert set(splits) == {(False, "_alone")}


def test_a_token_past_the_table_fails_and_never_finds_a_neighbours_row(tmp_path):
    def build(shape, classes):
        return Net(lambda m, x, _: m.embed(x).mT.sum(2), 4, classes, embed=nn.Embedding(5, 4))

    data = small.blobs(sizes=(4, 4))
    data |= {name: (data[name] > 0).astype(int) for name in ("x_train", "x_test")}
    data["x_train"][:, 0] = [5] * 4 + [0] * 4
    with pytest.raises((IndexError, hpcfl.InputError), match="index out of range"):
        small.run(tmp_path, "input.tokens=true", "engine.runner=vmap", source=data, model=build)


def ones_through_attention(m, h):
    """Each of 40 queries sees one key, and its value is 1 unless it is dropped."""
    ones = h.new_ones(len(h), 1, 40, 1) + 0 * h.sum((1, 2)).view(-1, 1, 1, 1)
    chance = 0.5 * m.training
    return F.scaled_dot_product_attention(ones, ones[:, :, :1], ones[:, :, :1], dropout_p=chance)


def ones_through_an_rnn(m, h):
    """The second layer passes the first one's ones on."""
    return m.rnn(h.new_zeros(len(h), 40, 1) + 0 * h.sum((1, 2)).view(-1, 1, 1))[0]


@pytest.mark.parametrize("kernels", ["torch", pytest.param("native", marks=needs_kernels)])
@pytest.mark.parametrize("through", [ones_through_attention, ones_through_an_rnn])
def test_dropout_inside_a_layer_is_on_and_differs_between_clients(through, kernels, tmp_path):
    seen = []

    class Watching(hpcfl.Algorithm):
        def loss(self, stack, batch):
            seen.append(stack.features(batch).detach())
            return stack.criterion(batch)

    def build(shape, classes):
        rnn = nn.RNN(1, 1, 2, nonlinearity="relu", dropout=0.5, batch_first=True)
        for name, weight in rnn.named_parameters():
            nn.init.constant_(weight, name in ("bias_ih_l0", "weight_ih_l1"))
        return Net(lambda m, x, _: through(m, x).flatten(1), 40, classes, rnn=rnn)

    options = {"source": small.blobs((40, 40), (2, 3)), "model": build, "algorithm": Watching()}
    settings = "rounds=1", "client.batch_size=40", f"engine.kernels={kernels}"
    assert small.run(tmp_path, *settings, **options).config["engine"]["runner"] == "vmap"
    (features,) = seen
    assert features.unique().tolist() == pytest.approx([0, 2])
    assert 0.45 < (features == 0).float().mean() < 0.55
    assert 0.45 < (features[0] == features[1]).float().mean() < 0.55


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "kind"),
    [("unet", "masks"), ("packed_gru", "texts"), ("attention", "texts"), ("conv1d", "series")],
)
def test_bfloat16_is_stacked_too_and_stays_near_float32(model, kind, splits, tmp_path):
    full, half = (
        product(tmp_path / precision, model, kind, f"engine.precision={precision}")
        for precision in ("float32", "bfloat16")
    )
    assert half.config["engine"]["runner"] == "vmap" and (False, "_alone") not in splits
    assert 0 < small.distance(full.weights(), half.weights()) < 0.02


def test_the_saved_runner_is_kept_and_each_gives_the_same_weights(tmp_path):
    def build(shape, classes):
        return problems.normed(shape, classes)

    runs = {
        name: small.run(
            tmp_path / name, "engine.precision=float64", f"engine.runner={name}", model=build
        )
        for name in ("auto", "vmap", "loop")
    }
    assert [run.config["engine"]["runner"] for run in runs.values()] == ["traced", "vmap", "loop"]
    assert all(small.distance(runs["loop"].weights(), r.weights()) < 1e-10 for r in runs.values())


@needs_kernels
@pytest.mark.parametrize(("width", "expected"), [(4, "vmap"), (512, "loop")])
def test_a_wide_lstm_is_left_to_the_loop_on_a_cpu(width, expected, tmp_path):
    def body(m, h, lengths):
        return mean_of(m.rnn(h)[0][..., :4], lengths)

    build = on_tokens(body, rnn=lambda: nn.LSTM(4, width, batch_first=True))
    assert product(tmp_path, build, "texts", "rounds=1").config["engine"]["runner"] == expected


def test_a_config_from_before_vmap_repeats_with_the_plain_module(tmp_path, capsys):
    first = product(tmp_path / "first", "indexing", "series", "engine.runner=loop")
    saved = (first.path / "config.toml").read_text()
    older = [line for line in saved.splitlines() if not line.startswith(("runner", "kernels"))]
    (first.path / "config.toml").write_text("\n".join(older))
    hpcfl.run(first.path / "config.toml", out=tmp_path / "again")
    assert "one at a time, because engine.runner is traced, and" in capsys.readouterr().out


def frozen_gpt2(shape, classes):
    model = families.gpt2(shape, classes)
    model.transformer.h[0].requires_grad_(False)
    return model


@needs_kernels
@pytest.mark.slow
@pytest.mark.parametrize(("model", "kind"), [("bert", "texts"), (frozen_gpt2, "tokens")])
def test_frozen_matrices_on_the_native_kernels_end_where_the_plain_loop_does(
    model, kind, tmp_path, monkeypatch
):
    shapes, multiply = set(), rules.Rules._by_a_shared_matrix

    def noting(self, x, weight, bias):
        shapes.add(tuple(weight.shape))
        return multiply(self, x, weight, bias)

    monkeypatch.setattr(rules, "_LARGE_MATRIX", 1)
    monkeypatch.setattr(rules.Rules, "_by_a_shared_matrix", noting)
    run = agree(tmp_path, model, kind, algorithm={"name": "fedgtst", "xi": 0.01})
    assert run.config["engine"]["runner"] == "vmap" and (4, 4) in shapes


def by_cells(m, h, lengths):
    state, states = None, []
    for token in h.unbind(1):
        state = m.cell(token, state)
        states.append(state[0])
    return mean_of(torch.stack(states, 1), lengths)


def by_an_encoder(m, h, lengths):
    return mean_of(m.encode(h, src_key_padding_mask=~real(h, lengths)), lengths)


def by_assignment(m, h, lengths):
    h = h.tanh() * 1
    h[~real(h, lengths)] = -5.0
    return h.amax(1)


def encoder():
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True), 1)


IDIOMS = {
    "LSTMCell": on_tokens(by_cells, cell=lambda: nn.LSTMCell(4, 4)),
    "torch's encoder as it comes": on_tokens(by_an_encoder, encode=encoder),
    "assignment by a mask": on_tokens(by_assignment),
    "a sum along the positions": on_tokens(lambda m, h, n: mean_of(h.cumsum(1), n)),
    "a mean up to the longest text": on_tokens(lambda m, h, n: h[:, : int(n.max())].tanh().mean(1)),
    "a division by the longest": on_tokens(lambda m, h, n: mean_of(h, n) / n.max()),
    "a division by the shortest": on_tokens(lambda m, h, n: mean_of(h, n) / n.min()),
}


@pytest.mark.parametrize("name", IDIOMS)
def test_a_usual_idiom_is_stacked_and_equals_the_plain_loop(name, splits, tmp_path, capsys):
    run = agree(tmp_path, IDIOMS[name], "texts", "engine.kernels=torch")
    assert run.config["engine"]["runner"] == "vmap", capsys.readouterr().out
    assert (False, "_alone") not in splits


def features_in_training(out, body):
    """The run, and for each batch of a client the first feature of its real samples."""
    seen = []

    class Watching(hpcfl.Algorithm):
        def loss(self, stack, batch):
            rows = zip(stack.features(batch)[..., 0].tolist(), batch.counts.tolist(), strict=True)
            seen.extend(row[: int(count)] for row, count in rows)
            return stack.criterion(batch)

    return product(out, on_tokens(body), "texts", algorithm=Watching()), seen


@needs_kernels
@pytest.mark.parametrize(
    "draw",
    [
        lambda: torch.rand(()),
        lambda: torch.empty(1).uniform_(),
        lambda: F.dropout(torch.arange(30.0), 0.5).sum(),
    ],
)
def test_one_draw_for_a_batch_stays_one_draw(draw, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_COPIES", 1000)
    run, seen = features_in_training(tmp_path, lambda m, h, n: 0 * mean_of(h, n) + draw())
    assert run.config["engine"]["runner"] == "vmap"
    assert all(len(set(row)) == 1 for row in seen) and len({row[0] for row in seen}) > 4


@pytest.mark.parametrize("descending", [False, True])
def test_a_random_partner_in_the_batch_is_not_stacked(descending, tmp_path):
    def body(m, h, lengths):
        return mean_of(h, lengths)[torch.rand(len(h)).argsort(descending=descending)]

    assert features_in_training(tmp_path, body)[0].config["engine"]["runner"] == "loop"


def test_a_modules_own_autocast_is_followed(tmp_path):
    kinds = set()

    def body(m, h, lengths):
        with torch.autocast("cpu"):
            mixed = m.mix(h)
        kinds.add((h.dtype, mixed.dtype))
        return mean_of(mixed.to(h.dtype), lengths)

    build = on_tokens(body, mix=lambda: nn.Linear(4, 4))
    product(tmp_path, build, "texts", "engine.precision=float32")
    assert {mixed for given, mixed in kinds if given == torch.float32} == {torch.bfloat16}


def test_a_warning_that_python_shows_once_does_not_come_at_every_step(tmp_path):
    def body(m, h, lengths):
        warnings.warn("old-fashioned", stacklevel=1)
        return mean_of(h, lengths)

    def shown(rounds):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("default")
            product(tmp_path / str(rounds), on_tokens(body), "texts", f"rounds={rounds}")
        return sum("old-fashioned" in str(warning.message) for warning in caught)

    assert 0 < shown(6) <= shown(1) + 5  # A round has four steps.


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.ConvTranspose1d(2, 2, 1),
        lambda: nn.Conv1d(2, 2, 3, padding="same"),
        lambda: nn.Conv1d(2, 2, 1).requires_grad_(False),
    ],
)
def test_every_convolution_is_in_bfloat16_if_the_run_is(layer, tmp_path):
    types = set()

    def body(m, x, _):
        h = m.conv(x)
        if torch.is_autocast_enabled("cpu"):
            types.add(h.dtype)
        return h.flatten(1)

    def build(shape, classes):
        return Net(body, 14, classes, conv=layer())

    run = product(tmp_path, build, "series", "engine.precision=bfloat16")
    assert run.config["engine"]["runner"] == "vmap" and types == {torch.bfloat16}
