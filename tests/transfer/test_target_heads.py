"""Fine-tuning for each kind of task and of head equals a plain loop with torch's optimisers."""

from dataclasses import dataclass, field

import numpy as np
import pytest
import safetensors.torch
import small
import torch
import torch.nn.functional as F
from torch import nn
from written import fixed, module, tensor, text_network, tokens

import hpcfl
from hpcfl.experiment import target_trial
from hpcfl.keys import generator, key
from hpcfl.models.new_head import copy_of

QUICK = ("rounds=1", "engine.precision=float64", "finetune.floor=false")
QUICK += ("finetune.epochs=3", "finetune.batch_size=6")
SIZES = {"sizes": (14,), "seed": 1, "test": 10}


@dataclass
class Case:
    build: object
    source: dict
    target: dict
    loss: object
    """(model, arrays) -> the mean loss."""
    head: object = None
    """Makes the new head. Without it, the pretrained one goes on."""
    options: dict = field(default_factory=dict)


def plain_loop(case, model, mode, optimizer=torch.optim.Adam, share=lambda step: 1, decay=1e-4):
    torch.manual_seed(key(0, "finetune"))
    if case.head:
        model.head = case.head().double()
    elif mode == "head":
        model.head.weight = nn.Parameter(model.head.weight.detach().clone())
    own = list(model.head.parameters())
    rest = [p for p in model.parameters() if all(p is not q for q in own)] * (mode == "full")
    groups = [{"params": own, "lr": 0.005}, {"params": rest, "lr": 0.0005}]
    optimizer = optimizer(groups, weight_decay=decay)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, share)
    train, test = (
        {k.removesuffix(split): tensor(v) for k, v in case.target.items() if k.endswith(split)}
        for split in ("_train", "_test")
    )
    for epoch in range(3):
        for rows in torch.tensor(generator(0, "finetune", epoch).permutation(14)).split(6):
            model.zero_grad()
            case.loss(model, {name: array[rows] for name, array in train.items()}).backward()
            optimizer.step()
            schedule.step()
    return model.state_dict(), case.loss(model, test).item()


def agrees(out, case, mode, *overrides, **loop):
    options = {"source": case.source, "target": case.target, "model": case.build, **case.options}
    run = small.run(out, *QUICK, f"finetune.mode={mode}", *overrides, **options)
    weights, loss = plain_loop(case, run.model(case.build), mode, **loop)
    saved = safetensors.torch.load_file(run.path / "finetuned-0.safetensors")
    expected = {k: v for k, v in weights.items() if mode == "full" or k.startswith("head.")}
    assert small.distance(saved, expected) < 1e-9
    assert run.result["target_loss"] == pytest.approx(loss, abs=1e-9)
    return run, saved


def cross_entropy(model, arrays):
    return F.cross_entropy(model(arrays["x"]), arrays["y"])


def texts(**sizes):
    data, rng = tokens(width=7, **sizes), np.random.default_rng(3)
    for split in ("train", "test"):
        x = data[f"x_{split}"]
        data[f"length_{split}"] = lengths = rng.integers(2, 8, len(x))
        x[np.arange(7) >= lengths[:, None]] = 0
    return data


def next_token(tied):
    def build(shape, classes):
        layers = {"embed": nn.Embedding(6, 4), "body": nn.Linear(4, 4), "head": nn.Linear(4, 6)}
        if tied:
            layers["head"].weight = layers["embed"].weight
        return module(lambda m, x: m.head(m.body(m.embed(x).cumsum(1)).tanh()), **layers)

    def loss(model, arrays):
        x = arrays["x"]
        return F.cross_entropy(model(x)[:, :-1].mT, x[:, 1:], ignore_index=0)

    source, target = (
        {k: v for k, v in d.items() if k[0] != "y"} for d in (texts(), texts(**SIZES))
    )
    return Case(build, source, target, loss, options={"task": "next-token"})


def last_position():
    """The head sees every position, as in Hugging Face's decoders that classify."""

    def forward(self, x, length):
        return self.head(self.embed(x).cumsum(1).tanh())[torch.arange(len(x)), length - 1]

    def build(shape, classes):
        return module(forward, embed=nn.Embedding(6, 4), head=nn.Linear(4, classes))

    def loss(model, arrays):
        return F.cross_entropy(model(arrays["x"], arrays["length"]), arrays["y"])

    data = texts(), texts(classes=3, **SIZES)
    return Case(build, *data, loss, lambda: nn.Linear(4, 3), {"input": {"tokens": True}})


def text_batches():
    """Characters are numbered from 2, after the padding and the unknown one."""

    def forward(self, x, attention_mask):
        return self.head((self.embed(x) * attention_mask[:, :, None]).sum(1).tanh())

    def build(shape, classes):
        return module(forward, embed=nn.Embedding(7, 4), head=nn.Linear(4, classes))

    def loss(model, arrays):
        return F.cross_entropy(model(arrays["x"] + 1, arrays["x"] > 0), arrays["y"])

    def spelled(data):
        given = {"text": "x"} | {k: v for k, v in data.items() if not k.startswith("length")}
        for name in ("x_train", "x_test"):
            given[name] = np.array(["".join(" abcde"[t] for t in row if t) for row in data[name]])
        return given

    source, target = texts(), texts(classes=3, **SIZES)
    options = {"source": spelled(source), "target": spelled(target)}
    return Case(build, source, target, loss, lambda: nn.Linear(4, 3), options)


def masks(classes, ignored, **sizes):
    data = small.blobs(shape=(1, 4, 4), **sizes)
    for split in ("train", "test"):
        x = data[f"x_{split}"][:, 0]
        data[f"y_{split}"] = np.where(x > ignored, 255, np.abs(x * 7).astype(int) % classes)
    return data | {"images": True}


def unet(shape, classes):
    def forward(self, x):
        coarse = F.interpolate(self.down(F.max_pool2d(x, 2)).tanh(), scale_factor=2)
        return self.head(torch.cat([x, coarse], 1))

    return module(forward, down=nn.Conv2d(1, 3, 3, padding=1), head=nn.Conv2d(4, classes, 1))


def upsampled(shape, classes):
    """As torchvision's, and with deep supervision: further heads run after the main one."""

    def forward(self, x):
        coarse = self.down(F.max_pool2d(x, 2)).tanh()
        return F.interpolate(self.head(coarse), scale_factor=2), self.aux(coarse)

    head, aux = nn.Conv2d(4, classes, 1), nn.Conv2d(4, classes, 1).requires_grad_(False)
    return module(forward, down=nn.Conv2d(1, 4, 3, padding=1), head=head, aux=aux)


def transposed(classes):
    return nn.ConvTranspose2d(2, classes, 3, 2, padding=1, output_padding=1)


def decoder(shape, classes):
    layers = {"down": nn.Conv2d(1, 2, 2, 2), "head": transposed(classes)}
    return module(lambda m, x: m.head(m.down(x).tanh()), **layers)


def segmentation(build=unet, head=lambda: nn.Conv2d(4, 3, 1)):
    def loss(model, arrays):
        logits = model(arrays["x"])
        logits = logits[0] if isinstance(logits, tuple) else logits
        return F.cross_entropy(logits, arrays["y"], ignore_index=255)

    data, task = (masks(2, 1.5), masks(3, 1.5, **SIZES)), {"name": "segmentation", "ignore": 255}
    return Case(build, *data, loss, head, {"task": task})


@dataclass(frozen=True)
class Pixels(hpcfl.Task):
    """It tells hpcfl nothing about its outputs."""

    def loss(self, output, samples):
        return F.cross_entropy(output, samples["y"], reduction="none").mean((1, 2))


def own_task():
    data = masks(3, 99), masks(3, 99, **SIZES)
    build, head = (lambda shape, _: unet(shape, 3)), (lambda: nn.Conv2d(4, 3, 1))
    return Case(build, *data, cross_entropy, head, {"task": Pixels()})


def two_layers(wrap=lambda layer: layer, width=None):
    def build(shape, classes):
        layers = {"body": nn.Linear(6, 4), "head": wrap(nn.Linear(4, width or classes))}
        return module(lambda m, x: m.head(m.body(x).tanh()), **layers)

    return build


def classes(build):
    data = small.blobs(), small.blobs(classes=4, **SIZES)
    return Case(build, *data, cross_entropy, lambda: nn.Linear(4, 4))


def binary(model, arrays):
    y = arrays["y"].double()
    return F.binary_cross_entropy_with_logits(model(arrays["x"]).view(y.shape), y)


def multi_label():
    def labelled(data, count):
        return data | {f"y_{s}": (data[f"x_{s}"][:, :count] > 0) * 1 for s in ("train", "test")}

    data = labelled(small.blobs(), 3), labelled(small.blobs(**SIZES), 5)
    return Case(two_layers(), *data, binary, lambda: nn.Linear(4, 5), {"task": "multi-label"})


def one_logit(count):
    data = small.blobs(classes=2), small.blobs(classes=count, **SIZES)
    loss, width = (binary, 1) if count == 2 else (cross_entropy, count)
    return Case(two_layers(width=1), *data, loss, lambda: nn.Linear(4, width))


CASES = {
    "next token": lambda: next_token(tied=False),
    "tied head": lambda: next_token(tied=True),
    "text": text_batches,
    "last position": last_position,
    "segmentation": segmentation,
    "several heads": lambda: segmentation(upsampled),
    "transposed head": lambda: segmentation(decoder, lambda: transposed(3)),
    "a U-Net under a user's task": own_task,
    "multi-label": multi_label,
    "one logit": lambda: one_logit(2),
    "one logit, then three classes": lambda: one_logit(3),
    "weight norm": lambda: classes(two_layers(nn.utils.parametrizations.weight_norm)),
    "older weight norm": lambda: classes(two_layers(nn.utils.weight_norm)),
}


@pytest.mark.filterwarnings("ignore:.*weight_norm")
@pytest.mark.parametrize("mode", ["head", "full"])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.slow
def test_finetuning_equals_a_plain_loop(name, mode, tmp_path):
    agrees(tmp_path, CASES[name](), mode)


@pytest.mark.parametrize("name", ["tied head", "segmentation"])
def test_features_that_are_too_many_are_never_all_in_memory(name, tmp_path, monkeypatch):
    monkeypatch.setattr(target_trial, "_KEPT_BYTES", 1000)
    monkeypatch.delattr("hpcfl.experiment.finetuning.Target._extract")
    agrees(tmp_path, CASES[name](), "head")


def test_a_task_that_reads_the_input_does_not_get_the_features(tmp_path):
    def error(output, samples):
        return (samples["x"][:, 0] + output[:, 0] - samples["y"]).square()

    class Residual(hpcfl.Task):
        def loss(self, output, samples):
            return error(output, samples)

    def loss(model, arrays):
        return error(model(arrays["x"]), arrays).mean()

    data = small.blobs(), small.blobs(**SIZES)
    case = Case(two_layers(), *data, loss, lambda: nn.Linear(4, 1), {"task": Residual})
    agrees(tmp_path, case, "head")


@pytest.mark.parametrize("split", ["x_train", "x_test"])
def test_a_token_that_the_model_does_not_know_is_refused_before_pretraining(split, tmp_path):
    def run(known):
        model = fixed(nn.Sequential(nn.EmbeddingBag(known, 4), nn.Linear(4, 2)))
        options = {"source": tokens(), "target": target, "model": lambda *_: model}
        return small.run(tmp_path / "run", *QUICK, "input.tokens=true", **options)

    target = tokens(**SIZES)
    target[split][7, 2] = 8
    with pytest.raises(hpcfl.InputError, match=r"target: it has the token 8, .* below 8"):
        run(8)
    assert not (tmp_path / "run").exists()
    assert run(9).status == "finished"


@pytest.mark.parametrize("mode", ["head", "full"])
def test_adamw_and_warm_up_are_torchs(mode, tmp_path):
    options = ("finetune.optimizer=adamw", "finetune.weight_decay=0.5", "finetune.warmup=2")
    loop = {"optimizer": torch.optim.AdamW, "share": lambda n: min(1, (n + 1) / 6), "decay": 0.5}
    agrees(tmp_path, classes(two_layers()), mode, *options, **loop)


def test_frozen_weights_and_statistics_stay_as_they_are_in_full_mode(tmp_path):
    def build(shape, classes):
        base = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4)).requires_grad_(False).eval()
        layers = {"base": base, "adapter": nn.Linear(6, 4), "head": nn.Linear(4, classes)}
        return module(lambda m, x: m.head((m.base(x) + m.adapter(x)).tanh()), **layers)

    run, saved = agrees(tmp_path, classes(build), "full")
    moved = {k for k, v in run.weights().items() if k[0] != "h" and not torch.equal(v, saved[k])}
    assert moved == {"adapter.weight", "adapter.bias"}


@pytest.mark.slow
def test_lora_in_full_mode_neither_trains_nor_saves_a_head_that_is_tied_to_the_base(tmp_path):
    pytest.importorskip("peft")
    case = next_token(tied=True)
    options = {"source": case.source, "target": case.target, "model": case.build, **case.options}
    run = small.run(tmp_path, *QUICK, "finetune.mode=full", "model.lora.rank=2", **options)
    saved = safetensors.torch.load_file(run.path / "finetuned-0.safetensors")
    weights, loss = plain_loop(case, run.model(case.build), "full")
    trained = {k: v for k, v in weights.items() if "lora_" in k or k == "head.bias"}
    assert small.distance(saved, trained) < 1e-9
    assert run.result["target_loss"] == pytest.approx(loss, abs=1e-9)


def test_the_copy_that_trains_shares_the_frozen_weights():
    embed = nn.EmbeddingBag(7, 4).requires_grad_(False)
    network = text_network(lambda: fixed(nn.Sequential(embed, nn.Linear(4, 2))))
    for frozen, shared in ((False, [True, False, False]), (True, [True] * 3)):
        pairs = zip(
            network.module.parameters(), copy_of(network, frozen).module.parameters(), strict=True
        )
        assert [a.data_ptr() == b.data_ptr() for a, b in pairs] == shared


def test_a_language_model_without_a_head_is_fine_tuned_whole(tmp_path):
    def build(shape, classes):
        return module(lambda m, x: m.embed(x) @ m.embed.weight.T, embed=nn.Embedding(6, 4))

    case = next_token(tied=False)
    options = {"source": case.source, "target": case.target, "model": build, **case.options}
    with pytest.raises(hpcfl.InputError, match=r'it has none; .*finetune\.mode = "full"'):
        small.run(tmp_path, *QUICK, **options)
    run = small.run(tmp_path, *QUICK, "finetune.mode=full", "finetune.lr=0.1", **options)
    saved = safetensors.torch.load_file(run.path / "finetuned-0.safetensors")
    assert 0 < small.distance(saved, run.weights()) < 9 * 0.0006  # Nine steps at features_lr.
    assert any("finetune.lr has no effect" in text for text in run.result["warnings"])


def test_shots_are_refused_where_a_sample_has_no_one_class(tmp_path):
    case = multi_label()
    with pytest.raises(hpcfl.InputError, match=r"finetune\.shots: .*remove it"):
        small.run(
            tmp_path, "finetune.shots=1", source=case.source, target=case.target, **case.options
        )
