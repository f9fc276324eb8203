"""From a sweep's description to its runs."""

import pytest

from hpcfl.config.overrides import leaves
from hpcfl.errors import InputError
from hpcfl.sweeps.grid import Grid


def runs(*overrides, origin=None, linked=(), only=(), **table):
    points = Grid(origin, overrides, {}, table, linked).points(only)
    return [(point.arm, dict(leaves(point.settings))) for point in points]


def values(key, *overrides):
    return [settings.get(key) for _, settings in runs(*overrides)]


def test_a_grid_is_a_product_with_the_seeds_innermost():
    found = runs("seed=0..1", "client.lr=0.1,.2", "rounds=3")
    pairs = [(0.1, 0), (0.1, 1), (0.2, 0), (0.2, 1)]
    assert found == [(None, {"rounds": 3, "client.lr": lr, "seed": seed}) for lr, seed in pairs]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[8, 8],[4]", [[8, 8], [4]]),
        ("'a,b', c", ["a,b", "c"]),
        ("it's,o'clock", ["it's", "o'clock"]),
        ('["a]", "b"],1', [["a]", "b"], 1]),
        ("[{name='x', n=1}],[]", [[{"name": "x", "n": 1}], []]),
        ("5,", [5, None]),
        ("1..3,7", [1, 2, 3, 7]),
        ("$HOME `x`;y", ["$HOME `x`;y"]),
    ],
)
def test_values_split_at_the_commas_outside_brackets_and_quotes(text, expected):
    assert values("model.x", f"model.x={text}") == expected


def test_options_vary_together():
    expected = [(None, {"a": 1, "b": 3}), (None, {"a": 2, "b": 4})]
    assert runs("a=1,2", "b=3,4", linked=[["a", "b"]]) == expected
    assert runs(together=[{"a": [1, 2], "b": [3, 4]}]) == expected


def test_an_arm_has_options_of_its_own():
    assert runs("avg:algorithm=fedavg", "gt:algorithm=fedgtst", "gt:algorithm.xi=1,2") == [
        ("avg", {"algorithm.name": "fedavg"}),
        ("gt", {"algorithm.name": "fedgtst", "algorithm.xi": 1}),
        ("gt", {"algorithm.name": "fedgtst", "algorithm.xi": 2}),
    ]


def test_a_grid_may_list_whole_parts():
    parts = ["fedavg", {"name": "fedprox", "mu": 2}]
    assert runs(origin={"algorithm": {"name": "fedgtst", "xi": 1}}, grid={"algorithm": parts}) == [
        (None, {"algorithm.name": "fedavg"}),
        (None, {"algorithm.name": "fedprox", "algorithm.mu": 2}),
    ]


def test_a_file_describes_a_sweep_and_overrides_replace_its_axes(tmp_path):
    file = tmp_path / "sweep.toml"
    file.write_text("""
        algorithm = { name = "fedgtst", xi = 5 }
        [sweep]
        seeds = 3
        grid.client.lr = [0.1, 0.2]
        [sweep.arms."xi 0.5"]
        algorithm.xi = 0.5
        client.lr = 0.3
        [sweep.arms.other]
        algorithm = "mine.py:Mine"
        grid."target.root" = ["a", "b"]
    """)
    assert [arm for arm, _ in runs(origin=file)] == ["xi 0.5"] * 3 + ["other"] * 12
    mine = {"algorithm.name": f"{tmp_path}/mine.py:Mine", "seed": 7, "client.lr": 1}
    assert runs("seed=7", "client.lr=1", origin=file, only=["other"]) == [
        ("other", mine | {"target.root": str(tmp_path / name)}) for name in "ab"
    ]


@pytest.mark.parametrize(
    ("overrides", "table", "message"),
    [
        (["seed=0..999999999999"], {}, "at most 10,000"),
        ([f"a{n}=0..99" for n in range(9)], {}, "at most 10,000"),
        (["seed=3..1"], {}, "at least one value"),
        (["a=1,2", "b=1,2,3"], {"linked": [["a", "b"]]}, "a has 2, b has 3"),
        (["a=1,2"], {"linked": [["a", "b"]]}, "--together b"),
        ([], {"grid": {"a": 1}}, "sweep.grid.a: must be a list"),
        ([], {"grid": {"seed": [1]}, "seeds": 2}, "seed is varied in two places"),
        ([], {"gird": {}}, "did you mean grid"),
        ([], {"arms": ["a"]}, "must be a table"),
        ([], {"arms": {"a\nb": {}}}, "one line"),
        ([], {"arms": {"avg": {}}, "only": ["agv"]}, "did you mean avg"),
    ],
)
def test_a_wrong_description_is_refused(overrides, table, message):
    with pytest.raises(InputError, match=message):
        runs(*overrides, **table)


def test_the_short_form_of_a_data_set_is_the_same_option(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grid = {"target.dataset": ["svhn", "usps"]}
    assert runs("target=mnist", grid=grid) == [(None, {"target.dataset": "mnist"})]
    assert values("source.dataset", "source=a.npz,svhn") == [str(tmp_path / "a.npz"), "svhn"]
    assert values("target.dataset", "target=,a.npz") == [None, str(tmp_path / "a.npz")]
    (point,) = Grid(None, ["target=svhn"], {}, {}, [["target"]]).points()
    assert point.swept == {"target.dataset": "svhn"}

    (file := tmp_path / "plans" / "sweep.toml").parent.mkdir()
    file.write_text('sweep.arms.far.targets.b = "b.npz"')
    assert runs(origin=file) == [("far", {"targets.b.dataset": str(tmp_path / "plans/b.npz")})]


def test_removing_a_table_also_removes_what_the_config_varies_in_it():
    together = [{"source.dataset": ["mnist", "cifar10"], "target.dataset": ["mnist-m", "svhn"]}]
    origin = {"target": {"validation": 0.2}, "sweep": {"together": together}}
    assert runs("target=", origin=origin) == [
        (None, {"source.dataset": name}) for name in ("mnist", "cifar10")
    ]


def test_of_two_spellings_of_an_option_the_later_one_counts():
    assert values("source.dataset", "source=mnist,usps", "source.dataset=svhn") == ["svhn"]
