"""Models as people write them train as a plain loop trains them."""

import collections
import dataclasses

import numpy as np
import pytest
import small
import torch
import torch.nn.functional as F
from torch import nn
from written import EXACT, descend, fixed, module, tensor, tokens, trains_as

import hpcfl

Pair = collections.namedtuple("Pair", "aux logits")


@dataclasses.dataclass
class Record:
    hidden: torch.Tensor
    scores: torch.Tensor
    loss: None = None


def returning(pack, hidden=5):
    """`pack(model, features, logits)` makes the result. `aux` runs after the head."""

    def forward(self, x):
        features = self.body(x).tanh()
        return pack(self, features, self.head(features))

    def build(shape, classes):
        head, aux = nn.Linear(hidden, classes), nn.Linear(hidden, classes)
        return module(forward, body=nn.Linear(6, hidden), head=head, aux=aux)

    return build


def of_head(model, x):
    return model.head(model.body(x).tanh())


RESULTS = {
    "[1]": returning(lambda m, f, z: (f, z)),
    "[0]": returning(lambda m, f, z: [z, f[:, :3]]),  # Only the head tells these apart.
    "['logits']": returning(lambda m, f, z: Pair(m.aux(f), z) if m.training else z),
    "['out']": returning(lambda m, f, z: {"out": z, "aux": m.aux(f)}),
    "[2]": returning(lambda m, f, z: (f, z.log_softmax(1), z)),
    "['scores']": returning(lambda m, f, z: Record(f, z)),
    "[1]['class']": returning(lambda m, f, z: (f.sum(), {"class": z, "none": None})),
}


@pytest.mark.parametrize("place", RESULTS)
def test_the_output_is_found_among_several_and_named(place, tmp_path, capsys):
    trains_as(tmp_path, RESULTS[place], of_head)
    assert f"forward's result{place}\n" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("pack", "scale"),
    [
        (lambda m, f, z: (f, z), 1),
        (lambda m, f, z: {"output": f, "cls": z}, 1),
        (lambda m, f, z: ((scaled := 2 * z), m.aux(scaled)), 2),
    ],
)
def test_a_member_that_a_layer_reads_is_refused_until_the_head_is_named(pack, scale, tmp_path):
    build = returning(pack, hidden=3)
    with pytest.raises(hpcfl.InputError, match=r"could be the output, or features.*model\.head"):
        small.run(tmp_path, model=build)
    trains_as(tmp_path, build, lambda model, x: scale * of_head(model, x), "model.head=head")


@pytest.mark.parametrize("after", [lambda z: z, lambda z: 2 * z])
def test_two_possible_outputs_are_refused_until_the_head_is_named(after, tmp_path):
    build = returning(lambda m, f, z: (after(z), m.aux(f)))
    with pytest.raises(hpcfl.InputError, match=r"result\[0\].*result\[1\].*model\.head"):
        small.run(tmp_path, model=build)
    trains_as(tmp_path, build, lambda model, x: after(of_head(model, x)), "model.head=head")


@pytest.mark.parametrize("after", [lambda z: z, lambda z: 2 * z])
def test_the_head_is_the_layer_that_made_the_output_not_the_last(after, tmp_path):
    build = returning(lambda m, f, z: {"logits": after(z), "projection": m.aux(f)})
    weights = small.run(tmp_path, model=build, algorithm="fedper").weights()
    start = build((6,), 3).state_dict()
    assert torch.equal(weights["head.weight"], start["head.weight"])


def test_a_gate_is_no_rival_to_the_head(tmp_path):
    def logits(model, x):
        return model.head(model.body(x) * model.gate(x).sigmoid())

    def build(shape, classes):
        layers = {"body": nn.Linear(6, 5), "gate": nn.Linear(6, 1), "head": nn.Linear(5, classes)}
        return module(lambda m, x: ((z := logits(m, x)), z.softmax(1)), **layers)

    trains_as(tmp_path, build, logits)


def test_features_as_wide_as_the_classes_are_not_taken_for_the_output(tmp_path):
    def logits(model, x):
        return F.pad(of_head(model, x), (1, 0))

    build, data = returning(lambda m, f, z: (f, z), hidden=2), small.blobs(classes=2)
    for outputs in (1, 10):
        with pytest.raises(
            hpcfl.InputError, match=r"could be the output, or features.*model\.head"
        ):
            small.run(tmp_path / "no", source=data, model=lambda s, _, n=outputs: build(s, n))
    named = "model.head=head"
    trains_as(tmp_path / "one logit", lambda shape, _: build(shape, 1), logits, named, data=data)
    with pytest.raises(hpcfl.InputError, match="size the last layer by the `classes`"):
        small.run(tmp_path / "ten", named, source=data, model=lambda shape, _: build(shape, 10))


@pytest.mark.parametrize(
    ("pack", "options"),
    [
        (lambda z, side: {"side": side, "out": z}, []),
        (lambda z, side: (z, side), ["model.head=head"]),
    ],
)
def test_scaled_logits_that_a_further_layer_reads_are_still_the_output(pack, options, tmp_path):
    def forward(self, x):
        logits = 2 * of_head(self, x)
        return pack(logits, self.side(logits))

    def build(shape, classes):
        layers = {"body": nn.Linear(6, 5), "head": nn.Linear(5, 2), "side": nn.Linear(2, 1)}
        return module(forward, **layers)

    data = small.blobs(classes=2)
    trains_as(tmp_path, build, lambda model, x: 2 * of_head(model, x), *options, data=data)


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda m, f, z: (f, f * 2), r"no tensor that could be the output: result\[0\] of shape"),
        (lambda m, f, z: None, "returns a NoneType"),
        (lambda m, f, z: (f, z) if m.training else (z, f), r"\[0\] in eval mode.*\[1\] in train"),
    ],
)
def test_a_result_without_one_output_is_refused(pack, message, tmp_path):
    with pytest.raises(hpcfl.InputError, match=message):
        small.run(tmp_path, model=returning(pack))


def with_arrays(data):
    rng = np.random.default_rng(len(data["x_train"]))
    for split in ("train", "test"):
        data[f"age_{split}"] = rng.normal(size=len(data[f"x_{split}"]))
        data[f"hide_{split}"] = rng.random(data[f"x_{split}"].shape) < 0.3
    return data


def reading(forward):
    return lambda shape, classes: module(forward, head=nn.Linear(6, classes))


def required(self, x, age, *, hide):
    return self.head(x.masked_fill(hide, 0) * age[:, None])


def needed_despite_defaults(self, x, age=None, hide=None):
    return required(self, x, age, hide=hide)


@pytest.mark.parametrize("forward", [required, needed_despite_defaults])
def test_further_parameters_get_the_arrays_of_their_names(forward, tmp_path):
    data = with_arrays(small.blobs())

    def logits(model, x):
        split = "train" if len(x) == len(data["x_train"]) else "test"
        return model(x, tensor(data[f"age_{split}"]), hide=tensor(data[f"hide_{split}"]))

    trains_as(tmp_path, reading(forward), logits, data=data)


def test_a_parameter_that_a_hook_supplies_is_not_asked_of_the_source(tmp_path):
    def build(shape, classes):
        model = module(lambda m, x, scale: scale * m.head(x), head=nn.Linear(6, classes))
        model.register_forward_pre_hook(lambda _, given: (*given, 2.0))
        return model

    trains_as(tmp_path, build, lambda model, x: 2 * model.head(x))


def test_a_parameter_keeps_its_default_with_a_warning(tmp_path):
    build = reading(lambda self, x, age=2.0: self.head(x * age))
    run = trains_as(tmp_path, build, lambda m, x: m.head(2 * x), data=with_arrays(small.blobs()))
    assert any("`age` has a default" in text for text in run.result["warnings"])


def test_an_array_that_the_source_or_the_target_lacks_is_named(tmp_path):
    with pytest.raises(hpcfl.InputError, match=r"forward takes `age`.*add an array"):
        small.run(tmp_path, model=reading(required))
    options = {"model": reading(required), "source": with_arrays(small.blobs())}
    with pytest.raises(hpcfl.InputError, match=r"target: the model takes the array `age`"):
        small.run(tmp_path, target=small.blobs(seed=1), **options)
    quick = ("finetune.mode=full", "finetune.epochs=1")
    run = small.run(tmp_path, *quick, target=with_arrays(small.blobs(seed=1)), **options)
    assert run.status == "finished"


@pytest.mark.parametrize("shaped", [lambda z: z, lambda z: z.squeeze(1)])
def test_one_logit_trains_with_the_binary_log_loss(shaped, tmp_path):
    def build(shape, classes):
        return module(lambda self, x: shaped(self.head(x)), head=nn.Linear(6, 1))

    def loss(model, split="train"):
        x, y = tensor(data[f"x_{split}"]), tensor(data[f"y_{split}"]).double()
        return F.binary_cross_entropy_with_logits(model(x).flatten(), y)

    data = small.blobs(classes=2)
    run, plain = small.run(tmp_path, *EXACT, source=data, model=build), descend(build(6, 2), loss)
    assert small.distance(run.weights(), plain.state_dict()) < 1e-9
    assert run.result["source_loss"] == pytest.approx(loss(plain, "test").item())
    right = (plain(tensor(data["x_test"])).flatten() > 0).numpy() == data["y_test"]
    assert run.result["source_accuracy"] == pytest.approx(right.mean())


def test_one_logit_gets_the_log_odds_of_a_shared_prior_and_serves_fedsr(tmp_path):
    def build(shape, classes):
        return fixed(nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 1)))

    data = small.blobs(classes=2)
    data["y_train"] = (np.arange(32) % 4 == 0).astype(int)
    shared = ("rounds=1", "client.lr=1e-12", "loss.adjustment=logit", "loss.share_prior=true")
    bias = small.run(tmp_path / "prior", *shared, source=data, model=build).weights()["1.bias"]
    assert (bias - build(6, 2)[1].bias).item() == pytest.approx(np.log(1 / 3))
    assert small.run(tmp_path / "sr", source=data, model=build, algorithm="fedsr").metrics


def ending(last, width=None):
    return lambda shape, classes: fixed(nn.Sequential(nn.Linear(6, width or classes), last))


@pytest.mark.parametrize(
    ("last", "word"),
    [(nn.Softmax(1), "softmax"), (nn.Sigmoid(), "sigmoid"), (nn.LogSoftmax(1), "")],
)
def test_probabilities_are_pointed_out_and_left_as_they_are(last, word, tmp_path):
    warnings = trains_as(tmp_path, ending(last), lambda m, x: m(x)).result["warnings"]
    assert [text.endswith(f"remove the {word}") for text in warnings] == [True] * bool(word)


def yes_or_no(task, forward):
    """The options of a run whose model has the layers `a` and `b`, each with one output."""
    data, layer = small.blobs(classes=2), lambda: nn.Linear(6, 1)
    if task == "multi-label":
        data |= {f"y_{s}": (data[f"x_{s}"][:, :2] > 0) * 1 for s in ("train", "test")}
    if task == "segmentation":
        data, layer = small.blobs(shape=(1, 4, 4)), lambda: nn.Conv2d(1, 1, 2, 2)
        data |= {f"y_{s}": (data[f"x_{s}"][:, 0] > 0) * 1 for s in ("train", "test")}
        data["images"] = True
    return {"task": task, "source": data, "model": lambda *_: module(forward, a=layer(), b=layer())}


def both(model, x):
    return torch.cat([model.a(x), model.b(x)], 1)


@pytest.mark.parametrize(
    ("task", "forward", "answer", "word"),
    [
        ("classification", lambda m, x: 1 / (1 + (-m.a(x)).exp()), "yes", "sigmoid"),
        ("classification", lambda m, x: (m.a(x) + m.b(x)).sigmoid(), "yes", "sigmoid"),
        (
            "classification",
            lambda m, x: (m.a(x).sigmoid() + m.b(x).sigmoid()) / 2,
            "yes",
            "sigmoid",
        ),
        ("classification", lambda m, x: both(m, x).softmax(1)[:, 1], "yes", "softmax"),
        ("classification", lambda m, x: m.a(x).log_softmax(1), "no", "log-softmax"),
        ("multi-label", lambda m, x: both(m, x).softmax(1), "yes", "softmax"),
        ("multi-label", lambda m, x: both(m, x).log_softmax(1), "no", "log-softmax"),
        ("multi-label", lambda m, x: F.logsigmoid(both(m, x)), "no", "log-sigmoid"),
        ("segmentation", lambda m, x: F.interpolate(m.a(x), 4).sigmoid(), "yes", "sigmoid"),
        ("segmentation", lambda m, x: F.interpolate(m.a(x).sigmoid(), 4), "yes", "sigmoid"),
    ],
)
def test_probabilities_are_refused_where_a_logits_sign_is_the_answer(
    task, forward, answer, word, tmp_path
):
    with pytest.raises(hpcfl.InputError, match=f"would be {answer}; remove the {word}$"):
        small.run(tmp_path, **yes_or_no(task, forward))


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: 0.5 + m.a(x) / 100,
        lambda m, x: m.a(x).sigmoid() * (m.b(x) / 100 + 0.5),
        lambda m, x: (5 + m.a(x) / 9).sigmoid() + -0.5,
    ],
)
def test_logits_that_only_start_between_0_and_1_are_accepted(forward, tmp_path):
    run = small.run(tmp_path, rounds=0, **yes_or_no("classification", forward))
    assert not run.result["warnings"]


def bag(shape, classes, sparse=True):
    return fixed(nn.Sequential(nn.EmbeddingBag(6, 4, sparse=sparse), nn.Linear(4, classes)))


def test_a_sparse_embedding_trains(tmp_path):
    trains_as(tmp_path, bag, lambda m, x: m(x), "input.tokens=true", data=tokens())


def test_tokens_and_floats_that_are_mistaken_name_the_option(tmp_path):
    with pytest.raises(hpcfl.InputError, match=r"takes token numbers.*set input\.tokens = true"):
        small.run(tmp_path, source=tokens(), model=bag)
    with pytest.raises(hpcfl.InputError, match=r"input\.tokens: .* takes floats; remove it"):
        small.run(tmp_path, "input.tokens=true", source=tokens())


def test_a_head_stays_tied_to_its_embedding(tmp_path):
    def build(shape, classes):
        layers = {"embed": nn.Embedding(6, 4), "head": nn.Linear(4, 6)}
        layers["head"].weight = layers["embed"].weight
        return module(lambda self, x: self.head(self.embed(x).mean(1)), **layers)

    trains_as(tmp_path, build, lambda m, x: m(x), "input.tokens=true", data=tokens(classes=6))


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("wrap", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm])
def test_a_weight_norm_trains_its_length_and_direction(wrap, tmp_path):
    def build(shape, classes):
        return fixed(nn.Sequential(nn.Linear(6, 4), nn.Tanh(), wrap(nn.Linear(4, classes))))

    trains_as(tmp_path, build, lambda m, x: m(x))


def normed(prepare):
    def build(shape, classes):
        backbone = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
        model = fixed(nn.Sequential(backbone, nn.Tanh(), nn.Linear(4, classes)))
        backbone[1].running_mean += 0.5
        prepare(model)
        return model

    return build


@pytest.mark.parametrize(
    "prepare", [lambda m: m[0][1].eval(), lambda m: m[0].requires_grad_(False).eval()]
)
def test_batch_norm_that_build_froze_keeps_its_statistics(prepare, tmp_path, capsys):
    run = trains_as(tmp_path, normed(prepare), lambda m, x: m(x))
    assert run.weights()["0.1.running_mean"].tolist() == [0.5] * 4
    assert "frozen BatchNorm layers keep their statistics: 0.1" in capsys.readouterr().out


@pytest.mark.parametrize("prepare", [lambda m: m.eval(), lambda m: m[0].eval()])
def test_a_model_that_a_loader_left_in_eval_mode_trains_as_any_other(prepare, tmp_path, capsys):
    usual = small.run(tmp_path / "usual", model=normed(lambda m: None)).weights()
    assert "BatchNorm" not in capsys.readouterr().out
    assert small.same_bits(small.run(tmp_path / "eval", model=normed(prepare)).weights(), usual)
    assert "BatchNorm layers train although" in capsys.readouterr().out
