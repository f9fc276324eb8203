"""model.lora on users' own and built-in modules, and runs that leave out a frozen base."""

import importlib.util
from functools import partial

import pytest
import small
import torch
from methods import problems, trials
from methods.loop import Loop
from torch import nn

import hpcfl

pytestmark = pytest.mark.slow

LORA = "model.lora={rank=2, alpha=6}"


def normed(shape, classes):
    layers = nn.Linear(shape[0], 40), nn.BatchNorm1d(40), nn.Tanh(), nn.Linear(40, 40), nn.Tanh()
    return nn.Sequential(*layers, nn.Linear(40, classes))


def half_frozen(shape, classes):
    module = normed(shape, classes)
    module[3].requires_grad_(False)
    return module


def test_a_run_saves_only_the_adapters_and_the_head_and_its_base_stays_as_it_was(tmp_path):
    run = small.run(tmp_path / "run", LORA, model=normed)
    adapters = {f"{layer}.lora_{side}.default.weight" for layer in "03" for side in "AB"}
    assert run.weights().keys() == {*adapters, "5.weight", "5.bias"}
    assert [path.name for path in run.path.glob("*.safetensors")] == ["adapter_model.safetensors"]
    assert run.metrics[0]["bytes_up"] == 4 * 4 * (2 * (6 + 40) + 2 * (40 + 40) + 41 * 3)

    # The formula, on the base as another run with this seed starts from it.
    plain = small.run(tmp_path / "plain", "rounds=0", model=normed).model(normed)
    saved, data = run.weights(), small.blobs()
    plain.load_state_dict(saved, strict=False)
    for layer in (0, 3):
        a, b = (saved[f"{layer}.lora_{side}.default.weight"] for side in "AB")
        plain[layer].weight.data += 6 / 2 * b @ a
    x, y = torch.tensor(data["x_test"]), torch.tensor(data["y_test"])
    torch.testing.assert_close(run.model(normed)(x), plain(x))
    loss = nn.functional.cross_entropy(plain(x), y).item()
    assert run.result["source_loss"] == pytest.approx(loss, rel=1e-5)

    merged = small.run(tmp_path / "merged", "rounds=0", f"model.init={run.path}", model=normed)
    torch.testing.assert_close(merged.weights(), plain.state_dict())


@pytest.mark.parametrize("algorithm", ["fedavg", "ffa-lora", "fedsa-lora"])
def test_each_method_for_lora_equals_the_plain_loop(algorithm, tmp_path):
    def by_hand(start):
        module = problems.dense((5,), problems.CLASSES)
        module[0] = problems.LowRank(module[0], rank=2, alpha=6).double()
        module.load_state_dict(start, strict=False)
        module[0].lora_A.requires_grad_(algorithm != "ffa-lora")
        return module

    class Plain(Loop):
        def _personal_names(self):
            kept = {"0.lora_B.default.weight", "2.weight", "2.bias"}
            return kept if algorithm == "fedsa-lora" else set()

    def product(out, **options):
        model = {"name": problems.dense, "lora": {"rank": 2, "alpha": 6}}
        return trials.product(tmp_path / out, model, problems.classes(), **options)

    client = {"batch_size": 4, "lr": 0.1, "weight_decay": 0.05, "momentum": 0.5}
    options = {"seed": 3, "client": client, "server": {"participation": 0.6}}
    start = product("start", rounds=0, **options).weights()
    assert not start["0.lora_B.default.weight"].any()
    run = product("run", algorithm=algorithm, rounds=4, **options)
    loop = Plain(by_hand(start), problems.classes(), rounds=4, **options)
    expected = {name: loop.weights()[name] for name in start}
    torch.testing.assert_close(run.weights(), expected, rtol=0, atol=1e-8)
    losses = [[row["train_loss"] for row in rows] for rows in (run.metrics, loop.rows)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-8)
    moved = {name for name in start if not torch.equal(run.weights()[name], start[name])}
    a = {"0.lora_A.default.weight"}
    assert moved == {"fedavg": start.keys(), "ffa-lora": start.keys() - a}.get(algorithm, a)
    assert run.metrics[0]["bytes_up"] == 4 * 8 * sum(start[name].numel() for name in moved)


@pytest.mark.parametrize(("algorithm", "stays"), [("ffa-lora", "A"), ("fedsa-lora", "B")])
def test_the_methods_find_adapters_that_are_bare_parameters(algorithm, stays, tmp_path):
    class Bare(nn.Module):
        def __init__(self, shape, classes):
            super().__init__()
            self.lora_A = nn.Parameter(torch.randn(2, 6))
            self.lora_B = nn.Parameter(torch.zeros(6, 2))
            self.head = nn.Linear(6, classes)

        def forward(self, x):
            return self.head(x + x @ self.lora_A.T @ self.lora_B.T)

    start = small.run(tmp_path / "start", "rounds=0", model=Bare).weights()
    end = small.run(tmp_path / "run", model=Bare, algorithm=algorithm).weights()
    assert [side for side in "AB" if torch.equal(*(w[f"lora_{side}"] for w in (start, end)))] == [
        stays
    ]


def test_ffa_lora_keeps_the_random_factor_of_an_embeddings_adapter(tmp_path):
    import peft

    class Words(nn.Module):
        def __init__(self, shape, classes):
            super().__init__()
            self.embed, self.mix = nn.Embedding(3, 4), nn.Linear(4, classes)
            config = peft.LoraConfig(r=2, target_modules=["embed", "mix"])
            peft.inject_adapter_in_model(config, self)

        def forward(self, x):
            return self.mix(self.embed(x).mean(1))

    source = small.blobs()
    source |= {name: abs(source[name]).astype(int) % 3 for name in ("x_train", "x_test")}
    options = {"model": Words, "source": source, "input": {"tokens": True}}
    start = small.run(tmp_path / "start", "rounds=0", **options).weights()
    end = small.run(tmp_path / "run", "algorithm=ffa-lora", **options).weights()
    moved = {name for name in start if not torch.equal(start[name], end[name])}
    assert moved == {name for name in start if not start[name].any()} and len(moved) == 2


def test_options_that_are_off_make_no_other_run(tmp_path):
    plain = small.run(tmp_path / "plain", "rounds=0")
    off = small.run(tmp_path / "off", "rounds=0", "model.lora=false", "model.save_frozen=true")
    assert off.config == plain.config


def test_frozen_adapters_leave_only_the_head_to_train(tmp_path):
    def head_only(shape, classes):
        module = problems.dense(shape, classes)
        module[0].requires_grad_(False)
        return module

    run = small.run(tmp_path / "a", "model.lora.frozen=true", model=problems.dense).weights()
    plain = small.run(tmp_path / "b", model=head_only).weights()
    assert not run["0.lora_B.default.weight"].any()
    torch.testing.assert_close(run["2.weight"], plain["2.weight"])


class Awkward(nn.Module):
    """An inner layer is called as the head is, and attention only reads its output layer."""

    def __init__(self, shape, classes):
        super().__init__()
        self.stem = nn.ModuleDict({"out": nn.Linear(1, 4)})
        self.encoder = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
        self.out = nn.Linear(4, classes)
        problems.fixed(self).float()

    def forward(self, x):
        return self.out(self.encoder(self.stem.out(x[..., None])).mean(1))


def test_peft_alone_loads_the_adapters_of_an_own_module(tmp_path, capfd):
    import peft

    run = small.run(tmp_path, LORA, "client.lr=0.3", model=Awkward)
    adapted = {name.partition(".lora_")[0] for name in run.weights() if ".lora_" in name}
    assert adapted == {"stem.out", "encoder.linear1", "encoder.linear2"}
    assert "LoRA adapts 3 layer(s): linear1, linear2, out" in "".join(capfd.readouterr())
    data, theirs = small.blobs(), peft.PeftModel.from_pretrained(Awkward((6,), 3), run.path)
    # In training mode, torch's encoder calls its layers.
    output = theirs.train()(torch.tensor(data["x_test"]))
    loss = nn.functional.cross_entropy(output, torch.tensor(data["y_test"]))
    assert run.result["source_loss"] == pytest.approx(loss.item(), rel=1e-5)


def test_a_run_resumes_and_another_goes_on_from_it(tmp_path):
    small.run(tmp_path / "run", LORA, "rounds=1")
    resumed, straight = small.run(tmp_path / "run", LORA), small.run(tmp_path / "straight", LORA)
    assert small.same_bits(resumed.weights(), straight.weights())
    init = f"model.init={resumed.path}/adapter_model.safetensors"
    following = small.run(tmp_path / "next", LORA, init, "seed=7", "rounds=0")
    assert small.same_bits(following.model().state_dict(), resumed.model().state_dict())
    with pytest.raises(hpcfl.InputError, match="give the same rank, alpha and targets"):
        small.run(tmp_path / "other", "model.lora.rank=2", init)


def test_a_sweep_shares_a_pretraining_that_has_no_base(tmp_path):
    model = (f"model={problems.ADAPTED}", "model.save_frozen=false")  # Its ranks need no peft.
    run = small.run(tmp_path / "run", *model, "finetune.epochs=2", target=small.blobs(seed=1))
    hpcfl.sweep(run.config, out=tmp_path / "sweep", grid={"finetune.epochs": [1, 2]})
    heirs = [hpcfl.load(path) for path in (tmp_path / "sweep/runs").iterdir()]
    assert run.result["target_loss"] in [heir.result["target_loss"] for heir in heirs]
    for heir in heirs:
        assert heir.result["pretrained"]
        assert small.same_bits(heir.model().state_dict(), run.model().state_dict())


@pytest.mark.parametrize("option", [LORA, "model.save_frozen=false"])
def test_a_changed_base_is_refused(option, tmp_path):
    (tmp_path / "scale.txt").write_text("1")

    def build(shape, classes):
        module = half_frozen(shape, classes)
        module[3].weight.data *= float((tmp_path / "scale.txt").read_text())
        return module

    run = small.run(tmp_path / "run", option, "rounds=1", model=build)
    (tmp_path / "scale.txt").write_text("1.001")
    before = small.files(run.path)
    for use in (
        partial(run.model, build),
        partial(small.run, run.path, option, model=build),
        partial(small.run, tmp_path / "next", f"model.init={run.path}", model=build),
        partial(hpcfl.finetune, run, out=tmp_path / "tuned", model=build, target=small.blobs()),
    ):
        with pytest.raises(hpcfl.InputError, match="the base model differs"):
            use()
    assert small.files(run.path) == before


def test_changed_starting_weights_are_a_changed_base(tmp_path):
    torch.save(normed((6,), 3).state_dict(), start := tmp_path / "start.pth")
    run = small.run(tmp_path / "run", LORA, f"model.init={start}", model=normed)
    assert torch.equal(run.model(normed)[3].base_layer.weight, torch.load(start)["3.weight"])
    torch.save(normed((6,), 3).state_dict(), start)
    with pytest.raises(hpcfl.InputError, match=r"start\.pth has changed since"):
        run.model(normed)


def test_an_own_frozen_model_is_saved_whole_unless_it_opts_out(tmp_path):
    whole = small.run(tmp_path / "whole", model=half_frozen)
    part = small.run(tmp_path / "part", "model.save_frozen=false", model=half_frozen)
    assert whole.weights().keys() - part.weights().keys() == {"3.weight", "3.bias"}
    assert [path.name for path in part.path.glob("*.safetensors")] == ["trained.safetensors"]
    assert small.same_bits(part.model(half_frozen).state_dict(), whole.weights())


def test_a_function_with_its_own_lora_parameter_gets_it(tmp_path):
    def named(shape, classes, lora=1):
        return nn.Sequential(nn.Linear(6, lora), nn.Linear(lora, classes))

    def open_ended(shape, classes, **options):
        return named(shape, classes, options["lora"]["rank"])

    for build, option in ((named, "model.lora=5"), (open_ended, "model.lora.rank=5")):
        run = small.run(tmp_path / build.__name__, option, model=build)
        assert run.model(build)[0].weight.shape == (5, 6)
        assert (run.path / "model.safetensors").is_file()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("model.lora.targets=['liner1']", r"'liner1' matches no layer.*did you mean linear1\?"),
        ("model.lora.targets=['linear1','out_proj']", "'out_proj' cannot be adapted"),
        ("model.lora.targets=['norm1']", "'norm1' cannot be adapted"),
        ("model.lora.r=4", r"model\.lora\.r: no such option"),
        ("model.lora.rank=0", r"model\.lora\.rank: must be above 0"),
        ("model.lora=8", "must be a table such as"),
        ("model.lora=true model.save_frozen=true", "the base is never saved"),
        ("model.save_frozen=no", "must be true or false"),
        ("model=linear model.lora=true", "nothing to adapt"),
        ("algorithm=ffa-lora", r"set model\.lora"),
        ("algorithm=fedsa-lora model.lora.frozen=true", "without frozen"),
        ("model=distilgpt2", "is unknown.*hf:NAME"),
    ],
)
def test_wrong_options_are_refused(options, message, tmp_path):
    with pytest.raises(hpcfl.InputError, match=message):
        small.run(tmp_path / "run", *options.split(), model=Awkward)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(("option", "package"), [("model=hf:a/b", "transformers"), (LORA, "peft")])
def test_a_missing_extra_is_named(option, package, tmp_path, monkeypatch):
    find = importlib.util.find_spec
    monkeypatch.setattr("importlib.util.find_spec", lambda n: None if n == package else find(n))
    with pytest.raises(hpcfl.InputError, match=f"package {package}.*its transformers extra"):
        small.run(tmp_path, option)


def test_an_algorithm_can_freeze_only_parameters(tmp_path):
    class Freezing(hpcfl.Algorithm):
        def frozen_parameters(self, setup):
            return ["1.running_mean"]

    with pytest.raises(hpcfl.InputError, match=r"names '1\.running_mean', which is no trainable"):
        small.run(tmp_path, model=normed, algorithm=Freezing)
