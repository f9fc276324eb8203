import numpy as np
import pytest
from data.stores import build, labels, npz, refusal, whole, write

from hpcfl.data.partitions import DRAWN, PartitionOptions
from hpcfl.data.schemes import assign
from hpcfl.errors import InputError

GIVEN = {"scheme": "given"}
TEN = np.arange(1000) % 10


def deal(y, **options):
    return assign(PartitionOptions(**options), len(y), y, [])


def table(owners, y):
    counts = np.zeros((owners.max() + 1, y.max() + 1), int)
    np.add.at(counts, (owners, y), 1)
    return counts


@pytest.mark.parametrize("scheme", [*DRAWN, "domains", "given"])
def test_every_sample_is_stored_once_and_the_seed_decides_where(scheme, tmp_path):
    rng = np.random.default_rng(1)
    for case in range(4):
        count, classes = int(rng.integers(100, 300)), int(rng.integers(3, 7))
        y = np.r_[rng.integers(classes, size=count - 1), classes]  # One class has one sample.
        tags = {
            "client_train": rng.integers(4, size=count),
            "domain_train": rng.integers(3, size=count),
        }
        path = npz(tmp_path, x_train=np.arange(count * 2.0).reshape(-1, 2), y_train=y, **tags)
        options = {
            "scheme": scheme,
            "clients": int(rng.integers(4, 20)),
            "alpha": [0.001, 100.0][case % 2],
            "clients_per_domain": 2,
            "test_share": 0.3 * (case > 1),
        }
        store = build(path, options | {"seed": case})
        splits = [name for name in store.splits if name != "test"]
        rows = np.concatenate([whole(store, name)[:, 0] // 2 for name in splits]).astype(int)
        assert sorted(rows) == list(range(count))
        assert np.array_equal(np.concatenate([whole(store, s, "y") for s in splits]), y[rows])
        sizes = store.splits["train"].sizes
        assert len(sizes) == {"given": 4, "domains": 6}.get(scheme, options["clients"])
        assert sizes.min() >= 1
        if scheme != "given":
            first, again, other = (deal(y % classes, **options, seed=s) for s in (case, case, 9))
            assert np.array_equal(first, again)
            assert options["alpha"] < 1 or not np.array_equal(first, other)


def test_classes_gives_each_client_that_many_also_when_they_do_not_divide():
    counts = table(deal(TEN, scheme="classes", clients=7, classes_per_client=3), TEN)
    assert (counts > 0).sum(1).tolist() == [3] * 7
    assert sorted((counts > 0).sum(0)) == [2] * 9 + [3]


def test_shards_are_equal_and_of_one_class():
    counts = table(deal(TEN, scheme="shards", clients=10), TEN)
    assert counts.sum(1).tolist() == [100] * 10
    assert set(counts.flat) <= {0, 50, 100}


@pytest.mark.parametrize("alpha", [0.1, 0.5, 10.0])
def test_shares_have_the_variance_of_a_dirichlet(alpha):
    y = np.arange(400_000) % 800
    expected = 0.2 * 0.8 / (5 * alpha + 1)
    shares = table(deal(y, scheme="dirichlet", clients=5, alpha=alpha), y) / 500
    assert shares.var() == pytest.approx(expected, rel=0.1)
    sizes = [
        np.bincount(deal(TEN, scheme="quantity", clients=5, alpha=alpha, seed=s))
        for s in range(500)
    ]
    assert (np.array(sizes) / 1000).var() == pytest.approx(expected, rel=0.12)


def test_a_tiny_alpha_with_a_minimum_size_ends_and_stays_skewed():
    y = np.arange(60_000) % 10
    counts = table(deal(y, scheme="dirichlet", clients=1000, alpha=0.001, min_size=10), y)
    assert counts.shape[0] == 1000 and counts.sum(1).min() == 10
    assert np.median((counts > 0).sum(1)) == 1
    with pytest.raises(InputError, match="1000 clients of at least 61 samples"):
        deal(y, scheme="dirichlet", clients=1000, alpha=0.001, min_size=61)


def test_given_keeps_numbers_and_file_order(tmp_path):
    owners = np.array([2, 0, 1, 0, 2, 2, 0, 1, 1, 0, 0, 2])
    store = build(npz(tmp_path, client_train=owners, client_test=[2, 0, 2]), GIVEN)
    assert (whole(store)[:, 0] // 2).tolist() == [1, 3, 6, 9, 10, 2, 7, 8, 0, 4, 5, 11]
    assert store.splits["client_test"].sizes.tolist() == [1, 0, 2]
    assert labels(store, "client_test") == [1, 0, 2]


def test_empty_clients_are_named_and_user_ids_are_not_taken_for_them(tmp_path):
    path = npz(tmp_path, client_train=np.repeat([0, 1, 4], 4))
    assert "no samples to clients 2, 3;" in refusal(path, GIVEN)
    assert len(build(path, GIVEN | {"skip_empty": True}).splits["train"].sizes) == 3
    for ids in ([1001, 2417, 90210], ["ann", "bo", "cy"], [1.0, 2.0, 3.0], ["9", "10", "11"]):
        path = npz(tmp_path, client_train=np.repeat(ids, [2, 4, 6]))
        assert build(path, GIVEN).splits["train"].sizes.tolist() == [2, 4, 6]


def test_client_tests_are_checked(tmp_path):
    path = npz(tmp_path, client_train=np.arange(12) % 2, client_test=[0, 1, 7])
    assert "no training samples: 7;" in refusal(path, GIVEN)
    assert "leaves no client a test sample" in refusal(path, {"clients": 6, "test_share": 0.1})
    store = build(path, {"clients": 2, "test_share": 0.99})
    assert store.splits["train"].sizes.tolist() == [1, 1]


def test_a_scheme_says_what_it_lacks(tmp_path):
    path = npz(tmp_path)
    assert "client_train" in refusal(path, GIVEN)
    assert "needs domains" in refusal(path, {"scheme": "domains"})
    assert "needs classes" in refusal(path, {"scheme": "dirichlet"}, categorical=False)


def test_validation_has_its_size_and_empties_no_class_or_client(tmp_path):
    path = npz(tmp_path, y_train=[0] * 10 + [1, 2], client_train=[0] + [1] * 11)
    store = build(path, GIVEN, validation=0.5)
    assert labels(store, "validation") == [0] * 6
    assert store.splits["train"].sizes.tolist() == [1, 5]
    assert "lower it" in refusal(path, validation=0.9)
    assert "raise it" in refusal(path, validation=0.01)
    path = npz(tmp_path, x_val=np.ones((2, 2)), y_val=[0, 5])
    assert "y_validation, row 1 (from 0), has the label 5" in refusal(path)
    assert labels(build(path, drop_unseen=True), "validation") == [0]
    assert "has its own validation" in refusal(path, validation=0.2)


def test_long_tail_and_noise_touch_only_the_training_split(tmp_path):
    y = np.arange(300) % 3
    path = npz(tmp_path, x_train=np.c_[y, y] * 1.0, y_train=y)
    assert np.bincount(labels(build(path, long_tail=100))).tolist() == [100, 10, 1]
    store = build(path, label_noise=0.25, validation=0.2)
    assert (whole(store)[:, 0] != labels(store)).sum() == 60
    assert whole(store, "validation")[:, 0].tolist() == labels(store, "validation")
    assert labels(store, "test") == [0, 1, 2]


def test_noise_in_the_clients_own_tests_is_told(tmp_path, capsys):
    y = np.arange(300) % 3
    path = npz(tmp_path, x_train=np.c_[y, y] * 1.0, y_train=y)
    store = build(path, {"test_share": 0.5}, label_noise=1.0)
    assert (whole(store, "client_test")[:, 0] != labels(store, "client_test")).all()
    assert "clients' own test samples have wrong labels too" in capsys.readouterr().err


@pytest.mark.parametrize("alpha", [1e-9, 0.1, 1.0, 1e4])
def test_equal_dirichlet_has_equal_sizes_and_the_skew_of_its_alpha(alpha):
    y = np.arange(100_003) % 10
    counts = table(deal(y, scheme="dirichlet-equal", clients=500, alpha=alpha), y)
    assert sorted(set(counts.sum(1))) == [200, 201]
    # The chance that two samples of a client are of one class, under Dirichlet(alpha, ...).
    sizes = counts.sum(1)
    alike = ((counts * (counts - 1)).sum(1) / (sizes * (sizes - 1))).mean()
    assert alike == pytest.approx((alpha + 1) / (10 * alpha + 1), rel=0.12)


def test_lognormal_sizes_have_their_spread():
    y = np.arange(400_000) % 2
    draws = [deal(y, scheme="lognormal", clients=1000, sigma=0.7, seed=seed) for seed in range(8)]
    assert np.log(list(map(np.bincount, draws))).std() == pytest.approx(0.7, rel=0.03)
    assert np.bincount(deal(y, scheme="lognormal", clients=9, sigma=50.0, min_size=7)).min() == 7


def test_a_column_gives_a_client_for_each_category_or_range(tmp_path):
    rows = [f"{k * 7 % 12},ward {[10, 2, 1][k % 3]},{k % 2},train\n" for k in range(12)]
    path = write(tmp_path, {"t.csv": "".join(["Age,ward,label,split\n", *rows, "0,ward 1,0,test"])})
    store = build(path / "t.csv", {"scheme": "column", "column": "age", "clients": 3})
    assert np.sort(whole(store)[:, 0].reshape(3, 4)).ravel().tolist() == list(range(12))
    store = build(path / "t.csv", {"scheme": "column", "column": "ward"})
    assert store.client_names == ["ward 1", "ward 2", "ward 10"]
    assert whole(store)[:, 1:].argmax(1).tolist() == [0] * 4 + [2] * 4 + [1] * 4
    assert "did you mean ward" in refusal(path / "t.csv", {"scheme": "column", "column": "wart"})


def test_each_client_gets_noise_of_its_own_strength(tmp_path, monkeypatch):
    x = np.full((12, 1, 40, 40), 51, np.uint8)
    path, options = npz(tmp_path, x_train=x, x_test=x[:3]), {"clients": 3, "noise": 0.4}
    store = build(path, options | {"test_share": 0.25})
    for split in ("train", "client_test"):
        values = whole(store, split).reshape(3, -1)
        assert values.std(1) == pytest.approx([0, 0.2, 0.4], abs=0.02)
        assert values.mean(1) == pytest.approx([0.2] * 3, abs=0.03)
    assert (whole(store, "test") == 51).all()
    first = whole(build(path, options))
    assert not np.array_equal(first, whole(build(path, options | {"seed": 1})))
    monkeypatch.setenv("HPCFL_HOME", str(tmp_path / "other"))
    monkeypatch.setattr("hpcfl.data.spool.BLOCK_BYTES", 1)
    assert np.array_equal(first, whole(build(path, options)))
