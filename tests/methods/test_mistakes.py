"""A wrong combination, or a fault in a user's file, gives one message that names the place."""

import textwrap
from dataclasses import dataclass

import pytest
import small
from methods import problems
from methods.trials import product
from programs import hpcfl as command
from torch import nn

import hpcfl

REGRESSION = {"name": "regression"}
ADAM = {"optimizer": "adam"}


def headless(input_shape, classes):
    return nn.Sequential(nn.Unflatten(1, (5, 1)), nn.Conv1d(5, classes, 1), nn.Flatten())


def squashed(input_shape, classes):
    return nn.Sequential(nn.Linear(5, classes), nn.Tanh())


def unbiased(input_shape, classes):
    return nn.Linear(5, classes, bias=False)


SHARED = {"adjustment": "logit", "share_prior": True}
COMBINATIONS = [
    ({"algorithm": "scaffold", "client": ADAM}, "Scaffold.*Adam.*client.optimizer"),
    ({"algorithm": "scaffold", "client": {"clip_norm": 1.0}}, "Scaffold.*client.clip_norm"),
    ({"algorithm": "fednova", "client": ADAM}, "FedNova.*Adam.*client.optimizer"),
    (
        {"algorithm": {"name": "fedgtst", "guide": "standard", "standard_share": 0.0}},
        "FedGTST.*raise standard_share",
    ),
    ({"algorithm": "fedsr", "task": REGRESSION}, "FedSR.*classes"),
    ({"algorithm": "fedsr", "model": squashed}, "FedSR.*ends with its head"),
    ({"algorithm": "fediir", "model": headless}, "FedIIR.*head.*Linear"),
    ({"algorithm": "fedper", "model": headless}, "FedPer.*head.*Linear"),
    ({"algorithm": "fedbn"}, "FedBN.*BatchNorm.*model.norm"),
    ({"algorithm": "alone", "client": {"transforms": ["topk"]}}, "client.transforms.*no update"),
    ({"client": {"transforms": ["topk", "topk"]}}, "client.transforms.*once"),
    ({"loss": {"adjustment": "logit"}, "task": REGRESSION}, "loss.adjustment.*no classes"),
    ({"loss": {"share_prior": True}}, "loss: share_prior.*logit"),
    ({"loss": SHARED | {"adjustment": "fedlc"}}, "loss: share_prior.*logit"),
    ({"loss": SHARED, "model": unbiased}, "loss.share_prior.*bias"),
    ({"loss": SHARED, "model": squashed}, "loss.share_prior.*Linear"),
    (
        {
            "algorithm": "fedper",
            "evaluate": {"patience": 2},
            "data": problems.classes() | {"validation": 0.2},
        },
        "evaluate.patience.*with the clients",
    ),
    ({"algorithm": {"name": "fedprox", "xi": 0.1}}, "algorithm.xi: no such option.*mu"),
    ({"algorithm": {"name": "fedgtst", "xi": -1.0}}, "algorithm.xi: must be at least 0"),
    ({"algorithm": "fedgst"}, "algorithm.name.*did you mean fedgtst"),
    ({"server": {"aggregator": {"name": "trimmed", "share": 0.5}}}, "aggregator.share.*below 0.5"),
]


@pytest.mark.parametrize(("options", "message"), COMBINATIONS, ids=[m for _, m in COMBINATIONS])
def test_a_wrong_combination_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(hpcfl.InputError, match=message):
        product(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_too_few_candidates_are_refused(tmp_path):
    with pytest.raises(hpcfl.InputError, match=r"server.sampler.candidates.*7, got 2"):
        product(tmp_path, server={"sampler": {"name": "power", "candidates": 2}})


def users_file(folder, base, method):
    """A file whose class `Mine` has one method, which starts on line 5."""
    path = folder / "mine.py"
    head = f"import torch\nimport hpcfl\n\nclass Mine(hpcfl.{base}):\n"
    path.write_text(head + textwrap.indent(method, "    "))
    name = f"{path}:Mine"
    return {
        "Algorithm": {"algorithm": name},
        "Task": {"task": name, "data": problems.lines()},
        "Sampler": {"server": {"sampler": name}},
        "Transform": {"client": {"transforms": [name]}},
        "Aggregator": {"server": {"aggregator": name}},
    }[base]


HOOKS = {
    "Algorithm": "check extra_parameters personal shared_state client_state survey before_training "
    "loss gradient after_training after_round",
    "Task": "outputs loss",
    "Sampler": "choose",
    "Transform": "client_state apply payload",
    "Aggregator": "combine",
}


@pytest.mark.parametrize(
    ("base", "hook"), [(base, hook) for base in HOOKS for hook in HOOKS[base].split()]
)
def test_an_exception_names_file_line_and_hook(tmp_path, base, hook):
    options = users_file(
        tmp_path, base, f"def {hook}(self, *given):\n  torch.ones(2) @ torch.ones(3)"
    )
    with pytest.raises(hpcfl.HpcflError, match=rf"mine.py, line 6, in {hook}: RuntimeError"):
        product(tmp_path / "run", **options)


LOSS = "def loss(self, output, samples): return output.square().sum(1)\n"
WRONG = [
    ("Algorithm", "def loss(self, s, b): return s.criterion(b).mean()", r"loss .*\(3,\).*\(\)"),
    ("Algorithm", "def loss(self, s, b): s.criterion(b)", "loss .*NoneType"),
    ("Algorithm", "def gradient(self, s, b): return s.weights.flat()", "gradient .*Vector"),
    (
        "Algorithm",
        "def gradient(self, s, b): return s.weights.only(['0.bias'])",
        "gradient.*0.weight",
    ),
    ("Algorithm", "def personal(self, setup): return ['head']", "personal .*'head'.*setup.names"),
    (
        "Algorithm",
        "def after_training(self, s): s.log('a', s.sizes.sum())",
        r"log\('a'\).*each client",
    ),
    (
        "Algorithm",
        "def after_training(self, s): s.mean('a', s.sizes[0])",
        r"mean\('a'\).*3 clients",
    ),
    (
        "Algorithm",
        "def after_training(self, s): s.own.a = s.sizes",
        "after_training .*client_state",
    ),
    ("Algorithm", "def after_training(self, s): s.update = s.sizes", "after_training .*Vector"),
    ("Algorithm", "def after_round(self, s): s.update = s.update.flat()", "after_round .*Vector"),
    ("Task", "def loss(self, output, samples): return output.mean()", "loss .*each sample"),
    (
        "Task",
        LOSS + "def metrics(self, o, s): return {'a': o.mean()}",
        "metrics .*row for each.*'a'",
    ),
    ("Task", LOSS + "def metrics(self, o, s): return {'a': o}", "'a'.*single number"),
    ("Task", LOSS + "better = {'auc': 'higher'}", "'auc'"),
    ("Task", LOSS + "better = {'loss': 'less'}", 'better .*"lower"'),
    ("Task", "pass", "must define loss"),
    ("Sampler", "def choose(self, p, count): return [1, 1]", "choose .*distinct"),
    ("Sampler", "def choose(self, p, count): return [7]", "choose .*0 to 6"),
    ("Sampler", "def choose(self, p, count): return p.sizes > 4", "choose .*whole numbers"),
    ("Transform", "def apply(self, update, s): return update.flat()", "apply .*Vector"),
    ("Transform", "def apply(self, u, s): return u.map(lambda t: t[:1])", r"apply .*\(1, 6, 5\)"),
    ("Aggregator", "def combine(self, u, w): return u.mean(1)", r"combine .*\(64,\).*\(7,\)"),
    ("Aggregator", "def combine(self, u, w): return u.median(0)", "combine .*each coordinate"),
]


@pytest.mark.parametrize(("base", "method", "message"), WRONG, ids=[m for *_, m in WRONG])
def test_a_wrong_return_value_names_the_part(tmp_path, base, method, message):
    with pytest.raises(hpcfl.HpcflError, match=f"Mine.*{message}"):
        product(tmp_path / "run", **users_file(tmp_path, base, method))


@pytest.mark.parametrize(
    ("source", "option", "message"),
    [
        ("x = 1\ndef Mine(:", "algorithm", r"algorithm.name: .*mine.py, line 2: SyntaxError"),
        ("\nimport absent", "algorithm", r"algorithm.name: .*mine.py, line 2.*'absent'"),
        ("class Mina: pass", "algorithm", r"mine.py defines no Mine; .*Mina"),
        ("class Mine: pass", "algorithm", r"mine.py:Mine must be a subclass of hpcfl.Algorithm"),
        (None, "algorithm", r"algorithm.name: cannot read .*mine.py"),
        ("def Mine(shape, classes):\n  1 / 0", "model", r"model.name: .*mine.py, line 2, in Mine"),
        ("def Mine(shape, classes): pass", "model", r"model.name: must return a torch.nn.Module"),
    ],
)
def test_a_file_that_cannot_be_used_is_bad_input(tmp_path, source, option, message):
    if source:
        (tmp_path / "mine.py").write_text(source)
    with pytest.raises(hpcfl.InputError, match=message):
        product(tmp_path / "run", **{option: f"{tmp_path}/mine.py:Mine"})
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_the_command_line_gives_one_line_on_two_ranks(tmp_path):
    options = users_file(tmp_path, "Algorithm", "def loss(self, stack, batch):\n  return stak")
    process = command(
        *("run", "source.dataset=digits", "engine.threads=1", "engine.stack_size=2"),
        *(f"algorithm.name={options['algorithm']}", "--out", tmp_path / "run"),
        ranks=2,
    )
    assert process.returncode == 1
    (line,) = [line for line in process.stderr.splitlines() if "NameError" in line]
    assert "mine.py, line 6, in loss" in line
    assert "Traceback" not in process.stderr
    assert hpcfl.load(tmp_path / "run").status == "failed"


def test_a_sampler_that_remembers_what_nobody_logs_is_warned(tmp_path):
    @dataclass(frozen=True)
    class Forgetful(hpcfl.Sampler):
        remembers = ("train_loss", "drift")

    run = small.run(tmp_path, server={"sampler": Forgetful()})
    assert [text.split(",")[0] for text in run.result["warnings"]] == [
        "the sampler remembers 'drift'"
    ]
