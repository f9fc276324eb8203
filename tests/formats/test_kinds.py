"""Stores of text, sets of labels and masks that an earlier version made. Leave the files alone."""

import shutil
from pathlib import Path

import pytest
from data.stores import stores_of, whole
from formats.kinds import SETTINGS

CONTENT = {
    "characters": {"x": [[5, 2, 3, 0, 0], [3, 2, 4, 2, 5]], "length": [3, 5]},
    "pretrained": {
        "x": [[1, 6, 4, 2, 3], [1, 4, 5, 6, 2]],
        "length": [4, 5],
        "y": [[1, 1], [0, 1]],
    },
    "masks": {"x": [[[[0, 7], [255, 7]]]], "y": [[[0, 1], [-100, 1]]]},
}


@pytest.mark.parametrize("kind", SETTINGS)
def test_it_is_found_again_and_its_tokeniser_serves_a_target(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "format_1_kinds", tmp_path / "moved"))
    monkeypatch.setenv("HPCFL_HOME", str(Path("home").absolute()))
    before = {path.name for path in Path("home/stores").iterdir()}
    stores = stores_of(**SETTINGS[kind], target=SETTINGS[kind]["source"])
    assert stores["source"].path.name in before
    for store in stores.values():
        assert {name: whole(store, name=name).tolist() for name in store.shapes} == CONTENT[kind]
