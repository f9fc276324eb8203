"""Seeded runs give the results on record: to the bit on the recording's kind of machine."""

import json

import pytest
from recorded import cases

pytestmark = pytest.mark.slow

RECORDED = json.loads(cases.RESULTS.read_text())


@pytest.mark.parametrize("name", cases.CASES)
def test_a_seeded_run_gives_its_recorded_result(name, tmp_path):
    found, expected = cases.summary(cases.run(name, tmp_path)), RECORDED[name]
    assert found["store"] == expected["store"]
    tolerance = 0.05 if name == "bfloat16" else 2e-3
    assert found["values"] == pytest.approx(expected["values"], rel=tolerance, abs=tolerance)
    if cases.machine() == RECORDED["machine"]:
        assert found["bits"] == expected["bits"]
